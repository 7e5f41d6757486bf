// SPDX-License-Identifier: GPL-2.0-only

//! Holding the files that recorded tasks map, until their recorder has had a look at them.
//!
//! A short program may have ended, and its file be deleted, before the recorder learns of either.
//! Nothing else would then lead to its symbols.
//!
//! A file is offered before perf writes the record of its mapping. A recorder that has read all records
//! up to some time may therefore let go only of the files whose mappers were done by then.
//!
//! The recorder is also told of files that get a shared mapping for writing, of which inotify tells
//! only when that ends.

use crate::{
    sframe::abi,
    sys::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        cpu,
        file::{FileKey, FileSlot, MappedFile, Storage},
        memory::Payer,
        perf,
        rcu::RcuSets,
        task,
        task_work::{Pool, Request, Work, Worker},
    },
};
use kernel::{
    new_mutex,
    pid_namespace::PidNamespace,
    prelude::*,
    sync::{aref::ARef, rcu, Arc, Mutex},
};

/// The mappings that one recorder may be behind by.
const SLOTS: usize = 2048;
/// There is a place for the holder of each of 64 recordings.
const SET_BITS: u32 = 3;
/// A thread has a work only until its system call returns.
const WORK_BITS: u32 = 10;

/// What the time of a [`Slot`] is while it has no file, and while one task is changing it.
const FREE: u64 = 0;
const TAKEN: u64 = u64::MAX;

/// No time has this bit.
const UNDER_WAY: u64 = 1 << 63;

/// Returns what stands for the current thread in [`Slot::done`]. Context: task.
fn under_way() -> u64 {
    UNDER_WAY | u64::from(current!().pid() as u32)
}

/// Whose mappings count.
const NOBODY: u32 = 0;
const FOLLOWED: u32 = 1;
const EVERYBODY: u32 = 2;

struct Slot {
    time: Atomic<u64>,
    /// A time by which perf had written the mapping's record, and until then the mapper's [`under_way`].
    done: Atomic<u64>,
    pid: Atomic<u32>,
    address: Atomic<u64>,
    is_private: Atomic<u32>,
    file: FileSlot,
}

/// The files of one recording.
///
/// Its last reference may go in a softirq, where no file can be closed. So its owner empties it, a
/// grace period after its [`Subscription`] has gone.
pub(crate) struct FileHolder {
    slots: KVVec<Slot>,
    /// At least the number of slots that are not free.
    count: Atomic<usize>,
    namespace: ARef<PidNamespace>,
    scope: Atomic<u32>,
    /// That of the events which [`FOLLOWED`] tasks have.
    identity: [Atomic<u64>; 2],
    /// The inodes of [`abi::Shared`].
    shared: [Atomic<u64>; 32],
}

impl FileHolder {
    /// Context: task, may sleep.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let mut slots = KVVec::with_capacity(SLOTS, Payer::Caller.flags())?;
        for _ in 0..SLOTS {
            let slot = Slot {
                time: Atomic::new(FREE),
                done: Atomic::new(0),
                pid: Atomic::new(0),
                address: Atomic::new(0),
                is_private: Atomic::new(0),
                file: FileSlot::new(),
            };
            slots.push(slot, GFP_KERNEL)?;
        }
        let holder = Self {
            slots,
            count: Atomic::new(0),
            namespace: current!().get_pid_ns().ok_or(ESRCH)?,
            scope: Atomic::new(NOBODY),
            identity: [0; 2].map(Atomic::new),
            shared: [0; 32].map(Atomic::new),
        };
        Ok(Arc::new(holder, GFP_KERNEL)?)
    }

    /// Notes an event that follows tasks, or without `identity` one that watches a whole CPU. Calls
    /// must not overlap. Context: any.
    pub(crate) fn note_event(&self, identity: Option<[u64; 2]>) {
        match identity {
            None => self.scope.store(EVERYBODY, Release),
            Some(identity) if self.scope.load(Relaxed) == NOBODY => {
                for (word, value) in self.identity.iter().zip(identity) {
                    word.store(value, Relaxed);
                }
                self.scope.store(FOLLOWED, Release);
            }
            Some(_) => {}
        }
    }

    /// Holds a file that this task has mapped, if the task is recorded, and returns the index of its
    /// slot. Context: task.
    fn offer(&self, address: u64, file: &MappedFile) -> Option<usize> {
        let is_recorded = match self.scope.load(Acquire) {
            FOLLOWED => perf::follows(
                current!(),
                self.identity.each_ref().map(|it| it.load(Relaxed)),
            ),
            scope => scope == EVERYBODY,
        };
        if !is_recorded || self.count.load(Relaxed) >= SLOTS {
            return None;
        }
        let pid = Some(task::ids(current!(), &self.namespace).pid).filter(|&pid| pid != 0)?;
        let claim = |(_, slot): &(usize, &Slot)| {
            slot.time.load(Relaxed) == FREE && slot.time.cmpxchg(FREE, TAKEN, Acquire).is_ok()
        };
        let (index, slot) = self.slots.iter().enumerate().find(claim)?;
        self.count.add(1, Relaxed);
        slot.done.store(under_way(), Relaxed);
        slot.pid.store(pid, Relaxed);
        slot.address.store(address, Relaxed);
        slot.is_private.store(file.is_private().into(), Relaxed);
        slot.file.fill(file);
        slot.time.store(cpu::now().max(1), Release);
        Some(index)
    }

    /// Notes when this thread is done with its mappings in the slots up to index `last`. Context: task.
    fn note_done(&self, last: usize, time: u64) {
        let mine = under_way();
        for slot in self.slots.iter().take(last.saturating_add(1)) {
            if slot.done.load(Relaxed) == mine {
                // It fails if the slot has just gone to another mapping.
                let _ = slot.done.cmpxchg(mine, time, Relaxed);
            }
        }
    }

    /// Empties a slot, unless that has changed since it showed `time`. Returns its file, and whether
    /// that was private. Context: task.
    fn take(&self, slot: &Slot, time: u64) -> Option<(MappedFile, bool)> {
        slot.time.cmpxchg(time, TAKEN, Acquire).ok()?;
        let (file, is_private) = (slot.file.take(), slot.is_private.load(Relaxed) != 0);
        slot.time.store(FREE, Release);
        self.count.fetch_sub(1, Relaxed);
        Some((file?, is_private))
    }

    /// Returns the slots that were filled up to `limit`, each with its time. Context: any.
    fn filled(&self, limit: u64) -> impl Iterator<Item = (&Slot, u64)> {
        let slots = self.slots.iter().map(|it| (it, it.time.load(Acquire)));
        slots.filter(move |&(_, time)| time != FREE && time != TAKEN && time <= limit)
    }

    /// Gives the caller a descriptor for the file of a mapping. Context: task, may sleep.
    pub(crate) fn open(&self, mapped: &abi::Mapped) -> Result<isize> {
        let is_it = |&(slot, _): &(&Slot, u64)| {
            (slot.pid.load(Relaxed), slot.address.load(Relaxed)) == (mapped.pid, mapped.address)
        };
        let found = self.filled(mapped.time).filter(is_it);
        let (slot, time) = found.max_by_key(|&(_, time)| time).ok_or(ENOENT)?;
        let (file, is_private) = self.take(slot, time).ok_or(ENOENT)?;
        file.open_for_caller(is_private)
    }

    /// Returns the files that were noted as shared since the last call. Context: any.
    pub(crate) fn take_shared(&self) -> abi::Shared {
        let take = |place: &Atomic<u64>| match place.load(Relaxed) {
            0 => 0,
            _ => place.xchg(0, Relaxed),
        };
        let inodes = self.shared.each_ref().map(take);
        abi::Shared { inodes }
    }

    /// Lets go of the files whose mappers were done before `limit`, or with `u64::MAX` of all.
    ///
    /// Context: task, may sleep.
    pub(crate) fn release(&self, limit: u64) {
        if self.count.load(Relaxed) != 0 {
            for (slot, time) in self.filled(limit) {
                let done = slot.done.load(Relaxed);
                if limit == u64::MAX || done < limit.min(UNDER_WAY) {
                    drop(self.take(slot, time));
                }
            }
        }
    }
}

/// The holders of the recordings that are running.
#[pin_data]
pub(crate) struct FileHolders {
    places: RcuSets<FileHolder>,
    count: Atomic<usize>,
    /// It is held while a free place is found and filled.
    #[pin]
    subscribing: Mutex<()>,
}

impl FileHolders {
    /// Context: task, may sleep.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let holders = try_pin_init!(Self {
            places: RcuSets::new(SET_BITS)?,
            count: Atomic::new(0),
            subscribing <- new_mutex!(()),
        });
        Arc::pin_init(holders, GFP_KERNEL)
    }

    /// Context: task.
    fn note_done(&self, last: usize, time: u64) {
        for holder in self.places.values(&rcu::read_lock()) {
            holder.note_done(last, time);
        }
    }
}

impl Worker for Arc<FileHolders> {
    /// A work's first word is the highest index of its slots. Context: task.
    fn run(&self, work: &Work) {
        let [last, ..] = work.data();
        self.note_done(last as usize, cpu::now());
    }
}

/// The way from the drop-in's hook to the holders.
pub(crate) struct MmapNotifier(Pool<Arc<FileHolders>>);

impl MmapNotifier {
    /// Context: task, may sleep.
    pub(crate) fn new(holders: Arc<FileHolders>) -> Result<Self> {
        Pool::new(WORK_BITS, holders).map(Self)
    }

    /// Offers each holder a file that this task is mapping. Opening one that is not local might
    /// never end. Context: task.
    pub(crate) fn offer(&self, address: u64, file: &MappedFile) {
        let holders = self.0.worker();
        if holders.count.load(Relaxed) == 0 || file.storage() != Storage::Local || file.is_writer()
        {
            return;
        }
        // An earlier mapping of this system call has its record by now.
        self.0.settle(|work| holders.run(work));
        let rcu = rcu::read_lock();
        let slots = (holders.places.values(&rcu)).filter_map(|it| it.offer(address, file));
        if let Some(last) = slots.max() {
            let data = [last as u64, 0, 0];
            match self.0.request(Some(|| data)) {
                Request::Pending(queued) if queued == data => {}
                // The task is dying, and will run none of this code.
                Request::Refused => holders.note_done(last, cpu::now()),
                _ => holders.note_done(last, cpu::now().saturating_add(cpu::SECOND)),
            }
        }
    }

    /// Tells each holder of a file with code that can be changed through a mapping. Context: any.
    pub(crate) fn note_shared(&self, file: &FileKey) {
        let is_noted = |place: &Atomic<u64>| {
            (place.cmpxchg(0, file.number, Relaxed)).map_or_else(|it| it == file.number, |_| true)
        };
        for holder in self.0.worker().places.values(&rcu::read_lock()) {
            holder.shared.iter().any(is_noted);
        }
    }
}

/// A holder's place among those that are offered files.
pub(crate) struct Subscription {
    holders: Arc<FileHolders>,
    index: usize,
    pub(crate) holder: Arc<FileHolder>,
}

impl Subscription {
    /// Context: task, may sleep.
    pub(crate) fn new(holders: &Arc<FileHolders>, holder: Arc<FileHolder>) -> Result<Self> {
        let _alone = holders.subscribing.lock();
        let mut places = holders.places.slots().iter().enumerate();
        let free = places.find(|(_, place)| place.get(&rcu::read_lock()).is_none());
        let (index, place) = free.ok_or(EMFILE)?;
        place.set(holder.clone())?;
        holders.count.add(1, Relaxed);
        Ok(Self {
            holders: holders.clone(),
            index,
            holder,
        })
    }
}

impl Drop for Subscription {
    /// Context: task.
    fn drop(&mut self) {
        if let Some(place) = self.holders.places.slots().get(self.index) {
            place.clear();
        }
        self.holders.count.fetch_sub(1, Relaxed);
    }
}

/// Empties a holder when it is dropped.
pub(crate) struct Owner(pub(crate) Arc<FileHolder>);

impl Drop for Owner {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        self.0.release(u64::MAX);
    }
}
