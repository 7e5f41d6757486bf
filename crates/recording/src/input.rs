//! Opens a recording by `sframe record` or by perf, from a file or a pipe.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{anyhow, ensure, Result};
use rustix::fs::OFlags;

use crate::layout::{MAGIC, PERF_HEADER_SIZE, PERF_MAGIC};
use crate::{Folder, Recording, Source, Stock};

/// What a report can be made from.
pub enum Input {
    Own(Recording),
    Stock(Stock),
    Folder(Folder),
}

impl Input {
    /// `-` stands for standard input. An error is a sentence without its subject, [`Input::name`].
    pub fn open(path: &Path) -> Result<Input> {
        let file = if path.as_os_str() == "-" {
            ensure!(
                !io::stdin().is_terminal(),
                "is a terminal; pipe a recording into it, or name a file"
            );
            spool(io::stdin().lock())?
        } else {
            match open(path)? {
                pipe if pipe.metadata()?.file_type().is_fifo() => {
                    rustix::fs::fcntl_setfl(&pipe, OFlags::empty())?;
                    spool(pipe)?
                }
                file => file,
            }
        };
        Ok(match is_stock(&file) {
            true => Input::Stock(Stock::of_file(file, Input::name(path))?),
            false => Input::Own(Recording::of_file(file, Input::name(path))?),
        })
    }

    /// Returns what a message calls the input at `path`.
    pub fn name(path: &Path) -> String {
        match path.to_string_lossy() {
            name if name == "-" => "standard input".into(),
            name => name.into(),
        }
    }

    /// Returns what is wrong with it, as sentences without their subject.
    pub fn flaws(&self) -> &[String] {
        match self {
            Input::Own(recording) => recording.flaw.as_slice(),
            Input::Stock(stock) => &stock.flaws,
            Input::Folder(_) => &[],
        }
    }

    pub fn source(&mut self) -> &mut dyn Source {
        match self {
            Input::Own(recording) => recording,
            Input::Stock(stock) => stock,
            Input::Folder(folder) => folder,
        }
    }
}

/// Opens a file without waiting for the writer of a pipe.
pub(super) fn open(path: &Path) -> Result<File> {
    let opened = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    opened.map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            anyhow!("does not exist; make it with `sframe record`, or name another with -i")
        }
        ErrorKind::PermissionDenied => {
            anyhow!("may not be read; report as the user who recorded it, or change its owner")
        }
        _ => anyhow!("cannot be opened: {error}"),
    })
}

/// Copies a stream into a file without a name, since a recording is read more than once.
fn spool(mut stream: impl Read) -> Result<File> {
    let copied =
        tempfile::tempfile().and_then(|mut file| io::copy(&mut stream, &mut file).map(|_| file));
    copied.map_err(|error| anyhow!("cannot be copied to a file in $TMPDIR: {error}"))
}

/// Tells whether a file has perf's header, and not our preamble after that.
fn is_stock(file: &File) -> bool {
    let has = |magic: &[u8; 8], at| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, at)
            .ok()
            .map(|()| bytes == *magic)
    };
    has(PERF_MAGIC, 0) == Some(true) && has(MAGIC, PERF_HEADER_SIZE) == Some(false)
}
