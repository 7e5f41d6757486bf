// SPDX-License-Identifier: GPL-2.0-only

//! The registered code of each process, in a form that any context can search.

use super::quota::{Charge, Quotas};
use crate::{
    kvmalloc::Kvmalloc,
    sframe::{abi, table::Table},
    sys::{
        atomic::{Atomic, Relaxed},
        cpu,
        mm::MmId,
        rcu::{RcuSets, RcuSlot},
    },
    tables::range::CodeRange,
};
use core::ops::Range;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{rcu, Arc, Mutex},
};

/// The most registrations of one process. Each change copies their list.
const MAX_REGISTRATIONS: usize = 8192;
/// What a process with registrations is charged, so that no user can fill the sets.
const SPACE_COST: usize = 64 << 10;
/// What it is charged for each registration, besides the table.
const REGISTRATION_COST: usize = 64;
const SET_BITS: u32 = 11;

/// A compiled table, with addresses that count from the start of its text.
pub(super) struct Region {
    pub(super) text: Range<u64>,
    pub(super) table: Table<Kvmalloc>,
    pub(super) _charge: Charge,
}

/// A region in one process.
pub(super) struct Registration {
    region: Arc<Region>,
    /// When it ended, or `u64::MAX`. Unmapping may not allocate, so it cannot replace the list.
    ended: Atomic<u64>,
}

/// Context: any, unless a function says otherwise.
impl Registration {
    /// Context: task, may sleep.
    pub(super) fn new(region: Arc<Region>) -> Result<Arc<Self>> {
        let ended = Atomic::new(u64::MAX);
        Ok(Arc::new(Self { region, ended }, GFP_KERNEL)?)
    }

    /// Makes the same for another process. Context: task, may sleep.
    pub(super) fn copy(&self) -> Result<Arc<Self>> {
        Self::new(self.region.clone())
    }

    pub(super) fn text(&self) -> &Range<u64> {
        &self.region.text
    }

    pub(super) fn end(&self) {
        let _ = self.ended.cmpxchg(u64::MAX, cpu::now(), Relaxed);
    }

    fn is_alive(&self) -> bool {
        self.ended.load(Relaxed) == u64::MAX
    }
}

/// One version of a process's registrations, sorted by address and not overlapping.
pub(crate) struct Space {
    mm: MmId,
    registrations: KVVec<Arc<Registration>>,
    _charge: Charge,
}

/// Context: any.
impl Space {
    /// Returns the last registration before an address, and those that end after it.
    fn split(&self, address: u64) -> (Option<&Arc<Registration>>, &[Arc<Registration>]) {
        // `partition_point` has overflow checks, and this path is to have no way to panic.
        let (mut index, mut end) = (0, self.registrations.len());
        while index < end {
            let middle = index.wrapping_add(end) >> 1;
            match self.registrations.get(middle) {
                Some(at) if at.text().end <= address => index = middle.wrapping_add(1),
                _ => end = middle,
            }
        }
        let (before, after) = self
            .registrations
            .split_at_checked(index)
            .unwrap_or_default();
        (before.last(), after)
    }

    pub(super) fn alive_at(&self, time: u64) -> impl Iterator<Item = &Arc<Registration>> {
        let all = self.registrations.iter();
        all.filter(move |registration| registration.ended.load(Relaxed) > time)
    }

    /// Narrows `text`, the mapping at `address`, to the registered code there or to the gap between
    /// two. Tells whether it is registered code.
    pub(crate) fn refine<'a>(&'a self, address: u64, text: &mut CodeRange<'a>) -> bool {
        let (before, after) = self.split(address);
        let mut range = before.map_or(0, |before| before.text().end)..u64::MAX;
        let mut registered = false;
        match after.first() {
            Some(next) if next.text().contains(&address) => {
                range = next.text().clone();
                registered = next.is_alive();
                if registered {
                    text.table = Some((&next.region.table, range.start));
                }
            }
            Some(next) => range.end = next.text().start,
            None => {}
        }
        text.narrow(range);
        registered
    }
}

/// The [`Space`] of each process that has registered code.
#[pin_data]
pub(crate) struct Spaces {
    sets: RcuSets<Space>,
    /// How many there are, so that a machine with none pays for no search.
    count: Atomic<usize>,
    /// Held to change a slot.
    #[pin]
    writer: Mutex<()>,
}

impl Spaces {
    /// Context: task, may sleep.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let spaces = try_pin_init!(Self {
            sets: RcuSets::new(SET_BITS)?,
            count: Atomic::new(0),
            writer <- new_mutex!(()),
        });
        Arc::pin_init(spaces, GFP_KERNEL)
    }

    /// Context: any.
    #[inline]
    pub(crate) fn peek<'a>(&'a self, mm: MmId, rcu: &'a rcu::Guard) -> Option<&'a Arc<Space>> {
        if self.count.load(Relaxed) == 0 {
            return None;
        }
        let mut spaces = self
            .sets
            .set(mm.bits())
            .iter()
            .filter_map(|slot| slot.get(rcu));
        spaces.find(|space| space.mm == mm)
    }

    /// Context: task.
    pub(crate) fn get(&self, mm: MmId) -> Option<Arc<Space>> {
        self.peek(mm, &rcu::read_lock()).cloned()
    }

    /// Returns the slot in `mm`'s set that `holder` has, or with `None` an empty one.
    ///
    /// Context: task.
    fn slot(&self, mm: MmId, holder: Option<MmId>) -> Option<&RcuSlot<Space>> {
        let rcu = rcu::read_lock();
        let mut set = self.sets.set(mm.bits()).iter();
        set.find(|slot| slot.get(&rcu).map(|space| space.mm) == holder)
    }

    /// Adds registrations, which are in order, and forgets those that have ended. The process must
    /// be watched. Context: task, may sleep.
    pub(super) fn add(&self, mm: MmId, new: &[Arc<Registration>], quotas: &Quotas) -> Result {
        let count = self.get(mm).map_or(0, |space| space.registrations.len());
        let cost = count
            .saturating_add(new.len())
            .saturating_mul(REGISTRATION_COST);
        let charge = quotas.charge(cost.saturating_add(SPACE_COST))?;

        let _writer = self.writer.lock();
        let space = self.get(mm);
        let old = space.as_ref().map_or(&[][..], |space| &space.registrations);
        let most = old.len().saturating_add(new.len());
        let mut registrations = KVVec::<Arc<Registration>>::with_capacity(most, GFP_KERNEL)?;
        let start = new.first().map_or(0, |first| first.text().start);
        let before = old.iter().take_while(|old| old.text().start < start);
        let after = old.iter().skip_while(|old| old.text().start < start);
        for next in
            Iterator::chain(Iterator::chain(before, new), after).filter(|next| next.is_alive())
        {
            if registrations
                .last()
                .is_some_and(|last| last.text().end > next.text().start)
            {
                return Err(EEXIST);
            }
            registrations.push(next.clone(), GFP_KERNEL)?;
        }
        if registrations.len() > MAX_REGISTRATIONS {
            return Err(ENOSPC);
        }

        let space = Space {
            mm,
            registrations,
            _charge: charge,
        };
        let slot = self.slot(mm, Some(mm));
        let is_new = slot.is_none();
        let slot = slot.or_else(|| self.slot(mm, None)).ok_or(ENOSPC)?;
        slot.set(Arc::new(space, GFP_KERNEL)?)?;
        self.count.add(usize::from(is_new), Relaxed);
        Ok(())
    }

    /// Ends the registrations that touch a range. Context: any.
    pub(super) fn unmap(&self, mm: MmId, range: &Range<u64>) {
        if let Some(space) = self.peek(mm, &rcu::read_lock()) {
            let after = space.split(range.start).1.iter();
            let touched = after.take_while(|next| next.text().start < range.end);
            touched.for_each(|registration| registration.end());
        }
    }

    /// Context: task, may sleep.
    pub(super) fn remove(&self, mm: MmId) {
        let _writer = self.writer.lock();
        if let Some(slot) = self.slot(mm, Some(mm)) {
            slot.clear();
            self.count.fetch_sub(1, Relaxed);
        }
    }

    /// Fills in the registered code's part of the status. Context: task.
    pub(crate) fn describe(&self, status: &mut abi::Status) {
        let rcu = rcu::read_lock();
        let spaces = self.sets.values(&rcu);
        let all = spaces.flat_map(|space| space.registrations.iter());
        status.code_ranges = all.filter(|next| next.is_alive()).count() as u64;
    }
}
