// SPDX-License-Identifier: GPL-2.0-only

//! Recordings: what `sframe record` and `sframe probe` read from the device.
//!
//! A [`recording`] has a buffer for each CPU. Its [`events`] call the [`sampler`] and its uprobes
//! call [`probe`], which write samples there as [`encode`] lays them out. A sample whose user stack
//! cannot be walked yet, or is shared with others, gets a cookie, and [`deferred`] writes the stack
//! later.
//!
//! A [`watch`] is a probe that follows a call to its end, or samples the [`heap`]. [`wakers`] samples
//! whoever ends a wait.

pub(crate) mod blocked;
mod blocks;
pub(crate) mod deferred;
mod encode;
pub(crate) mod events;
mod heap;
pub(crate) mod held_files;
mod probe;
pub(crate) mod recording;
mod sampler;
mod task_fields;
mod wakers;
mod watch;
