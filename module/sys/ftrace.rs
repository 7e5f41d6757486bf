// SPDX-License-Identifier: GPL-2.0-only

//! Taking over the kernel's own walks of user stacks, and seeing what processes map.

use super::{
    file::{FileKey, MappedFile},
    mm::Mapping,
    task::UserRegs,
    Callback,
};
use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::{error::to_result, prelude::*};

unsafe extern "C" {
    safe fn sf_ftrace_enabled() -> bool;
    fn sf_ftrace_install(callback: *const c_void) -> c_int;
    fn sf_ftrace_remove();
}

/// Returns the module parameter `drop_in`. Context: any.
pub(crate) fn is_enabled() -> bool {
    sf_ftrace_enabled()
}

/// What stands in for the kernel. A walk is of the current task, and returns its number of frames.
pub(crate) trait Replacement: Send + Sync {
    /// Is `perf_callchain_user`. Context: any. Preemption is off.
    fn callchain(&self, regs: &UserRegs, frames: &mut [u64]) -> usize;
    /// Is `unwind_user`, where there is one. Context: task, may sleep.
    fn deferred(&self, frames: &mut [u64]) -> usize;
    /// The task has mapped a file as executable, and perf is about to write its record of that.
    ///
    /// Context: task, with the mmap lock held.
    fn mapped(&self, mapping: &Mapping, file: &MappedFile);
    /// The task has mapped a file that it or another can change through a shared mapping.
    ///
    /// Context: task, with the mmap lock held.
    fn shared(&self, key: &FileKey);
    /// The task is setting up an event, a BPF program or a map that asks for stacks. That fails with
    /// `EOVERFLOW` or `ENOMEM` if it gets no buffers, and then no [`Self::release`] follows. Context: task.
    fn stack_user_added(&self);
    /// One of those has gone. Context: any.
    fn release(&self);
}

/// `enum sf_hook_kind`.
#[repr(u32)]
#[expect(dead_code, reason = "only C makes the values")]
enum HookKind {
    Callchain,
    Deferred,
    Mapped,
    Shared,
    Interest,
    Release,
}

/// `struct sf_mapped`.
#[repr(C)]
struct Mapped {
    mapping: Mapping,
    file: NonNull<c_void>,
}

/// `struct sf_ftrace_request`.
#[repr(C)]
struct Request {
    kind: HookKind,
    subject: *mut c_void,
    frames: *mut u64,
    /// Becomes the number of frames.
    room: usize,
}

/// The installed hooks.
///
/// # Invariants
///
/// C calls this callback, and no other, until `drop`.
pub(crate) struct FtraceHooks<S: Replacement> {
    _callback: KBox<Callback<S>>,
}

impl<S: Replacement> FtraceHooks<S> {
    /// Context: module initialisation, once. A [`super::task_work::Runtime`] must outlive the result.
    pub(crate) fn install(_module: &'static ThisModule, value: S) -> Result<Self> {
        let func = Self::call;
        let callback = KBox::new(Callback { func, value }, GFP_KERNEL)?;
        // SAFETY: The callback is boxed. After a failure, as after `drop`, no call is left.
        to_result(unsafe { sf_ftrace_install(callback.as_ptr()) })?;
        Ok(Self {
            _callback: callback,
        })
    }

    /// # Safety
    ///
    /// `callback` is installed, and `request` is a `struct sf_ftrace_request` as `ftrace.c` makes it.
    unsafe extern "C" fn call(callback: *mut c_void, request: *mut c_void) {
        // SAFETY: Both are valid for this call, and so is what the request points at: the
        // registers, mapping or key that go with `kind`, and for a walk `room` words that are ours.
        unsafe {
            let replacement = &(*callback.cast::<Callback<S>>()).value;
            let request = &mut *request.cast::<Request>();
            let frames = || core::slice::from_raw_parts_mut(request.frames, request.room);
            let count = match request.kind {
                HookKind::Callchain => {
                    replacement.callchain(&UserRegs::from_raw(request.subject), frames())
                }
                HookKind::Deferred => replacement.deferred(frames()),
                HookKind::Mapped => {
                    let Mapped { mapping, file } = &*request.subject.cast::<Mapped>();
                    // The reference stays the VMA's.
                    let file = ManuallyDrop::new(MappedFile::from_raw(*file));
                    return replacement.mapped(mapping, &file);
                }
                HookKind::Shared => return replacement.shared(&*request.subject.cast()),
                HookKind::Interest => return replacement.stack_user_added(),
                HookKind::Release => return replacement.release(),
            };
            request.room = request.room.min(count);
        }
    }
}

impl<S: Replacement> Drop for FtraceHooks<S> {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: The hooks are installed by the invariant.
        unsafe { sf_ftrace_remove() }
    }
}
