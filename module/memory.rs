// SPDX-License-Identifier: GPL-2.0-only

//! The kernel's allocator, for the library and for a walk's frames. Context of all: task, may sleep.

use crate::sframe::storage::{Allocator, Buffer, OutOfMemory};
use kernel::{alloc::Flags, prelude::*};

/// Files choose the sizes, so a failure is no news for the kernel log.
fn flags() -> Flags {
    GFP_KERNEL | __GFP_NOWARN
}

/// Returns `length` zeros.
#[inline(never)]
pub(crate) fn zeros<T: Clone + Default>(length: usize) -> Result<KVVec<T>> {
    Ok(KVVec::from_elem(T::default(), length, flags())?)
}

/// `kvmalloc`.
pub(crate) struct Kvmalloc;

impl Allocator for Kvmalloc {
    type Buffer<T: Copy> = KVVec<T>;
}

/// The kernel's `Vec` has checks that could panic. Out of line they are told from the library's code,
/// which has none.
impl<T: Copy> Buffer<T> for KVVec<T> {
    #[inline(never)]
    fn try_reserve(&mut self, additional: usize) -> Result<(), OutOfMemory> {
        let wanted = self.len().checked_add(additional).ok_or(OutOfMemory)?;
        if wanted > self.capacity() {
            // `reserve` would at least double the capacity.
            let mut exact = Self::with_capacity(wanted, flags()).map_err(|_| OutOfMemory)?;
            exact
                .extend_from_slice(self, flags())
                .map_err(|_| OutOfMemory)?;
            *self = exact;
        }
        Ok(())
    }

    #[inline(never)]
    fn try_push(&mut self, value: T) -> Result<(), OutOfMemory> {
        self.push(value, flags()).map_err(|_| OutOfMemory)
    }

    #[inline(never)]
    fn try_resize(&mut self, len: usize, value: T) -> Result<(), OutOfMemory> {
        self.try_reserve(len.saturating_sub(self.len()))?;
        self.resize(len, value, flags()).map_err(|_| OutOfMemory)
    }

    #[inline(never)]
    fn truncate(&mut self, len: usize) {
        Self::truncate(self, len);
    }
}
