//! Decides which build a mapping shows, so that it gets that build's names or none.
//!
//! A build ID will do while the file is as it was. Where that is in doubt, the mapping is made to name
//! its file by the inode and a [`revision`].

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sframe_unwind_common::file::{self, Identity};
use sframe_unwind_common::{clock, hex};

use super::{Capture, Unread, MAX_COPY};
use crate::elf::Elf;
use crate::mapping::{FileId, Mapping};
use crate::object::{is_shared_memory, Origin};
use crate::revision;
use crate::writes::Mark;

/// The file from which the names of an origin came. It outlasts those.
pub(super) struct Source {
    /// It is 0 if there is no `.symtab`, and then the build ID covers all names.
    symtab_crc: u32,
    identity: Option<Identity>,
    mark: Option<Mark>,
    /// The module wants to see the file of each mapping.
    is_wanted: bool,
}

impl Source {
    pub fn mark(&self) -> Option<Mark> {
        self.mark
    }
}

impl Capture {
    pub(super) fn secure(&mut self, mapping: &mut Mapping, time: Option<u64>) {
        let Some(origin @ Origin::File { path, id }) = &Origin::of(mapping) else {
            return;
        };
        match id {
            FileId::BuildId(id) => self.secure_by_build_id(mapping, time, (origin, path), id),
            FileId::Inode { .. } => {
                let file = self.candidates(mapping, time, origin, path).next();
                if file.is_none() && !is_shared_memory(mapping.path) {
                    self.miss(origin.clone(), self.why_unread(origin, path));
                }
                let elf = file.and_then(|file| self.image(file, mapping, origin));
                self.secure_by_inode(mapping, time, elf);
            }
        }
    }

    fn secure_by_build_id(
        &mut self,
        mapping: &mut Mapping,
        time: Option<u64>,
        (origin, path): (&Origin, &Path),
        id: &[u8],
    ) {
        let is_held = self.holds(origin, mapping.offset);
        let is_untouched = |it: &&Source| {
            (self.writes.as_ref().zip(it.mark)).is_some_and(|(it, mark)| it.is_untouched(mark))
        };
        let known =
            (self.sources.get(origin).filter(is_untouched)).filter(|it| is_held && !it.is_wanted);
        if known.is_some_and(|it| it.symtab_crc == 0) {
            return;
        }
        // Another container may have another build with this ID at this path.
        let known = known.and_then(|it| it.identity);
        let mut files = self.candidates(mapping, time, origin, path).peekable();
        if known.is_some() && files.peek().and_then(identity) == known {
            return;
        }
        let id = Some(hex(id));
        let mut all = files.filter_map(Elf::read);
        let elf = all.find(|elf| elf.facts.build_id == id);
        drop(all);
        let Some(elf) = elf else {
            if !is_held {
                self.miss(origin.clone(), self.why_unread(origin, path));
            } else if self.may_have_other_names(origin) {
                mapping.file = FileId::NONE;
                revision::set(&mut mapping.file, revision::UNKNOWN);
                Origin::of(mapping)
                    .into_iter()
                    .for_each(|it| self.miss(it, Unread::Gone));
            }
            return;
        };
        // A library in an archive that was appended to a program has come with the program's ID.
        let is_outer = !elf.facts.loads(mapping.offset);
        if !is_outer {
            let source = self.source(&elf, mapping);
            let is_unsure = self.was_shared(&elf, &source, mapping, time)
                || (source.symtab_crc != 0 && self.was_rewritten(&elf, mapping, time));
            if !is_unsure && !self.is_rival(origin, &source) {
                return self.keep(origin.clone(), elf, source, mapping.pid);
            }
        }
        let Ok(metadata) = elf.file.metadata() else {
            return;
        };
        mapping.file = FileId::Inode {
            major: rustix::fs::major(metadata.dev()),
            minor: rustix::fs::minor(metadata.dev()),
            inode: metadata.ino(),
            generation: 0,
        };
        match is_outer {
            true => self.secure(mapping, time),
            false => self.secure_by_inode(mapping, time, Some(elf)),
        }
    }

    fn secure_by_inode(&mut self, mapping: &mut Mapping, time: Option<u64>, elf: Option<Elf>) {
        let Some(elf) = elf else {
            return revision::set(&mut mapping.file, revision::UNSEEN);
        };
        let source = self.source(&elf, mapping);
        let mapped = time.map_or(u64::MAX, clock::wall_time);
        let is_unsure = self.was_shared(&elf, &source, mapping, time)
            || elf.was_written_after(mapped)
            || (elf.was_changed_after(mapped)
                && self.was_retimed(&elf, time) == Some(true)
                && !is_running(&elf, mapping));
        let revision = if is_unsure {
            revision::UNKNOWN
        } else {
            elf.facts.revision()
        };
        revision::set(&mut mapping.file, revision);
        if Origin::of(mapping).is_some_and(|it| !is_unsure && self.is_rival(&it, &source)) {
            revision::set(
                &mut mapping.file,
                revision::valid(revision ^ source.symtab_crc),
            );
        }
        match Origin::of(mapping) {
            Some(origin) if revision == revision::UNKNOWN => self.miss(origin, Unread::Gone),
            Some(origin) => self.keep(origin, elf, source, mapping.pid),
            None => {}
        }
    }

    /// Shows a file to the module, and begins to watch it.
    fn source(&mut self, elf: &Elf, mapping: &Mapping) -> Source {
        let name = String::from_utf8_lossy(mapping.path);
        let is_wanted = (self.module.as_mut()).is_some_and(|it| it.offer(&elf.file, &name));
        let mark = self.writes.as_mut().and_then(|it| it.watch(&elf.file));
        Source {
            symtab_crc: elf.symtab_crc(MAX_COPY),
            identity: identity(&elf.file),
            mark,
            is_wanted,
        }
    }

    /// Tells whether a file has other names than the one that went by this origin before. GNU ld gives
    /// one build ID to builds that differ only in the names of local symbols.
    fn is_rival(&self, origin: &Origin, source: &Source) -> bool {
        (self.sources.get(origin)).is_some_and(|first| first.symtab_crc != source.symtab_crc)
    }

    /// Tells whether the file of an origin has local symbols, and was written to since it was read.
    pub(super) fn may_have_other_names(&self, origin: &Origin) -> bool {
        let source = self.sources.get(origin).filter(|it| it.symtab_crc != 0);
        let marked = self.writes.as_ref().zip(source.and_then(|it| it.mark));
        marked.is_some_and(|(writes, mark)| writes.was_written(mark))
    }

    /// Tells whether a file that has the right build ID may have been written to since it was mapped.
    ///
    /// Its ctime alone is no sign: a program may be moved or linked just after it has started, and any
    /// user can move the ctime of a library that is in use. A write moves the mtime too, and the module
    /// sees who sets that back.
    fn was_rewritten(&self, elf: &Elf, mapping: &Mapping, time: Option<u64>) -> bool {
        let mapped = time.map_or(u64::MAX, clock::wall_time);
        let may_be_written = || elf.was_written_after(mapped);
        elf.was_changed_after(mapped)
            && !is_running(elf, mapping)
            && (elf.was_modified_after(mapped)
                || self.was_retimed(elf, time).unwrap_or_else(may_be_written))
    }

    /// Tells whether a file's mtime was set since it was mapped, if the module knows. Ask after reading
    /// the mtime, so that the module has seen whatever set that.
    fn was_retimed(&self, elf: &Elf, time: Option<u64>) -> Option<bool> {
        Some(self.module.as_ref()?.retimed(&elf.file)? > time?)
    }

    /// Tells whether a file could change unseen at some moment since it was mapped. A program's copy of
    /// its own text is shared too, but is no whole file.
    fn was_shared(&self, elf: &Elf, source: &Source, mapping: &Mapping, time: Option<u64>) -> bool {
        let heard = (self.writes.as_ref().zip(source.mark)).zip(time.filter(|&time| time > 0));
        (elf.is_whole || !is_shared_memory(mapping.path))
            && (heard.is_some_and(|((writes, mark), time)| writes.was_shared_after(mark, time))
                || (self.module.as_ref()).is_some_and(|it| it.is_shared(&elf.file)))
    }
}

fn identity(open: &File) -> Option<Identity> {
    Some(file::identity(&open.metadata().ok()?))
}

/// The kernel lets nobody write to a program that runs.
fn is_running(elf: &Elf, mapping: &Mapping) -> bool {
    let program = fs::metadata(format!("/proc/{}/exe", mapping.pid));
    program.is_ok_and(|it| Some(file::identity(&it)) == identity(&elf.file))
}
