// SPDX-License-Identifier: GPL-2.0-only

//! Limits on how many tables are built at once.
//!
//! Any user can start a build, and the library's limits let one take some hundred megabytes for a
//! moment. Each gate has its own count, so that builds which wait for a file server, or which a JIT
//! asks for, cannot keep out those of ordinary files.

use crate::sys::cpu;
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Relaxed, Release},
};

/// For files in memory or on a block device.
pub(crate) static LOCAL: Gate = Gate::new(4);
/// For files whose reads may never end.
pub(crate) static SERVED: Gate = Gate::new(2);
/// For registered code.
pub(crate) static JIT: Gate = Gate::new(4);

pub(crate) struct Gate {
    free: Atomic<u32>,
    /// Somebody has waited in vain since a place was last given back, so nobody else need.
    jammed: Atomic<u32>,
}

/// A place behind a gate.
pub(crate) struct Pass<'a>(&'a Gate);

impl Gate {
    /// Context: any.
    pub(crate) const fn new(places: u32) -> Self {
        Self {
            free: Atomic::new(places),
            jammed: Atomic::new(0),
        }
    }

    /// Context: any.
    fn try_enter(&self) -> Option<Pass<'_>> {
        let mut free = self.free.load(Acquire);
        while let Err(now) = self.free.cmpxchg(free, free.checked_sub(1)?, Acquire) {
            free = now;
        }
        Some(Pass(self))
    }

    /// Waits for a place until `deadline`, or until this task is killed. Context: task, may sleep.
    pub(crate) fn enter(&self, deadline: u64) -> Result<Pass<'_>> {
        loop {
            match self.try_enter() {
                Some(pass) => return Ok(pass),
                None if self.jammed.load(Relaxed) != 0 => return Err(EBUSY),
                None if cpu::now() > deadline => self.jammed.store(1, Relaxed),
                None => cpu::nap_killable()?,
            }
        }
    }
}

impl Drop for Pass<'_> {
    /// Context: any.
    fn drop(&mut self) {
        self.0.jammed.store(0, Relaxed);
        self.0.free.fetch_add(1, Release);
    }
}
