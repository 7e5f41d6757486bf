// SPDX-License-Identifier: GPL-2.0-only

//! Safe wrappers for what the `kernel` crate lacks. All of the module's `unsafe` and C is here.
//!
//! On a kernel that offers no such crate, `stand_in/` takes its place.
//!
//! The functions named `sf_*` are those of `c/shim.h`. One that is declared `safe` has no
//! precondition but its context, which the comment of its wrapper gives.

pub(crate) mod atomic;
pub(crate) mod cpu;
pub(crate) mod device;
pub(crate) mod errors;
pub(crate) mod file;
pub(crate) mod fork;
pub(crate) mod ftrace;
pub(crate) mod hotplug;
pub(crate) mod memory;
pub(crate) mod mm;
pub(crate) mod mmu_notifier;
pub(crate) mod perf;
pub(crate) mod rcu;
pub(crate) mod ring;
pub(crate) mod self_test;
pub(crate) mod set_once;
pub(crate) mod stable_map;
pub(crate) mod task;
pub(crate) mod task_work;
pub(crate) mod tracepoint;
pub(crate) mod uprobe;
pub(crate) mod wakeup;
pub(crate) mod workqueue;

use crate::sframe::arch::Arch;
use kernel::prelude::*;

/// The architecture that the module is built for.
#[cfg(CONFIG_X86_64)]
pub(crate) const ARCH: Arch = Arch::X86_64;
/// The architecture that the module is built for.
#[cfg(CONFIG_ARM64)]
pub(crate) const ARCH: Arch = Arch::Aarch64;

/// Returns the top bits, less `shift` of them, of an address's hash. Context: any.
pub(crate) fn hash(address: u64, shift: u32) -> usize {
    let mixed = address.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed.checked_shr(shift).unwrap_or(0) as usize
}

/// The function of a `struct sf_callback`. It gets the address of the structure that begins with
/// it, and an argument.
type CallbackFn = unsafe extern "C" fn(callback: *mut c_void, argument: *mut c_void);

/// A `struct sf_callback`, followed by what its function works on.
#[repr(C)]
struct Callback<T> {
    func: CallbackFn,
    value: T,
}

impl<T> Callback<T> {
    /// Returns the address that C takes. Context: any.
    fn as_ptr(&self) -> *const c_void {
        core::ptr::from_ref(self).cast()
    }
}
