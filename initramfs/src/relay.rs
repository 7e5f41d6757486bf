//! Passes on what a child prints.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;

use rustix::event::{poll, PollFd, PollFlags};
use rustix::io::{ioctl_fionbio, read, retry_on_intr, Errno};
use rustix::process::{pidfd_open, Pid, PidfdFlags};

use crate::protocol::MAX_DATA;

/// More reads than it takes to empty the largest pipe.
const FINAL_READS: usize = 64;

/// Gives `sink` all that arrives on `outputs`, with the index of its source, until `child` exits.
/// Returns the exit status as a shell would.
///
/// This does not wait for the outputs to close, which a forgotten background process would prevent.
pub fn until_exit(
    child: &mut Child,
    outputs: Vec<OwnedFd>,
    mut sink: impl FnMut(usize, &[u8]) -> io::Result<()>,
) -> io::Result<u8> {
    let exit = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let mut open: Vec<_> = outputs.into_iter().enumerate().collect();
    let mut buffer = vec![0; MAX_DATA];
    loop {
        let watched = open.iter().map(|(_, output)| output).chain([&exit]);
        let mut fds: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        retry_on_intr(|| poll(&mut fds, None))?;
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready[open.len()] {
            break;
        }
        for position in (0..open.len()).rev().filter(|&position| ready[position]) {
            let (index, output) = &open[position];
            match retry_on_intr(|| read(output, &mut buffer[..])) {
                // A terminal says `EIO` where a pipe says end of file.
                Ok(0) | Err(Errno::IO) => drop(open.remove(position)),
                length => sink(*index, &buffer[..length?])?,
            }
        }
    }

    for (index, output) in &open {
        ioctl_fionbio(output, true)?;
        for _ in 0..FINAL_READS {
            match read(output, &mut buffer[..]) {
                Ok(0) | Err(_) => break,
                Ok(length) => sink(*index, &buffer[..length])?,
            }
        }
    }
    let status = child.wait()?;
    Ok(status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
}
