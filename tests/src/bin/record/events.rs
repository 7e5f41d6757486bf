// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Each kind of event, on a program whose answer is known.

use std::fs;
use std::time::Instant;

use anyhow::{ensure, Context, Result};
use nix::sys::signal::Signal;
use sframe_unwind_tests::process::set_stopped;
use sframe_unwind_tests::stock::read_ours;
use sframe_unwind_tests::{diag, run, wait_until, Profile};

use crate::support::{record, refused, service, sysctl, weight, words, Recorder, SUBJECT};

fn check_split(profile: &Profile) -> Result<()> {
    let (seventy, thirty) = (weight(profile, "seventy"), weight(profile, "thirty"));
    let share = 100.0 * seventy / (seventy + thirty);
    diag!("the split is {share:.1} to {:.1}", 100.0 - share);
    ensure!(
        (share - 70.0).abs() <= 3.0,
        "that is more than 3 points off"
    );
    Ok(())
}

pub fn event_cpu_split_is_70_30() -> Result<()> {
    let recording = record("-e cpu-clock -F 1499 -- SUBJECT split_cpu 4000")?;
    ensure!(
        recording.advice().is_empty(),
        "a good recording needs no advice"
    );
    check_split(&recording.profile)
}

pub fn event_blocked_split_is_70_30() -> Result<()> {
    let start = Instant::now();
    let profile = record("--off-cpu -- SUBJECT split_blocked 2")?.profile;
    let seconds = weight(&profile, "rest") / 1e9;
    ensure!(
        (3.6..start.elapsed().as_secs_f64()).contains(&seconds),
        "4 s of sleep gave {seconds}"
    );
    let periods = read_ours("script -F period")?;
    let perfs: u64 = periods.split_whitespace().flat_map(str::parse::<u64>).sum();
    let ours: u64 = profile.samples.iter().map(|sample| sample.weight).sum();
    ensure!(perfs == ours, "perf counts {perfs} ns, and we {ours}");
    check_split(&profile)
}

pub fn event_off_cpu_has_threads_that_never_wake() -> Result<()> {
    let service = service("SUBJECT service")?;
    for target in [&format!("-p {}", service.pid()), "-a"] {
        let start = Instant::now();
        let profile = record(&format!("--off-cpu --duration 1 {target}"))?.profile;
        let sleeper = profile.select("in never_wakes", 1, |sample| sample.has("never_wakes"))?;
        sleeper.all("is complete", |s| s.is_complete() && s.has_kernel("sys_"))?;
        ensure!(
            sleeper.samples.len() == 1,
            "{target}: it was counted more than once"
        );
        let seconds = weight(&sleeper, "never_wakes") / 1e9;
        ensure!(
            (1.0..start.elapsed().as_secs_f64()).contains(&seconds),
            "{target}: {seconds} s"
        );
    }
    Ok(())
}

pub fn event_off_cpu_beside_another() -> Result<()> {
    let mut service = service("SUBJECT service")?;
    let arguments = format!("-e cpu-clock -F 499 --off-cpu -p {}", service.pid());
    let recorder = Recorder::start("perf.data", &arguments)?;
    service.write_line("")?;
    service.read_line()?;
    let profile = recorder.interrupt()?.profile;
    profile.select("on the CPU", 10, |sample| {
        sample.has("new_thread") && sample.kernel.is_empty()
    })?;
    ensure!(
        weight(&profile, "never_wakes") >= 0.8e9,
        "the sleeper's time is missing"
    );
    Ok(())
}

pub fn event_default_suits_the_machine() -> Result<()> {
    let recording = record("-F 499 -- SUBJECT spin 500")?;
    recording
        .profile
        .within("work", 10)?
        .all("is complete", |sample| sample.is_complete())?;
    let has_pmu = run(&words("perf stat -e cycles -x, -o /dev/stdout true"))
        .is_ok_and(|counts| counts.contains("cycles") && !counts.contains("<not"));
    let (events, expected) = (
        read_ours("evlist")?,
        if has_pmu { "cycles" } else { "cpu-clock" },
    );
    ensure!(
        events.lines().any(|event| event == expected),
        "expected {expected} in {events}"
    );
    if !has_pmu {
        refused(
            "sframe record -e cycles -- true",
            1,
            &["cycles", "-e cpu-clock"],
        )?;
    }
    Ok(())
}

/// Records 60 calls of `marked`.
fn count_calls(event: &str, expected: usize) -> Result<Profile> {
    let profile = record(&format!("-e {event} -- SUBJECT calls 60"))?.profile;
    ensure!(
        profile.samples.len() == expected,
        "{event} gave {}",
        profile.samples.len()
    );
    profile.all("is complete and under the calls", |sample| {
        sample.is_complete()
            && sample
                .names()
                .windows(3)
                .any(|w| w == ["marked", "calls", "main"])
    })?;
    Ok(profile)
}

pub fn event_tracepoint_counts_exactly() -> Result<()> {
    count_calls("syscalls:sys_enter_getppid -c 10", 6)?;
    count_calls("syscalls:sys_enter_getppid,syscalls:sys_exit_getppid", 120)?;
    let script = read_ours("script -F ip,sym")?;
    ensure!(
        script.matches(" marked\n").count() == 120,
        "perf script differs: {script}"
    );
    Ok(())
}

/// Each hit of this one counts the nanoseconds that its task has run.
pub fn event_tracepoint_with_a_count_is_weighed() -> Result<()> {
    let start = Instant::now();
    let profile = record("-e sched:sched_stat_runtime -- SUBJECT spin 500")?.profile;
    let seconds = weight(&profile, "spin") / 1e9;
    ensure!(
        (0.4..start.elapsed().as_secs_f64()).contains(&seconds),
        "0.5 s of work gave {seconds}"
    );
    Ok(())
}

pub fn event_breakpoints_count_exactly() -> Result<()> {
    let addresses = run(&words("SUBJECT addresses"))?;
    let (function, variable) = addresses.trim().split_once(' ').context("no addresses")?;
    let hits = count_calls(&format!("mem:{function}:x"), 60)?;
    hits.all("is at the entry", |sample| {
        format!("{:#x}", sample.user[0].ip) == function
    })?;
    let watchpoint = format!("mem:{variable}/4:w:u");
    if cfg!(target_arch = "aarch64") {
        let command = format!("sframe record -e {watchpoint} -- true");
        return refused(&command, 1, &["only :x"]);
    }
    count_calls(&watchpoint, 60).map(drop)
}

pub fn event_modifiers_choose_the_mode() -> Result<()> {
    let profile = |mode| {
        record(&format!(
            "-e cpu-clock:{mode} -F 999 -- SUBJECT both_modes 700"
        ))
    };
    let user = profile("u")?.profile;
    user.within("work", 10)?;
    user.all("is in user mode", |sample| sample.kernel.is_empty())?;
    let kernel = profile("k")?.profile;
    kernel.select("reading", 10, |sample| {
        sample.has_kernel("read") && sample.has("both_modes")
    })?;
    kernel.all("is in the kernel", |sample| !sample.kernel.is_empty())
}

pub fn event_max_stack_cuts_and_extends() -> Result<()> {
    let profile = |flag| {
        record(&format!("-e cpu-clock -F 99 {flag} -- SUBJECT deep 500"))?
            .profile
            .within("work", 3)
    };
    profile("")?.all("is cut at 1,024", |s| {
        s.end == "depth" && s.user.len() == 1024
    })?;
    profile("--max-stack 2000")?.all("has 1,500 levels", |sample| {
        sample.is_complete() && sample.names().iter().filter(|&&it| it == "descend").count() == 1500
    })
}

pub fn event_stock_perf_names_kernel_and_user_frames() -> Result<()> {
    let service = service("SUBJECT service")?;
    record(&format!("--off-cpu --duration 0.1 -p {}", service.pid()))?;
    // perf looks for the kernel in this file first, and must see that it is another build.
    fs::copy(&*SUBJECT, "vmlinux")?;
    let script = read_ours("script -F comm,ip,sym")?;
    for name in ["record-subject", "sys_", " never_wakes\n", " service\n"] {
        ensure!(script.contains(name), "no {name:?} in {script}");
    }
    Ok(())
}

pub fn event_stock_perf_learns_the_builds_of_kernel_and_modules() -> Result<()> {
    let maps = |script: String| -> Result<Vec<String>> {
        let ids = ["[kernel.kallsyms]_", "sframe_unwind"].map(|name| {
            let mut lines = script.lines().filter(|line| line.contains("MMAP2 -1/"));
            let (_, rest) = lines.find(|line| line.contains(name))?.split_once('<')?;
            Some(rest.split_once('>')?.0.to_owned()).filter(|id| !id.is_empty())
        });
        Option::from_iter(ids).with_context(|| format!("a build ID is missing:\n{script}"))
    };
    record("-- true")?;
    run(&words(
        "perf record -NB --no-bpf-event --buildid-mmap -e cpu-clock -o stock.data true",
    ))?;
    let ours = maps(read_ours("script --show-mmap-events")?)?;
    let perfs = maps(run(&words("perf script --show-mmap-events -i stock.data"))?)?;
    ensure!(ours == perfs, "we have {ours:?}, perf {perfs:?}");
    Ok(())
}

pub fn event_rate_is_lowered_to_the_modules_limit() -> Result<()> {
    let _adaptive = sysctl("perf_cpu_time_max_percent", "25")?;
    let _rate = sysctl("perf_event_max_sample_rate", "200000")?;
    record("-e alignment-faults -F max -- true")?;
    let messages = record("-e alignment-faults -F 150000 -- true")?.messages;
    ensure!(messages.contains("at 100000 Hz"), "{messages}");
    Ok(())
}

/// The drop-in goes by the users of the kernel's buffers for call chains. While there is one, the
/// kernel refuses to set their size.
pub fn event_of_the_recorder_is_no_demand_on_the_drop_in() -> Result<()> {
    const DEPTH: &str = "/proc/sys/kernel/perf_event_max_stack";
    let is_in_demand = || anyhow::Ok(fs::write(DEPTH, fs::read(DEPTH)?).is_err());
    let script = format!("! cat {DEPTH} >{DEPTH}");
    run(&[
        "perf",
        "record",
        "-gNB",
        "--no-bpf-event",
        "-e",
        "cpu-clock",
        "sh",
        "-c",
        &script,
    ])
    .context("perf's demand does not show")?;
    wait_until("nobody takes call chains", || Ok(!is_in_demand()?))?;

    let subject = service("SUBJECT service")?;
    // A command that is interrupted before it has slept once leaves no sample.
    fs::write("script", "sleep 0.1; : >slept; exec sleep 1000")?;
    for target in ["-a", "-- sh script", &format!("-p {}", subject.pid())] {
        let arguments = format!("-e cpu-clock -F 99 --off-cpu {target}");
        let recorder = Recorder::start("perf.data", &arguments)?;
        // On a quiet machine, none of the service's threads would leave its CPU.
        set_stopped(subject.pid(), true)?;
        run(&["sleep", "0.1"])?;
        subject.signal(Signal::SIGCONT)?;
        wait_until("the command has slept", || {
            Ok(!target.ends_with("script") || fs::exists("slept")?)
        })?;
        ensure!(!is_in_demand()?, "`record {target}` takes call chains");
        recorder.signal(Signal::SIGINT)?;
        recorder.finish()?;
        let frames = read_ours("script -F comm,ip,sym")?;
        ensure!(
            frames.contains("schedule"),
            "`record {target}` has no kernel frames"
        );
    }
    Ok(())
}
