//! Finds the text that a running program has moved to anonymous or huge pages.

use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use object::elf::PF_X;
use object::{Object, ObjectSegment, ReadCache, SegmentFlags};
use sframe_unwind_common::task;

use super::object::may_be_generated;
use super::open;
use crate::mapping::{FileId, Mapping};

/// The program that a process runs.
pub struct Program {
    tid: u32,
    path: Vec<u8>,
}

impl Program {
    /// Returns that of the process with the thread `tid`.
    pub fn of(tid: u32) -> Option<Program> {
        let path = fs::read_link(format!("/proc/{tid}/exe")).ok()?;
        let path = path.into_os_string().into_vec();
        Some(Program { tid, path })
    }

    /// Tells whether a mapping is of its file.
    pub fn has(&self, mapping: &Mapping) -> bool {
        mapping.path == self.path
    }

    /// Puts its mappings first, as exec does, and adds those that moved text has replaced.
    pub fn restore<'a>(&'a self, mappings: &mut Vec<Mapping<'a>>) {
        mappings.sort_by_key(|mapping| !self.has(mapping));
        let text = self.replaced_text(mappings).unwrap_or_default();
        mappings.splice(..0, text);
    }

    fn replaced_text(&self, mappings: &[Mapping]) -> Option<Vec<Mapping<'_>>> {
        let copies = mappings.iter().filter(|mapping| !self.has(mapping));
        let mut copies = copies
            .filter(|mapping| may_be_generated(mapping))
            .peekable();
        let pid = copies.peek()?.pid;
        let text = task::stat(self.tid).map(|stat| stat.startcode..stat.endcode)?;
        copies.find(|it| it.start < text.end && text.start < it.start.saturating_add(it.size))?;

        let file = open::regular(Path::new(&format!("/proc/{}/exe", self.tid))).ok()??;
        let metadata = file.metadata().ok()?;
        let data = ReadCache::new(file);
        let elf = object::File::parse(&data).ok()?;
        let is_code = |flags| matches!(flags, SegmentFlags::Elf { p_flags } if p_flags & PF_X != 0);
        // A linker gives text with a large alignment a segment of its own.
        let code = || elf.segments().filter(|segment| is_code(segment.flags()));
        let bias = text
            .start
            .wrapping_sub(code().map(|it| it.address()).min()?);
        let mapping = |segment: object::Segment<'_, '_, _>| Mapping {
            pid,
            start: segment.address().wrapping_add(bias),
            size: segment.file_range().1,
            offset: segment.file_range().0,
            file: FileId::Inode {
                major: rustix::fs::major(metadata.dev()),
                minor: rustix::fs::minor(metadata.dev()),
                inode: metadata.ino(),
                generation: 0,
            },
            path: &self.path,
        };
        Some(code().map(mapping).collect())
    }
}
