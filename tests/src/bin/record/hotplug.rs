// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! CPU 1 comes online during a recording.

use std::fs;

use anyhow::{ensure, Context, Result};
use nix::sys::signal::Signal;
use sframe_unwind_tests::process::{output, set_stopped};
use sframe_unwind_tests::recorder::Recording;
use sframe_unwind_tests::stock::read_ours;
use sframe_unwind_tests::{report, run, skip, wait_until, Background, Profile, Sample};

use crate::support::{settle, temporarily, words, Recorder, SUBJECT};

const GETPPID: &str = "-e syscalls:sys_enter_getppid";
const SWITCH: &str = "/sys/devices/system/cpu/cpu1/online";
const WARNING: &str = "CPU 1 came online";

/// CPU 1, which is online again when this is dropped.
struct Cpu;

impl Cpu {
    fn new() -> Result<Cpu> {
        match fs::read_to_string(SWITCH).is_ok_and(|state| state == "1\n") {
            true => Ok(Cpu),
            false => skip("needs a second CPU that can go offline"),
        }
    }

    fn set(&self, online: bool) -> Result<()> {
        fs::write(SWITCH, if online { "1" } else { "0" }).context("cannot switch CPU 1")
    }

    /// Brings it online, after taking it offline if it is not, and waits for the recorder.
    fn arrive(&self, recorder: u32) -> Result<()> {
        self.set(false)?;
        self.set(true)?;
        settle(recorder)
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        let _ = self.set(true);
    }
}

/// Stops a recorder while it waits for work.
fn freeze(recorder: &Recorder) -> Result<()> {
    let pid = recorder.pid();
    let call = || fs::read_to_string(format!("/proc/{pid}/syscall"));
    // aarch64 forgets the number of a call that a signal has interrupted.
    let stack_pointer = |call: &str| call.split_whitespace().nth_back(1).map(str::to_owned);
    wait_until("it is stopped between two rounds", || {
        recorder.signal(Signal::SIGCONT)?;
        settle(pid)?;
        let waiting = call()?;
        set_stopped(pid, true)?;
        Ok(waiting.starts_with(&format!("{} ", libc::SYS_ppoll))
            && stack_pointer(&call()?) == stack_pointer(&waiting))
    })
}

/// Writes `script`, which runs the subject on CPU 1 once `go` exists, and then creates `done`.
fn script(mode: &str) -> Result<()> {
    let _ = (fs::remove_file("go"), fs::remove_file("done"));
    let subject = &*SUBJECT;
    let text = format!("until [ -e go ]; do sleep 0.1; done; taskset 2 {subject} {mode}; : >done");
    Ok(fs::write("script", text)?)
}

fn run_script() -> Result<()> {
    fs::write("go", "")?;
    wait_until("the script ends", || Ok(fs::exists("done")?))
}

/// Records the subject on CPU 1 after that has come online. The target `--` is a command.
fn record_after_arrival(cpu: &Cpu, event: &str, target: &str, mode: &str) -> Result<Recording> {
    script(mode)?;
    let shell = (target != "--").then(|| Background::spawn(&["sh", "script"]));
    let shell = shell.transpose()?;
    let arguments = match (target, &shell) {
        ("-p", Some(shell)) => format!("{event} -p {}", shell.pid()),
        (_, Some(_)) => format!("{event} {target}"),
        (_, None) => format!("{event} -- sh script"),
    };
    let recorder = Recorder::start("perf.data", &arguments)?;
    cpu.arrive(recorder.pid())?;
    run_script()?;
    match target {
        "-p" | "--" => recorder.succeed(),
        _ => recorder.interrupt(),
    }
}

fn has_seven_calls(profile: &Profile) -> Result<()> {
    let calls = profile.select("in marked", 7, |sample| sample.has("marked"))?;
    ensure!(calls.samples.len() == 7, "found {}", calls.samples.len());
    calls.all("is complete, named and on CPU 1", |sample| {
        sample.is_complete() && sample.comm == "record-subject" && sample.cpu == 1
    })
}

fn each_target(online_at_first: bool) -> Result<()> {
    let cpu = Cpu::new()?;
    for target in ["--", "-p", "-a", "-C 1"] {
        cpu.set(online_at_first)?;
        let recording = record_after_arrival(&cpu, GETPPID, target, "calls 7")?;
        has_seven_calls(&recording.profile).context(target)?;
        // Events that follow a command miss nothing.
        ensure!(recording.messages.contains(WARNING) == (target != "--"));
    }
    Ok(())
}

pub fn hotplug_cpu_that_comes_back() -> Result<()> {
    each_target(true)
}

pub fn hotplug_cpu_that_was_offline_at_the_start() -> Result<()> {
    each_target(false)
}

pub fn hotplug_cpu_that_was_not_present_at_the_start() -> Result<()> {
    let cpu = Cpu::new()?;
    cpu.set(false)?;
    fs::write("present", "0\n")?;
    let _mount = temporarily(
        "mount --bind present /sys/devices/system/cpu/present",
        "umount /sys/devices/system/cpu/present",
    )?;
    has_seven_calls(&record_after_arrival(&cpu, GETPPID, "--", "calls 7")?.profile)
}

pub fn hotplug_off_cpu() -> Result<()> {
    let cpu = Cpu::new()?;
    for target in ["-p", "-a"] {
        let profile = record_after_arrival(&cpu, "--off-cpu", target, "split_blocked 1")?.profile;
        let sleep = |caller| {
            let is_sleep = |it: &_| Sample::has(it, caller) && it.has_kernel("nanosleep");
            let sleeps = profile.select(caller, 1, is_sleep).context(target)?;
            anyhow::Ok(sleeps.samples[0].clone())
        };
        let (first, second) = (sleep("seventy")?, sleep("thirty")?);
        ensure!(
            first.weight > 1_000_000_000 && first.time + first.weight < second.time,
            "{target}: the end of the first sleep went unseen"
        );
    }
    Ok(())
}

pub fn hotplug_probe() -> Result<()> {
    let cpu = Cpu::new()?;
    script("calls 7")?;
    let shell = Background::spawn(&["sh", "script"])?;
    let line = format!("sframe probe -p {} {}:marked", shell.pid(), *SUBJECT);
    let mut probe = Background::spawn(&words(&line))?;
    wait_until("the recording begins", || Ok(fs::exists("perf.data")?))?;
    cpu.arrive(probe.pid())?;
    run_script()?;
    ensure!(probe.wait()?.success());
    has_seven_calls(&report("perf.data")?)
}

pub fn hotplug_process_that_began_unseen_is_named() -> Result<()> {
    let cpu = Cpu::new()?;
    let mut shell = Background::spawn(&["sh"])?;
    let arguments = format!("-e cpu-clock -F 499 -p {}", shell.pid());
    let recorder = Recorder::start("perf.data", &arguments)?;
    freeze(&recorder)?;
    cpu.set(false)?;
    cpu.set(true)?;
    run(&words(&format!("taskset -p 2 {}", shell.pid())))?;
    shell.write_line(&format!("{} service", *SUBJECT))?;
    shell.read_line()?;
    shell.write_line("")?;
    shell.read_line()?;
    recorder.signal(Signal::SIGCONT)?;
    let recording = recorder.interrupt();
    shell.write_line("")?;
    recording?
        .profile
        .select("in new_thread", 10, |sample| sample.has("new_thread"))?
        .all("has the program's name", |it| it.comm == "record-subject")?;
    ensure!(read_ours("script -F ip,sym")?.contains(" new_thread\n"));
    Ok(())
}

pub fn hotplug_visit_that_went_unsampled_is_told_of() -> Result<()> {
    let cpu = Cpu::new()?;
    cpu.set(false)?;
    let recorder = Recorder::start("perf.data", &format!("-a {GETPPID}"))?;
    freeze(&recorder)?;
    cpu.set(true)?;
    run(&words("taskset 2 SUBJECT calls 7"))?;
    cpu.set(false)?;
    recorder.signal(Signal::SIGCONT)?;
    let by_record = recorder.interrupt()?.messages;
    let by_report = String::from_utf8(output(&["sframe", "report"])?.stderr)?;
    for said in [by_record, by_report] {
        let told = said.contains(WARNING) && said.contains("samples are missing");
        ensure!(told, "it said {said:?}");
    }
    Ok(())
}
