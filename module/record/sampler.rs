// SPDX-License-Identifier: GPL-2.0-only

//! Turning an event's overflow into a sample. Context of all: any.
//!
//! A sample that is taken in the kernel gets a cookie, which it shares with the others of that
//! kernel entry. One that is taken in user mode has nobody to share with, and so is walked at once;
//! it gets a cookie only if that walk meets something that it cannot wait for. The sample of a
//! tracepoint or a breakpoint is walked at once too: one that lies between task work and user mode
//! would otherwise queue new work for ever.

use super::{
    deferred::Pending,
    encode::Record,
    task_fields::{self, TaskFields},
};
use crate::{
    sframe::{
        abi::{self, Event},
        stack::End,
    },
    stats::CpuCounters,
    sys::{
        cpu,
        perf::{Handler, Sample},
        ring::Priority,
        task::{self, Cgroup, Phase},
        task_work::{self, Request},
    },
    unwind::{frames::Walked, prefetch::Prefetcher},
};
use kernel::{prelude::*, sync::Arc};

/// The handler of one event.
pub(crate) struct Sampler {
    pub(crate) pending: Arc<Pending>,
    pub(crate) prefetcher: Arc<Prefetcher>,
    pub(crate) id: u64,
    /// The constants of [`Event`].
    pub(crate) flags: u32,
    pub(crate) cgroup: Option<Cgroup>,
    /// The process that added the event, by its global ID.
    pub(crate) recorder: i32,
}

/// The user half of a sample.
enum UserStack {
    Walked(Walked),
    Deferred { cookie: u64 },
}

impl Sampler {
    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    fn excludes(&self, sample: &Sample) -> bool {
        // A hardware counter's interrupt can arrive after the task has entered the kernel.
        (self.has(Event::EXCLUDE_KERNEL) && !sample.user_mode)
            || (self.has(Event::EXCLUDE_IDLE) && current!().pid() == 0)
            || (self.has(Event::EXCLUDE_RECORDER) && task::current_tgid() == self.recorder)
            || self
                .cgroup
                .as_ref()
                .is_some_and(|cgroup| !cgroup.has_current())
    }

    /// Out of line, so that the stack holds the registers only once.
    #[inline(never)]
    fn walk(&self, sample: &Sample, record: &mut Record<'_>) -> Option<Walked> {
        let recording = self.pending.worker();
        Some(recording.walk_atomic(&sample.user_regs(), &mut record.frames()?))
    }

    #[inline]
    fn user_stack(
        &self,
        sample: &Sample,
        record: &mut Record<'_>,
        new_cookie: impl FnOnce() -> u64,
    ) -> Option<UserStack> {
        let phase = task::current_phase();
        if matches!(phase, Phase::NoUserStack | Phase::Exiting) {
            return Some(UserStack::Walked(Walked::empty(End::NoUserStack)));
        }
        // From some point in exec on, registers and memory do not belong together. An earlier
        // cookie is resolved before that point, so it may still be joined.
        let running = phase == Phase::Running;
        let mut walk = || match running {
            true => self.walk(sample, record),
            false => Some(Walked::empty(End::NoUserStack)),
        };

        let mut tried = None;
        if running && (sample.user_mode || sample.anywhere) {
            let walked = *tried.insert(walk()?);
            if !walked.needs_sleep() {
                return Some(UserStack::Walked(walked));
            }
            // Task work might come only with the next kernel entry, and see another stack.
            if sample.maybe_leaving {
                if let Some(address) = walked.missed {
                    self.prefetcher.after_miss(address, true);
                }
                return Some(UserStack::Walked(walked));
            }
        }
        let full = match self
            .pending
            .request(running.then_some(|| [new_cookie(), self.id, 0]))
        {
            Request::Pending([cookie, ..]) => return Some(UserStack::Deferred { cookie }),
            Request::Refused => false,
            Request::Full => true,
        };
        let mut walked = tried.or_else(walk)?;
        if full && walked.end.needs_sleep() {
            walked.end = End::NoSlot;
        }
        Some(UserStack::Walked(walked))
    }

    /// Writes the sample, and returns its size.
    #[inline]
    fn write(
        &self,
        sample: &Sample,
        (fields, is_nobodys): (&[u64], bool),
        counters: &CpuCounters,
        room: &mut [u64],
        cpu: u32,
    ) -> Option<usize> {
        let recording = self.pending.worker();
        // A cookie's stack may be written as soon as the sample has joined it, and must be the later one.
        let mut time = cpu::now();
        let mut record = Record::sample(room, recording.room)?;
        if !sample.user_mode && !self.has(Event::EXCLUDE_KERNEL_FRAMES) {
            record.kernel(|frames| sample.kernel_frames(frames))?;
        }
        let user = match is_nobodys {
            true => UserStack::Walked(Walked::empty(End::NoUserStack)),
            false => self.user_stack(sample, &mut record, || counters.next_cookie(cpu))?,
        };
        match user {
            UserStack::Walked(walked) => {
                counters.ended(walked.end, 1);
                if walked.fields != 0 {
                    // It may rely on a description that another CPU has given since it began.
                    time = cpu::now();
                    recording.commit(&record, &walked);
                }
                let mut head = self.head(sample, cpu, time);
                if is_nobodys {
                    (head.pid, head.tid, head.header.misc) = (0, 0, abi::MISC_KERNEL);
                }
                record.end_walked(head, &walked, fields)
            }
            UserStack::Deferred { cookie } => {
                counters.deferred.add(1);
                record.end_deferred(self.head(sample, cpu, time), cookie, fields)
            }
        }
    }

    /// It is made after the walk, so that it takes no stack during that.
    #[inline]
    fn head(&self, sample: &Sample, cpu: u32, time: u64) -> abi::SampleHead {
        let misc = match sample.user_mode {
            true => abi::MISC_USER,
            false if task_work::is_own_work() => abi::MISC_KERNEL | abi::MISC_OWN_WORK,
            false => abi::MISC_KERNEL,
        };
        abi::SampleHead {
            ip: sample.ip,
            cpu: cpu.into(),
            period: sample.period,
            ..self.pending.worker().head(current!(), self.id, misc, time)
        }
    }

    /// Takes a sample with some fields. One that `is_nobodys` has nothing of the current task.
    #[inline(never)]
    pub(super) fn take(&self, sample: &Sample, fields: &[u64], is_nobodys: bool) {
        let recording = self.pending.worker();
        let Some((_, counters)) = recording.stats.local() else {
            return;
        };
        if sample.throttled {
            counters.throttled.add(1);
        }
        if self.excludes(sample) {
            return;
        }
        counters.samples.add(1);
        let write =
            |room: &mut [u64], cpu| self.write(sample, (fields, is_nobodys), counters, room, cpu);
        if !recording.rings.write(Priority::Low, write) {
            counters.lost.add(1);
        }
    }
}

impl Handler for Sampler {
    fn sample(&self, sample: &Sample) {
        match self.has(task_fields::FLAGS) {
            true => self.take(
                sample,
                TaskFields::of(current!(), self.flags).words(),
                false,
            ),
            false => self.take(sample, &[], false),
        }
    }
}
