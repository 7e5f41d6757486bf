// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Every sample gets a stack or a reason, whatever its task does, and no task notices.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::{ensure, Result};
use nix::sys::signal::{kill, Signal};
use nix::unistd::Pid;
use serde::Deserialize;
use sframe_unwind::stack::End;
use sframe_unwind_tests::process::{blocked_threads, task_status};
use sframe_unwind_tests::recorder::Recorder;
use sframe_unwind_tests::wait_until;
use sframe_unwind_tests::{cases, diag, full, ktap, module, record, report, run, sframe, workload};
use sframe_unwind_tests::{Background, Frame, Profile};

/// A workload's spin gives about 150 samples.
const MIN_SAMPLES: usize = 30;
const RATE: [&str; 2] = ["-F", "999"];

fn main() -> ExitCode {
    ktap::main(cases![
        threads_and_children_are_followed,
        process_older_than_the_module,
        large_file_is_compiled_in_pieces,
        depth_is_1024_unless_raised,
        samples_in_exec_and_exit_are_accounted_for,
        exec_and_exit_keep_the_stack_that_called_them,
        sleepers_outlast_the_recording_and_the_module,
        module_unloads_after_a_killed_recorder,
        stack_of_blocked_and_running_threads,
    ])
}

fn scenes() -> String {
    workload("regress/scenes")
}

fn threads_and_children_are_followed() -> Result<()> {
    let profile = record(&RATE, &[&scenes(), "family", &scenes()])?.within("spin", MIN_SAMPLES)?;
    profile.all("is complete", |sample| sample.is_complete())?;
    let in_threads = profile.select("in threads", MIN_SAMPLES, |s| s.has("in_thread"))?;
    let threads: BTreeSet<_> = in_threads.samples.iter().map(|s| (s.pid, s.tid)).collect();
    let parent = in_threads.samples[0].pid;
    ensure!(
        threads.len() == 2
            && threads
                .iter()
                .all(|&(pid, tid)| pid == parent && tid != parent),
        "expected two threads of one process, not {threads:?}"
    );
    let in_grandchild = profile.select("in the grandchild", MIN_SAMPLES, |s| s.pid != parent)?;
    in_grandchild.all("has its chain", |s| {
        s.starts_with(&["spin", "in_child", "main"])
    })
}

fn process_older_than_the_module() -> Result<()> {
    let mut process = module::while_unloaded(|| {
        let mut process = Background::spawn(&[&workload("regress/shared"), "wait"])?;
        process.read_line()?;
        Ok(process)
    })?;
    let pid = process.pid();
    let registered = || -> Result<Vec<_>> {
        let objects = module::objects(pid)?.into_iter();
        let ours = objects.filter(|object| object.file.contains("/regress/"));
        Ok(ours.map(|object| object.registered).collect())
    };
    // Twice, as asking must register nothing.
    for _ in 0..2 {
        ensure!(registered()? == [None, None], "its files are known already");
    }

    // The command runs once sampling has begun. It lets the process go, and waits for its end.
    let script =
        format!("echo >/proc/{pid}/fd/0; while [ -e /proc/{pid}/exe ]; do sleep 0.2; done");
    let profile = record(
        &["-F", "999", "-p", &pid.to_string()],
        &["sh", "-c", &script],
    )?;
    ensure!(process.wait()?.success());
    profile
        .within("inner", MIN_SAMPLES)?
        .all("is complete, by SFrame", |sample| {
            sample.is_complete()
                && sample.starts_with(&["inner", "middle", "outer", "main"])
                && sample.user[..4].iter().all(|frame| frame.is_from("sframe"))
        })
}

fn large_file_is_compiled_in_pieces() -> Result<()> {
    /// Two for each function and one for the gap after it.
    const ROWS: u64 = 3 * 65_536;
    // This ends any demand from perf, for which the whole would be built.
    module::reload()?;
    let path = workload("regress/large");
    let mut process = Background::spawn(&[&path])?;
    process.read_line()?;
    let pid = process.pid();
    let rows = || -> Result<u64> {
        let objects = module::objects(pid)?.into_iter();
        Ok(objects.filter(|it| it.file == path).map(|it| it.rows).sum())
    };

    let recorder = Recorder::start("perf.data", "-e cpu-clock -F 999 -a")?;
    process.write_line("")?;
    process.read_line()?;
    let profile = recorder.interrupt()?.profile.within("spin", MIN_SAMPLES)?;
    profile.all("is complete, by .eh_frame", |sample| {
        sample.is_complete()
            && sample.starts_with(&["spin", "far", "main"])
            && sample.user.iter().all(|frame| frame.is_from("eh_frame"))
    })?;
    let in_pieces = rows()?;
    ensure!((1..ROWS / 4).contains(&in_pieces), "{in_pieces} rows");

    // perf cannot try a walk again, so it gets all.
    let perf = "perf record -qNB --no-bpf-event -g -e cpu-clock -F 99 -o /dev/null";
    run(&["sh", "-c", &format!("{perf} {path} </dev/null")])?;
    wait_until("its table is whole", || Ok(rows()? >= ROWS))
}

fn depth_is_1024_unless_raised() -> Result<()> {
    // Beside `descend` there are `spin`, `main` and three frames of start-up code.
    let deep = |frames: usize, flags: &[&str]| {
        let flags = [&["-F", "199"], flags].concat();
        record(&flags, &[&scenes(), "deep", &(frames - 5).to_string()])?.within("spin", 5)
    };
    deep(1024, &[])?.all("is complete in 1024 frames", |s| {
        s.is_complete() && s.user.len() == 1024
    })?;
    deep(1025, &[])?.all("is cut at 1024 frames", |s| {
        s.end == "depth" && s.user.len() == 1024
    })?;
    deep(3000, &["--max-stack", "3000"])?.all("is complete in 3000 frames", |sample| {
        let descents = sample
            .names()
            .iter()
            .filter(|&&name| name == "descend")
            .count();
        sample.is_complete() && descents == 2995
    })
}

/// Checks that the counters of a freshly loaded module agree with its only recording.
fn expect_balance(profile: &Profile) -> Result<()> {
    let status = module::status()?;
    let ends = profile.ends();
    diag!("{ends:?}");
    for name in End::ALL.iter().map(|end| end.name()) {
        let counted = module::number(&status, &format!("/counters/ends/{name}"))?;
        let reported = ends.get(name).copied().unwrap_or(0);
        ensure!(
            counted == reported,
            "{counted} samples are counted as {name}, {reported} reported"
        );
    }
    let taken = module::number(&status, "/counters/samples")?;
    ensure!(
        taken == profile.samples.len() as u64,
        "samples are missing: {status}"
    );
    ensure!(
        module::number(&status, "/pending")? == 0,
        "walks are pending: {status}"
    );
    Ok(())
}

fn samples_in_exec_and_exit_are_accounted_for() -> Result<()> {
    // A task's events end early in its exit, so a lean kernel needs more children to be hit there.
    let mut children = if full() { 400 } else { 40 };
    let profile = loop {
        module::reload()?;
        let count = children.to_string();
        let profile = record(&["-F", "1999"], &[&scenes(), "churn", &count])?;
        expect_balance(&profile)?;
        match profile.select("in exit", 3, |sample| sample.has_kernel("do_exit")) {
            Ok(_) => break profile,
            Err(_) if children < 400 => children *= 4,
            Err(error) => return Err(error),
        }
    };
    profile.all("has a stack, or says that there is none", |sample| {
        sample.user.is_empty() == (sample.end == "no_user_stack")
    })?;

    let first = profile.samples[0].pid;
    // On 6.12, an exit also comes to `sched_mm_cid_before_execve`.
    let in_exec = profile.select("in a child's exec", 3, |s| {
        s.pid != first && s.has_kernel("execve") && !s.has_kernel("do_exit")
    })?;
    in_exec.select("from the old image", 1, |sample| {
        sample.has("replace_image")
    })?;
    in_exec.all(
        "has the old stack, none, or at its very end the new entry point",
        |sample| {
            // `bprm_execve` itself goes on for a few calls after the new image is in place.
            let is_loading = ["load_elf_binary", "begin_new_exec", "copy_strings"]
                .iter()
                .any(|function| sample.has_kernel(function));
            match sample.user.len() {
                0 => true,
                1 => sample.is_complete() && !is_loading,
                _ => sample.is_complete() && sample.starts_with(&["replace_image", "main"]),
            }
        },
    )
}

fn exec_and_exit_keep_the_stack_that_called_them() -> Result<()> {
    for (call, function) in [("execve", "replace_image"), ("exit_group", "leave")] {
        module::reload()?;
        let event = format!("syscalls:sys_enter_{call}");
        let profile = record(&["-e", &event, "-c", "1"], &[&scenes(), "churn", "5"])?;
        expect_balance(&profile)?;
        profile.within(function, 5)?.all("is complete", |sample| {
            sample.is_complete() && sample.starts_with(&[function, "main"])
        })?;
    }
    Ok(())
}

/// A recording in which three threads have gone to sleep, each with a work of the module's queued.
struct Sleepers {
    recorder: Background,
    command: Pid,
    threads: Vec<u32>,
}

impl Sleepers {
    fn start() -> Result<Sleepers> {
        module::reload()?;
        let event = ["-e", "context-switches", "-c", "1"];
        let mut recorder = Background::spawn(
            &[
                &["sframe", "record"],
                &event[..],
                &["--", &scenes(), "sleepers"],
            ]
            .concat(),
        )?;
        let command = Pid::from_raw(recorder.read_line()?.parse()?);
        let threads = blocked_threads(recorder.read_line()?.parse()?, 3, libc::SYS_epoll_pwait)?;
        let deferred = module::number(&module::status()?, "/counters/deferred")?;
        ensure!(deferred >= 3, "only {deferred} walks were deferred");
        Ok(Sleepers {
            recorder,
            command,
            threads,
        })
    }

    /// Any work of the module that is still queued would run now, in text that is gone.
    fn wake_without_the_module(&mut self) -> Result<()> {
        module::while_unloaded(|| {
            self.recorder.write_line("wake up")?;
            ensure!(self.recorder.read_line()? == "undisturbed");
            Ok(())
        })
    }
}

fn sleepers_outlast_the_recording_and_the_module() -> Result<()> {
    let mut sleepers = Sleepers::start()?;
    kill(sleepers.command, Signal::SIGUSR1)?;
    ensure!(sleepers.recorder.wait()?.success(), "the recorder failed");
    let profile = report("perf.data")?;
    expect_balance(&profile)?;
    for &tid in &sleepers.threads {
        let asleep = profile.select("of a sleeper", 1, |s| {
            s.tid == tid && s.has_kernel("epoll_pwait")
        })?;
        asleep.all("has the sleeper's stack", |sample| {
            sample.cookie.is_some() && sample.is_complete() && sample.has("wait_for_input")
        })?;
    }
    sleepers.wake_without_the_module()
}

fn module_unloads_after_a_killed_recorder() -> Result<()> {
    let mut sleepers = Sleepers::start()?;
    ensure!(
        module::unload().is_err(),
        "the module unloaded during a recording"
    );
    sleepers.recorder.signal(Signal::SIGKILL)?;
    sleepers.recorder.wait()?;
    let result = sleepers.wake_without_the_module();
    // The command may have gone with the recorder.
    let _ = kill(sleepers.command, Signal::SIGUSR1);
    result
}

fn stack_of_blocked_and_running_threads() -> Result<()> {
    #[derive(Debug, Deserialize)]
    struct Thread {
        tid: u32,
        end: String,
        user: Vec<Frame>,
    }

    module::reload()?;
    let mut process = Background::spawn(&[&scenes(), "busy-and-asleep"])?;
    let pid = process.pid().to_string();
    let blocked = blocked_threads(process.pid(), 3, libc::SYS_epoll_pwait)?;
    // A thread that is stopped or woken leaves the CPU once more.
    let switches = || -> Result<Vec<_>> {
        blocked
            .iter()
            .map(|&tid| task_status(tid, "voluntary_ctxt_switches"))
            .collect()
    };
    let before = switches()?;

    let mut was_spinning = false;
    for _ in 0..if full() { 50 } else { 4 } {
        let text = sframe(&["stack", "--json", &pid])?;
        ensure!(text.lines().count() == 4, "expected four threads:\n{text}");
        for line in text.lines() {
            let thread: Thread = serde_json::from_str(line)?;
            let names: Vec<_> = thread.user.iter().map(Frame::name).collect();
            let from_wait = names.iter().position(|&name| name == "epoll_pwait");
            let callers = from_wait.map_or(&[][..], |index| &names[index + 1..]);
            let is_right = if thread.tid == process.pid() {
                callers.starts_with(&["wait_for_input", "sleep_in_threads", "main"])
            } else if blocked.contains(&thread.tid) {
                callers.starts_with(&["wait_for_input"])
            } else {
                was_spinning |= names.starts_with(&["spin", "run_for_ever"]);
                true
            };
            ensure!(is_right && thread.end == "complete", "wrong stack: {line}");
        }
    }
    ensure!(
        was_spinning,
        "the running thread was never seen in its loop"
    );
    let text = sframe(&["stack", &pid])?;
    ensure!(
        text.matches("wait_for_input").count() == 3 && text.contains("run_for_ever"),
        "{text}"
    );

    ensure!(switches()? == before, "a sleeping thread ran");
    process.write_line("wake up")?;
    ensure!(process.read_line()? == "undisturbed");
    Ok(())
}
