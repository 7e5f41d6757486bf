// SPDX-License-Identifier: GPL-2.0-only

//! Recorders that run in the background, and changes to the guest that undo themselves.

use std::fs::{self, File};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{ensure, Context, Result};
use nix::sys::signal::{kill, Signal};
use nix::unistd::Pid;
use sframe_unwind_tests::process::{output, wait_until_blocked};
use sframe_unwind_tests::{diag, report, run, wait_until, Background, Profile};

pub const SUBJECT: &str = "/tests/workloads/record-subject";

/// Splits a command line at its spaces, and puts the workload's path for `SUBJECT`.
pub fn words(line: &str) -> Vec<&str> {
    line.split_whitespace()
        .map(|word| if word == "SUBJECT" { SUBJECT } else { word })
        .collect()
}

/// A running `sframe record`. Dropping it kills it.
pub struct Recorder {
    child: Child,
    file: String,
}

/// What a recorder left.
pub struct Recording {
    pub status: ExitStatus,
    pub messages: String,
    pub profile: Profile,
}

/// Records to the end, which must be a success.
pub fn record(arguments: &str) -> Result<Recording> {
    Recorder::start("perf.data", arguments)?.succeed()
}

impl Recorder {
    /// Returns once the recording has begun, which the file's appearance shows.
    pub fn start(file: &str, arguments: &str) -> Result<Recorder> {
        let _ = fs::remove_file(file);
        let child = Command::new("sframe")
            .args(["record", "-o", file])
            .args(words(arguments))
            .stdin(Stdio::null())
            .stderr(File::create(log_of(file))?)
            .spawn()?;
        let mut recorder = Recorder {
            child,
            file: file.to_owned(),
        };
        wait_until("the recording begins", || {
            let ended = recorder.child.try_wait()?.is_some();
            let begun = fs::exists(file)?;
            ensure!(
                begun || !ended,
                "no recording: {}",
                fs::read_to_string(log_of(file))?
            );
            Ok(begun)
        })?;
        Ok(recorder)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid().try_into()?), signal)?)
    }

    /// Waits until the file has grown by so many bytes.
    pub fn await_growth(&self, bytes: u64) -> Result<()> {
        let goal = fs::metadata(&self.file)?.len() + bytes;
        wait_until("the file grows", || {
            Ok(fs::metadata(&self.file)?.len() >= goal)
        })
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_until("the recorder exits", || {
            Ok(self.child.try_wait()?.is_some())
        })?;
        Ok(self.child.wait()?)
    }

    /// Waits for its end, and reads what it wrote.
    pub fn finish(mut self) -> Result<Recording> {
        let status = self.wait()?;
        let messages = fs::read_to_string(log_of(&self.file))?;
        diag!("{messages}");
        Ok(Recording {
            status,
            messages,
            profile: report(&self.file)?,
        })
    }

    /// The same for a recorder that must succeed, with a summary that is true of the file.
    pub fn succeed(self) -> Result<Recording> {
        let recording = self.finish()?;
        ensure!(
            recording.status.success(),
            "the recorder ended with {}",
            recording.status
        );
        recording.check_summary()?;
        Ok(recording)
    }

    /// The same after Ctrl-C.
    pub fn interrupt(self) -> Result<Recording> {
        self.signal(Signal::SIGINT)?;
        self.succeed()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn log_of(file: &str) -> String {
    format!("{}.log", file.replace('/', "-"))
}

impl Recording {
    /// Returns the number that the messages have before `unit`.
    pub fn figure(&self, unit: &str) -> Result<f64> {
        let before = self
            .messages
            .split_once(unit)
            .and_then(|(text, _)| text.rsplit(' ').next());
        before
            .and_then(|number| number.parse().ok())
            .with_context(|| format!("no number before {unit:?} in {:?}", self.messages))
    }

    pub fn check_summary(&self) -> Result<()> {
        let samples = &self.profile.samples;
        ensure!(
            self.figure(" sample")? == samples.len() as f64,
            "the file has {}",
            samples.len()
        );
        let with_stack = samples
            .iter()
            .filter(|sample| sample.end != "no_user_stack")
            .count();
        let complete = samples.iter().filter(|sample| sample.is_complete()).count();
        if with_stack != 0 {
            let share = 100.0 * complete as f64 / with_stack as f64;
            let shown = self.figure("% complete")?;
            ensure!(
                (share - shown).abs() < 0.11,
                "in the file, {share}% are complete"
            );
        }
        Ok(())
    }
}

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

/// Runs its function when it is dropped.
pub struct Undo(Box<dyn FnMut()>);

impl Drop for Undo {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs a command, and another when the result is dropped.
pub fn temporarily(change: &str, undo: &'static str) -> Result<Undo> {
    run(&words(change))?;
    Ok(Undo(Box::new(move || drop(run(&words(undo))))))
}

/// Sets `kernel.NAME` until the result is dropped.
pub fn sysctl(name: &str, value: &str) -> Result<Undo> {
    let path = format!("/proc/sys/kernel/{name}");
    let old = fs::read(&path)?;
    fs::write(&path, value).with_context(|| format!("cannot set {path}"))?;
    Ok(Undo(Box::new(move || drop(fs::write(&path, &old)))))
}

/// Sums the weights of the samples that have a frame in `function`.
pub fn weight(profile: &Profile, function: &str) -> f64 {
    let samples = profile.samples.iter().filter(|sample| sample.has(function));
    samples.map(|sample| sample.weight as f64).sum()
}
