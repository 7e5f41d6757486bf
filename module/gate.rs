// SPDX-License-Identifier: GPL-2.0-only

//! Limits on how many files are read and compiled at once.
//!
//! Any user can start a build, and the library's limits let one take some hundred megabytes for a
//! moment. Each gate has its own places, so that builds which wait for a file server, or which a
//! JIT asks for, cannot keep out those of ordinary files. And one user gets only some of them.

use crate::sys::{cpu, task::User};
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
/// For registered code.
pub(crate) static JIT: Gate = Gate::new(4, 2);

const MAX_PLACES: usize = 8;
/// Stands for no user.
const NOBODY: u32 = u32::MAX;

pub(crate) struct Gate {
    /// The user in each place.
    holders: [Atomic<u32>; MAX_PLACES],
    places: usize,
    /// The places that one user may hold.
    share: usize,
    /// A user who has waited in vain since a place was last given back, and need not wait again.
    jammed: Atomic<u32>,
}

/// A place behind a gate.
pub(crate) struct Pass<'a> {
    gate: &'a Gate,
    place: &'a Atomic<u32>,
}

impl Gate {
    /// Context: any.
    pub(crate) const fn new(places: usize, share: usize) -> Self {
        Self {
            holders: [const { Atomic::new(NOBODY) }; MAX_PLACES],
            places,
            share,
            jammed: Atomic::new(NOBODY),
        }
    }

    /// Context: any.
    fn try_enter(&self, user: u32) -> Option<Pass<'_>> {
        let places = self.holders.get(..self.places)?;
        let mut own = places.iter().filter(|place| place.load(Relaxed) == user);
        if own.clone().nth(self.share.wrapping_sub(1)).is_some() {
            return None;
        }
        let claim = |place: &&Atomic<u32>| place.cmpxchg(NOBODY, user, Full).is_ok();
        let place = places.iter().find(claim)?;
        // Of two that came at once, at least one sees the other now.
        if own.nth(self.share).is_some() {
            place.store(NOBODY, Release);
            return None;
        }
        Some(Pass { gate: self, place })
    }

    /// Waits for a place until `deadline`, or until this task is killed. Context: task, may sleep.
    pub(crate) fn enter(&self, deadline: u64) -> Result<Pass<'_>> {
        let user = User::current().0;
        loop {
            match self.try_enter(user) {
                Some(pass) => return Ok(pass),
                None if self.jammed.load(Relaxed) == user => return Err(EBUSY),
                None if cpu::now() > deadline => self.jammed.store(user, Relaxed),
                None => cpu::nap_killable()?,
            }
        }
    }
}

impl Drop for Pass<'_> {
    /// Context: any.
    fn drop(&mut self) {
        self.gate.jammed.store(NOBODY, Relaxed);
        self.place.store(NOBODY, Release);
    }
}
