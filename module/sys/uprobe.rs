// SPDX-License-Identifier: GPL-2.0-only

//! A uprobe for the tasks that a perf event follows.

use super::{perf::Sink, Callback};
use kernel::{error::from_err_ptr, prelude::*};

unsafe extern "C" {
    fn sf_uprobe_open(fd: c_int, offset: u64, sink: *const c_void) -> *mut c_void;
    fn sf_uprobe_close(probe: *mut c_void);
}

/// What a probe calls.
pub(crate) trait Handler: Send + Sync {
    /// The task's user registers are those at the probed instruction. Context: task, may sleep.
    fn hit(&self);
}

/// # Invariants
///
/// `probe` is from `sf_uprobe_open` with this sink, and only `drop` closes it.
pub(crate) struct Uprobe<H: Handler> {
    probe: *mut c_void,
    _sink: KBox<Callback<Sink<H>>>,
}

// SAFETY: Any task may unregister a consumer, and `H` is `Send`.
unsafe impl<H: Handler> Send for Uprobe<H> {}

impl<H: Handler> Uprobe<H> {
    /// Probes an offset in an open file, for the tasks that have an enabled event of this
    /// `identity`. `EACCES`: the caller lacks `CAP_SYS_ADMIN`. Context: task, may sleep.
    pub(crate) fn new(fd: i32, offset: u64, identity: [u64; 2], handler: H) -> Result<Self> {
        let sink = Callback {
            func: Self::call,
            value: Sink { identity, handler },
        };
        let sink = KBox::new(sink, GFP_KERNEL)?;
        // SAFETY: The sink is boxed. After a failure, as after `drop`, no call is left.
        let probe = from_err_ptr(unsafe { sf_uprobe_open(fd, offset, sink.as_ptr()) })?;
        Ok(Self { probe, _sink: sink })
    }

    /// # Safety
    ///
    /// `sink` is that of an open probe.
    unsafe extern "C" fn call(sink: *mut c_void, _: *mut c_void) {
        // SAFETY: It is alive, as required, and `H` may be shared.
        unsafe { &(*sink.cast::<Callback<Sink<H>>>()).value.handler }.hit();
    }
}

impl<H: Handler> Drop for Uprobe<H> {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: By the invariant it was not closed before.
        unsafe { sf_uprobe_close(self.probe) }
    }
}
