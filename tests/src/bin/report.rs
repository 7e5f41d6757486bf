// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Real recordings: their names, and what stock perf makes of them.

use std::collections::BTreeMap;
use std::fs;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{ensure, Context, Result};
use serde_json::json;
use sframe_unwind_tests::process::{output, wait_until_blocked};
use sframe_unwind_tests::stock::on_our_recording;
use sframe_unwind_tests::{
    cases, ktap, record, report, run, sframe, workload, Background, Frame, Profile,
};

fn main() -> ExitCode {
    ktap::main(cases![
        perf_shows_the_same_stacks,
        perf_opens_tracepoints_and_off_cpu,
        names_need_no_files,
        replaced_and_deleted_binaries,
        memfd,
        container_that_has_gone,
        perf_map,
        perf_map_that_changes,
        bpf_programs_that_have_gone,
        text_that_was_moved_before,
        terminals_and_pipes,
    ])
}

const RATE: &[&str] = &["-F", "499"];

/// By thread and time, the addresses of a sample.
type Stacks = BTreeMap<(u32, u64), Vec<u64>>;

fn our_stacks(profile: &Profile) -> Stacks {
    let stacks = profile.samples.iter().map(|sample| {
        let frames = sample.kernel.iter().chain(&sample.user);
        (
            (sample.tid, sample.time),
            frames.map(|frame| frame.ip).collect(),
        )
    });
    stacks.collect()
}

/// Returns the stacks that `perf script` prints.
fn perfs_stacks() -> Result<Stacks> {
    let script = perf("script -F tid,time,ip --ns --max-stack 1024 --no-inline")?;
    let mut stacks = Stacks::new();
    for sample in script
        .split("\n\n")
        .filter(|sample| !sample.trim().is_empty())
    {
        let mut words = sample.split_whitespace();
        let tid = words.next().context("no thread")?.parse()?;
        let time = words
            .next()
            .context("no time")?
            .replace(['.', ':'], "")
            .parse()?;
        let addresses = words.map(|word| u64::from_str_radix(word, 16));
        stacks.insert(
            (tid, time),
            addresses
                .collect::<Result<_, _>>()
                .context(sample.to_owned())?,
        );
    }
    Ok(stacks)
}

/// Runs perf, which must not complain.
fn perf(arguments: &str) -> Result<String> {
    let result = output(&on_our_recording(arguments)?)?;
    let complaint = String::from_utf8_lossy(&result.stderr);
    ensure!(
        result.status.success() && complaint.is_empty(),
        "perf {arguments}: {complaint}"
    );
    Ok(String::from_utf8(result.stdout)?)
}

fn ensure_same_as_perf(profile: &Profile) -> Result<()> {
    let (ours, perfs) = (our_stacks(profile), perfs_stacks()?);
    ensure!(
        ours.len() == perfs.len(),
        "we have {} samples, perf {}",
        ours.len(),
        perfs.len()
    );
    for (sample, stack) in &ours {
        let other = perfs.get(sample);
        ensure!(
            other == Some(stack),
            "{sample:?}: we have {stack:x?}, perf {other:x?}"
        );
    }
    Ok(())
}

fn perf_shows_the_same_stacks() -> Result<()> {
    let profile = record(RATE, &[&workload("report-phases")])?;
    profile.select("deferred", 10, |sample| {
        sample.cookie.is_some() && sample.has("main")
    })?;
    ensure_same_as_perf(&profile)?;

    // `perf report` must count as many samples under each of the program's functions.
    let folded = perf("report --stdio --no-children --no-inline -s comm -g folded,0,caller,count")?;
    for function in [
        "main",
        "phases::compute<int>",
        "phases::in_kernel",
        "phases::in_vdso",
    ] {
        let ours = profile
            .select(function, 10, |sample| sample.has(function))?
            .samples
            .len();
        let lines = folded.lines().filter_map(|line| line.split_once(' '));
        let with_function =
            lines.filter(|(_, stack)| stack.split(';').any(|name| bare(name) == function));
        let perfs = with_function
            .map(|(count, _)| count.parse::<usize>())
            .sum::<Result<usize, _>>()?;
        ensure!(ours == perfs, "{function}: we count {ours}, perf {perfs}");
    }
    // Whatever the kernel inlines or calls last, one of its functions with this ending stays.
    ensure!(folded.contains("sys_read;"), "perf names no kernel frame");
    Ok(())
}

/// Returns a C++ function's name without the types that perf shows around it.
fn bare(name: &str) -> &str {
    let name = name.trim_start_matches("void ");
    name.split_once('(').map_or(name, |(name, _)| name)
}

fn perf_opens_tracepoints_and_off_cpu() -> Result<()> {
    let event = "syscalls:sys_enter_clock_nanosleep";
    let profile = record(&["-e", event, "--off-cpu"], &[&workload("report-phases")])?;
    profile.select("asleep", 2, |sample| sample.has("phases::asleep"))?;
    ensure_same_as_perf(&profile)?;
    let events = perf("evlist")?;
    ensure!(
        events.lines().any(|name| name == event),
        "perf lists {events}"
    );
    Ok(())
}

/// The program is gone, and the report can see neither the kernel's symbols nor its own vDSO.
fn names_need_no_files() -> Result<()> {
    fs::copy(workload("report-phases"), "phases")?;
    record(RATE, &["./phases"])?;
    let inlined = sframe(&["report", "--format", "folded", "--inline"])?;
    ensure!(
        inlined.contains(";main;phases::compute<int>;inlined "),
        "{inlined}"
    );

    fs::remove_file("phases")?;
    let hidden = "mount -t tmpfs none /proc && sframe report --format folded";
    let folded = run(&["unshare", "-m", "sh", "-c", hidden])?;
    for (caller, callee) in [
        ("main", "phases::compute<int>"),
        ("phases::in_kernel", "sys_read"),
        (
            "phases::in_vdso",
            if cfg!(target_arch = "x86_64") {
                "clock_getres;clock_getres"
            } else {
                "__kernel_clock_getres"
            },
        ),
    ] {
        let mut below = folded.lines().filter_map(|line| line.split_once(caller));
        ensure!(
            below.any(|(_, rest)| rest.contains(callee)),
            "no {callee} under {caller}:\n{folded}"
        );
    }
    Ok(())
}

fn replaced_and_deleted_binaries() -> Result<()> {
    for kind in ["report-", "report-bare-"] {
        let program = workload(kind);
        // `cat` keeps the inode, and the file's time then tells the two programs apart.
        let script = format!(
            "cp {program}first app; ./app & echo $! >first; wait
             cat {program}second >app; ./app & echo $! >second; wait; rm app"
        );
        let profile = record(RATE, &["sh", "-c", &script])?;
        for name in ["first", "second"] {
            let pid: u32 = fs::read_to_string(name)?.trim().parse()?;
            profile
                .within(name, 10)?
                .all("is of its own process", |sample| sample.pid == pid)?;
        }
    }
    Ok(())
}

fn memfd() -> Result<()> {
    for program in ["report-first", "report-bare-first"] {
        let profile = record(
            RATE,
            &[&workload("report-launch"), "memfd", &workload(program)],
        )?;
        profile
            .within("first", 10)?
            .all("is in the memfd, under main", |sample| {
                sample.starts_with(&["first", "main"])
                    && sample.user[0].file.as_deref() == Some("/memfd:program")
            })?;
    }
    Ok(())
}

fn container_that_has_gone() -> Result<()> {
    let command = [
        &workload("report-launch"),
        "container",
        &workload("report-first"),
        "jitted",
    ];
    let profile = record(RATE, &command)?;
    profile
        .within("first", 10)?
        .all("is under main", |sample| {
            sample.starts_with(&["first", "main"])
        })?;
    profile.within("jitted", 10).map(drop)
}

fn perf_map() -> Result<()> {
    let name = "JS:*hot <script>; a.js:1";
    let profile = record(RATE, &[&workload("report-first"), name])?;
    let pid = profile.within(name, 10)?.samples[0].pid;
    fs::remove_file(format!("/tmp/perf-{pid}.map"))?;
    report("perf.data")?.within(name, 10).map(drop)
}

/// The thread has the name of the generated code that it runs, which is always at one address.
fn perf_map_that_changes() -> Result<()> {
    for mode in ["reuse", "exec", "memfd"] {
        let profile = record(RATE, &[&workload("report-changing"), mode])?;
        for name in ["first", "second"] {
            let samples = profile.select(&format!("in {name} ({mode})"), 10, |sample| {
                let is_generated = |frame: &Frame| frame.ip >> 12 == 0x50000;
                sample.comm == name && sample.user.first().is_some_and(is_generated)
            })?;
            samples.all("has its own name, or may have just lost it", |sample| {
                let rivals = sample.user[0].rest.get("candidates");
                // A line that the recorder finds right after an exec may be from before it.
                let is_in_doubt = match mode {
                    "exec" => sample.user[0].symbol.is_none(),
                    _ => rivals == Some(&json!(["first", "second"])),
                };
                sample.user[0].name() == name || (name == "first" && is_in_doubt)
            })?;
            // Only the time just before the next line is in doubt.
            let named = samples.within(name, 1)?;
            let last_named = named.samples.iter().map(|it| it.time).max();
            samples.all("has its name unless all later ones lack it", |sample| {
                sample.user[0].name() == name || Some(sample.time) > last_named
            })?;
        }
    }
    Ok(())
}

/// The thread has the name of the program that it runs.
fn bpf_programs_that_have_gone() -> Result<()> {
    let profile = record(RATE, &[&workload("report-changing"), "bpf"])?;
    for name in ["first", "second"] {
        let samples = profile.select(&format!("in {name}"), 5, |sample| {
            let file = sample.kernel.first().and_then(|it| it.file.as_deref());
            sample.comm == name && file == Some("[bpf]")
        })?;
        samples.all("has the program's name", |sample| {
            let symbol = sample.kernel[0].name();
            symbol.starts_with("bpf_prog_") && symbol.ends_with(name)
        })?;
    }
    ensure!(
        perf("script -F ip,sym --no-inline")?.contains("_second"),
        "perf names no BPF program"
    );
    Ok(())
}

/// `/proc/PID/maps` no longer has the program's file at that address.
fn text_that_was_moved_before() -> Result<()> {
    let mut program = Background::spawn(&[&workload("report-changing"), "moved"])?;
    program.read_line()?;
    wait_until_blocked(program.pid(), libc::SYS_read)?;
    let pid = program.pid().to_string();
    record(&["--off-cpu", "-p", &pid], &["true"])?.all("is in waits", |it| it.has("waits"))?;
    let stack = sframe(&["stack", &pid])?;
    ensure!(stack.contains(" waits+0x"), "{stack}");
    Ok(())
}

fn terminals_and_pipes() -> Result<()> {
    // With `:u`, a busy host cannot make the report warn that the timer fell behind.
    record(
        &[RATE, &["-e", "cpu-clock:u"]].concat(),
        &[&workload("report-first")],
    )?;
    let launch = workload("report-launch");
    let at_terminal = |setting| {
        run(&[
            &launch,
            "terminal",
            "env",
            "TERM=xterm",
            setting,
            "sframe",
            "report",
        ])
    };
    ensure!(
        at_terminal("NO_COLOR=")?.contains("\x1b[1m"),
        "no colour at a terminal"
    );
    ensure!(
        !at_terminal("NO_COLOR=1")?.contains("\x1b[1m"),
        "colour in spite of NO_COLOR"
    );
    ensure!(!sframe(&["report"])?.contains('\x1b'), "colour in a pipe");

    for format in ["text", "folded", "json", "svg", "pprof", "firefox"] {
        let (reader, writer) = nix::unistd::pipe()?;
        drop(reader);
        let mut command = Command::new("sframe");
        let result = command
            .args(["report", "--format", format])
            .stdout(Stdio::from(writer))
            .output()?;
        ensure!(
            result.status.success() && result.stderr.is_empty(),
            "{format}, closed pipe: {result:?}"
        );
    }
    let full = output(&["sframe", "report", "-o", "/dev/full"])?;
    let message = String::from_utf8_lossy(&full.stderr);
    ensure!(
        !full.status.success() && message.contains("cannot write /dev/full"),
        "{message}"
    );
    Ok(())
}
