//! A folder of profiles that stays within bounds. It touches no file but the agent's own.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{bail, Context, Result};
use rustix::fs::{flock, FlockOperation};
use sframe_unwind_pprof::FileName;

/// A file counts in the blocks that it takes on most file systems.
const BLOCK: u64 = 4096;
/// A file has this name until it is whole.
const PARTIAL: &str = ".partial";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    Bytes(u64),
    Age(Duration),
}

pub struct Store {
    pub folder: PathBuf,
    bounds: Vec<Bound>,
    /// The blocks of each.
    files: BTreeMap<FileName, u32>,
    bytes: u64,
    _lock: File,
}

impl Store {
    /// Profiles tell what every user runs, so only their owner may read them.
    pub fn open(folder: &Path, bounds: &[Bound]) -> Result<Store> {
        let cannot = || format!("cannot write to {}", folder.display());
        (DirBuilder::new().recursive(true).mode(0o700).create(folder)).with_context(cannot)?;
        let lock = File::open(folder).with_context(cannot)?;
        if flock(&lock, FlockOperation::NonBlockingLockExclusive)
            == Err(rustix::io::Errno::WOULDBLOCK)
        {
            bail!("another agent writes to {}", folder.display());
        }
        let mut store = Store {
            folder: folder.into(),
            bounds: bounds.into(),
            files: BTreeMap::new(),
            bytes: 0,
            _lock: lock,
        };
        (store
            .create_partial()
            .and_then(|_| fs::remove_file(folder.join(PARTIAL))))
        .with_context(cannot)?;
        for name in FileName::list(folder).with_context(cannot)? {
            store.enter(
                name,
                fs::metadata(store.path(name)).map_or(0, |it| it.len()),
            );
        }
        Ok(store)
    }

    pub fn path(&self, name: FileName) -> PathBuf {
        self.folder.join(name.to_string())
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Lists its files, the oldest first.
    pub fn names(&self) -> impl Iterator<Item = FileName> + Clone + '_ {
        self.files.keys().copied()
    }

    /// It follows no link that somebody has left there.
    fn create_partial(&self) -> io::Result<File> {
        let path = self.folder.join(PARTIAL);
        let _ = fs::remove_file(&path);
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)
    }

    fn enter(&mut self, name: FileName, bytes: u64) {
        let blocks = bytes.div_ceil(BLOCK).try_into().unwrap_or(u32::MAX);
        self.files.insert(name, blocks);
        self.bytes += u64::from(blocks) * BLOCK;
    }

    pub fn add(&mut self, mut name: FileName, bytes: &[u8]) -> io::Result<()> {
        // The clock may have been set back.
        while self.files.contains_key(&name) {
            name.time += 1;
        }
        let partial = self.folder.join(PARTIAL);
        let written = (self.create_partial()?.write_all(bytes))
            .and_then(|()| fs::rename(&partial, self.path(name)));
        match written {
            Ok(()) => self.enter(name, bytes.len() as u64),
            Err(_) => drop(fs::remove_file(partial)),
        }
        written
    }

    /// Returns the oldest file that is beyond the bounds at `now`, in milliseconds since 1970.
    /// The newest stays, and so does `spared`.
    pub fn excess(&self, now: i64, spared: Option<FileName>) -> Option<FileName> {
        let mut older = self.names().take(self.files.len().checked_sub(1)?);
        let oldest = older.find(|&name| Some(name) != spared)?;
        let is_broken = |bound: &Bound| match *bound {
            Bound::Bytes(most) => self.bytes > most,
            Bound::Age(age) => i128::from(now - oldest.time) > age.as_millis() as i128,
        };
        self.bounds.iter().any(is_broken).then_some(oldest)
    }

    pub fn remove(&mut self, name: FileName) {
        // Somebody else may have.
        let _ = fs::remove_file(self.path(name));
        self.bytes -= u64::from(self.files.remove(&name).unwrap_or(0)) * BLOCK;
    }
}
