// SPDX-License-Identifier: GPL-2.0-only

//! A pointer that can be read in any context while it is being replaced.

use super::atomic::{Acquire, Atomic, Full};
use core::ptr::null_mut;
use kernel::{
    bindings,
    prelude::*,
    sync::{rcu::Guard, Arc},
    types::Opaque,
};

#[repr(C)]
struct Node<T> {
    head: Opaque<bindings::callback_head>,
    value: Arc<T>,
}

/// An optional `Arc<T>` under RCU.
///
/// The reference is dropped in a softirq, so dropping a `T` must not sleep. The module must hold a
/// [`Barrier`] for longer than any slot.
///
/// # Invariants
///
/// The pointer is null or owns a `KBox<Node<T>>`, which is freed a grace period after it is taken
/// out.
pub(crate) struct RcuSlot<T: Send + Sync + 'static>(Atomic<*mut Node<T>>);

// SAFETY: The slot shares and moves only an `Arc<T>`, which is `Send` and `Sync` as `T` is both.
unsafe impl<T: Send + Sync> Send for RcuSlot<T> {}
// SAFETY: As for `Send`.
unsafe impl<T: Send + Sync> Sync for RcuSlot<T> {}

impl<T: Send + Sync> RcuSlot<T> {
    /// Context: any.
    const fn new() -> Self {
        Self(Atomic::new(null_mut()))
    }

    /// Context: any.
    pub(crate) fn get<'a>(&'a self, _rcu: &'a Guard) -> Option<&'a Arc<T>> {
        let node = self.0.load(Acquire);
        // SAFETY: By the invariant the node outlasts the read-side section that `_rcu` stands for.
        unsafe { node.as_ref() }.map(|node| &node.value)
    }

    /// Context: task, may sleep.
    pub(crate) fn set(&self, value: Arc<T>) -> Result {
        let head = Opaque::zeroed();
        self.replace(KBox::into_raw(KBox::new(Node { head, value }, GFP_KERNEL)?));
        Ok(())
    }

    /// Context: task.
    pub(crate) fn clear(&self) {
        self.replace(null_mut());
    }

    fn replace(&self, node: *mut Node<T>) {
        let old = self.0.xchg(node, Full);
        if !old.is_null() {
            // SAFETY: The exchange made the node ours alone, and it begins with its head.
            unsafe { bindings::call_rcu(old.cast(), Some(Self::free)) };
        }
    }

    /// Context: softirq.
    ///
    /// # Safety
    ///
    /// `head` is one that `replace` gave to `call_rcu`.
    unsafe extern "C" fn free(head: *mut bindings::callback_head) {
        // SAFETY: It is the start of a boxed node, and a grace period has ended all its readers.
        drop(unsafe { KBox::from_raw(head.cast::<Node<T>>()) });
    }
}

impl<T: Send + Sync> Drop for RcuSlot<T> {
    fn drop(&mut self) {
        self.clear();
    }
}

/// The slots in which one key's value may be.
pub(crate) const WAYS: usize = 8;

/// A set-associative array of [`RcuSlot`]s, which can be searched in a bounded time.
pub(crate) struct RcuSets<T: Send + Sync + 'static> {
    slots: KVVec<RcuSlot<T>>,
    shift: u32,
}

impl<T: Send + Sync> RcuSets<T> {
    /// Makes `1 << bits` sets. Context: task, may sleep.
    pub(crate) fn new(bits: u32) -> Result<Self> {
        let count = WAYS.checked_shl(bits).ok_or(EINVAL)?;
        let mut slots = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            slots.push(RcuSlot::new(), GFP_KERNEL)?;
        }
        let shift = u64::BITS.saturating_sub(bits);
        Ok(Self { slots, shift })
    }

    /// Returns the slots for a key, which is an address. Context: any.
    #[inline]
    pub(crate) fn set(&self, key: u64) -> &[RcuSlot<T>] {
        let mut sets = self.slots.chunks_exact(WAYS);
        sets.nth(super::hash(key, self.shift)).unwrap_or_default()
    }

    /// Returns the index in [`Self::slots`] of a key's first slot that is `wanted`. Context: any.
    pub(crate) fn position(&self, key: u64, wanted: impl Fn(&RcuSlot<T>) -> bool) -> Option<usize> {
        let first = super::hash(key, self.shift).wrapping_mul(WAYS);
        Some(first.wrapping_add(self.set(key).iter().position(wanted)?))
    }

    /// Context: any.
    pub(crate) fn slots(&self) -> &[RcuSlot<T>] {
        &self.slots
    }

    /// Context: any.
    pub(crate) fn values<'a>(&'a self, rcu: &'a Guard) -> impl Iterator<Item = &'a Arc<T>> + Clone {
        self.slots.iter().filter_map(|slot| slot.get(rcu))
    }
}

/// Waits, when dropped, until every value that left an [`RcuSlot`] is gone.
pub(crate) struct Barrier;

impl Drop for Barrier {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        barrier();
    }
}

/// Waits for the RCU callbacks that are queued by now. Context: task, may sleep.
pub(crate) fn barrier() {
    // SAFETY: It takes no argument, and only waits.
    unsafe { bindings::rcu_barrier() }
}

/// Waits for a grace period. Context: task, may sleep.
pub(super) fn synchronize() {
    // SAFETY: It takes no argument, and only waits.
    unsafe { bindings::synchronize_rcu() }
}
