//! Runs the job's command, with its input and output connected to the host.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::process::{Child, Command, Stdio};
use std::thread;

use anyhow::{Context, Result};
use rustix::pty::{ioctl_tiocgptpeer, openpt, unlockpt, OpenptFlags};
use rustix::termios::{tcsetwinsize, Winsize};
use sframe_unwind_init::protocol::Message;
use sframe_unwind_init::{job, relay};

/// A running command, the way to its input, and its standard output and error.
type Started = (Child, OwnedFd, Vec<OwnedFd>);

/// Returns the command's exit status.
pub fn run(host: &mut File) -> Result<u8> {
    let words = fs::read(job::COMMAND)?;
    let words = words.strip_suffix(&[0]).context("the job has no command")?;
    let words: Vec<_> = words
        .split(|&byte| byte == 0)
        .map(OsStr::from_bytes)
        .collect();

    // In a session of its own, the command can signal its process group and spare init.
    let mut command = Command::new("busybox");
    command.arg("setsid").current_dir(job::OUT);
    let (mut child, input, outputs) = match fs::read_to_string(job::TERMINAL) {
        Ok(size) => start_on_terminal(command.arg("-c").args(words), &size)?,
        Err(_) => start_on_pipes(command.args(words))?,
    };

    let port = host.try_clone()?;
    thread::spawn(move || forward_input(port, input.into()));
    let send = |index, data: &[u8]| match index {
        0 => Message::Stdout(data.to_vec()).send(host),
        _ => Message::Stderr(data.to_vec()).send(host),
    };
    Ok(relay::until_exit(&mut child, outputs, send)?)
}

fn start_on_pipes(command: &mut Command) -> Result<Started> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let pipes = (|| {
        Some((
            child.stdin.take()?,
            child.stdout.take()?,
            child.stderr.take()?,
        ))
    })();
    let (stdin, stdout, stderr) = pipes.context("the command has no pipes")?;
    Ok((child, stdin.into(), vec![stdout.into(), stderr.into()]))
}

fn start_on_terminal(command: &mut Command, size: &str) -> Result<Started> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    let (rows, columns) = size
        .split_once(' ')
        .context("the job's terminal has no size")?;
    let (ws_row, ws_col) = (rows.parse()?, columns.parse()?);
    tcsetwinsize(
        &master,
        Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )?;

    let terminal = || ioctl_tiocgptpeer(&master, flags);
    let child = command
        .env("TERM", "xterm")
        .stdin(terminal()?)
        .stdout(terminal()?)
        .stderr(terminal()?)
        .spawn()?;
    Ok((child, master.try_clone()?, vec![master]))
}

fn forward_input(mut host: File, mut input: File) -> io::Result<()> {
    loop {
        match Message::receive(&mut host)? {
            Message::Stdin(data) if !data.is_empty() => input.write_all(&data)?,
            _ => return Ok(()),
        }
    }
}
