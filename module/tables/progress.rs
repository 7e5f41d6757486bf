// SPDX-License-Identifier: GPL-2.0-only

//! How far a build has come, when it gives way or gives up, and how long a program waits for it.
//!
//! All is measured in the instructions that the library reports, not in time. So a slow or emulated
//! machine gets the same stacks as a fast one.

use crate::{
    semaphore::TIMEOUT,
    sys::{
        atomic::{Acquire, Atomic, Full, Relaxed, Release},
        cpu::{self, WaitQueue},
        task,
    },
};
use kernel::{prelude::*, sync::Arc};

/// The most instructions of building that a profiled thread waits for at a time.
pub(crate) const LONGEST_WAIT: u64 = 50_000_000;

/// A build that nobody waits for lets others have the CPU after so many instructions.
const YIELD_INTERVAL: u64 = 200_000;

/// What a job's thread shares with those who requested it.
pub(crate) struct Progress {
    spent: Atomic<u64>,
    /// The instructions at which a waiter wants to be woken, or `u64::MAX`.
    alarm: Atomic<u64>,
    kept_if_unmapped: Atomic<bool>,
    cancelled: Atomic<bool>,
    finished: Atomic<bool>,
    waiters: WaitQueue,
}

/// Context: task.
impl Progress {
    pub(crate) fn new() -> Self {
        Self {
            spent: Atomic::new(0),
            alarm: Atomic::new(u64::MAX),
            kept_if_unmapped: Atomic::new(false),
            cancelled: Atomic::new(false),
            finished: Atomic::new(false),
            waiters: WaitQueue::new(),
        }
    }

    pub(crate) fn spent(&self) -> u64 {
        self.spent.load(Relaxed)
    }

    /// Has the job go on even if its file is unmapped.
    pub(crate) fn keep_if_unmapped(&self) {
        self.kept_if_unmapped.store(true, Relaxed);
    }

    pub(crate) fn is_kept_if_unmapped(&self) -> bool {
        self.kept_if_unmapped.load(Relaxed)
    }

    pub(crate) fn cancel(&self) {
        self.kept_if_unmapped.store(false, Relaxed);
        self.cancelled.store(true, Relaxed);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    pub(crate) fn finish(&self) {
        self.finished.store(true, Release);
        self.waiters.wake_all();
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.alarm.load(Relaxed) != u64::MAX
    }

    /// Counts instructions, and tells whether anybody is waiting.
    fn advance(&self, instructions: u64) -> bool {
        let before = self.spent.fetch_add(instructions, Full);
        let alarm = self.alarm.load(Relaxed);
        if before.saturating_add(instructions) >= alarm {
            self.alarm.store(u64::MAX, Relaxed);
            self.waiters.wake_all();
        }
        alarm != u64::MAX
    }

    /// Waits while the job runs at most `budget` instructions, takes those that it ran from
    /// that, and tells whether it has ended. A real-time task never waits. Context: task, may sleep.
    pub(crate) fn wait(&self, budget: &mut u64) -> bool {
        let start = self.spent();
        let end = start.saturating_add(if task::is_realtime() { 0 } else { *budget });
        let outcome = self.waiters.wait(cpu::now().saturating_add(TIMEOUT), || {
            let finished = self.finished.load(Acquire);
            if finished || self.spent() >= end {
                return Some(finished);
            }
            // All waiters are woken at the alarm, and those with time left set the next.
            if end < self.alarm.load(Relaxed) {
                self.alarm.store(end, Relaxed);
            }
            None
        });
        *budget = match outcome {
            Ok(true) => budget.saturating_sub(self.spent().saturating_sub(start)),
            _ => 0,
        };
        outcome == Ok(true)
    }

    /// Tells whether the job has ended by the time `deadline`. Context: task, may sleep.
    pub(crate) fn wait_until(&self, deadline: u64) -> bool {
        let finished = || self.finished.load(Acquire).then_some(());
        self.waiters.wait(deadline, finished).is_ok()
    }
}

/// Counts the instructions of one build, and makes it yield or give up.
pub(crate) struct Meter {
    /// The instructions after which it gives up.
    left: u64,
    /// Those since it last gave way, unless it is a program's own thread.
    since_yield: Option<u64>,
    job: Option<Arc<Progress>>,
}

/// Context: task.
impl Meter {
    /// That of a recorder or an inspector, which builds for itself.
    pub(crate) fn unlimited() -> Self {
        Self {
            left: u64::MAX,
            since_yield: Some(0),
            job: None,
        }
    }

    /// That of a program's own thread. A file's headers can lie about its cost.
    pub(crate) fn limited(instructions: u64) -> Self {
        Self {
            left: instructions,
            since_yield: None,
            job: None,
        }
    }

    pub(crate) fn job(progress: Arc<Progress>) -> Self {
        let job = Some(progress);
        Self {
            job,
            ..Self::unlimited()
        }
    }

    pub(crate) fn progress(&self) -> Option<&Progress> {
        self.job.as_deref()
    }

    /// Counts instructions, and fails if the build must end. Context: task, may sleep.
    pub(crate) fn advance(&mut self, instructions: u64) -> Result {
        self.left = self.left.checked_sub(instructions).ok_or(EBUSY)?;
        let is_awaited = self.progress().is_some_and(|job| job.advance(instructions));
        self.since_yield = self
            .since_yield
            .map(|since_yield| since_yield.saturating_add(instructions));
        if is_awaited || self.since_yield < Some(YIELD_INTERVAL) {
            return cpu::yield_killable();
        }
        self.since_yield = Some(0);
        cpu::give_way()
    }
}
