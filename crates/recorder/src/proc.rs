//! What `/proc` says of running processes.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use anyhow::{anyhow, ensure, Result};
use procfs_core::process::StatFlags;
use sframe_unwind_common::task;

/// Fails unless the numbers in `/proc` are the ones that our system calls use.
pub fn check_namespace() -> Result<()> {
    let ours = vec![std::process::id() as i32];
    ensure!(
        task::status("self").and_then(|status| status.nspid) == Some(ours),
        "/proc is not that of this PID namespace; mount one, as `unshare --mount-proc` does"
    );
    Ok(())
}

/// Returns the sysctl `kernel.perf_event_paranoid`.
pub fn paranoid_level() -> Option<i32> {
    let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid");
    level.ok()?.trim().parse().ok()
}

/// Returns the process that has this process or thread ID.
pub fn process_of(id: i32) -> Result<i32> {
    check_namespace()?;
    task::status(id)
        .map(|status| status.tgid)
        .ok_or_else(|| anyhow!("there is no process {id}; find its number with ps or pidof"))
}

fn numbered_entries(folder: impl AsRef<Path>) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn processes() -> Vec<i32> {
    numbered_entries("/proc")
}

/// Lists a process's threads. There are none once it is gone.
pub fn threads(pid: i32) -> Vec<i32> {
    numbered_entries(format!("/proc/{pid}/task"))
}

/// What `stat` says of a thread.
pub struct Thread {
    tid: i32,
    /// `R`, `S`, `D`, `Z` and so on.
    state: char,
    pub parent: i32,
    /// The CPU that it last ran on.
    pub cpu: u16,
    /// It is a thread of the kernel's.
    pub is_kernels: bool,
}

impl Thread {
    pub fn read(tid: i32) -> Option<Thread> {
        let stat = task::stat(tid)?;
        Some(Thread {
            tid,
            state: stat.state,
            parent: stat.ppid,
            cpu: stat.processor? as u16,
            is_kernels: stat.flags & StatFlags::PF_KTHREAD.bits() != 0,
        })
    }

    /// Returns its name, which may hold any byte.
    pub fn name(&self) -> Option<Vec<u8>> {
        let mut name = fs::read(format!("/proc/{}/comm", self.tid)).ok()?;
        name.pop().map(|_newline| name)
    }

    /// Tells whether it has a CPU, or waits only for one.
    pub fn is_running(&self) -> bool {
        self.state == 'R'
    }

    pub fn has_exited(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }
}

/// Returns the text of a process's `maps`, and the thread that showed it.
///
/// The main thread shows nothing once it has exited. Neither does a kernel thread.
pub fn maps(pid: i32) -> io::Result<(i32, Vec<u8>)> {
    for tid in threads(pid) {
        match fs::read(format!("/proc/{pid}/task/{tid}/maps")) {
            Ok(text) if !text.is_empty() => return Ok((tid, text)),
            Err(error) if !is_gone(&error) => return Err(error),
            _ => {}
        }
    }
    Ok((pid, Vec::new()))
}

/// Tells whether a call failed because its task, or the mapping, no longer exists.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT))
}

/// Tells whether this process is shown the kernel's addresses, which naming its frames takes.
pub fn sees_kernel_addresses() -> bool {
    let lines = File::open("/proc/kallsyms").map(|file| BufReader::new(file).lines());
    let mut lines = lines.into_iter().flatten().map_while(Result::ok);
    let function = lines.find(|line| line.contains(" T ") || line.contains(" t "));
    function.is_some_and(|line| !line.starts_with("0000000000000000"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_look_like_fields() {
        let name = c"a) R 1 (\n\xff";
        rustix::thread::set_name(name).unwrap();
        let thread = Thread::read(rustix::thread::gettid().as_raw_nonzero().get()).unwrap();
        assert_eq!(thread.name().unwrap(), name.to_bytes());
        assert_eq!(thread.parent as u32, std::os::unix::process::parent_id());
        assert!(thread.is_running());
    }
}
