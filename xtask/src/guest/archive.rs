//! Writes the cpio archives that the kernel unpacks as its initramfs.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{bail, Context, Result};

const DIRECTORY: u32 = 0o040_000;
const REGULAR: u32 = 0o100_000;

/// An archive in which all belongs to root. A later file replaces an earlier one of its name.
pub struct Archive {
    output: BufWriter<File>,
    dirs: HashSet<PathBuf>,
}

impl Archive {
    pub fn new(output: File) -> Archive {
        Archive {
            output: BufWriter::new(output),
            dirs: HashSet::from(["/".into()]),
        }
    }

    /// Adds the host's file or folder `source` as `target`. Links below `source` stay links.
    pub fn add(&mut self, source: &Path, target: &Path) -> Result<()> {
        let source = source
            .canonicalize()
            .with_context(|| format!("cannot read {}", source.display()))?;
        self.add_tree(&source, target)
    }

    fn add_tree(&mut self, source: &Path, target: &Path) -> Result<()> {
        let children = self
            .add_one(source, target)
            .with_context(|| format!("cannot copy {} to the guest", source.display()))?;
        for name in children {
            self.add_tree(&source.join(&name), &target.join(&name))?;
        }
        Ok(())
    }

    /// Adds `source` alone, and returns the names within it.
    fn add_one(&mut self, source: &Path, target: &Path) -> Result<Vec<PathBuf>> {
        let metadata = fs::symlink_metadata(source)?;
        let (mode, mtime) = (metadata.mode(), metadata.mtime().try_into().unwrap_or(0));
        let mut children = Vec::new();
        if metadata.is_dir() {
            if self.dirs.insert(target.to_owned()) {
                self.entry(target, mode, mtime, 0, io::empty())?;
            }
            for child in fs::read_dir(source)? {
                children.push(child?.file_name().into());
            }
            children.sort();
        } else if metadata.is_symlink() {
            let link = fs::read_link(source)?;
            let link = link.as_os_str().as_bytes();
            self.entry(target, mode, mtime, link.len() as u64, link)?;
        } else if metadata.is_file() {
            self.entry(target, mode, mtime, metadata.len(), File::open(source)?)?;
        } else {
            bail!("it is not a file, a folder or a link");
        }
        Ok(children)
    }

    pub fn add_bytes(&mut self, target: &Path, permissions: u32, bytes: &[u8]) -> Result<()> {
        self.entry(target, REGULAR | permissions, 0, bytes.len() as u64, bytes)
    }

    fn entry(
        &mut self,
        path: &Path,
        mode: u32,
        mtime: u32,
        size: u64,
        data: impl Read,
    ) -> Result<()> {
        // The kernel silently drops a file whose folder does not exist yet.
        if let Some(parent) = path.parent().filter(|parent| !self.dirs.contains(*parent)) {
            self.dirs.insert(parent.to_owned());
            self.entry(parent, DIRECTORY | 0o755, 0, 0, io::empty())?;
        }
        let name = path
            .strip_prefix("/")?
            .to_str()
            .context("its name is not UTF-8")?;
        let header = cpio::NewcBuilder::new(name).mode(mode).mtime(mtime);
        let size32 = size
            .try_into()
            .context("an initramfs holds no file of 4 GiB or more")?;
        let mut writer = header.write(&mut self.output, size32);
        if io::copy(&mut data.take(size), &mut writer)? != size {
            bail!("it shrank while it was read");
        }
        writer.finish()?;
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        Ok(cpio::newc::trailer(self.output)?.flush()?)
    }
}
