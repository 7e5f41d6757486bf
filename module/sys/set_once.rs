// SPDX-License-Identifier: GPL-2.0-only

//! A place that is filled once. Context of all: any in which the value can be dropped.

use super::atomic::{Acquire, Atomic, Relaxed, Release};
use core::{cell::UnsafeCell, mem::MaybeUninit};

const EMPTY: u32 = 0;
const FILLING: u32 = 1;
const FULL: u32 = 2;

/// # Invariants
///
/// The state only rises. Whoever made it `FILLING` writes the value, which never changes once it is `FULL`.
pub(crate) struct SetOnce<T> {
    state: Atomic<u32>,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: One task gives the value, and all share it.
unsafe impl<T: Send + Sync> Sync for SetOnce<T> {}

impl<T> SetOnce<T> {
    pub(crate) const fn new() -> Self {
        Self {
            state: Atomic::new(EMPTY),
            value: UnsafeCell::new(MaybeUninit::uninit()),
        }
    }

    #[inline]
    pub(crate) fn as_ref(&self) -> Option<&T> {
        // SAFETY: By the invariant it is written, and stays so.
        (self.state.load(Acquire) == FULL).then(|| unsafe { (*self.value.get()).assume_init_ref() })
    }

    /// Tells whether this call was the one that filled it.
    pub(crate) fn populate(&self, value: T) -> bool {
        let is_first = self.state.cmpxchg(EMPTY, FILLING, Relaxed).is_ok();
        if is_first {
            // SAFETY: By the invariant nobody else touches it.
            unsafe { (*self.value.get()).write(value) };
            self.state.store(FULL, Release);
        }
        is_first
    }
}

impl<T> Default for SetOnce<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for SetOnce<T> {
    fn drop(&mut self) {
        if self.state.load(Relaxed) == FULL {
            // SAFETY: It is written by the invariant, and this is its last use.
            unsafe { self.value.get_mut().assume_init_drop() }
        }
    }
}
