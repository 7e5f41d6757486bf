//! An open ELF file, and what naming its addresses needs of it.

mod parse;

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use flate2::{Crc, CrcWriter};
use object::LittleEndian;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

pub use self::parse::build_id_in_notes;
pub(crate) use self::parse::{from_bytes, Image};
use self::parse::{parse_file, with_image, Contents};
use super::table::Table;
use super::{open, revision};

pub(super) const LE: LittleEndian = LittleEndian;
const NANOS: u64 = 1_000_000_000;

/// A loaded part of a file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Segment {
    pub offset: u64,
    pub size: u64,
    pub address: u64,
}

/// The name and the CRC-32 of a separate debug file.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct DebugLink {
    pub name: String,
    pub crc: u32,
}

/// The size and the modification time of a file.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp(u64, i64, i64);

impl Stamp {
    pub fn of(metadata: &fs::Metadata) -> Stamp {
        Stamp(metadata.len(), metadata.mtime(), metadata.mtime_nsec())
    }
}

/// What identifies a file, and leads from its offsets to addresses and to its debug file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Facts {
    pub build_id: Option<String>,
    pub stamp: Option<Stamp>,
    /// Without a build ID, the CRC-32 of the parts that names come from. A rewrite can keep the stamp.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub names_crc: Option<u32>,
    /// Without a build ID but with debug information, the CRC-32 of the whole file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_crc: Option<u32>,
    pub debug_link: Option<DebugLink>,
    /// Where the ELF header is in the file: not at 0 if the file is an archive.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub image: u64,
    /// Their offsets count from the start of the file, not from `image`.
    pub segments: Vec<Segment>,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Facts {
    /// Returns the part of the file from `address` to the end of its segment.
    pub fn rest_of_segment(&self, address: u64) -> Option<Segment> {
        self.segments.iter().find_map(|segment| {
            let skipped = address.checked_sub(segment.address)?;
            Some(Segment {
                offset: segment.offset.checked_add(skipped)?,
                size: segment.size.checked_sub(skipped).filter(|&size| size > 0)?,
                address,
            })
        })
    }

    /// Tells whether `elf` is the file that these facts were read from, or the same build.
    pub fn describe(&self, elf: &Elf) -> bool {
        match self.build_id {
            Some(_) => self.build_id == elf.facts.build_id,
            None => {
                self.stamp == elf.facts.stamp
                    && (self.names_crc.is_none() || self.names_crc == elf.facts.names_crc)
                    && self.file_crc.is_none_or(|sum| elf.crc() == Some(sum))
            }
        }
    }

    /// Returns what tells this build from others that the same inode has held.
    pub fn revision(&self) -> u32 {
        let mut crc = Crc::new();
        match (&self.build_id, self.stamp, self.names_crc) {
            (Some(id), ..) => crc.update(id.as_bytes()),
            (_, Some(Stamp(size, seconds, nanos)), Some(names)) => {
                crc.update([size as i64, seconds, nanos, names.into()].as_bytes());
            }
            _ => return revision::UNKNOWN,
        }
        revision::valid(crc.sum())
    }
}

/// The sections that are read only on demand.
#[derive(Default)]
pub(super) struct Parts {
    pub eh_frame: Option<Segment>,
    pub eh_frame_hdr: Option<Segment>,
    pub sframe: Option<Segment>,
    /// Where a process starts, and the sections of code that the linker puts together without unwind tables.
    pub entry: u64,
    pub glue: Vec<Segment>,
    /// `.symtab` and its strings.
    symtab: [Option<Segment>; 2],
}

pub(super) struct Elf {
    pub facts: Facts,
    /// It has `.symtab`, and so names for all its functions.
    pub has_symtab: bool,
    pub has_dwarf: bool,
    /// It has section headers, and all that they describe.
    pub is_whole: bool,
    /// About how much [`Elf::symbols`] reads.
    pub symbol_bytes: u64,
    pub parts: Parts,
    pub file: File,
    /// Where it was found, if it was looked for.
    pub path: Option<PathBuf>,
}

impl Elf {
    pub fn open(path: &Path) -> Option<Elf> {
        Elf::open_at(path, 0)
    }

    pub fn open_at(path: &Path, image: u64) -> Option<Elf> {
        Some(Elf {
            path: Some(path.into()),
            ..Elf::read_at(open::regular(path).ok()??, image)?
        })
    }

    pub fn read(file: File) -> Option<Elf> {
        Elf::read_at(file, 0)
    }

    /// Reads the image that begins at the offset `image`.
    pub fn read_at(file: File, image: u64) -> Option<Elf> {
        let Contents {
            mut facts,
            has_symtab,
            has_dwarf,
            is_whole,
            symbol_bytes,
            parts,
            ..
        } = parse_file(&file, image, false)?;
        facts.stamp = Some(Stamp::of(&file.metadata().ok()?));
        Some(Elf {
            facts,
            has_symtab,
            has_dwarf,
            is_whole,
            symbol_bytes,
            parts,
            file,
            path: None,
        })
    }

    /// Calls `read` with the bytes from its ELF header on.
    pub fn with_image<T>(&self, read: impl FnOnce(Image) -> Option<T>) -> Option<T> {
        with_image(&self.file, self.facts.image, read)
    }

    /// Reads a part of the file, unless it is larger than `limit`.
    pub fn load(&self, part: Segment, limit: u64) -> Option<Vec<u8>> {
        if part.size > limit
            || part.offset.checked_add(part.size)? > self.file.metadata().ok()?.len()
        {
            return None;
        }
        let mut bytes = vec![0; part.size as usize];
        self.file.read_exact_at(&mut bytes, part.offset).ok()?;
        Some(bytes)
    }

    /// Tells whether its contents may be newer than `wall_time`, in nanoseconds since 1970.
    ///
    /// mtime can be set at will, so ctime decides, unless the file's deletion accounts for that.
    pub fn was_written_after(&self, wall_time: u64) -> bool {
        let is_linked = || self.file.metadata().map_or(true, |it| it.nlink() > 0);
        self.was_changed_after(wall_time) && (is_linked() || self.was_modified_after(wall_time))
    }

    /// Tells whether its ctime is later than `wall_time`.
    pub fn was_changed_after(&self, wall_time: u64) -> bool {
        (self.file.metadata()).map_or(true, |it| {
            (it.ctime(), it.ctime_nsec()) > timespec(wall_time)
        })
    }

    /// Tells whether its mtime is later than `wall_time`.
    pub fn was_modified_after(&self, wall_time: u64) -> bool {
        (self.file.metadata()).map_or(true, |it| {
            (it.mtime(), it.mtime_nsec()) > timespec(wall_time)
        })
    }

    /// Reads its symbols. There are none if it has become another build since its facts were read.
    pub fn symbols(&self) -> Table {
        // A checksum is of the very bytes that were parsed, but a build ID is read before them.
        parse_file(&self.file, self.facts.image, true)
            .filter(|contents| self.is_build_of(contents))
            .filter(|_| self.facts.build_id.is_none() || self.is_unchanged())
            .map(|contents| contents.table)
            .unwrap_or_default()
    }

    /// Tells whether the file still holds the build that its facts were read from.
    pub fn is_unchanged(&self) -> bool {
        parse_file(&self.file, self.facts.image, false).is_some_and(|it| self.is_build_of(&it))
    }

    fn is_build_of(&self, contents: &Contents) -> bool {
        let (then, now) = (&self.facts, &contents.facts);
        (&then.build_id, then.names_crc) == (&now.build_id, now.names_crc)
    }

    /// Sums up `.symtab`, which a build ID may leave out. Beyond `limit`, the file's times stand for it.
    pub fn symtab_crc(&self, limit: u64) -> u32 {
        let mut crc = Crc::new();
        for &part in self.parts.symtab.iter().flatten() {
            match (self.load(part, limit), self.file.metadata()) {
                (Some(bytes), _) => crc.update(&bytes),
                (_, Ok(it)) => crc.update([it.ctime(), it.ctime_nsec()].as_bytes()),
                _ => {}
            }
        }
        crc.sum()
    }

    /// Returns the CRC-32 of the whole file.
    pub fn crc(&self) -> Option<u32> {
        let (mut file, mut sum) = (&self.file, CrcWriter::new(io::sink()));
        file.rewind().ok()?;
        io::copy(&mut io::BufReader::with_capacity(1 << 16, file), &mut sum).ok()?;
        Some(sum.crc().sum())
    }
}

fn timespec(nanoseconds: u64) -> (i64, i64) {
    ((nanoseconds / NANOS) as i64, (nanoseconds % NANOS) as i64)
}
