// SPDX-License-Identifier: GPL-2.0-only

//! The files that the module knows, shared by all processes.
//!
//! The cache is set-associative: a file's inode chooses one set of eight slots. So a lookup takes no
//! lock and a bounded time, as an NMI needs. Nothing is kept for a process. Each walk goes from
//! address to mapping to file, and so nothing can go stale on fork, `dlclose` or exit.
//!
//! A file gets its entry in two steps. *Registering* it usually reads only its headers. *Building*
//! compiles its unwind sections into a table, which can take a thousand times as long.
//!
//! A file is dropped when its set is full, when the tables exceed their limit, and when the machine
//! is short of memory. `eviction.rs` chooses which.

use super::{
    eviction::{Clock, Slots},
    file::{CachedFile, Churn, Headers, FREQUENT_CHANGES},
    reader::FileReader,
    request::{BuildRequest, HUGE},
    set::Built,
};
use crate::{
    semaphore::{self, Permit, TIMEOUT},
    sframe::{abi, elf::Interrupted, stack::Sources},
    sys::{
        atomic::{Atomic, Relaxed},
        cpu::{self, SECOND},
        file::FileKey,
        memory::{Reclaim, Reclaimed},
        mm::Mapping,
        rcu::{RcuSets, RcuSlot},
        task::User,
    },
};
use kernel::{
    new_mutex,
    page::PAGE_SIZE,
    prelude::*,
    sync::{rcu, Arc, Mutex},
};

const SET_BITS: u32 = 10;

/// A file that changes more often than this within [`CHURN_TIME`] gets no tables for the rest of it.
const MAX_CHANGES: u32 = 32;
const CHURN_TIME: u64 = 10 * SECOND;

/// How long to wait after a huge build has failed, which may have taken long.
const RETRY_TIME: u64 = 10 * SECOND;

/// What only the holder of `writer` changes.
#[derive(Default)]
struct Writer {
    clock: Clock,
    builds: u64,
    refused_files: u64,
    failed_builds: u64,
    damaged_functions: u64,
    overruled_functions: u64,
}

/// Adds to a counter.
fn count(counter: &mut u64, amount: u64) {
    *counter = counter.saturating_add(amount);
}

/// Some of the cache's slots, while the `writer` is locked. Context: task.
struct Locked<'a>(&'a [RcuSlot<CachedFile>], &'a rcu::Guard);

impl Locked<'_> {
    fn get(&self, index: usize) -> Option<&Arc<CachedFile>> {
        self.0.get(index)?.get(self.1)
    }
}

impl Slots for Locked<'_> {
    type User = User;

    fn count(&self) -> usize {
        self.0.len()
    }

    fn weight(&self, index: usize) -> Option<(User, u64)> {
        self.get(index).map(|entry| (entry.user, entry.bytes()))
    }

    fn has_tables(&self, index: usize) -> bool {
        self.get(index).is_some_and(|entry| entry.has_tables())
    }

    fn take_used(&self, index: usize) -> bool {
        self.get(index).is_some_and(|entry| entry.take_used())
    }

    fn clear(&self, index: usize) {
        if let Some(slot) = self.0.get(index) {
            slot.clear();
        }
    }
}

/// Leads to an entry without a search, for as long as that is in the cache. It holds no reference.
#[derive(Clone, Copy, zerocopy_derive::FromZeros)]
#[repr(C, packed(4))]
pub(crate) struct EntryHandle {
    id: u64,
    slot: u32,
}

#[pin_data]
pub(crate) struct Cache {
    sets: RcuSets<CachedFile>,
    byte_limit: u64,
    /// The memory of the files when it was last added up, less what the shrinker has taken since.
    reclaimable: Atomic<u64>,
    /// Whether each new mapping of a file is followed by [`CachedFile::note_mapping`].
    verifies: Atomic<bool>,
    /// Held to change a slot, and never during I/O.
    #[pin]
    writer: Mutex<Writer>,
}

impl Cache {
    /// Context: task, may sleep.
    pub(crate) fn new(byte_limit: u64) -> Result<Arc<Self>> {
        let cache = try_pin_init!(Self {
            sets: RcuSets::new(SET_BITS)?,
            byte_limit,
            reclaimable: Atomic::new(0),
            verifies: Atomic::new(false),
            writer <- new_mutex!(Writer::default()),
        });
        Arc::pin_init(cache, GFP_KERNEL)
    }

    /// Promises a call of [`CachedFile::note_mapping`] for each new mapping. Context: any.
    pub(crate) fn expect_verification(&self) {
        self.verifies.store(true, Relaxed);
    }

    /// Returns the entries among which a file's would be. Context: any.
    #[inline]
    fn candidates<'a>(
        &'a self,
        key: &FileKey,
        rcu: &'a rcu::Guard,
    ) -> impl Iterator<Item = &'a Arc<CachedFile>> {
        (self.sets.set(key.inode).iter()).filter_map(|slot| slot.get(rcu))
    }

    /// Finds the entry for any version of a file. Context: any.
    fn last_version<'a>(
        &'a self,
        key: &FileKey,
        rcu: &'a rcu::Guard,
    ) -> Option<&'a Arc<CachedFile>> {
        (self.candidates(key, rcu)).find(|entry| entry.key.same_file(key))
    }

    /// Forgets a file that can be changed through a shared mapping. Tells whether its code was known.
    ///
    /// Context: any.
    pub(crate) fn invalidate(&self, key: &FileKey) -> bool {
        let rcu = rcu::read_lock();
        let old = self.last_version(key, &rcu).filter(|old| !old.is_jit());
        old.inspect(|old| old.invalidate()).is_some()
    }

    /// Finds a file's entry, without taking a reference. Context: any.
    #[inline]
    fn peek<'a>(&'a self, key: &FileKey, rcu: &'a rcu::Guard) -> Option<&'a Arc<CachedFile>> {
        (self.candidates(key, rcu)).find(|entry| entry.matches(key))
    }

    /// Does the same for what a mapping shows, which may be a library inside its file. Context: any.
    #[inline]
    pub(crate) fn peek_mapped<'a>(
        &'a self,
        mapping: &Mapping,
        rcu: &'a rcu::Guard,
    ) -> Option<&'a Arc<CachedFile>> {
        let key = mapping.key()?;
        let file = self.peek(key, rcu)?;
        match file.member_at(key, mapping.loader_offset()) {
            Some(member) => self.peek(&member, rcu),
            None => Some(file),
        }
    }

    /// There is none for a library inside another file, which depends on two entries. Context: any.
    pub(crate) fn handle(&self, entry: &CachedFile, rcu: &rcu::Guard) -> Option<EntryHandle> {
        let is_it = |slot: &RcuSlot<CachedFile>| slot.get(rcu).is_some_and(|it| it.id == entry.id);
        let slot = self.sets.position(entry.key.inode, is_it)? as u32;
        Some(EntryHandle { id: entry.id, slot }).filter(|_| !entry.key.is_member())
    }

    /// Returns a handle's entry, which may be stale by now. Context: any.
    #[inline]
    pub(crate) fn redeem<'a>(
        &'a self,
        handle: EntryHandle,
        rcu: &'a rcu::Guard,
    ) -> Option<&'a CachedFile> {
        let entry = self.sets.slots().get(handle.slot as usize)?.get(rcu)?;
        Some(&**entry).filter(|entry| entry.id == handle.id)
    }

    /// Finds the entry for a reader, which it [narrows](CachedFile::narrow) to a library inside its file. Context: task.
    pub(crate) fn find(&self, reader: &mut FileReader) -> Option<Arc<CachedFile>> {
        let file = self.get(reader.key())?;
        match file.narrow(reader) {
            true => self.get(reader.key()),
            false => Some(file),
        }
    }

    /// Context: task.
    pub(crate) fn get(&self, key: &FileKey) -> Option<Arc<CachedFile>> {
        self.peek(key, &rcu::read_lock()).cloned()
    }

    /// Returns the file's entry in a form that a walk may keep while it waits. Eviction cannot
    /// free it meanwhile, so a large one takes a permit of [`semaphore::LARGE_TABLE_USERS`].
    ///
    /// Context: task, may sleep.
    #[inline(never)]
    pub(crate) fn hold(
        &self,
        entry: Arc<CachedFile>,
        reader: &FileReader,
        sources: Sources,
    ) -> Option<(Arc<CachedFile>, Option<Permit<'static>>)> {
        if !entry.is_large(sources) {
            return Some((entry, None));
        }
        if let permit @ Some(_) = semaphore::LARGE_TABLE_USERS.try_acquire() {
            return Some((entry, permit));
        }
        drop(entry);
        let permit = semaphore::LARGE_TABLE_USERS.acquire(TIMEOUT).ok()?;
        Some((self.get(reader.key())?, Some(permit)))
    }

    /// Returns the file's entry. It verifies one that has a check pending, and makes one if there is none.
    ///
    /// Context: task, may sleep.
    pub(crate) fn register(
        &self,
        reader: &mut FileReader,
        origin: u32,
    ) -> Result<Arc<CachedFile>, Interrupted> {
        if let Some(entry) = self.find(reader).filter(|it| it.is_verified_for(reader)) {
            return Ok(entry);
        }
        let _permit = self.counted(reader.permit(true))?;
        self.register_with_permit(reader, origin)
    }

    /// The same for a caller that has the reader's permit, and may have waited long for it.
    ///
    /// Context: task, may sleep.
    #[inline]
    pub(crate) fn register_with_permit(
        &self,
        reader: &mut FileReader,
        origin: u32,
    ) -> Result<Arc<CachedFile>, Interrupted> {
        let file = self.register_as_is(reader, origin)?;
        match file.narrow(reader) {
            true => self.register_as_is(reader, origin),
            false => Ok(file),
        }
    }

    /// Out of line, so that its frame is not below a build's. Context: task, may sleep.
    #[inline(never)]
    fn register_as_is(
        &self,
        reader: &mut FileReader,
        origin: u32,
    ) -> Result<Arc<CachedFile>, Interrupted> {
        reader.update_ctime();
        if let Some(entry) = self.get(reader.key()) {
            if entry.is_verified_for(reader) || self.counted(entry.verify(reader))? {
                return Ok(entry);
            }
        }
        let churn = self.churn(reader.key());
        let read = Headers::read(reader, churn.changes_often);
        let headers = self.counted(read.as_ref().map_err(|&error| error))?;
        self.counted(self.enter(reader, origin, churn, headers))
    }

    /// Returns how often a file has changed lately, if it has done so again. Context: any.
    fn churn(&self, key: &FileKey) -> Churn {
        let (now, rcu) = (cpu::now(), rcu::read_lock());
        let old = self.last_version(key, &rcu).map(|old| old.churn);
        let old = old.filter(|old| now.saturating_sub(old.since) < CHURN_TIME);
        let (changes, since) =
            old.map_or((0, now), |old| (old.changes.saturating_add(1), old.since));
        let changes_often = changes >= FREQUENT_CHANGES && self.verifies.load(Relaxed);
        Churn {
            changes,
            since,
            changes_often,
        }
    }

    /// Counts a failure that is not remembered. Context: task, may sleep.
    fn counted<T>(&self, result: Result<T, Interrupted>) -> Result<T, Interrupted> {
        result.inspect_err(|_| self.count_failure())
    }

    /// Context: task, may sleep.
    pub(crate) fn count_failure(&self) {
        count(&mut self.writer.lock().failed_builds, 1);
    }

    /// Adds the file's entry, unless another task was first. Out of line, so that its large frame
    /// is not below the file's reads. Context: task, may sleep.
    #[inline(never)]
    fn enter(
        &self,
        reader: &FileReader,
        origin: u32,
        churn: Churn,
        headers: &Headers,
    ) -> Result<Arc<CachedFile>, Interrupted> {
        let key = *reader.key();
        let mut writer = self.writer.lock();
        if let Some(entry) = self.get(&key) {
            return Ok(entry);
        }
        let slot = self.choose_slot(&key, &mut writer).ok_or(Interrupted)?;
        if headers.layout.is_some() && churn.changes > MAX_CHANGES {
            return Err(Interrupted);
        }
        let last = slot.get(&rcu::read_lock()).cloned();
        let entry = CachedFile::new(reader, origin, churn, headers, last.as_deref());
        let (entry, replaces) = (entry.map_err(|_| Interrupted)?, last.is_some());
        slot.set(entry.clone()).map_err(|_| Interrupted)?;
        count(&mut writer.clock.evictions, replaces.into());
        Ok(entry)
    }

    /// Chooses the slot for a new entry: that of the file's last version, or an empty one, or one
    /// that was not used lately. Context: task.
    fn choose_slot(&self, key: &FileKey, writer: &mut Writer) -> Option<&RcuSlot<CachedFile>> {
        let rcu = rcu::read_lock();
        let set = self.sets.set(key.inode);
        let holds_file =
            |slot: &&RcuSlot<CachedFile>| slot.get(&rcu).is_some_and(|old| old.key.same_file(key));
        let empty = || set.iter().find(|slot| slot.get(&rcu).is_none());
        (set.iter().find(holds_file).or_else(empty))
            .or_else(|| set.get(writer.clock.choose_in_set(&Locked(set, &rcu))?))
    }

    /// Returns the file's entry with a table for `sources`: one that covers the link-time
    /// `address`, or with `None` the whole file's. This task builds it, and drops the entry while
    /// it waits for a permit, so that waiters keep no tables from being freed.
    ///
    /// Context: task, may sleep.
    pub(crate) fn build(
        &self,
        entry: Arc<CachedFile>,
        reader: &mut FileReader,
        sources: Sources,
        address: Option<u64>,
    ) -> Result<Arc<CachedFile>, Interrupted> {
        let Some(request) = entry.request(sources, address) else {
            return Ok(entry);
        };
        drop(entry);
        let _permit = self.counted(reader.permit(false))?;
        self.build_with_permit(reader, &request, || ())
    }

    /// Has this task build a table, unless it would have to wait for a permit. Context: task, may sleep.
    pub(crate) fn build_if_free(&self, reader: &mut FileReader, request: &BuildRequest) {
        if let Some(_permit) = reader.try_permit() {
            // It is counted, and a walk will try again.
            let _ = self.build_with_permit(reader, request, || ());
        }
    }

    /// Builds a table for a caller that has a permit. What `begin` returns is held during the build
    /// itself. Context: task, may sleep.
    #[inline(always)]
    pub(crate) fn build_with_permit<T>(
        &self,
        reader: &mut FileReader,
        request: &BuildRequest,
        begin: impl FnOnce() -> T,
    ) -> Result<Arc<CachedFile>, Interrupted> {
        let entry = self.register_with_permit(reader, request.origin)?;
        let (bytes, held) = (entry.bytes(), begin());
        let built = entry.build(reader, request.sources, request.piece);
        drop(held);
        if built.is_err() && !reader.is_abandoned() {
            self.count_failure();
            if request.cost > HUGE {
                (entry.retry_time).store(cpu::now().saturating_add(RETRY_TIME), Relaxed);
            }
        }
        // Even a failure may have left the slots for a file's pieces.
        let added = built.as_ref().unwrap_or(&Built::Nothing);
        if !matches!(added, Built::Nothing) || entry.bytes() != bytes {
            self.account_for(&entry, added);
        }
        built.map(|_| entry)
    }

    /// Counts a new table or a refusal, if there is one, and makes room. Context: task, may sleep.
    #[inline(never)]
    fn account_for(&self, entry: &CachedFile, built: &Built) {
        let mut writer = self.writer.lock();
        match built {
            Built::Table(stats) => {
                count(&mut writer.builds, 1);
                count(
                    &mut writer.damaged_functions,
                    stats.damaged_functions.into(),
                );
                count(
                    &mut writer.overruled_functions,
                    stats.overruled_functions.into(),
                );
            }
            Built::Refusal => count(&mut writer.refused_files, 1),
            Built::Nothing => {}
        }
        self.trim(entry, &mut writer);
    }

    /// Drops files, the unused first and never `keep`, until the rest fit. Context: task.
    fn trim(&self, keep: &CachedFile, writer: &mut Writer) {
        let rcu = rcu::read_lock();
        let slots = Locked(self.sets.slots(), &rcu);
        let keeps = |index| slots.get(index).is_some_and(|old| old.key == keep.key);
        let bytes = writer.clock.trim(&slots, self.byte_limit, keeps);
        self.reclaimable.store(bytes, Relaxed);
    }

    /// Fills in the cache's part of the status. Context: task, may sleep.
    pub(crate) fn describe(&self, status: &mut abi::Status) {
        let writer = self.writer.lock();
        status.byte_limit = self.byte_limit;
        status.builds = writer.builds;
        status.evictions = writer.clock.evictions;
        status.refused_files = writer.refused_files;
        status.failed_builds = writer.failed_builds;
        status.damaged_functions = writer.damaged_functions;
        status.overruled_functions = writer.overruled_functions;
        for entry in self.sets.values(&rcu::read_lock()) {
            count(&mut status.files, 1);
            count(&mut status.bytes, entry.bytes());
            for stats in entry.stats() {
                count(&mut status.tables, 1);
                count(&mut status.rows, stats.rows.into());
            }
        }
    }
}

impl Reclaim for Arc<Cache> {
    fn count(&self) -> usize {
        (self.reclaimable.load(Relaxed) as usize).div_ceil(PAGE_SIZE)
    }

    fn scan(&self, pages: usize) -> Reclaimed {
        let mut done = Reclaimed::default();
        let Some(mut writer) = self.writer.try_lock() else {
            return done;
        };
        let (rcu, wanted) = (rcu::read_lock(), pages.saturating_mul(PAGE_SIZE) as u64);
        let (scanned, freed) = writer
            .clock
            .shrink(&Locked(self.sets.slots(), &rcu), wanted);
        let left = match scanned {
            0 => 0,
            _ => self.reclaimable.load(Relaxed).saturating_sub(freed),
        };
        self.reclaimable.store(left, Relaxed);
        // Rounding up would use up a search before it has come round twice.
        done.scanned = (scanned as usize / PAGE_SIZE).max((scanned != 0).into());
        done.pages = freed as usize / PAGE_SIZE;
        done
    }
}
