# shellcheck shell=sh
# The guest's half of `cargo xtask bench`. A COMMAND lacks only the workload's number of turns.

export PYTHONHASHSEED=0
# shellcheck disable=SC2034 # The commands that xtask appends use it.
PYTHON_WORK='
import sys, time
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
time.sleep(3)
start = time.monotonic_ns()
for _ in range(int(sys.argv[1]) // 15000):
    words = sorted(map(str, range(fib(13))), key=lambda word: word[::-1])
    lengths = {word: len(word) for word in words}
    eval(compile(repr(list(lengths.items())[:20]), "text", "eval"))
print(time.monotonic_ns() - start)'

quietly() {
	"$@" 2>errors || { cat errors >&2; exit 1; }
}

begin() {
	echo 1024 >/proc/sys/kernel/perf_event_max_stack
	# Reading the kernel's symbols is no sample's cost, and how many are read varies by chance.
	: >no-symbols
	mount --bind no-symbols /proc/kallsyms
	# The kernel has work left for a while after a boot. Idle time costs nothing under -icount.
	sleep 20
}

with_module() {
	[ -d /sys/module/sframe_unwind ] || insmod /sframe_unwind.ko
}

without_module() {
	[ ! -d /sys/module/sframe_unwind ] || rmmod sframe_unwind
}

# make_libraries COUNT
make_libraries() {
	mkdir -p lib
	for number in $(seq "$1"); do
		[ -e "lib/$number.so" ] || cp "$PROGRAMS/empty.so" "lib/$number.so"
	done
}

# measure_once COMMAND-WITH-TURNS...
measure_once() {
	quietly measure perf.data "$@" >numbers
	xargs <numbers
}

# measure_runs RUNS COMMAND...: without the loop and then with it, which leaves its recording.
measure_runs() {
	runs=$1
	shift
	for _ in $(seq "$runs"); do
		measure_once "$@" 0
		measure_once "$@" "$TURNS"
	done
}

# measure_end_to_end REPORTER COMMAND...
measure_end_to_end() {
	reporter=$1
	shift
	umount /proc/kallsyms
	measure_once "$@" "$TURNS"
	mv perf.data input.data
	measure_once sh -c "echo 0; $reporter -i input.data >/dev/null"
	mount --bind no-symbols /proc/kallsyms
}

# warm_up COMMAND...: builds the tables, and does whatever else is done only once.
warm_up() {
	measure_once "$@" 60000 >/dev/null
	measure_once "$@" 0 >/dev/null
}

# A recorder that lost frames would look cheap, so the two below check the last recording.

# check_chain SCENE DEPTH
check_chain() {
	chain="$(seq $(($2 - 1)) -1 0 | xargs printf ';level_%03d');spin"
	[ "$1" != random ] || chain=";follow_random_path$(seq $(($2 - 1)) | xargs printf ';link%.0s');last_link;spin"
	quietly sframe report --format folded | sed 's/;link_../;link/g' >stacks
	awk -v chain="$chain" '
		/;spin/ { in_loop += $NF }
		/;_start;|;serve;/ && index($0, chain) { whole += $NF }
		END { exit !(whole > 50 && whole == in_loop) }
	' stacks || { echo "sframe record gave wrong stacks:" >&2; head -c 2000 stacks >&2; exit 1; }
}

# check_complete: the recorder's summary says that at least 99% of the stacks are complete.
check_complete() {
	grep -Eq ' (99\.[0-9]|100\.0)% complete' errors || { cat errors >&2; exit 1; }
}

# check_bytes DEPTH: stock perf's samples have room for so many frames.
check_bytes() {
	tail -n 1 numbers | awk -v depth="$1" '{ exit !($3 / $2 > 8 * depth) }' ||
		{ echo "perf's stacks are too short" >&2; exit 1; }
}
