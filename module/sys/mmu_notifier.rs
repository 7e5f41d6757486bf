// SPDX-License-Identifier: GPL-2.0-only

//! Learning what a process unmaps, and when its memory goes.

use super::{mm::MmId, Callback};
use core::ops::Range;
use kernel::{error::to_result, prelude::*};

unsafe extern "C" {
    fn sf_watch_start(callback: *const c_void);
    fn sf_watch_stop();
    fn sf_watch_current() -> c_int;
}

/// What hears of watched processes.
pub(crate) trait Listener: Send + Sync {
    /// A range is being unmapped or moved. Context: task, with the mmap lock held.
    fn unmapped(&self, mm: MmId, range: Range<u64>);
    /// The last task has left this memory, whose ID may be reused after the call.
    ///
    /// Context: task, may sleep.
    fn gone(&self, mm: MmId);
}

/// `struct sf_unmapped`.
#[repr(C)]
struct Unmapped {
    mm: MmId,
    start: u64,
    end: u64,
    gone: bool,
}

/// # Invariants
///
/// C calls this callback, and no other, until `drop`.
pub(crate) struct MmuNotifier<L: Listener>(KBox<Callback<L>>);

impl<L: Listener> MmuNotifier<L> {
    /// Context: module initialisation, once. A [`super::task_work::Runtime`] must outlive the result.
    pub(crate) fn new(_module: &'static ThisModule, value: L) -> Result<Self> {
        let func = Self::call;
        let callback = KBox::new(Callback { func, value }, GFP_KERNEL)?;
        // SAFETY: The callback is boxed, and `drop` waits for its last call.
        unsafe { sf_watch_start(callback.as_ptr()) };
        Ok(Self(callback))
    }

    /// Context: any.
    pub(crate) fn listener(&self) -> &L {
        &self.0.value
    }

    /// Watches this task's memory until it is gone. Context: task, may sleep.
    pub(crate) fn watch_current(&self) -> Result<MmId> {
        let mm = MmId::current().ok_or(ESRCH)?;
        // SAFETY: The task has memory, and by the invariant there is a callback.
        to_result(unsafe { sf_watch_current() })?;
        Ok(mm)
    }

    /// # Safety
    ///
    /// `callback` is that of a notifier, and `event` a `struct sf_unmapped`.
    unsafe extern "C" fn call(callback: *mut c_void, event: *mut c_void) {
        // SAFETY: Both are valid for this call, as required, and `L` may be shared.
        let (callback, event) =
            unsafe { (&*callback.cast::<Callback<L>>(), &*event.cast::<Unmapped>()) };
        match event.gone {
            true => callback.value.gone(event.mm),
            false => callback.value.unmapped(event.mm, event.start..event.end),
        }
    }
}

impl<L: Listener> Drop for MmuNotifier<L> {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: Nothing else borrows the notifier, so no new watch can begin.
        unsafe { sf_watch_stop() }
    }
}
