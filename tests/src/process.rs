// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Running the `sframe` command and the workloads.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, ExitStatus, Output, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{ensure, Context, Result};
use nix::sys::signal::{kill, Signal};
use nix::unistd::Pid;

use crate::module;

/// Long enough for anything that a test waits for on a stock kernel, under emulation on a busy host.
const PATIENCE: Duration = Duration::from_secs(120);

/// Returns the path of a file that `tests/Makefile` built.
pub fn workload(name: &str) -> String {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let program = env::current_exe().expect("this program has a path");
        let mut places = program.ancestors().map(|dir| dir.join("workloads"));
        let found = places.find(|place| place.is_dir());
        found.expect("a folder `workloads` is beside this program or above it")
    });
    FOLDER.join(name).display().to_string()
}

/// The workload of most tests of the recorder.
pub static SUBJECT: LazyLock<String> = LazyLock::new(|| workload("record-subject"));

/// `AS_USER none|perfmon CMD...` runs a command as user 1000, with that capability.
pub static AS_USER: LazyLock<String> = LazyLock::new(|| workload("record-as-user"));

fn command(words: &[&str]) -> Result<Command> {
    let (program, arguments) = words.split_first().context("empty command")?;
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}

/// Runs a command to its end, whatever its exit status.
pub fn output(words: &[&str]) -> Result<Output> {
    command(words)?
        .output()
        .with_context(|| format!("cannot run `{}`", words.join(" ")))
}

/// Runs a command that must succeed, and returns its standard output.
pub fn run(words: &[&str]) -> Result<String> {
    let output = output(words)?;
    ensure!(
        output.status.success(),
        "`{}` failed ({}):\n{}",
        words.join(" "),
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Runs `sframe`, which must succeed, and returns its standard output.
pub fn sframe(arguments: &[&str]) -> Result<String> {
    run(&[&["sframe"], arguments].concat())
}

/// Waits for `condition`, and fails with `what` if it takes very long.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    let patience = PATIENCE * if module::is_debug_kernel() { 5 } else { 1 };
    while !condition()? {
        ensure!(start.elapsed() < patience, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// Stops a process or lets it go on, and waits until it has done so.
pub fn set_stopped(pid: u32, is_stopped: bool) -> Result<()> {
    let signal = match is_stopped {
        true => Signal::SIGSTOP,
        false => Signal::SIGCONT,
    };
    kill(Pid::from_raw(pid.try_into()?), signal)?;
    wait_until(&format!("{pid} has taken {signal}"), || {
        Ok(task_status(pid, "State")?.starts_with('T') == is_stopped)
    })
}

/// Returns the value of `key` in a thread's `/proc/TID/status`.
pub fn task_status(tid: u32, key: &str) -> Result<String> {
    let status = fs::read_to_string(format!("/proc/{tid}/status"))?;
    status
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))
        .map(|value| value.trim().to_owned())
        .with_context(|| format!("thread {tid} has no {key}"))
}

/// Waits until `count` threads of a process sleep in the system call with this number, and
/// returns them.
pub fn blocked_threads(pid: u32, count: usize, system_call: libc::c_long) -> Result<Vec<u32>> {
    let mut blocked = Vec::new();
    wait_until(&format!("{count} threads of {pid} sleep"), || {
        blocked.clear();
        for entry in fs::read_dir(format!("/proc/{pid}/task"))? {
            let tid = entry?.file_name().to_string_lossy().parse()?;
            if is_blocked(tid, system_call)? {
                blocked.push(tid);
            }
        }
        Ok(blocked.len() == count)
    })?;
    Ok(blocked)
}

fn is_blocked(tid: u32, system_call: libc::c_long) -> Result<bool> {
    // A thread whose wake-up is on its way to another CPU still shows its system call.
    let is_woken = task_status(tid, "State")?.starts_with('R');
    let now = fs::read_to_string(format!("/proc/{tid}/syscall"))?;
    Ok(!is_woken && now.starts_with(&format!("{system_call} ")))
}

/// Waits until a thread sleeps in the system call with this number.
pub fn wait_until_blocked(tid: u32, system_call: libc::c_long) -> Result<()> {
    wait_until(&format!("{tid} is in system call {system_call}"), || {
        is_blocked(tid, system_call)
    })
}

/// A running command with pipes for its input and output. Dropping it kills the command.
pub struct Background {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Background {
    /// Starts a command.
    pub fn spawn(words: &[&str]) -> Result<Background> {
        let mut child = command(words)?
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot run `{}`", words.join(" ")))?;
        let stdout = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Background { child, stdout })
    }

    /// Returns its process ID.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits for its next line of output, and returns that without the line's end.
    pub fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        let length = self.stdout.read_line(&mut line)?;
        ensure!(length > 0, "process {} closed its output", self.pid());
        Ok(line.trim_end().to_owned())
    }

    /// Sends it a line of input.
    pub fn write_line(&mut self, line: &str) -> Result<()> {
        let stdin = self.child.stdin.as_mut().context("the input is closed")?;
        Ok(stdin.write_all(format!("{line}\n").as_bytes())?)
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid().try_into()?), signal)?)
    }

    /// Waits for it to exit. Its input stays open, for the sake of its children.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_until(&format!("process {} exits", self.pid()), || {
            Ok(self.child.try_wait()?.is_some())
        })?;
        self.child.try_wait()?.context("no exit status")
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Both fail only if the process is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
