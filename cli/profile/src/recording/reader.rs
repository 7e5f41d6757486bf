//! Opens a recording, and says what is wrong with a file that is none.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{anyhow, bail, ensure, Result};
use serde::de::DeserializeOwned;
use zerocopy::FromBytes;

use super::layout::{self, Description, Trailer};

/// A recording that is open for reading.
pub(crate) struct Recording {
    pub(super) file: File,
    pub description: Description,
    /// Where the records are.
    pub(super) data: Range<u64>,
    /// `None` if the recorder did not get to finish the file.
    pub trailer: Option<Trailer>,
}

impl Recording {
    /// Opens the file. An error is a sentence without its subject, the file's name.
    pub fn open(path: &Path) -> Result<Recording> {
        let opened = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path);
        let file = opened.map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                anyhow!("does not exist; make it with `sframe record`, or name another with -i")
            }
            ErrorKind::PermissionDenied => {
                anyhow!("may not be read; report as the user who recorded it, or change its owner")
            }
            _ => anyhow!("cannot be opened: {error}"),
        })?;
        let metadata = file.metadata()?;
        ensure!(
            metadata.is_file(),
            "is not a regular file; name a recording with -i"
        );
        let size = metadata.len();
        ensure!(size > 0, "is empty; record again with `sframe record`");

        let head = read(&file, size, 0, size.min(layout::DESCRIPTION_AT))?;
        ensure!(
            head.iter().zip(layout::PERF_MAGIC).all(|(a, b)| a == b),
            "is not a recording; name a file from `sframe record` with -i"
        );
        let word = |at: u64| {
            let rest = head.get(at as usize..).unwrap_or_default();
            u64::read_from_prefix(rest)
                .map(|(word, _)| word)
                .map_err(|_| truncated(size))
        };
        ensure!(
            word(layout::PERF_HEADER_SIZE)?.to_le_bytes() == *layout::MAGIC,
            "was written by perf, not by `sframe record`; read it with `perf report`"
        );
        let numbers = word(layout::PERF_HEADER_SIZE + 8)?;
        let (version, description_size) = (numbers as u32, numbers >> 32);
        ensure!(
            version <= layout::VERSION,
            "has format version {version}, and this sframe reads up to version {}; \
             use a newer sframe",
            layout::VERSION
        );

        let trailer_at = word(layout::TRAILER_SECTION_AT)?;
        let trailer_size = word(layout::TRAILER_SECTION_AT + 8)?;
        let description: Description = json(&file, size, layout::DESCRIPTION_AT, description_size)?;
        ensure!(
            !description.events.is_empty(),
            damaged(layout::DESCRIPTION_AT)
        );
        let start = word(layout::DATA_SECTION_AT)?;
        let end = start.saturating_add(word(layout::DATA_SECTION_AT + 8)?);
        ensure!(end <= size, truncated(size));
        let (trailer, end) = match trailer_at {
            // The header counts whole rounds. What follows them is worth having too, unless it is
            // the feature sections of a recorder that was killed in its last moment.
            0 if word(layout::FEATURES_AT)? == 0 => (None, size),
            0 => (None, end),
            _ => (Some(json(&file, size, trailer_at, trailer_size)?), end),
        };
        Ok(Recording {
            file,
            description,
            data: start..end,
            trailer,
        })
    }
}

fn read(file: &File, file_size: u64, offset: u64, size: u64) -> Result<Vec<u8>> {
    if offset.saturating_add(size) > file_size {
        bail!(truncated(file_size));
    }
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, offset)
        .map_err(|error| anyhow!("cannot be read: {error}"))?;
    Ok(bytes)
}

fn json<T: DeserializeOwned>(file: &File, file_size: u64, offset: u64, size: u64) -> Result<T> {
    serde_json::from_slice(&read(file, file_size, offset, size)?).map_err(|_| damaged(offset))
}

fn truncated(size: u64) -> anyhow::Error {
    anyhow!("is truncated after {size} bytes; copy the whole file, or record again")
}

pub(super) fn damaged(offset: u64) -> anyhow::Error {
    anyhow!("is damaged at byte {offset}; copy it anew, or record again")
}
