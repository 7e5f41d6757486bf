// SPDX-License-Identifier: GPL-2.0-only

//! The kernel's allocator, for the library and for a walk's frames. Context of all: task, may sleep.
//!
//! All that the library takes is counted against one limit, as the allocator rounds it. What a task
//! needs while it builds a table itself is also charged to its cgroup. A build by the module's own
//! threads is not: it could take a service over its limit for a profiler's sake.

use crate::{
    sframe::storage::{Allocator, Buffer, OutOfMemory},
    sys::{
        atomic::{Atomic, Relaxed},
        memory::{can_spare, footprint, Payer},
    },
};
use core::ops::{Deref, DerefMut};
use kernel::prelude::*;

/// What builds, registered code and dropped tables that are still in use may add to the cache's.
const BYTES_BEYOND_CACHE: usize = 512 << 20;
/// The last part of the limit, which is kept for arrays below [`LARGE_ARRAY`].
const RESERVE: usize = 64 << 20;
const LARGE_ARRAY: usize = 2 << 20;

static HELD: Atomic<usize> = Atomic::new(0);
static LIMIT: Atomic<usize> = Atomic::new(0);

/// Sets the limit, given the cache's. Context: module initialisation.
pub(crate) fn set_limit(cache_bytes: u64) {
    let limit = (cache_bytes as usize).saturating_add(BYTES_BEYOND_CACHE);
    LIMIT.store(limit, Relaxed);
}

/// Returns `length` zeros.
#[inline(never)]
pub(crate) fn zeros<T: Clone + Default>(length: usize) -> Result<KVVec<T>> {
    Ok(KVVec::from_elem(
        T::default(),
        length,
        Payer::Caller.flags(),
    )?)
}

/// Counts bytes that are about to be allocated, unless that would be too many.
fn claim(bytes: usize) -> Result<(), OutOfMemory> {
    let (is_large, limit) = (bytes >= LARGE_ARRAY, LIMIT.load(Relaxed));
    let limit = limit.saturating_sub(if is_large { RESERVE } else { 0 });
    if bytes > limit || (is_large && !can_spare(bytes)) {
        return Err(OutOfMemory);
    }
    if HELD.fetch_add(bytes, Relaxed).saturating_add(bytes) > limit {
        release(bytes);
        return Err(OutOfMemory);
    }
    Ok(())
}

/// Context: any.
fn release(bytes: usize) {
    HELD.add(bytes.wrapping_neg(), Relaxed);
}

/// `kvmalloc`.
pub(crate) struct Kvmalloc;

impl Allocator for Kvmalloc {
    type Buffer<T: Copy> = Counted<T>;
}

/// An array whose memory counts against the limit.
pub(crate) struct Counted<T>(KVVec<T>);

impl<T: Copy> Counted<T> {
    /// Makes room for exactly `additional` more elements, where `reserve` would double the capacity.
    #[inline(never)]
    fn grow(&mut self, additional: usize, payer: Payer) -> Result<(), OutOfMemory> {
        let wanted = self.len().checked_add(additional).ok_or(OutOfMemory)?;
        if wanted <= self.0.capacity() {
            return Ok(());
        }
        let bytes = wanted.saturating_mul(size_of::<T>());
        claim(bytes)?;
        let larger = KVVec::with_capacity(wanted, payer.flags());
        HELD.add(larger.as_ref().map_or(0, footprint), Relaxed);
        release(bytes);
        let mut larger = Self(larger.map_err(|_| OutOfMemory)?);
        (larger.0.extend_from_slice(self, payer.flags())).map_err(|_| OutOfMemory)?;
        *self = larger;
        Ok(())
    }
}

impl<T> Default for Counted<T> {
    fn default() -> Self {
        Self(KVVec::new())
    }
}

impl<T> Deref for Counted<T> {
    type Target = [T];

    /// Context: any.
    #[inline]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Counted<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Drop for Counted<T> {
    /// Context: task or softirq.
    #[inline(never)]
    fn drop(&mut self) {
        release(footprint(&self.0));
    }
}

/// The kernel's `Vec` has checks that could panic. Out of line they are told from the library's code,
/// which has none.
impl<T: Copy> Buffer<T> for Counted<T> {
    fn try_reserve(&mut self, additional: usize) -> Result<(), OutOfMemory> {
        self.grow(additional, Payer::Caller)
    }

    fn try_reserve_lasting(&mut self, additional: usize) -> Result<(), OutOfMemory> {
        self.grow(additional, Payer::Module)
    }

    #[inline(never)]
    fn try_push(&mut self, value: T) -> Result<(), OutOfMemory> {
        if self.len() == self.0.capacity() {
            self.try_reserve(self.len().max(8))?;
        }
        self.0.push_within_capacity(value).map_err(|_| OutOfMemory)
    }

    #[inline(never)]
    fn try_resize(&mut self, len: usize, value: T) -> Result<(), OutOfMemory> {
        self.try_reserve(len.saturating_sub(self.len()))?;
        (self.0.resize(len, value, Payer::Caller.flags())).map_err(|_| OutOfMemory)
    }

    #[inline(never)]
    fn truncate(&mut self, len: usize) {
        self.0.truncate(len);
    }

    fn footprint(&self) -> usize {
        footprint(&self.0)
    }
}
