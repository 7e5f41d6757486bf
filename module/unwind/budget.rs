// SPDX-License-Identifier: GPL-2.0-only

//! What each thread has lately spent on the tables of the files that it maps.
//!
//! One `dlopen` maps many files, and the program sees one wait for all of them. Threads share
//! entries by their IDs, and a collision only renews a budget. Context of all: task.

use crate::sys::{
    atomic::{Atomic, Relaxed},
    cpu::{self, SECOND},
    task,
};
use kernel::prelude::*;

const ENTRIES: usize = 1024;

/// A thread starts afresh this long after it last spent anything.
const MEMORY: u64 = SECOND;

/// For this long after a process has mapped a file that lacks its table, it counts as starting.
const STARTING: u64 = 10 * SECOND;

struct Entry {
    /// A process whose ID falls here, and until when it counts as starting.
    process: Atomic<i32>,
    starting_until: Atomic<u64>,
    thread: Atomic<i32>,
    until: Atomic<u64>,
    instructions: Atomic<u64>,
}

pub(crate) struct Budgets(KVVec<Entry>);

impl Budgets {
    /// Context: task, may sleep.
    pub(crate) fn new() -> Result<Self> {
        let mut entries = KVVec::with_capacity(ENTRIES, GFP_KERNEL)?;
        for _ in 0..ENTRIES {
            let entry = Entry {
                process: Atomic::new(0),
                starting_until: Atomic::new(0),
                thread: Atomic::new(0),
                until: Atomic::new(0),
                instructions: Atomic::new(0),
            };
            entries.push(entry, GFP_KERNEL)?;
        }
        Ok(Self(entries))
    }

    fn entry(&self) -> Option<&Entry> {
        self.0.get(current!().pid() as usize % ENTRIES)
    }

    /// Notes that this process has mapped a file whose table is wanted.
    pub(crate) fn note_start(&self) {
        let process = task::current_tgid();
        if let Some(entry) = self.0.get(process as usize % ENTRIES) {
            entry.process.store(process, Relaxed);
            (entry.starting_until).store(cpu::now().saturating_add(STARTING), Relaxed);
        }
    }

    /// Tells whether it has done so lately, and so is no service that a profiler has come upon.
    pub(crate) fn is_starting(&self) -> bool {
        let process = task::current_tgid();
        self.0.get(process as usize % ENTRIES).is_some_and(|entry| {
            entry.process.load(Relaxed) == process
                && cpu::now() < entry.starting_until.load(Relaxed)
        })
    }

    /// Forgets what this thread has spent.
    pub(crate) fn renew(&self) {
        if let Some(entry) = self.entry() {
            entry.until.store(0, Relaxed);
        }
    }

    /// Lends `spend` what this thread has left of `most` instructions. It may sleep if `spend` does.
    #[inline(always)]
    pub(crate) fn with(&self, most: u64, spend: impl FnOnce(&mut u64)) {
        let (Some(entry), thread) = (self.entry(), current!().pid()) else {
            return;
        };
        let is_ours =
            entry.thread.load(Relaxed) == thread && cpu::now() < entry.until.load(Relaxed);
        let spent = if is_ours {
            entry.instructions.load(Relaxed)
        } else {
            0
        };
        let before = most.saturating_sub(spent);
        let mut left = before;
        spend(&mut left);
        if left != before {
            entry.thread.store(thread, Relaxed);
            entry
                .until
                .store(cpu::now().saturating_add(MEMORY), Relaxed);
            entry.instructions.store(most.saturating_sub(left), Relaxed);
        }
    }
}
