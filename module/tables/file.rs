// SPDX-License-Identifier: GPL-2.0-only

//! What is known of one version of one executable file: its layout and its write-once tables.

use super::{
    pending_checks::PendingChecks,
    range::CodeRange,
    reader::FileReader,
    request::BuildRequest,
    set::{Built, Slot, TableSet},
};
use crate::{
    kvmalloc::Kvmalloc,
    sframe::{
        elf::{Interrupted, Layout},
        stack::Sources,
        table::{Stats, Table},
        Error,
    },
    sys::{
        atomic::{Atomic, Relaxed},
        cpu::{self, SECOND},
        file::FileKey,
        mm::{Mapping, Place},
        task::User,
        ARCH,
    },
};
use kernel::{
    alloc::{flags::GFP_KERNEL, AllocError},
    page::PAGE_SIZE,
    sync::Arc,
};

/// After so many changes in a short time, a file is not read again for its ctime alone, which a
/// stranger may be moving. For that long, each new mapping compares a fingerprint instead.
pub(crate) const FREQUENT_CHANGES: u32 = 4;
const CTIME_TRUST: u64 = 10 * SECOND;

/// A choice of sources that holds this much gets no further pieces. No whole table is as large.
const MAX_BYTES: u64 = 64 << 20;

/// Any number of tasks may hold smaller files. The table of libc is less than half of this.
const LARGE_BYTES: u64 = 256 << 10;

/// Turns a file's own fault into `None`, which is remembered. A shortage or an I/O error is not, or
/// one process could spoil the file for all.
fn lasting<T>(result: Result<T, Error>) -> Result<Option<T>, Interrupted> {
    match result {
        Err(error) if error.is_transient() => Err(Interrupted),
        result => Ok(result.ok()),
    }
}

/// Takes the outcome of a build. Out of line, so that no copy of it is below the build's frames.
///
/// Context: task, may sleep.
#[inline(never)]
fn keep(
    tables: &TableSet,
    slot: &Slot,
    built: &mut Result<Table<Kvmalloc>, Error>,
) -> Result<Built, Interrupted> {
    let table = lasting(core::mem::replace(built, Err(Error::Interrupted)))?;
    Ok(tables.keep(slot, table))
}

/// What is read of a file when it is registered.
pub(crate) struct Headers {
    /// `None` if it is no ELF file of ours.
    pub(crate) layout: Option<Layout>,
    /// Where it begins in its file.
    pub(crate) base: u64,
    /// A hash of its contents, if it may be rewritten with no change of its key that counts.
    fingerprint: Option<u64>,
    /// Even its ctime may stay the same.
    is_racy: bool,
}

impl Headers {
    /// The caller has the reader's permit. Context: task, may sleep.
    pub(crate) fn read(reader: &mut FileReader, changes_often: bool) -> Result<Self, Interrupted> {
        let reading = reader.begin_reading()?;
        let is_racy = !reading.is_watched;
        let base = reader.find_base()?;
        // It is large, and each move would take as much of the stack again.
        let read = Layout::read(reader);
        let layout = lasting(read.as_ref().map_err(|&error| error))?;
        let layout = layout.filter(|layout| layout.arch() == ARCH);
        let fingerprint = match layout.filter(|_| changes_often || is_racy) {
            Some(layout) => lasting(layout.fingerprint::<Kvmalloc>(reader))?,
            None => None,
        };
        reader.end_reading(reading)?;
        Ok(Self {
            layout: layout.cloned(),
            base,
            fingerprint,
            is_racy,
        })
    }
}

/// Returns what is added to the addresses of an ELF file in a mapping of it. It begins at `base`
/// in the mapped file. Context: any.
pub(crate) fn load_bias(layout: &Layout, base: u64, mapping: &Mapping) -> Option<u64> {
    let range = mapping.range();
    let length = range.end.saturating_sub(range.start);
    match mapping.place() {
        Place::Offset(offset) => {
            let offset = offset.checked_sub(base)?;
            layout.load_bias(range.start, length, offset, PAGE_SIZE as u64)
        }
        Place::Moved(text) => Some(text.wrapping_sub(layout.text_start())),
    }
}

/// Gives each entry its numbers.
static SERIALS: Atomic<u64> = Atomic::new(0);

/// How often a file has changed lately.
#[derive(Clone, Copy)]
pub(crate) struct Churn {
    pub(crate) changes: u32,
    pub(crate) since: u64,
    /// The next entry is to trust a fingerprint, and not the ctime.
    pub(crate) changes_often: bool,
}

/// A file in the cache.
pub(crate) struct CachedFile {
    pub(crate) key: FileKey,
    /// What brought it into the cache, as in `abi::Object::registered`.
    pub(crate) origin: u32,
    /// Whom it counts against.
    pub(crate) user: User,
    /// Until when a new ctime alone does not make it stale.
    trusted_until: u64,
    fingerprint: Option<u64>,
    /// It was read so soon after a change that another might not have moved even the ctime.
    is_racy: Atomic<bool>,
    /// From the mappings that were made while it matched only on trust.
    pending_checks: PendingChecks,
    /// The file is known or feared to have changed, whatever its key says.
    is_invalid: Atomic<bool>,
    pub(crate) churn: Churn,
    pub(crate) layout: Option<Layout>,
    /// Where it begins in its file.
    pub(crate) base: u64,
    /// What is mapped from this offset on can only be a library inside the file.
    members_from: u64,
    /// It is part of the keys of such libraries, so that none is found once this is gone.
    serial: u64,
    has_members: Atomic<bool>,
    /// No other entry ever has the same.
    pub(super) id: u64,
    /// One for each choice of `.sframe` and `.eh_frame`.
    tables: [TableSet; 4],
    /// How many walks have missed one of its pieces.
    misses: Atomic<u32>,
    /// Before this time a huge table is not tried again, after memory was short for it.
    pub(crate) retry_time: Atomic<u64>,
    /// It was used since the cache last looked for something to drop.
    used: Atomic<u32>,
}

impl CachedFile {
    /// `last` is the entry that it replaces. Context: task, may sleep.
    pub(crate) fn new(
        reader: &FileReader,
        origin: u32,
        churn: Churn,
        headers: &Headers,
        last: Option<&Self>,
    ) -> Result<Arc<Self>, AllocError> {
        // Libraries inside it go by the ctime themselves, and so keep count of its changes.
        let last = last.filter(|last| {
            last.key.looks_unwritten(reader.key()) && !last.is_invalid.load(Relaxed)
        });
        let layout = headers.layout.clone();
        let tables = |sources| TableSet::new(layout.as_ref(), sources);
        let entry = Self {
            key: *reader.key(),
            origin,
            // Root owns any number of files that are no programs, and anybody can map those.
            user: layout.as_ref().map_or(reader.mapper(), |_| reader.user()),
            trusted_until: match headers.fingerprint.is_some() && churn.changes_often {
                true => cpu::now().saturating_add(CTIME_TRUST),
                false => 0,
            },
            fingerprint: headers.fingerprint,
            is_racy: Atomic::new(headers.is_racy),
            pending_checks: PendingChecks::new(),
            is_invalid: Atomic::new(false),
            churn,
            tables: [
                tables(Sources::FP),
                tables(Sources::SFRAME),
                tables(Sources::EH_FRAME),
                tables(Sources::ALL),
            ],
            base: headers.base,
            members_from: match reader.key().is_member() {
                true => u64::MAX,
                false => layout.as_ref().map_or(0, Layout::text_end_in_file).max(1),
            },
            serial: last.map_or_else(|| SERIALS.fetch_add(1, Relaxed), |last| last.serial),
            has_members: Atomic::new(last.is_some_and(|last| last.has_members.load(Relaxed))),
            id: SERIALS.fetch_add(1, Relaxed),
            layout,
            misses: Atomic::new(0),
            retry_time: Atomic::new(0),
            used: Atomic::new(1),
        };
        Arc::new(entry, GFP_KERNEL)
    }

    /// Tells whether it stands for the file that has `key` now. Context: any.
    #[inline]
    pub(crate) fn matches(&self, key: &FileKey) -> bool {
        (self.key == *key || (self.key.looks_unwritten(key) && cpu::now() < self.trusted_until))
            && !self.is_invalid.load(Relaxed)
    }

    /// Returns the key of what a loader has mapped from `offset`, if that is no code of this file's own
    /// and so may be a library inside it. `key` is that of the file now. Context: any.
    #[inline]
    pub(crate) fn member_at(&self, key: &FileKey, offset: u64) -> Option<FileKey> {
        (offset >= self.members_from).then(|| {
            self.mark_used();
            key.of_member(self.serial, offset)
        })
    }

    /// Narrows a reader of this file to the library that is mapped from inside it, and tells whether
    /// it did. Context: any.
    #[inline(never)]
    pub(crate) fn narrow(&self, reader: &mut FileReader) -> bool {
        let member = self.member_at(reader.key(), reader.offset());
        if let Some(key) = member {
            self.has_members.store(true, Relaxed);
            reader.set_key(key);
        }
        member.is_some()
    }

    /// Tells whether it is the memory of a JIT, which maps its code twice, again and again.
    ///
    /// Context: any.
    pub(crate) fn is_jit(&self) -> bool {
        self.layout.is_none() && self.key.is_shared_for_writing() && !self.has_members.load(Relaxed)
    }

    /// Notes a new mapping of the current task's. If it [matches](Self::matches) `key` only on trust,
    /// no walk of that user's may use it until it is [verified](Self::verify). Context: any.
    pub(crate) fn note_mapping(&self, key: &FileKey) {
        let needs_check = !self.key.has_ctime_of(key) || self.is_racy.load(Relaxed);
        if needs_check && !self.pending_checks.raise(User::current()) {
            self.invalidate();
        }
    }

    /// Tells whether the current task's walks may use it. Context: any.
    #[inline]
    pub(crate) fn is_verified(&self) -> bool {
        !self.pending_checks.exist(|| Some(User::current()))
    }

    /// Tells the same for the process that has the reader's file mapped. Context: any.
    pub(crate) fn is_verified_for(&self, reader: &FileReader) -> bool {
        !self.pending_checks.exist(|| reader.own_mapper())
    }

    /// Makes it match nothing any more. Context: any.
    pub(crate) fn invalidate(&self) {
        self.is_invalid.store(true, Relaxed);
    }

    /// Tells whether the file still has the same contents, and invalidates it if not. After a failure
    /// the next walk tries again, so one process cannot spoil the file for all. The caller has the
    /// reader's permit. Context: task, may sleep.
    #[inline(never)]
    pub(crate) fn verify(&self, reader: &mut FileReader) -> Result<bool, Interrupted> {
        let pending_checks = self.pending_checks.snapshot();
        let now = Headers::read(reader, true)?;
        if (now.base, now.fingerprint) != (self.base, self.fingerprint) {
            self.invalidate();
            return Ok(false);
        }
        if !now.is_racy {
            self.is_racy.store(false, Relaxed);
        }
        self.pending_checks.settle(&pending_checks);
        Ok(true)
    }

    /// Counts a miss, and returns how many came before. Context: any.
    pub(crate) fn count_miss(&self) -> u32 {
        self.misses.fetch_add(1, Relaxed)
    }

    /// Says what must be built for it to be [ready](Self::is_ready), if anything. Context: any.
    pub(crate) fn request(&self, sources: Sources, address: Option<u64>) -> Option<BuildRequest> {
        let layout = self
            .layout
            .as_ref()
            .filter(|_| !self.is_ready(sources, address))?;
        let pieces = self.tables(sources).pieces.zip(address);
        let parts = pieces.map_or(1, |(pieces, _)| pieces.count() as u64);
        Some(BuildRequest {
            origin: self.origin,
            sources,
            piece: pieces.map(|(pieces, address)| pieces.find(address)),
            cost: layout.build_cost(sources).checked_div(parts)?.max(1),
            even_if_divided: true,
        })
    }

    /// Context: any.
    fn tables(&self, sources: Sources) -> &TableSet {
        let [neither, sframe, eh_frame, both] = &self.tables;
        let wants = |source| sources.contains(source);
        match (wants(Sources::SFRAME), wants(Sources::EH_FRAME)) {
            (false, false) => neither,
            (true, false) => sframe,
            (false, true) => eh_frame,
            (true, true) => both,
        }
    }

    /// Tells whether a table for `sources` was built or refused: one that covers the link-time
    /// `address`, or with `None` the whole file's. Context: any.
    pub(crate) fn is_ready(&self, sources: Sources, address: Option<u64>) -> bool {
        let tables = self.tables(sources);
        self.layout.is_none()
            || match address {
                Some(address) => tables.find(address, 0).is_some(),
                None => tables.whole.as_ref().is_some(),
            }
    }

    /// Tells whether it is large enough to be compiled in pieces. Context: any.
    pub(crate) fn is_divided(&self, sources: Sources) -> bool {
        self.tables(sources).pieces.is_some()
    }

    /// Turns an address in a mapping into a link-time one, if the file has code there.
    ///
    /// Context: any.
    pub(crate) fn link_address(&self, mapping: &Mapping, address: u64) -> Option<u64> {
        Some(address.wrapping_sub(load_bias(self.layout.as_ref()?, self.base, mapping)?))
    }

    /// Describes a mapping of the file around an address, unless the table for that is still to be
    /// built. Context: any.
    #[inline]
    pub(crate) fn code_range(
        &self,
        mapping: &Mapping,
        address: u64,
        sources: Sources,
    ) -> Option<CodeRange<'_>> {
        self.mark_used();
        let code_range = CodeRange::bare(mapping);
        match (self.layout.as_ref()).and_then(|layout| load_bias(layout, self.base, mapping)) {
            Some(bias) => self.narrow_range(code_range, address, bias, sources),
            None => Some(code_range),
        }
    }

    /// Does the same for all of a mapping with this load bias. Context: any.
    #[inline(always)]
    pub(crate) fn narrow_range<'a>(
        &'a self,
        mut code_range: CodeRange<'a>,
        address: u64,
        bias: u64,
        sources: Sources,
    ) -> Option<CodeRange<'a>> {
        let (table, range) = self.tables(sources).find(address, bias)?;
        code_range.narrow(range);
        code_range.table = table.map(|table| (table, bias));
        Some(code_range)
    }

    /// Tells whether this task's walk may use it for the file that has `key` now, and notes that use.
    ///
    /// Context: any.
    #[inline]
    pub(crate) fn serves(&self, key: &FileKey) -> bool {
        let serves = self.matches(key) && self.is_verified();
        if serves {
            self.mark_used();
        }
        serves
    }

    /// Builds a piece for `sources`, or with `None` the whole table, unless that exists. The caller
    /// has the reader's permit. Context: task, may sleep.
    pub(crate) fn build(
        &self,
        reader: &mut FileReader,
        sources: Sources,
        piece: Option<usize>,
    ) -> Result<Built, Interrupted> {
        let tables = self.tables(sources);
        let Some(layout) = self.layout.as_ref().filter(|_| !tables.has_whole()) else {
            return Ok(Built::Nothing);
        };
        let slot = piece.map_or(Some(&tables.whole), |piece| tables.piece(piece));
        let slot = slot.ok_or(Interrupted)?;
        if slot.as_ref().is_some() {
            return Ok(Built::Nothing);
        }
        // A table is large, and each move of one would take kernel stack that the build needs.
        let reading = reader.begin_reading()?;
        reader.set_base(self.base);
        let mut built = match piece {
            None => Table::build(reader, layout, sources | Sources::FP),
            Some(_) if tables.bytes() > MAX_BYTES => Err(Error::TooManyRows),
            Some(piece) => Table::build_piece(reader, layout, sources | Sources::FP, piece),
        };
        reader.end_reading(reading)?;
        keep(tables, slot, &mut built)
    }

    /// Returns the figures for each choice of sources that has tables, the widest last.
    ///
    /// Context: task.
    pub(crate) fn stats(&self) -> impl Iterator<Item = Stats> + '_ {
        (self.tables.iter()).filter_map(|tables| tables.stats().reduce(Stats::plus))
    }

    /// Returns the memory that the file holds. Context: any.
    pub(crate) fn bytes(&self) -> u64 {
        let own = const { size_of::<Self>().next_power_of_two() as u64 };
        (self.tables.iter().map(TableSet::bytes)).fold(own, u64::saturating_add)
    }

    /// Tells whether it holds any memory for tables. Context: any.
    pub(crate) fn has_tables(&self) -> bool {
        self.tables.iter().any(|tables| tables.bytes() != 0)
    }

    /// Tells whether it holds much memory, or may come to. Context: any.
    pub(crate) fn is_large(&self, sources: Sources) -> bool {
        self.bytes() > LARGE_BYTES || self.is_divided(sources)
    }

    /// Context: any.
    #[inline]
    fn mark_used(&self) {
        // Look first, so that the CPUs can go on sharing the cache line.
        if self.used.load(Relaxed) == 0 {
            self.used.store(1, Relaxed);
        }
    }

    /// Tells whether it was used since the last call. Context: any.
    pub(crate) fn take_used(&self) -> bool {
        self.used.xchg(0, Relaxed) != 0
    }
}
