// SPDX-License-Identifier: GPL-2.0-only

//! The fields about its thread that a sample can ask for.

use super::encode::field;
use crate::{
    sframe::abi::{Event, FieldHead},
    sys::task,
};
use kernel::task::Task;

/// The flags of [`Event`] that ask for one.
pub(super) const FLAGS: u32 = Event::NOTE_FUTEX | Event::NOTE_CGROUP;

pub(super) struct TaskFields {
    words: [u64; 4],
    /// Either half of them may be missing.
    used: core::ops::Range<usize>,
}

impl TaskFields {
    /// Out of line, so that its registers are not saved below a walk.
    ///
    /// Context: any for the current task, and else task.
    #[inline(never)]
    pub(super) fn of(task: &Task, flags: u32) -> Self {
        let futex = (flags & Event::NOTE_FUTEX != 0).then(|| task::futex(task));
        let futex = futex.flatten();
        let cgroup = (flags & Event::NOTE_CGROUP != 0).then(|| task::cgroup_id(task));
        Self {
            words: [
                field(FieldHead::FUTEX, 1),
                futex.unwrap_or(0),
                field(FieldHead::CGROUP, 1),
                cgroup.unwrap_or(0),
            ],
            used: futex.map_or(2, |_| 0)..cgroup.map_or(2, |_| 4),
        }
    }

    /// Context: any.
    pub(super) fn words(&self) -> &[u64] {
        self.words.get(self.used.clone()).unwrap_or_default()
    }
}
