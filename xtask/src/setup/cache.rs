//! The cache that all checkouts share.
//!
//! An entry is a folder named for its inputs. It is filled under a lock and under another name,
//! then renamed, and never changed again: if it exists, it is whole.

use std::env;
use std::fs::{self, File};
use std::hash::Hasher;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{flock, FlockOperation};

pub struct Cache {
    dir: PathBuf,
}

impl Cache {
    pub fn open() -> Result<Cache> {
        let absolute = |name| {
            env::var_os(name)
                .map(PathBuf::from)
                .filter(|p| p.is_absolute())
        };
        let base = absolute("XDG_CACHE_HOME")
            .or_else(|| Some(absolute("HOME")?.join(".cache")))
            .context("no place for the cache: set XDG_CACHE_HOME to an absolute path")?;
        Cache::at(&base.join("sframe-unwind"))
    }

    fn at(dir: &Path) -> Result<Cache> {
        fs::create_dir_all(dir).with_context(|| {
            format!(
                "cannot create {}; set XDG_CACHE_HOME to a writable folder",
                dir.display()
            )
        })?;
        Ok(Cache {
            dir: dir.canonicalize()?,
        })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Where the entry for `inputs` is, or will be.
    pub fn path(&self, name: &str, inputs: &[&str]) -> PathBuf {
        self.dir.join(format!("{name}-{}", digest(inputs)))
    }

    /// Returns the entry for `inputs`; if there is none, `fill` first gets an empty folder.
    pub fn entry(
        &self,
        name: &str,
        inputs: &[&str],
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = self.path(name, inputs);
        if entry.exists() {
            return Ok(entry);
        }
        let key = entry.file_name().unwrap_or_default();
        let _lock = lock(&self.dir.join("locks").join(key), name)?;
        if entry.exists() {
            return Ok(entry);
        }

        // A child of a killed run may still write to that run's folder, so each attempt has its
        // own, and what cannot be removed now does no harm.
        let attempts = self.dir.join("partial").join(key);
        let _ = fs::remove_dir_all(&attempts);
        let attempt = attempts.join(std::process::id().to_string());
        fs::create_dir_all(&attempt)?;
        let result = fill(&attempt).and_then(|()| Ok(fs::rename(&attempt, &entry)?));
        let _ = fs::remove_dir_all(&attempts);
        result.map(|()| entry)
    }
}

/// A short name for `inputs` that is the same with every compiler.
pub fn digest(inputs: &[&str]) -> String {
    let mut hasher = fnv::FnvHasher::default();
    for input in inputs {
        hasher.write(input.as_bytes());
        hasher.write_u8(0);
    }
    format!("{:016x}", hasher.finish())
}

/// Takes a lock that lasts until the file is dropped or the process dies.
pub fn lock(path: &Path, what: &str) -> Result<File> {
    fs::create_dir_all(path.parent().context("a lock needs a folder")?)?;
    let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
    if flock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
        eprintln!("waiting for {what}, which is being built");
        flock(&file, FlockOperation::LockExclusive)?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[test]
    fn parallel_runs_fill_an_entry_once() -> Result<()> {
        let dir = xshell::Shell::new()?.create_temp_dir()?;
        let cache = Cache::at(dir.path())?;
        let fills = AtomicU32::new(0);
        let fill = |dir: &Path| {
            fills.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(std::time::Duration::from_millis(50));
            Ok(fs::write(dir.join("file"), "whole")?)
        };
        let read = |_: &()| Ok(fs::read(cache.entry("name", &["a"], fill)?.join("file"))?);
        assert_eq!(crate::step::in_parallel(&[(); 4], read)?, [b"whole"; 4]);
        assert_eq!(fills.load(Ordering::Relaxed), 1);
        Ok(())
    }

    #[test]
    fn an_interrupted_fill_leaves_nothing_in_the_entry() -> Result<()> {
        let dir = xshell::Shell::new()?.create_temp_dir()?;
        let cache = Cache::at(dir.path())?;
        // A panic skips the clean-up, as a kill would.
        let interrupted = |dir: &Path| {
            fs::write(dir.join("half"), "")?;
            panic!("interrupted")
        };
        assert!(std::panic::catch_unwind(|| cache.entry("name", &[], interrupted)).is_err());
        assert!(!cache.path("name", &[]).exists());

        let entry = cache.entry("name", &[], |_| Ok(()))?;
        assert_eq!(fs::read_dir(entry)?.count(), 0);
        assert_eq!(fs::read_dir(dir.path().join("partial"))?.count(), 0);
        Ok(())
    }
}
