// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Commands that must fail, and changes to the guest that undo themselves.

use std::fs;

use anyhow::{ensure, Context, Result};
pub use sframe_unwind_tests::process::SUBJECT;
use sframe_unwind_tests::process::{output, wait_until_blocked};
pub use sframe_unwind_tests::recorder::{record, words, Recorder};
use sframe_unwind_tests::{run, wait_until, Background, Frame, Profile};

/// Runs a command that must exit with `code` after one line of error, which has each of `parts`.
pub fn refused(line: &str, code: i32, parts: &[&str]) -> Result<()> {
    let output = output(&words(line))?;
    let message = String::from_utf8_lossy(&output.stderr);
    let explained = message.lines().count() == 1 && parts.iter().all(|part| message.contains(part));
    ensure!(
        explained && output.status.code() == Some(code),
        "`{line}` ended with {} and said {message:?}; expected {code} and {parts:?}",
        output.status
    );
    Ok(())
}

/// Starts a process that has a busy thread, and two that are blocked by the time this returns.
pub fn service(line: &str) -> Result<Background> {
    let mut service = Background::spawn(&words(line))?;
    ensure!(service.read_line()? == "ready");
    wait_until_blocked(service.pid(), libc::SYS_read)?;
    wait_until("a thread has named itself and sleeps", || {
        let mut threads = fs::read_dir(format!("/proc/{}/task", service.pid()))?.flatten();
        Ok(threads.any(|thread| {
            fs::read_to_string(thread.path().join("stat")).is_ok_and(|it| it.contains("\n) S"))
        }))
    })?;
    Ok(service)
}

/// Has `record` take more and more seconds, until ten samples are in `work`. A busy host lets fewer
/// through in the same time. It takes no names away, though, and never all samples.
pub fn until_work_is_sampled(record: impl Fn(u32) -> Result<Profile>) -> Result<Profile> {
    let mut seconds = 1;
    loop {
        let profile = record(seconds)?;
        match profile.within("work", 10) {
            Err(_) if seconds < 32 => seconds *= 2,
            enough => return enough.map(|_| profile),
        }
        let subject = profile.select("of the subject", 1, |it| it.comm == "record-subject")?;
        subject.all("has names", |sample| {
            // Until its entry point is reached, only the dynamic linker runs.
            let is_own = |it: &Frame| it.file.as_ref().is_none_or(|file| *file == *SUBJECT);
            let is_named = |it: &Frame| is_own(it) && it.symbol.is_some();
            sample.user.iter().any(is_named) || !sample.user.iter().any(is_own)
        })?;
    }
}

/// Waits until a recorder has dealt with whatever woke it.
pub fn settle(recorder: u32) -> Result<()> {
    wait_until_blocked(recorder, libc::SYS_ppoll)
}

/// Runs its function when it is dropped.
pub struct Undo(Box<dyn FnMut()>);

impl Drop for Undo {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs a command, and another when the result is dropped.
pub fn temporarily(change: &str, undo: &str) -> Result<Undo> {
    run(&words(change))?;
    let undo = undo.to_owned();
    Ok(Undo(Box::new(move || drop(run(&words(&undo))))))
}

/// Sets `kernel.NAME` until the result is dropped.
pub fn sysctl(name: &str, value: &str) -> Result<Undo> {
    let path = format!("/proc/sys/kernel/{name}");
    let old = fs::read(&path)?;
    fs::write(&path, value).with_context(|| format!("cannot set {path}"))?;
    Ok(Undo(Box::new(move || drop(fs::write(&path, &old)))))
}

/// Tells whether stock perf is refused with `CAP_PERFMON`, as on Debian's kernels at level 3.
pub fn has_debians_level() -> Result<bool> {
    let perf = output(&words("AS_USER perfmon perf stat -e cs true"))?;
    Ok(!perf.status.success())
}

/// Sums the weights of the samples that have a frame in `function`.
pub fn weight(profile: &Profile, function: &str) -> f64 {
    let samples = profile.samples.iter().filter(|sample| sample.has(function));
    samples.map(|sample| sample.weight as f64).sum()
}

/// Returns launchers under which the command finds no module, each with what it must then say.
/// Root would get an installed one loaded.
pub fn without_the_module() -> &'static [(&'static str, &'static str)] {
    match sframe_unwind_tests::module::guest_file() {
        Some(_) => &[("", "not installed"), ("AS_USER perfmon", "not installed")],
        None => &[("AS_USER perfmon", "modprobe")],
    }
}
