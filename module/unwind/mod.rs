// SPDX-License-Identifier: GPL-2.0-only

//! Walking a task's user stack.
//!
//! There are two walks. The [`atomic`] one runs in any context, and stops at a table or a page that
//! is missing. The [`sleepable`] one gets what is missing, and can walk any task. [`remote`] uses
//! both to look at another task. So that the atomic walk seldom has to stop, [`prefetch`] gets
//! tables when files are mapped, and [`process_scan`] when a profiler attaches. Either walk
//! ends with [`script`] if it has passed through a file that has one of the [`recipes`].

pub(crate) mod atomic;
mod budget;
mod classify;
pub(crate) mod frames;
mod mapping_cache;
pub(crate) mod prefetch;
pub(crate) mod process_scan;
pub(crate) mod recipes;
pub(crate) mod remote;
mod script;
pub(crate) mod sleepable;
pub(crate) mod trace;
pub(crate) mod unwinder;
