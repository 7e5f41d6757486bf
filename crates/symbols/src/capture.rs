//! Secures the symbols of files while they are mapped.
//!
//! By the end of a recording a file may be deleted or overwritten, or its container gone. A copy of
//! the symbols survives all that, and keeps no file system busy. Files too large for a copy are
//! held open. Beyond both limits, a file is looked for by its path when a sample needs it.

mod builds;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{AtFlags, StatxFlags};

use self::builds::Source;
use super::bounds::Bounds;
use super::code::Code;
use super::elf::{Elf, Facts};
use super::kernel_changes::KernelChanges;
use super::object::{is_shared_memory, Objects, Origin};
use super::open::{self, Silent};
use super::perf_map::Follower;
use super::table::Table;
use super::writes::Writes;
use crate::mapping::{FileId, Mapping};

/// The most to read for the copy of one file, which holds up the recorder, and to keep of all.
const MAX_COPY: u64 = 8 << 20;
const MAX_COPIES: usize = 64 << 20;
/// Where memory counts, larger files are held open while there are descriptors.
const LEAN_COPY: u64 = 128 << 10;
const MAX_DESCRIPTORS: usize = 256;
/// About what a file costs beside its symbols.
const OVERHEAD: usize = 1024;
/// The number of recent forks that are remembered, and of ancestors that are tried.
const FORKS: usize = 4096;
const ANCESTORS: usize = 8;

pub(super) enum Captured {
    Copy {
        facts: Facts,
        has_symtab: bool,
        table: Table,
        /// Those of a stripped file's functions.
        bounds: Option<Bounds>,
    },
    Open {
        facts: Facts,
        file: File,
    },
}

/// Why the symbols of a file could not be secured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unread {
    /// It was deleted or replaced first.
    Gone,
    Forbidden,
    /// Its file system gave no answer.
    Silent,
    /// Too many others were held, and it has gone since.
    NoRoom,
}

/// A file whose symbols are secured.
struct Secured {
    facts: Facts,
    /// It is `None` once it was taken.
    contents: Option<Captured>,
    /// The memory of its copy, or 0 if it is held open.
    bytes: usize,
    /// The time of the last record that mapped it.
    mapped: u64,
}

/// What the module knows of files, and wants to.
pub trait Module: Send {
    /// Opens the file of the mapping with this time, even if nothing leads to it any more.
    fn open(&self, mapping: &Mapping, time: u64) -> Option<File>;

    /// Returns the inodes of files with code that were shared for writing since the last call.
    fn newly_shared(&self) -> Vec<u64>;

    /// Tells whether a file can now be changed through a shared mapping.
    fn is_shared(&self, file: &File) -> bool;

    /// Returns the latest time at which a file's mtime may have been set, if it watches for that.
    fn retimed(&self, file: &File) -> Option<u64>;

    /// Describes an address of the kernel's as its `%pS` does, if we may see such addresses.
    fn kernel_symbol(&self, address: u64) -> Option<String>;

    /// Is shown each new file before its symbols are read. Tells whether it wants to see the file of
    /// each later mapping of that build too, which may be another copy.
    fn offer(&mut self, file: &File, name: &str) -> bool;
}

/// A [`Capture`] that the writer fills and the namer empties.
#[derive(Clone)]
pub struct SharedCapture(Arc<Mutex<Capture>>);

impl SharedCapture {
    /// Returns one that also hears of writes to its files.
    pub fn watching() -> SharedCapture {
        let capture = Capture {
            writes: Some(Writes::new()),
            ..Capture::default()
        };
        SharedCapture(Arc::new(capture.into()))
    }

    pub fn lock(&self) -> MutexGuard<'_, Capture> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It asks no file server, which might never answer.
pub(super) fn is_deleted(file: &File) -> bool {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    rustix::fs::statx(file, "", flags, StatxFlags::NLINK).is_ok_and(|it| it.stx_nlink == 0)
}

#[derive(Default)]
pub struct Capture {
    objects: FxHashMap<Origin, Secured>,
    pub(super) unread: FxHashMap<Origin, Unread>,
    pub(super) newly_unread: Vec<Origin>,
    pub module: Option<Box<dyn Module>>,
    sources: FxHashMap<Origin, Source>,
    /// The files that say what has made them.
    pub(super) kinds: FxHashMap<Origin, Code>,
    /// By file, a process that has mapped it.
    mappers: FxHashMap<Origin, u32>,
    /// A child and its parent, by the child's number modulo [`FORKS`].
    parents: FxHashMap<usize, (u32, u32)>,
    /// Files whose file system gave no answer, and is not asked again.
    silent: FxHashSet<Origin>,
    /// Files that were searched for an ELF image in vain.
    searched: FxHashSet<Origin>,
    pub writes: Option<Writes>,
    pub perf_maps: Follower,
    pub kernel: KernelChanges,
    /// Its files are [given up](Capture::keep_only) soon after their last use, and it is to take little memory.
    pub is_lean: bool,
    bytes: usize,
    descriptors: usize,
    /// What was added to those two since [`Capture::is_filling`] last said so.
    added: (usize, usize),
}

impl Capture {
    /// Notes the kernel addresses of some samples.
    pub fn sampled_kernel(&mut self, addresses: impl Iterator<Item = u64>) {
        let module = self.module.as_deref();
        (self.kernel).sampled(addresses, |it| super::kernel_names::ask(module, it));
    }

    pub fn forked(&mut self, pid: u32, parent: u32) {
        self.parents.insert(pid as usize % FORKS, (pid, parent));
    }

    /// Secures what the record with this time has mapped, or else what is mapped now.
    ///
    /// A mapping that names its file by the inode is given the file's [`revision`].
    pub fn mapped(&mut self, mapping: &mut Mapping, time: Option<u64>) {
        if (self.writes.as_ref()).is_some_and(|it| time.is_none_or(|time| time >= it.heard)) {
            self.listen();
        }
        self.secure(mapping, time);
        if let Some(secured) = Origin::of(mapping).and_then(|it| self.objects.get_mut(&it)) {
            secured.mapped = secured.mapped.max(time.unwrap_or(0));
        }
    }

    /// Opens the file of a mapping that exists now.
    pub fn open(&mut self, mapping: &Mapping) -> Option<File> {
        let origin @ Origin::File { path, .. } = &Origin::of(mapping)? else {
            return None;
        };
        let file = self.candidates(mapping, None, origin, path).next();
        file
    }

    /// Tells whether the symbols of a mapping's file could not be secured.
    pub fn is_unread(&self, mapping: &Mapping) -> bool {
        !self.unread.is_empty()
            && Origin::of(mapping).is_some_and(|it| self.unread.contains_key(&it))
    }

    /// Takes in what has happened to files.
    pub fn listen(&mut self) {
        let shared = || (self.module.as_ref()).map_or_else(Vec::new, |it| it.newly_shared());
        if let Some(writes) = &mut self.writes {
            writes.listen(shared);
        }
    }

    /// Tells whether the symbols of a file are secured, and are for what is mapped from `offset`.
    fn holds(&self, origin: &Origin, offset: u64) -> bool {
        (self.objects.get(origin)).is_some_and(|secured| secured.facts.loads(offset))
    }

    fn why_unread(&self, origin: &Origin, path: &Path) -> Unread {
        if self.silent.contains(origin) {
            return Unread::Silent;
        }
        match rustix::fs::access(path, rustix::fs::Access::READ_OK) {
            Err(rustix::io::Errno::ACCESS) => Unread::Forbidden,
            _ => Unread::Gone,
        }
    }

    fn miss(&mut self, origin: Origin, cause: Unread) {
        if self.unread.insert(origin.clone(), cause).is_none() {
            self.newly_unread.push(origin);
        }
    }

    /// Hands over the symbols of a file. They count as held until it is forgotten.
    pub(super) fn take(&mut self, origin: &Origin) -> Option<Captured> {
        match self.objects.get_mut(origin)?.contents.take()? {
            Captured::Open { facts, .. } if self.may_have_other_names(origin) => {
                Some(Captured::Copy {
                    facts,
                    has_symtab: true,
                    table: Table::default(),
                    bounds: Some(Bounds::default()),
                })
            }
            contents => Some(contents),
        }
    }

    /// Tells whether a good part of the room was used up since it last said so.
    pub fn is_filling(&mut self) -> bool {
        let is_filling = self.added.0 > MAX_COPIES / 8 || self.added.1 > MAX_DESCRIPTORS / 8;
        if is_filling {
            self.added = (0, 0);
        }
        is_filling
    }

    /// Lists the files to give up once nothing maps them: the deleted ones that are held open, and all
    /// if room is short. `has_deleted` tells that of a file that was taken.
    pub(super) fn spare(&self, has_deleted: impl Fn(&Origin) -> bool) -> Vec<Origin> {
        let is_short = self.bytes > MAX_COPIES / 2 || self.descriptors > MAX_DESCRIPTORS / 2;
        let is_spare = |&(origin, secured): &(&Origin, &Secured)| match &secured.contents {
            _ if is_short => true,
            Some(Captured::Open { file, .. }) => is_deleted(file),
            _ => secured.bytes == 0 && has_deleted(origin),
        };
        let spare = self.objects.iter().filter(is_spare);
        spare.map(|(origin, _)| origin.clone()).collect()
    }

    /// Gives up a file, and tells whether it did: not if it was mapped after `time`.
    pub(super) fn forget(&mut self, origin: &Origin, time: u64) -> bool {
        let Some(secured) = self.objects.get(origin).filter(|it| it.mapped < time) else {
            return false;
        };
        self.bytes -= secured.bytes;
        self.descriptors -= usize::from(secured.bytes == 0);
        self.objects.remove(origin);
        true
    }

    /// Tells whether it holds a file that was mapped at `time` or later.
    pub(super) fn was_mapped_since(&self, origin: &Origin, time: u64) -> bool {
        (self.objects.get(origin)).is_some_and(|secured| secured.mapped >= time)
    }

    /// Forgets all that is from before `time`, but for what `objects` need.
    pub(super) fn keep_only(&mut self, objects: &Objects, time: u64) {
        let is_needed = |origin: &Origin| objects.find(origin).is_some();
        for origin in Vec::from_iter(self.objects.keys().filter(|it| !is_needed(it)).cloned()) {
            self.forget(&origin, time);
        }
        let stays = |origin: &Origin| is_needed(origin) || self.objects.contains_key(origin);
        self.sources.retain(|origin, _| stays(origin));
        self.kinds.retain(|origin, _| stays(origin));
        self.mappers.retain(|origin, _| stays(origin));
        self.unread.retain(|origin, _| stays(origin));
        self.searched.retain(stays);
        self.newly_unread.clear();
        if let Some(writes) = &mut self.writes {
            writes.keep_only(self.sources.values().filter_map(Source::mark), time);
        }
        self.perf_maps.keep_only(&objects.generators(), time);
        self.kernel.forget_freed(time);
    }

    /// Takes the last look at the names that change with time.
    pub(super) fn end(&mut self) {
        self.perf_maps.finish();
        self.kernel.finish();
    }

    /// Returns the root under which a file was mapped, for as long as that process lives.
    pub(super) fn root(&self, origin: &Origin) -> Option<PathBuf> {
        Some(format!("/proc/{}/root", self.mappers.get(origin)?).into())
    }

    /// Reads the mapped ELF image, which may lie inside an archive.
    fn image(&mut self, file: File, mapping: &Mapping, origin: &Origin) -> Option<Elf> {
        // A JIT compiler may map thousands of pieces of one file, and each search is slow.
        if is_shared_memory(mapping.path) || self.searched.contains(origin) {
            return Elf::read(file);
        }
        let elf = Elf::containing(file, mapping.offset);
        if elf.is_none() {
            self.searched.insert(origin.clone());
        }
        elf
    }

    /// Returns the files that may be the mapped one. Those with the wrong inode are left out.
    fn candidates<'a>(
        &'a mut self,
        mapping: &'a Mapping,
        time: Option<u64>,
        origin: &'a Origin,
        path: &'a Path,
    ) -> impl Iterator<Item = File> + 'a {
        let held = (self.module.as_ref().zip(time)).and_then(|(it, time)| it.open(mapping, time));
        let (parents, silent) = (&self.parents, &mut self.silent);
        let (pid, start) = (mapping.pid, mapping.start);
        let end = start.saturating_add(mapping.size);
        let direct = [
            format!("/proc/{pid}/map_files/{start:x}-{end:x}"),
            format!("/proc/{pid}/exe"),
        ];
        // A process that has already exited most likely had the root of its parent.
        let family = std::iter::successors(Some(pid), |&pid| {
            let &(child, parent) = parents.get(&(pid as usize % FORKS))?;
            (child == pid).then_some(parent)
        });
        let relative = path.strip_prefix("/").unwrap_or(path);
        let rooted = family
            .take(ANCESTORS)
            .map(move |pid| Path::new(&format!("/proc/{pid}/root")).join(relative));
        let paths = direct
            .map(PathBuf::from)
            .into_iter()
            .chain(rooted)
            .chain([path.into()]);
        let opened = paths
            .map_while(move |path| {
                if silent.contains(origin) {
                    return None;
                }
                open::regular(&path)
                    .map_err(|Silent| silent.insert(origin.clone()))
                    .ok()
            })
            .flatten();
        (held.into_iter().chain(opened)).filter(|file| match mapping.file {
            // Devices are not compared: on btrfs, `stat` and the records disagree about them.
            FileId::Inode { inode, .. } => file
                .metadata()
                .is_ok_and(|metadata| metadata.ino() == inode),
            FileId::BuildId(_) => true,
        })
    }

    fn keep(&mut self, origin: Origin, mut elf: Elf, source: Source, pid: u32) {
        self.sources.insert(origin.clone(), source);
        if self.objects.contains_key(&origin) {
            return;
        }
        self.mappers.insert(origin.clone(), pid);
        self.kinds
            .extend(Code::of_file(&elf).map(|code| (origin.clone(), code)));
        if elf.has_dwarf && elf.facts.build_id.is_none() {
            elf.facts.file_crc = elf.crc();
        }
        let unwind_bytes = if elf.has_symtab {
            0
        } else {
            elf.unwind_bytes()
        };
        let limit = match self.is_lean && self.descriptors < MAX_DESCRIPTORS {
            true => LEAN_COPY,
            false => MAX_COPY,
        };
        let is_small = elf.symbol_bytes.saturating_add(unwind_bytes) <= limit;
        let facts = elf.facts.clone();
        let (contents, bytes) = if is_small && self.bytes < MAX_COPIES {
            let table = elf.symbols();
            let bounds = (!elf.has_symtab).then(|| elf.function_bounds());
            let bytes = table.bytes() + bounds.as_ref().map_or(0, Bounds::bytes) + OVERHEAD;
            let copy = Captured::Copy {
                facts: elf.facts,
                has_symtab: elf.has_symtab,
                table,
                bounds,
            };
            (copy, bytes)
        } else if self.descriptors < MAX_DESCRIPTORS {
            let (facts, file) = (elf.facts, elf.file);
            (Captured::Open { facts, file }, 0)
        } else {
            return self.miss(origin, Unread::NoRoom);
        };
        let descriptors = usize::from(bytes == 0);
        (self.bytes, self.descriptors) = (self.bytes + bytes, self.descriptors + descriptors);
        self.added = (self.added.0 + bytes, self.added.1 + descriptors);
        let secured = Secured {
            facts,
            contents: Some(contents),
            bytes,
            mapped: 0,
        };
        self.objects.insert(origin, secured);
    }
}
