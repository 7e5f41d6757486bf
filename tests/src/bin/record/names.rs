// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Names and stacks that must outlast their files, and the recorder itself.

use std::fs;

use anyhow::{ensure, Result};
use nix::sys::signal::Signal;
use sframe_unwind_tests::process::set_stopped;
use sframe_unwind_tests::stock::read_ours;
use sframe_unwind_tests::{run, wait_until, workload};

use crate::support::{service, temporarily, weight, words, Recorder, SUBJECT};

/// The recorder is stopped, as if a busy machine did not get to run it.
pub fn names_of_programs_that_are_deleted_unseen() -> Result<()> {
    fs::create_dir("build")?;
    let mount = temporarily("mount -t tmpfs none build", "umount -l build")?;
    let recorder = Recorder::start("perf.data", "-a -e syscalls:sys_enter_getppid")?;
    set_stopped(recorder.pid(), true)?;
    for number in 0..20 {
        let path = format!("build/test-{number}");
        let has_build_id = number % 2 == 0;
        fs::copy(
            workload(if has_build_id {
                "record-subject"
            } else {
                "record-bare"
            }),
            &path,
        )?;
        run(&[&path, "calls", "2"])?;
        fs::remove_file(path)?;
    }
    recorder.signal(Signal::SIGCONT)?;
    wait_until("nothing holds the files", || {
        Ok(run(&["umount", "build"]).is_ok())
    })?;
    drop(mount);
    let recording = recorder.interrupt()?;
    let ours = (recording.profile).select("ours", 40, |it| it.comm.starts_with("test-"))?;
    ours.all("has its names", |sample| sample.has("marked"))?;
    ensure!(!recording.messages.contains("nameless"));
    Ok(())
}

/// The module holds more than an ordinary user may read.
pub fn names_of_files_out_of_reach_are_counted_as_missing() -> Result<()> {
    std::os::unix::fs::chown(".", Some(1000), None)?;
    let _upstream = crate::support::sysctl("perf_event_paranoid", "2")?;
    run(&words("mkdir -m 700 private"))?;
    fs::copy(&*SUBJECT, "private/secret")?;
    let script = format!(
        "{} perfmon sframe record -a -e cpu-clock -F 199 --",
        words("AS_USER")[0]
    );
    let script = format!(
        "{script} sh -c ': >begun; until [ -e over ]; do sleep 0.2; done' 2>&1 &
         until [ -e begun ]; do sleep 0.1; done; private/secret spin 300; : >over; wait"
    );
    let messages = run(&["sh", "-c", &script])?;
    let is_told = |line: &str| line.contains("private/secret") && line.contains("not readable");
    ensure!(messages.lines().any(is_told), "{messages}");
    let profile = sframe_unwind_tests::report("perf.data")?;
    profile.select("of the program", 10, |it| it.comm == "secret")?;
    let bytes = fs::read("perf.data")?;
    ensure!(!holds(&bytes, "\"spin\""), "its names are in the file");
    Ok(())
}

fn holds(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|it| it == text.as_bytes())
}

pub fn names_and_sleepers_outlast_a_killed_recorder() -> Result<()> {
    fs::copy(&*SUBJECT, "service")?;
    let recorder = Recorder::start("perf.data", "-a --off-cpu")?;
    let service = service("./service service")?;
    wait_until("the sleepers' names are in the file", || {
        let bytes = fs::read("perf.data")?;
        Ok(holds(&bytes, "\"never_wakes\"") && holds(&bytes, "sys_read\""))
    })?;
    recorder.signal(Signal::SIGKILL)?;
    drop(service);
    fs::remove_file("service")?;
    let profile = recorder.finish()?.profile;
    let sleeper = profile.select("in never_wakes", 1, |sample| sample.has("never_wakes"))?;
    sleeper.all("is complete", |sample| sample.is_complete())?;
    ensure!(
        weight(&sleeper, "never_wakes") >= 0.25e9,
        "its time is missing"
    );
    let script = read_ours("script -F comm,ip,sym")?;
    ensure!(script.contains("schedule"), "perf reads nothing: {script}");
    Ok(())
}
