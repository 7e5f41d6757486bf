// SPDX-License-Identifier: GPL-2.0-only

//! Per-CPU data, interrupts, time and waiting.

use super::{
    atomic::{Acquire, Atomic},
    memory::Payer,
};
use kernel::{
    alloc::NumaNode,
    cpu::{nr_cpu_ids, CpuId},
    prelude::*,
    types::NotThreadSafe,
};

unsafe extern "C" {
    fn sf_irq_save() -> c_ulong;
    fn sf_irq_restore(flags: c_ulong);
    safe fn sf_random_below(ceiling: u32) -> u32;
    safe fn sf_now() -> u64;
    safe fn sf_stack_left() -> usize;
    safe fn sf_cpu_online(cpu: c_uint) -> bool;
    fn sf_cpu_node(cpu: c_uint) -> c_int;
    safe fn sf_cpus_online() -> c_uint;
    safe fn sf_yield(at_once: bool) -> bool;
    safe fn sf_sleep_killable(milliseconds: c_uint) -> bool;
    safe fn sf_waiters_wake(waiters: &WaitQueue);
    safe fn sf_waiters_wait(waiters: &WaitQueue, seen: i32, nanoseconds: u64) -> bool;
    safe fn sf_poll_queue_new() -> *mut c_void;
    fn sf_poll_queue_free(queue: *mut c_void);
    fn sf_poll_queue_wake(queue: *mut c_void);
    fn sf_poll_queue_poll(queue: *mut c_void, file: *mut c_void, table: *mut c_void);
}

/// A second, in the unit of [`now`].
pub(crate) const SECOND: u64 = 1_000_000_000;

/// Returns the nanoseconds of `CLOCK_MONOTONIC`. Context: any.
pub(crate) fn now() -> u64 {
    sf_now()
}

/// Returns a random number below `ceiling`, or 0. Context: task, may sleep.
pub(crate) fn random_below(ceiling: u32) -> u32 {
    sf_random_below(ceiling.max(1))
}

/// Returns at least how many bytes of a task's kernel stack are free. Context: any.
pub(crate) fn stack_left() -> usize {
    sf_stack_left()
}

/// Returns the number of CPUs that are online now. Context: any.
pub(crate) fn online() -> usize {
    sf_cpus_online() as usize
}

/// Lets other tasks run if the scheduler wants that, and fails if this one is being killed.
///
/// Context: task, may sleep.
pub(crate) fn yield_killable() -> Result {
    sf_yield(false).then_some(()).ok_or(EINTR)
}

/// Does the same, and gives up the rest of this task's time slice. Context: task, may sleep.
pub(crate) fn give_way() -> Result {
    sf_yield(true).then_some(()).ok_or(EINTR)
}

/// Sleeps for a tick, and fails if this task is being killed. Context: task, may sleep.
pub(crate) fn nap_killable() -> Result {
    sf_sleep_killable(1).then_some(()).ok_or(EINTR)
}

/// Tells sleeping tasks that what they wait for may have come. It counts the wake-ups in an
/// `atomic_t`, and uses the kernel's hashed wait queues.
#[repr(transparent)]
pub(crate) struct WaitQueue(Atomic<i32>);

impl WaitQueue {
    /// Context: any.
    pub(crate) const fn new() -> Self {
        Self(Atomic::new(0))
    }

    /// Context: task.
    pub(crate) fn wake_all(&self) {
        sf_waiters_wake(self);
    }

    /// Tries `attempt` now and after each wake-up, until it gives something. Gives up at the time
    /// `deadline`, or if this task is being killed. Context: task, may sleep.
    pub(crate) fn wait<T>(
        &self,
        deadline: u64,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        loop {
            let seen = self.0.load(Acquire);
            if let Some(result) = attempt() {
                return Ok(result);
            }
            if !sf_waiters_wait(self, seen, deadline.checked_sub(now()).ok_or(EBUSY)?) {
                return Err(EINTR);
            }
        }
    }
}

/// The number of a possible CPU.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Cpu(u32);

/// Context: any.
impl Cpu {
    pub(super) fn online() -> impl Iterator<Item = Self> {
        (0..nr_cpu_ids())
            .filter(|&cpu| sf_cpu_online(cpu))
            .map(Self)
    }

    pub(super) fn node(self) -> NumaNode {
        // SAFETY: A `Cpu` is a possible one, so it has a node.
        NumaNode::new(unsafe { sf_cpu_node(self.0) }).unwrap_or(NumaNode::NO_NODE)
    }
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
struct CacheAligned<T>(T);

/// One small `T` for each possible CPU.
pub(crate) struct PerCpu<T>(KVVec<CacheAligned<T>>);

impl<T> PerCpu<T> {
    /// Context: task, may sleep.
    pub(crate) fn new(mut make: impl FnMut() -> Result<T>) -> Result<Self> {
        let mut values = KVVec::with_capacity(nr_cpu_ids() as usize, Payer::Caller.flags())?;
        for _ in 0..nr_cpu_ids() {
            values.push(CacheAligned(make()?), GFP_KERNEL)?;
        }
        Ok(Self(values))
    }

    /// Returns this CPU's number and value. A preemptible caller may have moved on. Context: any.
    pub(crate) fn local(&self) -> Option<(u32, &T)> {
        let cpu = CpuId::current().as_u32();
        Some((cpu, &self.0.get(cpu as usize)?.0))
    }

    /// Context: any.
    pub(super) fn get(&self, cpu: Cpu) -> Option<&T> {
        Some(&self.0.get(cpu.0 as usize)?.0)
    }

    /// Context: any.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        self.0.iter().map(|value| &value.0)
    }
}

/// A wait queue for `poll` that can be woken from any context.
///
/// # Invariants
///
/// The pointer is from `sf_poll_queue_new`, and only `drop` frees it.
pub(crate) struct PollQueue(*mut c_void);

// SAFETY: An `irq_work` and a wait queue do their own locking, and belong to no task.
unsafe impl Send for PollQueue {}
// SAFETY: As for `Send`.
unsafe impl Sync for PollQueue {}

impl PollQueue {
    /// Context: task, may sleep.
    pub(super) fn new() -> Result<Self> {
        let queue = sf_poll_queue_new();
        if queue.is_null() {
            return Err(ENOMEM);
        }
        Ok(Self(queue))
    }

    /// Context: any.
    pub(super) fn wake(&self) {
        // SAFETY: The queue is alive by the invariant, and `sf_poll_queue_free` waits for the wake-up.
        unsafe { sf_poll_queue_wake(self.0) }
    }

    /// Context: task, may sleep.
    ///
    /// # Safety
    ///
    /// The arguments are those of a file's `poll`, and `self` lives until that file's `release`.
    pub(super) unsafe fn register(&self, file: *mut c_void, table: *mut c_void) {
        // SAFETY: `poll` and `epoll` leave the queue before the file is released.
        unsafe { sf_poll_queue_poll(self.0, file, table) }
    }
}

impl Drop for PollQueue {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: By the invariant it was not freed before.
        unsafe { sf_poll_queue_free(self.0) }
    }
}
