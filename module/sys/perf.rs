// SPDX-License-Identifier: GPL-2.0-only

//! Perf events that call into the module.

use super::{errors, rcu, task::UserRegs, Callback};
use core::ptr::{null, null_mut};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    task::Task,
};

unsafe extern "C" {
    fn sf_perf_open(
        attributes: &Attributes,
        cpu: c_int,
        task: *mut c_void,
        sink: *const c_void,
    ) -> *mut c_void;
    fn sf_perf_has_twin(task: *mut c_void, cpu: c_int, sink: *const c_void) -> bool;
    fn sf_perf_follows_identity(task: *mut c_void, identity: &[u64; 2]) -> bool;
    fn sf_perf_runtime(event: *mut c_void, identity: &[u64; 2]) -> u64;
    fn sf_perf_close(event: *mut c_void);
    fn sf_perf_kernel_frames(regs: *mut c_void, frames: *mut u64, room: usize) -> usize;
    safe fn sf_perf_symbol(address: u64, text: u64, size: u64) -> c_long;
}

/// The values of `enum perf_type_id` whose `config` is only a number.
pub(crate) const TYPES: core::ops::RangeInclusive<u32> = 0..=TYPE_BREAKPOINT;
const TYPE_BREAKPOINT: u32 = 5;
const BREAKPOINT_EXECUTE: u32 = 4;

/// The part of a `perf_event_attr` that a caller may choose. It is `struct sf_event`.
#[repr(C)]
pub(crate) struct Attributes {
    pub(crate) config: u64,
    pub(crate) period: u64,
    pub(crate) breakpoint_address: u64,
    pub(crate) breakpoint_length: u32,
    pub(crate) breakpoint_type: u32,
    pub(crate) kind: u32,
    pub(crate) frequency: bool,
    pub(crate) inherit: bool,
    pub(crate) threads_only: bool,
    pub(crate) enable_on_exec: bool,
    pub(crate) exclude_user: bool,
    pub(crate) exclude_kernel: bool,
}

/// One overflow of an event, in the current task. It is `struct sf_sample`.
///
/// # Invariants
///
/// `regs` is valid: only C makes a sample, and lends it for one call.
#[repr(C)]
pub(crate) struct Sample {
    regs: *mut c_void,
    pub(crate) ip: u64,
    pub(crate) period: u64,
    pub(crate) user_mode: bool,
    /// The kernel has stopped the event until the next tick.
    pub(crate) throttled: bool,
    /// It is a tracepoint or a breakpoint, which may lie on every return to user mode.
    pub(crate) anywhere: bool,
    /// The task may be past its last look at task work on its way to user mode.
    pub(crate) maybe_leaving: bool,
}

impl Sample {
    /// Returns the task's user registers, also for a sample in the kernel. Context: any.
    #[inline]
    pub(crate) fn user_regs(&self) -> UserRegs {
        // SAFETY: `regs` is valid by the invariant.
        unsafe {
            UserRegs::from_raw(if self.user_mode {
                self.regs
            } else {
                null_mut()
            })
        }
    }

    /// Stores the kernel's frames, and returns their number. Context: any.
    pub(crate) fn kernel_frames(&self, frames: &mut [u64]) -> usize {
        // SAFETY: `regs` is valid by the invariant, and the room is that of `frames`.
        unsafe { sf_perf_kernel_frames(self.regs, frames.as_mut_ptr(), frames.len()) }
    }
}

/// Tells whether a task has an enabled event of that identity, for all CPUs. Context: any.
pub(crate) fn follows(task: &Task, identity: [u64; 2]) -> bool {
    // SAFETY: The reference keeps the task alive.
    unsafe { sf_perf_follows_identity(task.as_ptr().cast(), &identity) }
}

/// Writes the name of a kernel address to `size` bytes of user memory at `text`, and returns its length.
///
/// Context: task, may sleep.
pub(crate) fn symbol(address: u64, text: u64, size: u64) -> Result<isize> {
    let result = sf_perf_symbol(address, text, size) as c_int;
    to_result(result).map(|()| result as isize)
}

/// What an event calls.
pub(crate) trait Handler: Send + Sync {
    /// Context: any, NMI and the inside of the scheduler included. Preemption is off.
    fn sample(&self, sample: &Sample);
}

/// What follows the function in a `struct sf_sink`.
#[repr(C)]
pub(super) struct Sink<H> {
    pub(super) identity: [u64; 2],
    pub(super) handler: H,
}

/// A kernel counter, with the copies that tasks have inherited.
///
/// # Invariants
///
/// The pointer is from `sf_perf_open`, and only `drop` releases it.
struct Counter(*mut c_void);

// SAFETY: A kernel counter has no owning task, so any may release it.
unsafe impl Send for Counter {}

impl Drop for Counter {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: By the invariant it was not released before.
        unsafe { sf_perf_close(self.0) }
    }
}

/// A set of events.
///
/// # Invariants
///
/// `sinks` has the sink of each counter, and loses none before a grace period without counters.
pub(crate) struct Events<H: Handler> {
    counters: KVVec<Counter>,
    sinks: KVVec<KBox<Callback<Sink<H>>>>,
}

impl<H: Handler> Events<H> {
    /// Context: any.
    pub(crate) const fn new() -> Self {
        Self {
            counters: KVVec::new(),
            sinks: KVVec::new(),
        }
    }

    /// Context: any.
    pub(crate) fn len(&self) -> usize {
        self.sinks.len()
    }

    /// Adds an event, or fails with `EEXIST` if the task has, perhaps by inheritance, one of the
    /// same `identity` for that CPU. Context: task, may sleep.
    pub(crate) fn add(
        &mut self,
        attributes: &Attributes,
        cpu: i32,
        task: Option<&Task>,
        identity: [u64; 2],
        handler: H,
    ) -> Result {
        let sink = Callback {
            func: Self::call,
            value: Sink { identity, handler },
        };
        let sink = KBox::new(sink, GFP_KERNEL)?;
        let task: *mut c_void = task.map_or(null_mut(), |task| task.as_ptr().cast());
        // SAFETY: The task is borrowed for this call, and the sink is our own box.
        if !task.is_null() && unsafe { sf_perf_has_twin(task, cpu, sink.as_ptr()) } {
            return Err(EEXIST);
        }
        let open = |sink| {
            // SAFETY: The task is borrowed or null. The sink is null, or is kept by the invariant.
            from_err_ptr(unsafe { sf_perf_open(attributes, cpu, task, sink) }).map(Counter)
        };

        // Nothing may fail once the sink is in use.
        self.counters.reserve(2, GFP_KERNEL)?;
        self.sinks.reserve(1, GFP_KERNEL)?;
        let stepper = if cfg!(CONFIG_ARM64) && attributes.kind == TYPE_BREAKPOINT {
            // arm64 steps over a breakpoint only for an event with perf's own handler; with ours
            // alone the task would trap for ever. A second event at the same address sees to that,
            // but for a watchpoint only if it is the last to match, which nothing guarantees.
            if attributes.breakpoint_type != BREAKPOINT_EXECUTE {
                return Err(errors::not_supported());
            }
            Some(open(null())?)
        } else {
            None
        };
        let counter = open(sink.as_ptr())?;
        // The stepper comes second, so that it is released second.
        for counter in [Some(counter), stepper].into_iter().flatten() {
            self.counters.push(counter, GFP_KERNEL)?;
        }
        Ok(self.sinks.push(sink, GFP_KERNEL)?)
    }

    /// Returns the nanoseconds for which the events of one identity have counted, with the copies
    /// that tasks have inherited. Context: task, may sleep.
    pub(crate) fn runtime(&self, identity: [u64; 2]) -> u64 {
        self.counters.iter().fold(0, |sum, counter| {
            // SAFETY: By the invariants the counter is not released, and its sink is alive.
            sum.saturating_add(unsafe { sf_perf_runtime(counter.0, &identity) })
        })
    }

    /// Removes all events, and waits for their handlers. Context: task, may sleep.
    pub(crate) fn clear(&mut self) {
        self.counters.clear();
        if !self.sinks.is_empty() {
            // Handlers run with preemption off.
            rcu::synchronize();
            self.sinks.clear();
        }
    }

    /// # Safety
    ///
    /// `sink` is one of a live [`Events`], and `sample` a `struct sf_sample`.
    unsafe extern "C" fn call(sink: *mut c_void, sample: *mut c_void) {
        // SAFETY: Both are valid for this call, as required, and `H` may be shared.
        let (sink, sample) = unsafe { (&*sink.cast::<Callback<Sink<H>>>(), &*sample.cast()) };
        sink.value.handler.sample(sample);
    }
}

impl<H: Handler> Drop for Events<H> {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        self.clear();
    }
}
