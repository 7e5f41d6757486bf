//! Runs the commands of a build: quietly if they are quick, with progress if they are not.
//!
//! Everything goes to standard error, since standard output belongs to the guest's command.

use std::io::{self, BufRead, BufReader};

use std::fs::File;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{bail, Context, Result};

const FIRST_REPORT: Duration = Duration::from_secs(2);
const REPORT_INTERVAL: Duration = Duration::from_secs(20);
const LINES_SHOWN_ON_FAILURE: usize = 200;

static VERBOSE: AtomicBool = AtomicBool::new(false);

pub fn set_verbose(verbose: bool) {
    VERBOSE.store(verbose, Ordering::Relaxed);
}

/// Prints `command` as a shell would take it, if `--verbose` was given.
pub fn trace(command: &Command) {
    if !VERBOSE.load(Ordering::Relaxed) {
        return;
    }
    let words: Vec<_> = std::iter::once(command.get_program())
        .chain(command.get_args())
        .map(|word| quote(&word.to_string_lossy()))
        .collect();
    eprintln!("$ {}", words.join(" "));
}

pub fn quote(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_+=/.,:@".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Runs `command` and returns all that it printed, which is shown only if it fails.
pub fn run(label: &str, command: impl Into<Command>) -> Result<String> {
    let (succeeded, lines) = capture(label, command.into())?;
    if !succeeded {
        let skipped = lines.len().saturating_sub(LINES_SHOWN_ON_FAILURE);
        eprintln!("{}", lines[skipped..].join("\n"));
        bail!("{label} failed; its output is above, and --verbose shows the command");
    }
    Ok(lines.join("\n"))
}

/// Like [`run`], for the project's own code, whose warnings are worth seeing.
pub fn compile(label: &str, command: impl Into<Command>) -> Result<()> {
    let output = run(label, command)?;
    if output.to_lowercase().contains("warning:") {
        eprintln!("{output}");
    }
    Ok(())
}

/// Runs `command` and returns whether it succeeded, and the lines of both its outputs.
pub fn capture(label: &str, mut command: Command) -> Result<(bool, Vec<String>)> {
    trace(&command);
    let (output, sink) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
    let mut child = command
        .stdin(Stdio::null())
        .stdout(sink.try_clone()?)
        .stderr(sink)
        .spawn()
        .with_context(|| format!("{label}: cannot start {:?}", command.get_program()))?;
    // The command holds the sink open, and the output would never end.
    drop(command);

    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        BufReader::new(File::from(output))
            .split(b'\n')
            .map_while(io::Result::ok)
            .try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
    });

    let start = Instant::now();
    let mut next_report = FIRST_REPORT;
    let mut lines = Vec::new();
    loop {
        match receiver.recv_timeout(next_report.saturating_sub(start.elapsed())) {
            Ok(line) => lines.push(line),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        if start.elapsed() >= next_report {
            let latest = lines.last().map_or("", |line| line.trim());
            eprintln!("[{:>4} s] {label}  {latest:.60}", start.elapsed().as_secs());
            next_report += REPORT_INTERVAL;
        }
    }
    Ok((child.wait()?.success(), lines))
}

/// Calls `work` for all `items` at once, and returns the results in order.
pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items
            .iter()
            .map(|item| scope.spawn(|| work(item)))
            .collect();
        threads.into_iter().map(finish).collect()
    })
}

/// Does two things at once.
pub fn join<A: Send, B>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        Ok((finish(first)?, second?))
    })
}

fn finish<R>(thread: thread::ScopedJoinHandle<'_, R>) -> R {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The flag that gives `make` every core.
pub fn make_jobs() -> String {
    format!(
        "-j{}",
        thread::available_parallelism().map_or(1, usize::from)
    )
}
