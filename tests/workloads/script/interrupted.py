# SPDX-License-Identifier: MIT OR GPL-2.0-only
"""interrupted.py COUNT: runs real programs until a timer has interrupted them so often.

At each signal, the interpreter's own fault handler adds the stack to the file `stacks`.
"""

import ast
import asyncio
import copy
import difflib
import faulthandler
import importlib
import importlib.util
import inspect
import io
import itertools
import os
import signal
import sys
import tokenize
import unittest
import weakref

SUITE = "generators dataclasses contextlib coroutines collections statistics asyncgen descr"
# Tests with these words start threads or processes, raise other signals, or take minutes.
UNFIT = ("thread", "warn", "signal", "kde", "slots")

# If a finalizer runs because a coroutine has returned, Python 3.13's handler reads None as a code
# object, and can crash. So what has a finalizer in Python is kept until its piece of work is done.
kept: list[object] = []


def keep_on(owner: type, method: str) -> None:
    """Has a method keep its object and its arguments."""
    original = getattr(owner, method)

    def keeping(*arguments: object) -> object:
        kept.append(arguments)
        return original(*arguments)

    setattr(owner, method, keeping)


keep_on(asyncio.StreamWriter, "close")
keep_on(weakref.WeakSet, "add")


def library():
    source = inspect.getsource(difflib)[:30000].rpartition("\ndef ")[0] or "pass"
    tree = ast.parse(inspect.getsource(asyncio.streams))
    list(tokenize.generate_tokens(io.StringIO(ast.unparse(tree)).readline))
    copy.deepcopy(tree.body[:12])
    lines = source.splitlines()[:60]
    list(difflib.ndiff(lines[::2], lines[::3]))


async def echo(reader, writer):
    while line := await reader.readline():
        writer.write(line.upper())
        await writer.drain()
    writer.close()


async def client():
    reader, writer = await asyncio.open_unix_connection("socket")
    for number in range(40):
        writer.write(b"request %d\n" % number)
        await reader.readline()
    writer.close()


async def serve():
    async with await asyncio.start_unix_server(echo, "socket"):
        await asyncio.gather(*(client() for _ in range(8)))


def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


def work():
    """Yields small pieces of work for ever. Not every Python comes with its test suite."""
    names = ["test.test_" + name for name in SUITE.split()]
    names = [name for name in names if importlib.util.find_spec(name)]
    modules = map(importlib.import_module, itertools.cycle(names))
    suites = map(unittest.defaultTestLoader.loadTestsFromModule, modules)
    tests = itertools.chain.from_iterable(map(cases, suites))
    while True:
        yield lambda: asyncio.run(serve())
        for test in itertools.islice(tests, 100):
            if not any(word in test.id().lower() for word in UNFIT):
                yield lambda: test.run(unittest.TestResult())
        yield library


def cost_of_printing(depth: int) -> float:
    """Returns the seconds by which the timer moves on while a stack of this depth is printed."""
    if depth:
        return cost_of_printing(depth - 1)
    with open("stacks", "wb") as stacks:
        before = os.times().user
        for _ in range(20):
            faulthandler.dump_traceback(stacks, all_threads=False)
        return (os.times().user - before) / 20


def main(count):
    # If the timer ran out within each call of the handler, the program would stand still.
    interval = max(0.001, cost_of_printing(100))
    print(f"a signal every {interval:.4f} s", file=sys.stderr)
    with open("stacks", "wb") as stacks, open("stacks", "rb") as written:
        faulthandler.register(signal.SIGVTALRM, stacks, all_threads=False)
        signal.setitimer(signal.ITIMER_VIRTUAL, interval, interval)
        for piece in work():
            piece()
            kept.clear()
            count -= written.read().count(b"(most recent")
            if count <= 0:
                break
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


main(int(sys.argv[1]))
