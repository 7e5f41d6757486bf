// SPDX-License-Identifier: GPL-2.0-only

//! Whether anybody is asking for stacks. While nobody is, only tiny tables are built.
//!
//! Context of all: any.

use crate::sys::{
    atomic::{Atomic, Relaxed},
    cpu::{self, SECOND},
    ftrace,
};
use kernel::sync::Arc;

/// How long the demand of perf or BPF lasts after their last request for a stack.
const DEMAND_TIME: u64 = 60 * SECOND;

pub(crate) struct Demand {
    recordings: Atomic<usize>,
    /// Until when stacks are in demand though there is no recording.
    until: Atomic<u64>,
    /// The events, BPF programs and maps that have asked for stacks since the module came, and stay.
    stack_users: Atomic<u64>,
}

impl Demand {
    pub(crate) const fn new() -> Self {
        Self {
            recordings: Atomic::new(0),
            until: Atomic::new(0),
            stack_users: Atomic::new(0),
        }
    }

    /// Tells whether somebody is asking for stacks, or was within the last minute.
    pub(crate) fn exists(&self) -> bool {
        self.recordings.load(Relaxed) != 0 || self.exists_for_drop_in()
    }

    /// Tells whether perf or BPF is waiting for stacks, or took one within the last minute.
    pub(crate) fn exists_for_drop_in(&self) -> bool {
        (self.stack_users.load(Relaxed) != 0 || cpu::now() < self.until.load(Relaxed))
            && ftrace::is_enabled()
    }

    /// Counts a user of the kernel's stacks that comes or goes. One may go that came before the
    /// module.
    pub(crate) fn count_stack_user(&self, comes: bool) {
        let mut seen = self.stack_users.load(Relaxed);
        loop {
            let next = seen.saturating_add_signed(if comes { 1 } else { -1 });
            match self.stack_users.cmpxchg(seen, next, Relaxed) {
                Ok(_) => return,
                Err(now) => seen = now,
            }
        }
    }

    /// Notes that perf or BPF has asked for a stack. It writes shared memory at most once a second.
    pub(crate) fn note_request(&self) {
        let until = cpu::now().saturating_add(DEMAND_TIME);
        if until.saturating_sub(self.until.load(Relaxed)) > SECOND {
            self.until.store(until, Relaxed);
        }
    }
}

/// The demand of one recording, which lasts until this is dropped. Context: task.
pub(crate) struct RecordingDemand(Arc<Demand>);

impl RecordingDemand {
    pub(crate) fn new(demand: Arc<Demand>) -> Self {
        demand.recordings.add(1, Relaxed);
        Self(demand)
    }
}

impl Drop for RecordingDemand {
    fn drop(&mut self) {
        self.0.recordings.fetch_sub(1, Relaxed);
    }
}
