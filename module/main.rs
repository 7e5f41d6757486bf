// SPDX-License-Identifier: GPL-2.0-only

//! Complete user stacks for perf events, from `.sframe` and `.eh_frame`.
//!
//! Each function says where it may run. "Context: any" includes NMI and the inside of the
//! scheduler, so such a function neither sleeps, locks, allocates nor prints. "Context: task" is
//! process context, and sleeps only if it goes on to say "may sleep". A comment on a type or on an
//! `impl` holds for the functions that have none of their own.
//!
//! The locks are all mutexes. A session's `producers` may be held while taking the cache's `writer`
//! or the ledger's `books`; no other two nest. None but `producers` is held during I/O.

#![deny(
    unsafe_code,
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

mod cache;
mod image;
mod inspect;
mod ledger;
mod memory;
mod object;
mod recording;
mod records;
mod sampler;
mod session;
#[allow(
    dead_code,
    unreachable_pub,
    unused_imports,
    reason = "it also serves user space"
)]
#[path = "../sframe/src/lib.rs"]
mod sframe;
#[expect(unsafe_code)]
mod sys;
mod walk_now;
mod walk_patient;
mod warm;

use cache::Cache;
use kernel::{prelude::*, sync::Arc};
use ledger::Ledger;
use session::Session;
use sframe::arch::Arch;
use sys::{device::Device, rcu, tracepoint::Hook, work};
use warm::Warmer;

module! {
    type: SFrameUnwind,
    name: "sframe_unwind",
    description: "Complete user stacks without frame pointers",
    license: "GPL",
    params: {
        table_megabytes: u32 {
            default: 256,
            description: "Memory for unwind tables, past which the least used are dropped",
        },
    },
}

#[cfg(CONFIG_X86_64)]
const ARCH: Arch = Arch::X86_64;
#[cfg(CONFIG_ARM64)]
const ARCH: Arch = Arch::Aarch64;

/// What all users of the module share.
#[derive(Clone)]
struct Shared {
    cache: Arc<Cache>,
    ledger: Arc<Ledger>,
}

/// The loaded module. Its parts are dropped in this order.
struct SFrameUnwind {
    _device: Device<Session>,
    _exec: Hook<Warmer>,
    _works: work::Runtime,
    _rcu: rcu::Barrier,
}

impl kernel::Module for SFrameUnwind {
    /// Context: task, may sleep.
    fn init(module: &'static ThisModule) -> Result<Self> {
        let rcu = rcu::Barrier;
        let works = work::Runtime::new(module);
        let byte_limit = u64::from(module_parameters::table_megabytes.value()) << 20;
        let shared = Shared {
            cache: Cache::new(byte_limit)?,
            ledger: Ledger::new()?,
        };
        let exec = Warmer::new(shared.clone())?.hook_exec()?;
        Ok(Self {
            _device: Device::new(module, c"sframe", shared)?,
            _exec: exec,
            _works: works,
            _rcu: rcu,
        })
    }
}
