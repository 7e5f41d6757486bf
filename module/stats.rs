// SPDX-License-Identifier: GPL-2.0-only

//! The counts of samples and of what became of their stacks, for each recording and in all.

use crate::{
    sframe::{abi, stack::End},
    sys::{
        atomic::{Atomic, Relaxed},
        cpu::PerCpu,
        task::User,
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The most recordings at one time. One user may have half of them.
const MAX_RECORDINGS: usize = 64;

/// A count that any context can add to.
pub(crate) struct Count(Atomic<u64>);

impl Default for Count {
    fn default() -> Self {
        Self(Atomic::new(0))
    }
}

impl Count {
    /// Context: any.
    pub(crate) fn add(&self, amount: u64) {
        self.0.add(amount, Relaxed);
    }

    /// Context: any.
    fn add_to(&self, sum: &mut u64) {
        *sum = sum.wrapping_add(self.0.load(Relaxed));
    }
}

/// One CPU's part of a recording's `abi::Counters`.
#[derive(Default)]
pub(crate) struct CpuCounters {
    pub(crate) samples: Count,
    pub(crate) lost: Count,
    pub(crate) deferred: Count,
    pub(crate) walks: Count,
    pub(crate) throttled: Count,
    ends: [Count; 16],
    cookies: Count,
}

impl CpuCounters {
    /// Counts samples whose stack is settled. Context: any.
    pub(crate) fn ended(&self, end: End, samples: u64) {
        if let Some(count) = self.ends.get(end as usize) {
            count.add(samples);
        }
    }

    /// Makes a cookie for `cpu`, whose counters these are. Context: any.
    pub(crate) fn next_cookie(&self, cpu: u32) -> u64 {
        loop {
            let counter = self.cookies.0.fetch_add(1, Relaxed).wrapping_add(1);
            if let Some(cookie) = abi::cookie(cpu as u16, counter) {
                return cookie;
            }
        }
    }
}

/// Adds a recording's counts to `sum`. Context: any.
fn add_up(per_cpu: &PerCpu<CpuCounters>, sum: &mut abi::Counters) {
    for counters in per_cpu.iter() {
        counters.samples.add_to(&mut sum.samples);
        counters.lost.add_to(&mut sum.lost);
        counters.deferred.add_to(&mut sum.deferred);
        counters.walks.add_to(&mut sum.walks);
        counters.throttled.add_to(&mut sum.throttled);
        for (count, sum) in counters.ends.iter().zip(&mut sum.ends) {
            count.add_to(sum);
        }
    }
}

#[derive(Default)]
struct Recordings {
    open: KVec<(User, Arc<PerCpu<CpuCounters>>)>,
    /// The sum over the recordings that are gone.
    closed: abi::Counters,
}

/// The counts of all recordings.
#[pin_data]
pub(crate) struct Statistics {
    /// The stacks given to perf and BPF, and the misses among them.
    drop_in: PerCpu<[Count; 2]>,
    /// The requests that were over a limit.
    pub(crate) refusals: Count,
    #[pin]
    recordings: Mutex<Recordings>,
}

impl Statistics {
    /// Context: task, may sleep.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let stats = try_pin_init!(Self {
            drop_in: PerCpu::new(|| Ok(Default::default()))?,
            refusals: Count::default(),
            recordings <- new_mutex!(Recordings::default()),
        });
        Arc::pin_init(stats, GFP_KERNEL)
    }

    /// Counts a stack that was given to perf or BPF. Context: any.
    pub(crate) fn count_drop_in(&self, missed: bool) {
        if let Some((_, [stacks, misses])) = self.drop_in.local() {
            stacks.add(1);
            if missed {
                misses.add(1);
            }
        }
    }

    /// Fills in the counts of the status. Context: task, may sleep.
    pub(crate) fn describe(&self, status: &mut abi::Status) {
        for [stacks, misses] in self.drop_in.iter() {
            stacks.add_to(&mut status.drop_in_stacks);
            misses.add_to(&mut status.drop_in_misses);
        }
        self.refusals.add_to(&mut status.refused_requests);
        let recordings = self.recordings.lock();
        status.recordings = recordings.open.len() as u64;
        status.counters = recordings.closed;
        let (mut cookies, mut walks) = (0, 0);
        for (_, per_cpu) in recordings.open.iter() {
            add_up(per_cpu, &mut status.counters);
            for counters in per_cpu.iter() {
                counters.cookies.add_to(&mut cookies);
                counters.walks.add_to(&mut walks);
            }
        }
        status.pending = cookies.saturating_sub(walks);
    }
}

/// One recording's entry in the [`Statistics`].
pub(crate) struct RecordingStats {
    stats: Arc<Statistics>,
    per_cpu: Arc<PerCpu<CpuCounters>>,
}

impl RecordingStats {
    /// Context: task, may sleep.
    pub(crate) fn open(stats: Arc<Statistics>) -> Result<Self> {
        let per_cpu = Arc::new(PerCpu::new(|| Ok(CpuCounters::default()))?, GFP_KERNEL)?;
        let mut recordings = stats.recordings.lock();
        let user = User::current();
        let own = recordings.open.iter().filter(|open| open.0 == user).count();
        if recordings.open.len() >= MAX_RECORDINGS || own >= MAX_RECORDINGS / 2 {
            return Err(EMFILE);
        }
        recordings.open.push((user, per_cpu.clone()), GFP_KERNEL)?;
        drop(recordings);
        Ok(Self { stats, per_cpu })
    }

    /// Returns this CPU's number and counters. Context: any.
    pub(crate) fn local(&self) -> Option<(u32, &CpuCounters)> {
        self.per_cpu.local()
    }

    /// Context: any.
    pub(crate) fn counters(&self) -> abi::Counters {
        let mut sum = abi::Counters::default();
        add_up(&self.per_cpu, &mut sum);
        sum
    }
}

impl Drop for RecordingStats {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        let mut recordings = self.stats.recordings.lock();
        recordings
            .open
            .retain(|open| !Arc::ptr_eq(&open.1, &self.per_cpu));
        add_up(&self.per_cpu, &mut recordings.closed);
    }
}
