// SPDX-License-Identifier: GPL-2.0-only

//! Limits on how many tables are built at once.
//!
//! Any user can start a build, and the library's limits let one take some hundred megabytes for a
//! moment. Each gate has its own count, so that builds which wait for a file server, or which a JIT
//! asks for, cannot keep out those of ordinary files.

use crate::sys::cpu;
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Release},
};

/// For files in memory or on a block device.
pub(crate) static LOCAL: Gate = Gate::new(4);
/// For files whose reads may never end.
pub(crate) static SERVED: Gate = Gate::new(2);
/// For registered code.
pub(crate) static JIT: Gate = Gate::new(4);

/// A count of free places.
pub(crate) struct Gate(Atomic<u32>);

/// A place behind a gate.
pub(crate) struct Pass<'a>(&'a Gate);

impl Gate {
    /// Context: any.
    pub(crate) const fn new(places: u32) -> Self {
        Self(Atomic::new(places))
    }

    /// Context: any.
    pub(crate) fn try_enter(&self) -> Option<Pass<'_>> {
        let mut free = self.0.load(Acquire);
        while let Err(now) = self.0.cmpxchg(free, free.checked_sub(1)?, Acquire) {
            free = now;
        }
        Some(Pass(self))
    }

    /// Waits for a place until `deadline`, or until this task is killed. Context: task, may sleep.
    pub(crate) fn enter(&self, deadline: u64) -> Result<Pass<'_>> {
        loop {
            match self.try_enter() {
                Some(pass) => return Ok(pass),
                None if cpu::now() > deadline => return Err(EBUSY),
                None => cpu::nap_killable()?,
            }
        }
    }
}

impl Drop for Pass<'_> {
    /// Context: any.
    fn drop(&mut self) {
        self.0 .0.fetch_add(1, Release);
    }
}
