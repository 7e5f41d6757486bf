// SPDX-License-Identifier: GPL-2.0-only

//! A recording: its settings, its buffers and its counters.

use super::encode::{self, Record, KERNEL_DEPTH};
use crate::{
    demand::RecordingDemand,
    sframe::{
        abi::{self, SampleHead},
        stack::{End, Sources},
    },
    stats::RecordingStats,
    sys::{
        cpu::{self, PollQueue},
        ring::{Priority, Rings},
        task::{self, UserRegs},
    },
    unwind::{
        atomic::{self, OnMiss},
        frames::{Frames, Room, Walked},
        recipes::{Purpose, Recipes, Scripts},
        trace::Trace,
        unwinder::Unwinder,
    },
};
use kernel::{
    pid_namespace::PidNamespace,
    prelude::*,
    sync::{aref::ARef, Arc},
    task::Task,
};

#[pin_data]
pub(crate) struct Recording {
    pub(crate) unwinder: Unwinder,
    pub(crate) sources: Sources,
    pub(super) room: Room,
    recipes: Arc<Recipes>,
    /// That of the recorder, in which samples give their IDs.
    pub(super) namespace: ARef<PidNamespace>,
    pub(crate) stats: RecordingStats,
    _demand: RecordingDemand,
    #[pin]
    pub(crate) rings: Rings,
}

impl Recording {
    /// Context: task, may sleep.
    pub(crate) fn new(
        unwinder: &Unwinder,
        config: &abi::Config,
        recipes: Arc<Recipes>,
        pollers: Arc<PollQueue>,
    ) -> Result<Arc<Self>> {
        let sources = Sources::from_bits(config.sources).ok_or(EINVAL)?;
        if config.flags & !abi::Config::HOLD_FILES != 0
            || !(1..=abi::MAX_DEPTH).contains(&config.depth)
            || !(abi::MIN_BUFFER..=abi::MAX_BUFFER).contains(&config.buffer_size)
            || !config.buffer_size.is_power_of_two()
        {
            return Err(EINVAL);
        }
        let room = Room::in_buffer(config.depth as usize, config.buffer_size as usize);
        let rings = Rings::new(
            &unwinder.hotplug,
            config.buffer_size as usize,
            encode::words(room),
            pollers,
        );
        let recording = try_pin_init!(Self {
            unwinder: unwinder.clone(),
            sources,
            room,
            recipes,
            namespace: current!().get_pid_ns().ok_or(ESRCH)?,
            stats: RecordingStats::open(unwinder.stats.clone())?,
            _demand: RecordingDemand::new(unwinder.demand.clone()),
            rings <- rings,
        });
        Arc::pin_init(recording, GFP_KERNEL)
    }

    /// Begins the head of a sample. Context: any.
    #[inline]
    pub(crate) fn head(&self, task: &Task, id: u64, misc: u16, time: u64) -> SampleHead {
        let ids = task::ids(task, &self.namespace);
        let mut head = SampleHead {
            id,
            pid: ids.pid,
            tid: ids.tid,
            time,
            ..Default::default()
        };
        head.header.misc = misc;
        head
    }

    /// Walks the current task's stack without waiting. Context: any.
    #[inline]
    pub(crate) fn walk_atomic(&self, regs: &UserRegs, out: &mut Frames<'_>) -> Walked {
        let scripts = self.scripts();
        if scripts.is_none() {
            out.stack_pointers = &mut [];
        }
        atomic::walk(
            &self.unwinder,
            self.sources,
            OnMiss::Stop,
            scripts,
            regs,
            out,
        )
    }

    /// Context: any.
    #[inline]
    pub(super) fn scripts(&self) -> Option<Scripts<'_>> {
        self.recipes.scripts(Purpose::Recording)
    }

    /// Makes room for a stack outside the buffers. Context: task, may sleep.
    pub(super) fn trace(&self) -> Result<Trace> {
        Trace::new(
            self.scripts()
                .map_or(Room::plain(self.room.depth), |_| self.room),
        )
    }

    /// Notes that the reader will get what a walk has left in a record that has its time. Context: any.
    #[inline]
    pub(super) fn commit(&self, record: &Record<'_>, walked: &Walked) {
        if walked.fields != 0 {
            self.recipes.note_described(record.script(walked));
        }
    }

    /// Adds a sample whose stacks and values have been taken. Tells whether it fitted. Context: task.
    pub(crate) fn add_sample(
        &self,
        mut head: SampleHead,
        kernel: &[u64],
        trace: &Trace,
        values: &[u64],
    ) -> bool {
        let written = self.rings.write(Priority::Low, |room, cpu| {
            head.cpu = cpu.into();
            let mut record = Record::sample(room, self.room)?;
            if !kernel.is_empty() {
                record.kernel(|frames| {
                    let pairs = frames.iter_mut().zip(kernel).take(KERNEL_DEPTH);
                    pairs.map(|(to, from)| *to = *from).count()
                })?;
            }
            let walked = trace.copy_to(&mut record.frames()?);
            self.commit(&record, &walked);
            record.end_walked(head, &walked, values)
        });
        self.count_sample(written.then_some(trace.walked.end));
        written
    }

    /// Adds a mark of this task's, which counts as a sample only if it is lost. Context: any.
    pub(super) fn add_mark(&self, id: u64, fields: &[u64]) {
        let mut head = self.head(current!(), id, abi::MISC_USER, cpu::now());
        let written = self.rings.write(Priority::High, |room, cpu| {
            head.cpu = cpu.into();
            let nothing = Walked::empty(End::NoUserStack);
            Record::sample(room, self.room)?.end_walked(head, &nothing, fields)
        });
        if !written {
            self.count_sample(None);
        }
    }

    /// Counts a sample that has no cookie. `None` is one that was lost. Context: any.
    pub(crate) fn count_sample(&self, end: Option<End>) {
        if let Some((_, counters)) = self.stats.local() {
            counters.samples.add(1);
            match end {
                Some(end) => counters.ended(end, 1),
                None => counters.lost.add(1),
            }
        }
    }
}
