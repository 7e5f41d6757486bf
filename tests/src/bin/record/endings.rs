// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! How recordings end, well and badly, and what the recorder says then.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{ensure, Context, Result};
use nix::sys::signal::Signal;
use sframe_unwind_tests::process::{output, set_stopped, task_status};
use sframe_unwind_tests::stock::read_ours;
use sframe_unwind_tests::{diag, module, run, wait_until, workload, Background};

use crate::support::{
    record, refused, sysctl, temporarily, until_work_is_sampled, words, Recorder,
};

pub fn ending_passes_on_the_exit_status() -> Result<()> {
    for (script, code) in [
        ("echo out", 0),
        ("echo out; exit 42", 42),
        ("echo out; kill -9 $$", 137),
    ] {
        let output = output(&["sframe", "record", "-F", "99", "--", "sh", "-c", script])?;
        ensure!(
            output.status.code() == Some(code),
            "`{script}` gave {}",
            output.status
        );
        ensure!(
            output.stdout == b"out\n",
            "standard output is the command's alone"
        );
    }
    Ok(())
}

pub fn ending_by_signal_leaves_a_whole_file() -> Result<()> {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let recorder = Recorder::start("perf.data", "-e cpu-clock -F 499 -- SUBJECT spin")?;
        recorder.await_growth(30_000)?;
        recorder.signal(signal)?;
        let recording = recorder.finish()?;
        ensure!(
            recording.status.code() == Some(128 + signal as i32),
            "{}",
            recording.status
        );
        recording.check_summary()?;
        let command = recording.profile.within("work", 10)?.samples[0].pid;
        ensure!(
            !fs::exists(format!("/proc/{command}"))?,
            "the command outlived {signal}"
        );
    }
    ensure!(read_ours("report --stdio")?.contains("work"));
    Ok(())
}

pub fn ending_by_duration() -> Result<()> {
    let recorded = until_work_is_sampled(|factor| {
        let (start, duration) = (Instant::now(), Duration::from_millis(1500) * factor);
        let arguments = format!("--duration {}ms -- SUBJECT spin", duration.as_millis());
        let recording = record(&format!("-e cpu-clock -F 499 {arguments}"))?;
        ensure!(start.elapsed() >= duration, "it ended early");
        Ok(recording.profile)
    });
    recorded.map(drop)
}

pub fn ending_by_sigkill_keeps_what_was_written() -> Result<()> {
    let subject = Background::spawn(&words("SUBJECT spin"))?;
    let recorder = Recorder::start(
        "perf.data",
        &format!("-e cpu-clock -F 499 -p {}", subject.pid()),
    )?;
    recorder.await_growth(50_000)?;
    recorder.signal(Signal::SIGKILL)?;
    recorder
        .finish()?
        .profile
        .within("work", 50)?
        .all("is complete", |s| s.is_complete())?;
    wait_until("the module drops the recording", || {
        Ok(module::status()?["recordings"] == 0)
    })
}

pub fn ending_on_a_full_disk_keeps_what_was_written() -> Result<()> {
    fs::create_dir("small")?;
    let _mount = temporarily("mount -t tmpfs -o size=128k none small", "umount small")?;
    // A debug kernel's own work to start the program would fill the disk.
    let arguments = "-e cpu-clock:u -F 499 -- SUBJECT spin";
    let recording = Recorder::start("small/perf.data", arguments)?.finish()?;
    ensure!(
        recording.status.code() == Some(1),
        "the recorder ended with {}",
        recording.status
    );
    ensure!(recording.messages.lines().count() == 1 && recording.messages.contains("No space"));
    recording
        .profile
        .within("work", 50)?
        .all("is complete", |sample| sample.is_complete())
}

pub fn ending_at_the_start_keeps_the_old_file() -> Result<()> {
    fs::write("perf.data", "last")?;
    fs::write("perf.data.old", "last but one")?;
    for (arguments, code, cause) in [
        ("-- absent-program", 127, "absent-program"),
        ("-- ./perf.data", 126, "Permission denied"),
        ("-e cylces -- touch ran", 1, "no such event"),
        ("-e sched:absent -- touch ran", 1, "no such tracepoint"),
        ("-e mem:0x1007/8:w -- touch ran", 1, "cannot sample mem:"),
        ("-p 4194000", 1, "no process 4194000"),
        ("-C 999", 1, "CPU 999"),
        ("-o absent/perf.data -- touch ran", 1, "cannot write"),
        ("-o . -- touch ran", 1, "directory"),
        ("-u absent-user", 1, "no user"),
        ("", 1, "nothing to record"),
    ] {
        refused(&format!("sframe record {arguments}"), code, &[cause])?;
        let kept =
            fs::read("perf.data")? == b"last" && fs::read("perf.data.old")? == b"last but one";
        ensure!(
            kept && fs::read_dir(".")?.count() == 2,
            "`{arguments}` changed the folder"
        );
    }
    run(&words("sframe record -F 99 -- true"))?;
    ensure!(
        fs::read("perf.data.old")? == b"last",
        "the previous recording was not kept"
    );
    run(&words("sframe record -F 99 -o /dev/null -- true"))?;
    ensure!(
        !fs::metadata("/dev/null")?.is_file(),
        "/dev/null was replaced"
    );
    Ok(())
}

pub fn ending_shows_losses() -> Result<()> {
    const CALLS: f64 = 5000.0;
    let arguments = "-a -e syscalls:sys_enter_getppid --buffer-size 128K";
    let recorder = Recorder::start("perf.data", arguments)?;
    set_stopped(recorder.pid(), true)?;
    run(&words(&format!("SUBJECT calls {CALLS}")))?;
    recorder.signal(Signal::SIGCONT)?;
    let recording = recorder.interrupt()?;
    let (kept, lost) = (recording.figure(" sample")?, recording.figure(" lost")?);
    let without_stack = recording.profile.ends().get("lost").copied().unwrap_or(0);
    diag!("{without_stack} samples lost only their stack");
    ensure!(
        lost > 0.0 && kept + lost == CALLS,
        "{kept} kept and {lost} lost of {CALLS}"
    );
    ensure!(recording.messages.contains("--buffer-size"), "no advice");
    let report = read_ours("report --stdio -g none")?;
    ensure!(
        report.contains(&format!("Total Lost Samples: {lost}\n")),
        "perf differs: {report}"
    );
    Ok(())
}

pub fn ending_shows_throttling() -> Result<()> {
    let _adaptive = sysctl("perf_cpu_time_max_percent", "25")?;
    let _limit = sysctl("perf_event_max_sample_rate", "250")?;
    let throttled = record("-e cpu-clock -c 300000 -- SUBJECT spin 500")?;
    ensure!(throttled.figure(" times")? > 0.0 && throttled.messages.contains("throttled"));
    let (_, ran) = throttled
        .messages
        .split_once("ran for ")
        .context("no word of the time")?;
    let ran: f64 = ran.split(' ').next().unwrap_or_default().parse()?;
    ensure!(ran >= 0.45, "0.5 s of work gave {ran}");
    let lowered = record("-e cpu-clock -F 5000 -- SUBJECT spin 500")?;
    ensure!(
        lowered.messages.contains("250 Hz"),
        "the lower rate went unsaid"
    );
    lowered
        .profile
        .all("stands for 4 ms", |sample| sample.weight == 4_000_000)
}

pub fn ending_names_the_file_at_fault() -> Result<()> {
    let bare = workload("record-bare");
    let arguments = format!("-e cpu-clock -F 499 --sources sframe,eh_frame -- {bare} spin 700");
    let recording = record(&arguments)?;
    let advice = *recording.advice().first().context("no advice")?;
    ensure!(advice.contains(&bare) && advice.contains("-Wa,--gsframe"));
    let messages = record("-e cpu-clock -F 499 --max-stack 2 -- SUBJECT spin 300")?.messages;
    ensure!(messages.contains("--max-stack"), "no advice on depth");
    Ok(())
}

pub fn ending_late_takes_no_more_memory() -> Result<()> {
    let mut recorder =
        Recorder::start("perf.data", "-e cpu-clock -F 499 --off-cpu -- SUBJECT deep")?;
    let peak_after = |bytes| -> Result<u64> {
        recorder.await_growth(bytes)?;
        Ok(task_status(recorder.pid(), "VmHWM")?
            .trim_end_matches(" kB")
            .parse()?)
    };
    wait_until("it has read the kernel's symbols", || {
        Ok(fs::read("perf.data")?
            .windows(14)
            .any(|it| it == br#""key":"kernel""#))
    })?;
    let (early, late) = (peak_after(2 << 20)?, peak_after(16 << 20)?);
    diag!("{early} KiB after 2 MiB of samples, {late} KiB after 18 MiB");
    recorder.signal(Signal::SIGTERM)?;
    recorder.wait()?;
    // A round of records that is larger than any before takes more.
    ensure!(late <= early + 4096, "memory grew");
    Ok(())
}
