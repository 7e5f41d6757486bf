// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The drop-in beside the kernel's own walk, at the very same instructions.
//!
//! A tracer stops a program, and then has it stop again before it has run. perf takes a stack at
//! each stop, and the drop-in is switched off between the two.

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{bail, ensure, Context, Result};
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::{kill, Signal};
use nix::sys::wait::waitpid;
use nix::time::{clock_gettime, ClockId};
use nix::unistd::Pid;
use sframe_unwind_tests::elf::Elf;
use sframe_unwind_tests::module::DROP_IN_SWITCH;
use sframe_unwind_tests::process::task_status;
use sframe_unwind_tests::stock::{programs, with_settings, Perf};
use sframe_unwind_tests::{diag, full, module, run, workload};

const TRACING: &str = "/sys/kernel/tracing";

/// One place at which a program stood.
struct Stop {
    name: String,
    pid: Pid,
    /// A time between the two stacks.
    time: f64,
    code: Vec<Mapping>,
    /// The functions at which a stack begins, though frame pointers lead on.
    roots: Vec<Range<u64>>,
}

struct Mapping {
    range: Range<u64>,
    offset: u64,
    path: String,
}

impl Stop {
    fn mapping(&self, address: u64) -> Option<&Mapping> {
        self.code.iter().find(|it| it.range.contains(&address))
    }

    /// Tells whether an x86-64 address is aligned as a function is, and no call can end there.
    fn is_function_pointer(&self, address: u64) -> bool {
        let before = self.mapping(address).and_then(|mapping| {
            let offset = (address - mapping.range.start + mapping.offset).checked_sub(8)?;
            let (file, mut bytes) = (File::open(&mapping.path).ok()?, [0; 8]);
            file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
        });
        let is_indirect_call = |pair: &[u8]| pair[0] == 0xff && pair[1] & 0x38 == 0x10;
        cfg!(target_arch = "x86_64")
            && address % 16 == 0
            && before.is_some_and(|it| it[3] != 0xe8 && !it.windows(2).any(is_indirect_call))
    }
}

/// Go's frame pointers lead on to a goroutine that was set aside, or to a stack that is not used again.
fn roots_of(program: &str) -> Vec<Range<u64>> {
    let names = [
        "runtime.mcall",
        "runtime.mstart.abi0",
        "runtime.rt0_go.abi0",
    ];
    let elf = Elf::read(program).ok();
    let symbol = |name| elf.as_ref()?.symbol(name).ok();
    names.into_iter().filter_map(symbol).collect()
}

/// Returns the executable mappings of a process, but for the trampolines of probes.
fn code_of(pid: Pid) -> Result<Vec<Mapping>> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
    let mapping = |line: &str| {
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        Some(Mapping {
            range: hex(start)?..hex(end)?,
            offset: hex(fields.nth(1)?)?,
            path: fields.nth(2).unwrap_or_default().into(),
        })
    };
    let is_code = |line: &&str| line.contains("xp ") && !line.ends_with("[uprobes]");
    Ok(maps.lines().filter(is_code).filter_map(mapping).collect())
}

/// Lets a process have 5 ms of a CPU. On a busy host that takes far longer than 5 ms.
fn let_run(pid: Pid) -> Result<()> {
    let used = || anyhow::Ok(Duration::from(ClockId::pid_cpu_clock_id(pid)?.now()?));
    let goal = used()? + Duration::from_millis(5);
    // It may have ended, or be waiting for its tracer.
    let is_stuck =
        || anyhow::Ok(task_status(pid.as_raw() as u32, "State")?.starts_with(['Z', 't']));
    while used()? < goal && !is_stuck()? {
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// Waits until the thread has stopped and left its CPU. The error is `ESRCH` if it has ended.
fn await_stop(pid: Pid) -> nix::Result<()> {
    waitpid(pid, None)?;
    ptrace::getsiginfo(pid).map(drop)
}

/// Stops a thread twice in one place, and lets it go on.
fn stop_twice(name: &str, roots: &[Range<u64>], pid: Pid) -> Result<Stop> {
    ptrace::interrupt(pid)?;
    await_stop(pid)?;
    fs::write(DROP_IN_SWITCH, "N")?;
    let time = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_secs_f64();
    ptrace::interrupt(pid)?;
    ptrace::cont(pid, None)?;
    await_stop(pid)?;
    let (name, code) = (name.to_owned(), code_of(pid)?);
    fs::write(DROP_IN_SWITCH, "Y")?;
    ptrace::cont(pid, None)?;
    Ok(Stop {
        name,
        pid,
        time,
        code,
        roots: roots.to_vec(),
    })
}

/// Stops a program again and again. Only Go's get signals, which they can spare.
fn visit(name: &str, command: &[String], stops: &mut Vec<Stop>) -> Result<()> {
    let roots = roots_of(&command[0]);
    let mut child = Command::new(&command[0]);
    let child = (child
        .args(&command[1..])
        .stdout(Stdio::null())
        .stderr(Stdio::null()))
    .spawn()?;
    let pid = Pid::from_raw(child.id().try_into()?);
    ptrace::seize(pid, ptrace::Options::empty())?;
    for _ in 0..if full() { 400 } else { 30 } {
        let_run(pid)?;
        match stop_twice(name, &roots, pid) {
            Ok(stop) => stops.push(stop),
            // Another of its threads can end it at any time.
            Err(error) if error.downcast_ref() == Some(&Errno::ESRCH) => break,
            Err(error) => return Err(error),
        }
    }
    fs::write(DROP_IN_SWITCH, "Y")?;
    // Both fail once it has been waited for.
    let _ = kill(pid, Signal::SIGKILL);
    while waitpid(pid, None).is_ok() {}
    Ok(())
}

/// Runs `action` with return probes on the functions of a copy of `regress/pie`.
fn under_return_probes(action: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    let elf = Elf::read(&workload("regress/pie"))?;
    elf.save("probed")?;
    let path = fs::canonicalize("probed")?.display().to_string();
    let text = elf.section(".text")?;
    let mut events = String::new();
    for function in ["outer", "middle", "inner"] {
        let offset = elf.symbol(function)?.start - text.address + text.offset as u64;
        events += &format!("r:busy/{function} {path}:{offset:#x}\n");
    }
    fs::write(format!("{TRACING}/uprobe_events"), events)?;
    fs::write(format!("{TRACING}/events/busy/enable"), "1")?;
    let result = action(&path);
    fs::write(format!("{TRACING}/events/busy/enable"), "0")?;
    fs::write(format!("{TRACING}/uprobe_events"), "")?;
    result
}

/// A thread's user stacks, each with its time. perf drops a whole chain, with the kernel's frames, if
/// an address in it is a small negative number that is no marker of a context.
type Stacks = Vec<(f64, Option<Vec<u64>>)>;

/// Reads the stacks as perf reports them, with the guesses that it adds on aarch64.
fn recorded_stacks() -> Result<HashMap<Pid, Stacks>> {
    let script =
        "perf script -i perf.data --max-stack 1024 --no-inline --ns --kallsyms /dev/null -F tid,time,ip";
    let mut stacks = HashMap::<_, Stacks>::new();
    for sample in run(&script.split(' ').collect::<Vec<_>>())?.split("\n\n") {
        let mut words = sample.split_whitespace();
        let Some((tid, time)) = words.next().zip(words.next()) else {
            continue;
        };
        let addresses = words.map(|word| u64::from_str_radix(word, 16));
        let mut addresses = addresses
            .collect::<Result<Vec<_>, _>>()
            .with_context(|| sample.to_owned())?;
        let is_kept = !addresses.is_empty();
        addresses.retain(|address| address >> 56 != 0xff);
        let addresses = is_kept.then_some(addresses);
        let stack = (time.trim_end_matches(':').parse()?, addresses);
        stacks
            .entry(Pid::from_raw(tid.parse()?))
            .or_default()
            .push(stack);
    }
    Ok(stacks)
}

/// On aarch64, a caller that is still in x30 is given as that address less one.
fn exact(address: u64) -> u64 {
    address.next_multiple_of(if cfg!(target_arch = "aarch64") { 4 } else { 1 })
}

/// Returns the callers in the kernel's stack that can be believed. Where the frame pointer is an
/// ordinary register, it may point at one address of code by chance, but not at a chain of them.
fn true_callers(stack: &[u64], stop: &Stop) -> Vec<u64> {
    let is_code = |address: &u64| stop.mapping(*address).is_some();
    // perf adds x30 even if the function has a frame record, and so shows its caller twice.
    let is_twice = matches!(stack, [_, added, caller, ..] if added + 1 == *caller);
    let callers = stack
        .iter()
        .skip(1 + usize::from(is_twice))
        .copied()
        .map(exact);
    let mut callers: Vec<_> = callers.take_while(is_code).collect();
    if callers.len() < 2 {
        return Vec::new();
    }
    // That one address can also follow true callers: in `exit`, glibc has rbp point into `.fini_array`.
    if callers
        .last()
        .is_some_and(|&it| stop.is_function_pointer(it))
    {
        callers.pop();
    }
    callers
}

pub fn drop_in_never_gives_less_than_the_kernel() -> Result<()> {
    let result = with_settings(compare);
    fs::write(DROP_IN_SWITCH, "Y")?;
    result
}

fn compare() -> Result<()> {
    module::reload()?;
    let flags = "-a -k CLOCK_MONOTONIC -c 1 -e sched:sched_switch --filter prev_state==8";
    let perf = Perf::start(&flags.split(' ').collect::<Vec<_>>())?;
    let mut stops = Vec::new();
    for (name, command) in programs() {
        visit(name, &command, &mut stops)?;
    }
    let others =
        "chain-go chain-cgo regress/no_tables regress/mixed regress/leaf regress/tail_call \
                  regress/shared regress/static";
    for name in others.split(' ') {
        visit(name, &[workload(name)], &mut stops)?;
    }
    under_return_probes(|path| visit("return probes", &[path.to_owned()], &mut stops))?;
    perf.stop()?;

    let stacks = recorded_stacks()?;
    let (mut frames, mut lost) = (HashMap::<&str, usize>::new(), Vec::new());
    for stop in &stops {
        let stacks = stacks.get(&stop.pid).context("a thread has no stacks")?;
        let second = stacks.partition_point(|stack| stack.0 < stop.time);
        let Some([(_, ours), (_, theirs)]) = stacks.get(second.wrapping_sub(1)..=second) else {
            bail!("a stop of {} has no stack", stop.name);
        };
        let dropped = || format!("perf has dropped our stack of {}", stop.name);
        let ours = ours.as_ref().with_context(dropped)?;
        // Before its exec is done, a program has no user stack.
        if ours.is_empty() {
            continue;
        }
        // Where the frame pointer is an ordinary register, the kernel's walk may find any number.
        let theirs = theirs.as_deref().unwrap_or(&ours[..1]);
        ensure!(
            ours.first() == theirs.first(),
            "{} has moved from {ours:x?} to {theirs:x?}",
            stop.name
        );
        let is_code = |address: &u64| stop.mapping(*address).is_some();
        ensure!(
            ours[1..].iter().all(is_code),
            "{}: a false frame in {ours:x?}",
            stop.name
        );
        let is_root = |address: &u64| stop.roots.iter().any(|range| range.contains(address));
        // Frame pointers pass over the caller of a function that has no frame yet, even a root.
        if ours
            .get(1)
            .is_some_and(|it| is_root(it) && !theirs.contains(it))
        {
            continue;
        }
        let theirs = theirs.split_inclusive(is_root).next().unwrap_or_default();
        let (callers, mut rest) = (true_callers(theirs, stop), ours.iter().copied().map(exact));
        *frames.entry(&stop.name).or_default() += callers.len();
        if !callers.iter().all(|&caller| rest.any(|it| it == caller)) {
            lost.push(format!(
                "{}: {ours:x?} lacks some of {theirs:x?}",
                stop.name
            ));
        }
    }
    diag!("{} places; the kernel's callers: {frames:?}", stops.len());
    ensure!(
        lost.is_empty(),
        "{} places, such as {}",
        lost.len(),
        lost[0]
    );
    for name in ["chain-go", "chain-cgo", "regress/no_tables"] {
        ensure!(frames.get(name) >= Some(&10), "too few callers in {name}");
    }
    Ok(())
}
