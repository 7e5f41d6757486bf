// SPDX-License-Identifier: GPL-2.0-only

//! Limits on how many files are read and compiled at once, and on how many walks may be stuck.
//!
//! They apply to tasks that build or walk for themselves. The builder's threads are limited by
//! `tables/lanes.rs` instead. Each kind of work has a semaphore of its own, so that builds which wait
//! for a file server, or which a JIT asks for, cannot keep out those of ordinary files. One user
//! gets only some of a semaphore's permits.

use crate::sys::{
    atomic::{Atomic, Full, Relaxed, Release},
    cpu::{self, WaitQueue, SECOND},
    task::User,
};
use kernel::prelude::*;

/// For files in memory or on a block device.
pub(crate) static LOCAL: Semaphore = Semaphore::new(6, 3);
/// For files whose reads may never end.
pub(crate) static REMOTE_OR_FUSE: Semaphore = Semaphore::new(8, 2);
/// For a walk that may wait while it holds a large table, which eviction then cannot free.
pub(crate) static LARGE_TABLE_USERS: Semaphore = Semaphore::new(8, 4);
/// For a walk that waits for an mmap lock, which keeps its recording from being freed.
pub(crate) static MMAP_LOCK_WAITERS: Semaphore = Semaphore::new(8, 4);
/// For registered code.
pub(crate) static JIT: Semaphore = Semaphore::new(4, 2);

/// The longest of any one wait, for a permit or for a build.
pub(crate) const TIMEOUT: u64 = 2 * SECOND;

/// A semaphore's numbers are for up to so many CPUs, and grow in step with more.
const CPUS: usize = 4;
const MAX_SCALE: usize = 64;
const MAX_SLOTS: usize = 8 * MAX_SCALE;
/// Stands for no user.
const NOBODY: u32 = u32::MAX;

/// A counting semaphore with a limit for each user.
pub(crate) struct Semaphore {
    all_slots: [Slot; MAX_SLOTS],
    slots: usize,
    /// The permits that one user may hold.
    share: usize,
    /// Woken when a permit is given up.
    waiters: WaitQueue,
}

/// Who holds one of the permits.
struct Slot {
    user: Atomic<u32>,
    /// When it was taken, or `u64::MAX`.
    since: Atomic<u64>,
}

/// One unit of a semaphore, held until it is dropped.
pub(crate) struct Permit<'a>(&'a Slot, &'a WaitQueue);

/// Context: any.
fn scale() -> usize {
    cpu::online().div_ceil(CPUS).min(MAX_SCALE)
}

impl Semaphore {
    /// Context: any.
    const fn new(slots: usize, share: usize) -> Self {
        Self {
            all_slots: [const {
                Slot {
                    user: Atomic::new(NOBODY),
                    since: Atomic::new(u64::MAX),
                }
            }; MAX_SLOTS],
            slots,
            share,
            waiters: WaitQueue::new(),
        }
    }

    /// Returns the slots for the CPUs that are online, and how many of them one user may hold. Context: any.
    fn slots(&self) -> (&[Slot], usize) {
        let scale = scale();
        let slots = self.all_slots.get(..self.slots.saturating_mul(scale));
        (
            slots.unwrap_or(&self.all_slots),
            self.share.saturating_mul(scale),
        )
    }

    /// Takes a permit if one is free now. Context: task.
    pub(crate) fn try_acquire(&self) -> Option<Permit<'_>> {
        let (user, (slots, share)) = (User::current().0, self.slots());
        let own = slots.iter().filter(|it| it.user.load(Relaxed) == user);
        if own.clone().count() >= share {
            return None;
        }
        let is_free = |slot: &&Slot| slot.user.load(Relaxed) == NOBODY;
        let claim = |slot: &&Slot| slot.user.cmpxchg(NOBODY, user, Full).is_ok();
        let permit = Permit(slots.iter().filter(is_free).find(claim)?, &self.waiters);
        permit.0.since.store(cpu::now(), Relaxed);
        // Of two that came at once, at least one sees the other now.
        (own.count() <= share).then_some(permit)
    }

    /// Tells whether the permits that keep this user out were all taken before `time`. Context: task.
    fn is_stuck(&self, time: u64) -> bool {
        let (user, (slots, share)) = (User::current().0, self.slots());
        let old = slots.iter().filter(|it| it.since.load(Relaxed) < time);
        let own = old.clone().filter(|it| it.user.load(Relaxed) == user);
        own.count() >= share || old.count() >= slots.len()
    }

    /// Waits for a permit, until this task is killed or `timeout` is over. It is over at once if
    /// those in the way have been there for that long. Context: task, may sleep.
    pub(crate) fn acquire(&self, timeout: u64) -> Result<Permit<'_>> {
        let attempt = || match self.try_acquire() {
            Some(permit) => Some(Ok(permit)),
            None => (self.is_stuck(cpu::now().saturating_sub(timeout))).then_some(Err(EBUSY)),
        };
        self.waiters
            .wait(cpu::now().saturating_add(timeout), attempt)?
    }
}

impl Drop for Permit<'_> {
    /// Context: task.
    fn drop(&mut self) {
        self.0.since.store(u64::MAX, Relaxed);
        self.0.user.store(NOBODY, Release);
        self.1.wake_all();
    }
}
