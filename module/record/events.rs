// SPDX-License-Identifier: GPL-2.0-only

//! The events, probes and hooks that feed a recording. Context of all: task, may sleep.

use super::{
    deferred::{self, Pending},
    heap::Heap,
    held_files::Subscription,
    recording::Recording,
    sampler::Sampler,
    wakers::WakerSampler,
    watch::{self, WatchHandler},
};
use crate::{
    sframe::abi::{self, Event, Watch},
    sys::{
        mm::MmId,
        perf::{self, Attributes, Events},
        task::{self, Cgroup},
        tracepoint::{Hook, Point},
        uprobe::{Site, Uprobe},
        wakeup::WakeupHook,
    },
    unwind::{prefetch::Prefetcher, process_scan},
};
use kernel::{
    prelude::*,
    sync::{aref::ARef, Arc},
};

/// A recording has `1 << SLOT_BITS` slots for cookies. Off the CPU, each blocked thread holds one.
const SLOT_BITS: u32 = 14;
/// The most events of one recording. Attaching to a running process takes one for each thread.
const MAX_EVENTS: usize = 1 << 16;
/// The most probes of one recording. A function that is inlined takes one for each copy.
const MAX_PROBES: usize = 256;

/// What feeds a recording until it is stopped.
pub(crate) struct Producers {
    /// It goes before the events do, so that their grace period serves it too. Without any event,
    /// its holder takes no file.
    subscription: Option<Subscription>,
    probes: KVec<Uprobe<WatchHandler>>,
    /// The hook forgets the call in which a thread dies.
    heap: Option<(Arc<Heap>, Hook<Arc<Heap>>)>,
    wakers: Option<WakeupHook<WakerSampler>>,
    events: Events<Sampler>,
    _hook: Hook<Arc<Pending>>,
    pending: Arc<Pending>,
    prefetcher: Arc<Prefetcher>,
    /// The last process whose tables were built, by its memory. Its threads come one after another.
    prepared: Option<MmId>,
}

impl Producers {
    pub(crate) fn new(
        recording: Arc<Recording>,
        prefetcher: Arc<Prefetcher>,
        subscription: Option<Subscription>,
    ) -> Result<Self> {
        let pending = Arc::new(Pending::new(SLOT_BITS, recording)?, GFP_KERNEL)?;
        let points = &[Point::Exit, Point::BeforeExec];
        Ok(Self {
            subscription,
            probes: KVec::new(),
            heap: None,
            wakers: None,
            events: Events::new(),
            _hook: Hook::new(points, pending.clone(), |pending, _| {
                deferred::settle_current(pending)
            })?,
            pending,
            prefetcher,
            prepared: None,
        })
    }

    /// Adds an event, after those checks of `perf_event_open` that kernel counters go without.
    #[inline(never)]
    pub(crate) fn add(&mut self, event: &Event) -> Result {
        let has = |flag| event.flags & flag != 0;
        let longest = match has(Event::FREQUENCY) {
            true => abi::MAX_FREQUENCY,
            false => i64::MAX as u64,
        };
        if event.flags >= Event::NOTE_CGROUP << 1
            || !perf::TYPES.contains(&event.kind)
            || !(1..=longest).contains(&event.period)
            || event.cpu < -1
            || (event.tid == -1 && event.cpu == -1)
        {
            return Err(EINVAL);
        }
        if self.events.len() >= MAX_EVENTS {
            return Err(EMFILE);
        }
        let task = match event.tid {
            -1 => None,
            0 => Some(ARef::from(&**current!())),
            tid => Some(task::find(tid)?),
        };
        let attributes = Attributes {
            config: event.config,
            period: event.period,
            breakpoint_address: event.breakpoint_address,
            breakpoint_length: event.breakpoint_length,
            breakpoint_type: event.breakpoint_type,
            kind: event.kind,
            frequency: has(Event::FREQUENCY),
            inherit: has(Event::INHERIT),
            threads_only: has(Event::EXCLUDE_CHILDREN),
            enable_on_exec: has(Event::ENABLE_ON_EXEC),
            exclude_user: has(Event::EXCLUDE_USER),
            exclude_kernel: has(Event::EXCLUDE_KERNEL),
        };
        let cgroup = (event.cgroup != 0).then(|| Cgroup::find(event.cgroup));
        let sampler = self.sampler(event.id, event.flags, cgroup.transpose()?);
        let identity = self.identity(event.id);
        let events = &mut self.events;
        events.add(&attributes, event.cpu, task.as_deref(), identity, sampler)?;
        if let Some(subscription) = &self.subscription {
            (subscription.holder).note_event(task.is_some().then_some(identity));
        }
        if task.is_none() {
            self.prefetcher.scan();
        }
        Ok(())
    }

    fn sampler(&self, id: u64, flags: u32, cgroup: Option<Cgroup>) -> Sampler {
        Sampler {
            pending: self.pending.clone(),
            prefetcher: self.prefetcher.clone(),
            id,
            flags,
            cgroup,
            recorder: task::current_tgid(),
        }
    }

    pub(crate) fn add_wakers(&mut self, wakers: &abi::Wakers) -> Result {
        if self.wakers.is_some() {
            return Err(EEXIST);
        }
        self.wakers = Some(WakeupHook::new(WakerSampler {
            sampler: self.sampler(wakers.id, 0, None),
            of: (wakers.of != 0).then(|| self.identity(wakers.of)),
        })?);
        // Any process may be a waker.
        self.prefetcher.scan();
        Ok(())
    }

    /// Builds the tables of the running process that an event is about to be added to, so that its
    /// first samples do not hold it up. The caller has checked nothing of `event`.
    #[inline(never)]
    pub(crate) fn prepare(&mut self, event: &Event) {
        let is_attaching = event.tid > 0 && event.flags & Event::ENABLE_ON_EXEC == 0;
        let Some(task) = is_attaching.then(|| task::find(event.tid).ok()).flatten() else {
            return;
        };
        let memory = task::memory(&task).map(|memory| memory.id());
        if memory != MmId::current() && memory != core::mem::replace(&mut self.prepared, memory) {
            let recording = self.pending.worker();
            process_scan::prepare(&recording.unwinder, &task, recording.sources);
        }
    }

    /// Tells this recording's events of one ID from all others.
    fn identity(&self, id: u64) -> [u64; 2] {
        [Arc::as_ptr(&self.pending) as u64, id]
    }

    /// Returns the nanoseconds for which the events of one ID have counted.
    pub(crate) fn runtime(&self, id: u64) -> u64 {
        self.events.runtime(self.identity(id))
    }

    pub(crate) fn pending(&self) -> Arc<Pending> {
        self.pending.clone()
    }

    fn heap(&mut self) -> Result<Arc<Heap>> {
        if let Some((heap, _)) = &self.heap {
            return Ok(heap.clone());
        }
        let heap = Arc::new(Heap::new()?, GFP_KERNEL)?;
        let points = &[Point::Exit, Point::BeforeExec];
        let hook = Hook::new(points, heap.clone(), |heap, _| heap.abandon())?;
        self.heap = Some((heap.clone(), hook));
        Ok(heap)
    }

    pub(crate) fn add_watch(&mut self, watch: &Watch) -> Result {
        if !watch::is_valid(watch) {
            return Err(EINVAL);
        } else if self.probes.len() >= MAX_PROBES {
            return Err(EMFILE);
        }
        let heap = watch::is_about_heap(watch).then(|| self.heap());
        let watcher = WatchHandler::new(self.pending.worker().clone(), watch, heap.transpose()?)?;
        let site = Site {
            offset: watch.probe.offset,
            semaphore: watch.semaphore,
            fd: watch.probe.fd,
            traps_return: watch.flags & Watch::TRAP_RETURN != 0,
            is_everywhere: watch.flags & Watch::EVERYWHERE != 0,
        };
        let probe = Uprobe::new(&site, self.identity(watch.probe.id), watcher)?;
        Ok(self.probes.push(probe, GFP_KERNEL)?)
    }

    /// Removes all that makes samples. The latest probe goes first, so that what sees a call or a
    /// block begin does not outlast what sees it end.
    fn silence(&mut self) {
        (self.subscription, self.wakers) = (None, None);
        for length in (0..self.probes.len()).rev() {
            self.probes.truncate(length);
        }
        self.events.clear();
    }

    /// Removes the events and probes, and gives the cookies that remain their stacks. Returns
    /// `false` if the buffers must be read before that can go on.
    pub(crate) fn stop(&mut self) -> bool {
        self.silence();
        deferred::settle_all(&self.pending)
    }
}

impl Drop for Producers {
    /// The hook goes only after this, since a cookie must not outlive its task's memory.
    fn drop(&mut self) {
        self.silence();
        deferred::abandon_all(&self.pending);
    }
}
