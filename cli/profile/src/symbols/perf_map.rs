//! `/tmp/perf-PID.map`, in which a JIT compiler lists `START SIZE NAME` for the code it has made.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use super::open;
use super::table::Table;

const MAX_SIZE: u64 = 1 << 30;

/// Where a process keeps its map, whether or not it has written one yet.
pub(super) struct PerfMap {
    /// The process's `/tmp`, if it is not ours. It stays readable when the container is gone.
    folder: Option<File>,
    /// The number by which the process knows itself.
    pid: u32,
}

impl PerfMap {
    /// Returns the map of a process that shares our namespaces.
    pub fn ours(pid: u32) -> PerfMap {
        PerfMap { folder: None, pid }
    }

    /// Returns the map of a live process, unless it is the same as [`PerfMap::ours`].
    pub fn foreign(pid: u32) -> Option<PerfMap> {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let pids = status
            .lines()
            .find_map(|line| line.strip_prefix("NSpid:"))?;
        let own_pid = pids.split_whitespace().next_back()?.parse().ok()?;
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let path = format!("/proc/{pid}/root/tmp");
        let folder = File::options()
            .read(true)
            .custom_flags(flags)
            .open(path)
            .ok()?;
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        let shared =
            folder.metadata().map(identity).ok() == fs::metadata("/tmp").map(identity).ok();
        (own_pid != pid || !shared).then(|| PerfMap {
            folder: (!shared).then_some(folder),
            pid: own_pid,
        })
    }

    pub fn symbols(&self) -> Option<Table> {
        let folder = match &self.folder {
            Some(folder) => format!("/proc/self/fd/{}", folder.as_raw_fd()),
            None => "/tmp".into(),
        };
        let path = PathBuf::from(format!("{folder}/perf-{}.map", self.pid));
        // Anyone can write to /tmp, and a link there must not lead us to someone else's file.
        let listed = fs::symlink_metadata(&path)
            .ok()
            .filter(fs::Metadata::is_file)?;
        let file = open::regular(&path).ok()??;
        let opened = file.metadata().ok()?;
        ((listed.dev(), listed.ino()) == (opened.dev(), opened.ino()))
            .then(|| parse(BufReader::new(file.take(MAX_SIZE))))
    }
}

fn parse(map: impl BufRead) -> Table {
    let mut functions = BTreeMap::<u64, (u64, Vec<u8>)>::new();
    for line in map.split(b'\n').map_while(Result::ok) {
        let mut fields = line.trim_ascii().splitn(3, |&byte| byte == b' ');
        let mut number = || {
            let digits = std::str::from_utf8(fields.next()?).ok()?;
            u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok()
        };
        let (Some(start), Some(size @ 1..), Some(name)) = (number(), number(), fields.next())
        else {
            continue;
        };
        // Code that was compiled later has taken the place of what it overlaps.
        let end = start.saturating_add(size);
        while let Some((&old, _)) = functions
            .range(..end)
            .next_back()
            .filter(|(_, old)| old.0 > start)
        {
            functions.remove(&old);
        }
        functions.insert(start, (end, name.to_vec()));
    }
    let mut table = Table::default();
    for (start, (end, name)) in functions {
        table.push(start..end, &name, false);
    }
    table
}

#[cfg(test)]
mod tests {
    #[test]
    fn later_lines_win_and_bad_ones_are_skipped() {
        let map = b"1000 20 old\nnonsense\n0x2000 0x10 JS:*f a.js:1\r\nff0 20 new\n3000";
        let mut table = super::parse(&map[..]);
        for (address, name) in [
            (0x1008, Some("new")),
            (0x1018, None),
            (0x200f, Some("JS:*f a.js:1")),
        ] {
            assert_eq!(
                table.find(address).map(|(_, name)| name),
                name.map(str::as_bytes)
            );
        }
    }
}
