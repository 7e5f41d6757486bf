// SPDX-License-Identifier: GPL-2.0-only

//! Limits on how many files are read and compiled at once, and on how many walks may be stuck.
//!
//! Any user can start a build, and the library's limits let one take some hundred megabytes for a
//! moment. Each gate has its own places, so that builds which wait for a file server, or which a
//! JIT asks for, cannot keep out those of ordinary files. And one user gets only some of them.

use crate::sys::{
    cpu::{self, SECOND},
    task::User,
};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full, Relaxed, Release},
};

/// For files in memory or on a block device.
pub(crate) static LOCAL: Gate = Gate::new(6, 3);
/// For files whose reads may never end.
pub(crate) static SERVED: Gate = Gate::new(MAX_PLACES, 2);
/// For a walk that may wait while it holds a large table, which eviction then cannot free.
pub(crate) static HOLDERS: Gate = Gate::new(MAX_PLACES, 4);
/// For a walk that waits for an mmap lock, which keeps its recording from being freed.
pub(crate) static LOCKERS: Gate = Gate::new(MAX_PLACES, 4);
/// For registered code.
pub(crate) static JIT: Gate = Gate::new(4, 2);

/// How long a walk waits for a place.
pub(crate) const PATIENCE: u64 = 2 * SECOND;

const MAX_PLACES: usize = 8;
/// Stands for no user.
const NOBODY: u32 = u32::MAX;

/// A counting semaphore with a limit for each user. Waiters poll, a tick at a time.
pub(crate) struct Gate {
    all_places: [Place; MAX_PLACES],
    places: usize,
    /// The places that one user may hold.
    share: usize,
}

struct Place {
    user: Atomic<u32>,
    /// When it was taken, or `u64::MAX`.
    since: Atomic<u64>,
}

/// A place behind a gate, held until it is dropped. Elsewhere, to hold one is to have a *turn*.
pub(crate) struct Pass<'a>(&'a Place);

impl Gate {
    /// Context: any.
    pub(crate) const fn new(places: usize, share: usize) -> Self {
        Self {
            all_places: [const {
                Place {
                    user: Atomic::new(NOBODY),
                    since: Atomic::new(u64::MAX),
                }
            }; MAX_PLACES],
            places,
            share,
        }
    }

    /// Context: any.
    fn places(&self) -> impl Iterator<Item = &Place> + Clone {
        self.all_places.iter().take(self.places)
    }

    /// Takes a place if one is free now. Context: task.
    pub(crate) fn try_enter(&self) -> Option<Pass<'_>> {
        let user = User::current().0;
        let own = self.places().filter(|it| it.user.load(Relaxed) == user);
        if own.clone().count() >= self.share {
            return None;
        }
        let claim = |place: &&Place| place.user.cmpxchg(NOBODY, user, Full).is_ok();
        let pass = Pass(self.places().find(claim)?);
        pass.0.since.store(cpu::now(), Relaxed);
        // Of two that came at once, at least one sees the other now.
        (own.count() <= self.share).then_some(pass)
    }

    /// Tells whether the places that keep `user` out were all taken before `time`. Context: any.
    fn is_jammed(&self, user: u32, time: u64) -> bool {
        let old = self.places().filter(|it| it.since.load(Relaxed) < time);
        let own = old.clone().filter(|it| it.user.load(Relaxed) == user);
        own.count() >= self.share || old.count() >= self.places
    }

    /// Waits for a place, until this task is killed or `patience` is over. It is over at once if
    /// those in the way have been there for that long. Context: task, may sleep.
    pub(crate) fn enter(&self, patience: u64) -> Result<Pass<'_>> {
        let (user, start) = (User::current().0, cpu::now());
        loop {
            if let Some(pass) = self.try_enter() {
                return Ok(pass);
            }
            let long_ago = cpu::now().saturating_sub(patience);
            if start < long_ago || self.is_jammed(user, long_ago) {
                return Err(EBUSY);
            }
            cpu::nap_killable()?;
        }
    }
}

impl Drop for Pass<'_> {
    /// Context: any.
    fn drop(&mut self) {
        self.0.since.store(u64::MAX, Relaxed);
        self.0.user.store(NOBODY, Release);
    }
}
