// SPDX-License-Identifier: GPL-2.0-only

//! Per-CPU data, interrupts, time and waiting.

use core::cell::UnsafeCell;
use kernel::{
    bindings,
    cpu::{nr_cpu_ids, CpuId},
    prelude::*,
    sync::atomic::{Acquire, Atomic, Release},
    types::NotThreadSafe,
};
use zerocopy::FromZeros;

unsafe extern "C" {
    fn sf_irq_save() -> c_ulong;
    fn sf_irq_restore(flags: c_ulong);
    safe fn sf_now() -> u64;
    safe fn sf_yield() -> bool;
    safe fn sf_sleep_killable(milliseconds: c_uint) -> bool;
    safe fn sf_waker_new() -> *mut c_void;
    fn sf_waker_free(waker: *mut c_void);
    fn sf_waker_wake(waker: *mut c_void);
    fn sf_waker_poll(waker: *mut c_void, file: *mut c_void, table: *mut c_void);
}

/// A second, in the unit of [`now`].
pub(crate) const SECOND: u64 = 1_000_000_000;

/// Returns the nanoseconds of `CLOCK_MONOTONIC`. Context: any.
pub(crate) fn now() -> u64 {
    sf_now()
}

/// Lets other tasks run, and fails if this one is being killed. Context: task, may sleep.
pub(crate) fn yield_killable() -> Result {
    sf_yield().then_some(()).ok_or(EINTR)
}

/// Sleeps for a tick, and fails if this task is being killed. Context: task, may sleep.
pub(crate) fn nap_killable() -> Result {
    sf_sleep_killable(1).then_some(()).ok_or(EINTR)
}

/// Keeps interrupts off on this CPU, and so this task on it.
pub(super) struct IrqsOff(c_ulong, NotThreadSafe);

impl IrqsOff {
    /// Context: any.
    pub(super) fn new() -> Self {
        // SAFETY: `drop` restores the flags on the same CPU, since the guard is not `Send`.
        Self(unsafe { sf_irq_save() }, NotThreadSafe)
    }
}

impl Drop for IrqsOff {
    fn drop(&mut self) {
        // SAFETY: The flags are those that `new` saved.
        unsafe { sf_irq_restore(self.0) }
    }
}

/// Gives a value cache lines of its own.
#[repr(align(128))]
struct Apart<T>(T);

/// One `T` for each possible CPU.
pub(crate) struct PerCpu<T>(KVVec<Apart<T>>);

impl<T> PerCpu<T> {
    /// Context: task, may sleep.
    pub(crate) fn new(mut make: impl FnMut() -> Result<T>) -> Result<Self> {
        let mut values = KVVec::with_capacity(nr_cpu_ids() as usize, GFP_KERNEL)?;
        for _ in 0..nr_cpu_ids() {
            values.push(Apart(make()?), GFP_KERNEL)?;
        }
        Ok(Self(values))
    }

    /// Returns this CPU's number and value. A preemptible caller may have moved on. Context: any.
    pub(crate) fn local(&self) -> Option<(u32, &T)> {
        let cpu = CpuId::current().as_u32();
        Some((cpu, &self.0.get(cpu as usize)?.0))
    }

    /// Context: any.
    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &T> + Clone {
        self.0.iter().map(|value| &value.0)
    }
}

/// A `T` that any context can borrow. Each CPU has a second one, for an NMI or an exception that
/// interrupts the use of the first.
///
/// # Invariants
///
/// A value is touched only on its CPU, with interrupts off, by whoever changed its flag from 0 to 1.
pub(crate) struct Scratch<T>(PerCpu<[Flagged<T>; 2]>);

type Flagged<T> = (Atomic<u32>, UnsafeCell<KVBox<T>>);

// SAFETY: By the invariant no two parties touch one value at a time.
unsafe impl<T: Send> Sync for Scratch<T> {}

impl<T: FromZeros> Scratch<T> {
    /// Context: task, may sleep.
    pub(crate) fn new() -> Result<Self> {
        let one = || -> Result<Flagged<T>> {
            let value = KVBox::new_uninit(GFP_KERNEL | __GFP_ZERO)?;
            // SAFETY: The memory is zeroed, which `FromZeros` says is a `T`.
            let value = unsafe { value.assume_init() };
            Ok((Atomic::new(0), UnsafeCell::new(value)))
        };
        PerCpu::new(|| Ok([one()?, one()?])).map(Self)
    }

    /// Lends a value to `action`, which runs with interrupts off. Context: any.
    #[inline]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> Option<R> {
        let _irqs = IrqsOff::new();
        let mut values = self.0.local()?.1.iter();
        let (flag, value) = values.find(|(flag, _)| flag.cmpxchg(0, 1, Acquire).is_ok())?;
        // SAFETY: We changed its flag from 0 to 1, so by the invariant nobody else touches it.
        let result = action(unsafe { &mut *value.get() });
        flag.store(0, Release);
        Some(result)
    }
}

/// A wait queue for `poll` that can be woken from any context.
///
/// # Invariants
///
/// The pointer is from `sf_waker_new`, and only `drop` frees it.
pub(crate) struct Waker(*mut c_void);

// SAFETY: An `irq_work` and a wait queue do their own locking, and belong to no task.
unsafe impl Send for Waker {}
// SAFETY: As for `Send`.
unsafe impl Sync for Waker {}

impl Waker {
    /// Context: task, may sleep.
    pub(super) fn new() -> Result<Self> {
        let waker = sf_waker_new();
        if waker.is_null() {
            return Err(ENOMEM);
        }
        Ok(Self(waker))
    }

    /// Context: any.
    pub(super) fn wake(&self) {
        // SAFETY: The waker is alive by the invariant, and `sf_waker_free` waits for the wake-up.
        unsafe { sf_waker_wake(self.0) }
    }

    /// Context: task, may sleep.
    ///
    /// # Safety
    ///
    /// The arguments are those of a file's `poll`, and `self` lives until that file's `release`.
    pub(super) unsafe fn register(
        &self,
        file: *mut bindings::file,
        table: *mut bindings::poll_table_struct,
    ) {
        // SAFETY: `poll` and `epoll` leave the queue before the file is released.
        unsafe { sf_waker_poll(self.0, file.cast(), table.cast()) }
    }
}

impl Drop for Waker {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: By the invariant it was not freed before.
        unsafe { sf_waker_free(self.0) }
    }
}
