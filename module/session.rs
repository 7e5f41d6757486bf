// SPDX-License-Identifier: GPL-2.0-only

//! An open `/dev/sframe`: its ioctls, and the life of its recording.
//!
//! Context of all: task, may sleep.

use crate::{
    inspect,
    recording::{self, Pending, Recording},
    sampler::Sampler,
    sframe::{
        abi::{self, Event},
        stack::Sources,
    },
    sys::{
        cpu::Waker,
        device::OpenFile,
        perf::{self, Attributes, Events},
        task::{self, Cgroup},
        tracepoint::{Hook, Point},
    },
    Shared,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{aref::ARef, Arc, Mutex, SetOnce},
    uaccess::{UserSlice, UserSliceWriter},
};
use zerocopy::Immutable;

/// Each thread that is blocked in an off-CPU recording holds one of these many slots.
const SLOT_BITS: u32 = 14;
/// The most events of one recording. Attaching to a running process takes one for each thread.
const MAX_EVENTS: usize = 1 << 16;
/// The kernel's default for `perf_event_max_sample_rate`, whose value a module cannot read. Its
/// throttling applies all the same.
const MAX_FREQUENCY: u64 = 100_000;

fn copy_in<T: FromBytes + IntoBytes + Default>(from: UserPtr) -> Result<T> {
    let mut value = T::default();
    let bytes = value.as_mut_bytes();
    UserSlice::new(from, bytes.len())
        .reader()
        .read_slice(bytes)?;
    Ok(value)
}

fn copy_out<T: IntoBytes + Immutable + ?Sized>(to: UserPtr, value: &T) -> Result {
    let bytes = value.as_bytes();
    UserSlice::new(to, bytes.len()).writer().write_slice(bytes)
}

/// What feeds a recording until it is stopped.
struct Producers {
    events: Events<Sampler>,
    _hook: Hook<Arc<Pending>>,
    pending: Arc<Pending>,
}

impl Producers {
    fn new(recording: Arc<Recording>) -> Result<Self> {
        let pending = Arc::new(Pending::new(SLOT_BITS, recording)?, GFP_KERNEL)?;
        let points = &[Point::Exit, Point::BeforeExec];
        Ok(Self {
            events: Events::new(),
            _hook: Hook::new(points, pending.clone(), recording::settle_current)?,
            pending,
        })
    }

    /// Makes the checks of `perf_event_open`, which the kernel skips for its own counters.
    fn add(&mut self, event: &Event) -> Result {
        let has = |flag| event.flags & flag != 0;
        let longest = match has(Event::FREQUENCY) {
            true => MAX_FREQUENCY,
            false => i64::MAX as u64,
        };
        if event.flags >= Event::EXCLUDE_RECORDER << 1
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
            enable_on_exec: has(Event::ENABLE_ON_EXEC),
            exclude_user: has(Event::EXCLUDE_USER),
            exclude_kernel: has(Event::EXCLUDE_KERNEL),
        };
        let sampler = Sampler {
            pending: self.pending.clone(),
            id: event.id,
            flags: event.flags,
            cgroup: (event.cgroup != 0)
                .then(|| Cgroup::find(event.cgroup))
                .transpose()?,
            recorder: current!().tgid(),
        };
        let identity = [Arc::as_ptr(&self.pending) as u64, event.id];
        let events = &mut self.events;
        events.add(&attributes, event.cpu, task.as_deref(), identity, sampler)
    }

    /// Removes the events, and gives each cookie that remains its stack.
    fn stop(mut self) {
        self.events.clear();
        recording::settle_all(&self.pending);
    }
}

impl Drop for Producers {
    /// The hook goes only after this, since a cookie must not outlive its task's memory.
    fn drop(&mut self) {
        self.events.clear();
        recording::abandon_all(&self.pending);
    }
}

#[pin_data]
pub(crate) struct Session {
    shared: Shared,
    waker: Arc<Waker>,
    recording: SetOnce<Arc<Recording>>,
    #[pin]
    producers: Mutex<Option<Producers>>,
}

impl Session {
    fn recording(&self) -> Result<&Arc<Recording>> {
        self.recording.as_ref().ok_or(EINVAL)
    }

    fn start(&self, config: &abi::Config) -> Result {
        let mut producers = self.producers.lock();
        if self.recording.as_ref().is_some() {
            return Err(EBUSY);
        }
        let recording = Recording::new(&self.shared, config, self.waker.clone())?;
        *producers = Some(Producers::new(recording.clone())?);
        self.recording.populate(recording);
        Ok(())
    }

    fn stop(&self) {
        // The lock is kept, so that a second caller too returns only when all is done.
        let mut producers = self.producers.lock();
        if let Some(producers) = producers.take() {
            producers.stop();
        }
    }

    fn status(&self) -> abi::Status {
        let mut status = abi::Status::default();
        self.shared.cache.describe(&mut status);
        self.shared.ledger.describe(&mut status);
        status
    }

    fn stack(&self, mut stack: abi::Stack) -> Result<abi::Stack> {
        let sources = Sources::from_bits(stack.sources).ok_or(EINVAL)?;
        if !(1..=abi::MAX_DEPTH).contains(&stack.depth) {
            return Err(EINVAL);
        }
        let task = task::find(stack.tid)?;
        let trace = inspect::stack(&self.shared.cache, &task, sources, stack.depth as usize)?;
        let (addresses, frame_sources) = trace.frames();
        copy_out(UserPtr::from_addr(stack.addresses as usize), addresses)?;
        copy_out(
            UserPtr::from_addr(stack.frame_sources as usize),
            frame_sources,
        )?;
        stack.depth = addresses.len() as u32;
        stack.end = trace.walked.end as u32;
        Ok(stack)
    }

    /// Serves the requests that need `CAP_PERFMON`.
    fn monitor(&self, request: u32, argument: UserPtr) -> Result {
        task::require_perfmon()?;
        match request {
            abi::START => self.start(&copy_in(argument)?),
            abi::ADD_EVENT => {
                let event = copy_in(argument)?;
                Option::as_mut(&mut self.producers.lock())
                    .ok_or(EINVAL)?
                    .add(&event)
            }
            abi::STOP => self.recording().map(|_| self.stop()),
            abi::GET_COUNTERS => copy_out(argument, &self.recording()?.account.counters()),
            abi::GET_STATUS => copy_out(argument, &self.status()),
            abi::GET_OBJECT => {
                let abi::Object { tid, address, .. } = copy_in(argument)?;
                copy_out(
                    argument,
                    &inspect::object(&self.shared.cache, tid, address)?,
                )
            }
            abi::GET_STACK => copy_out(argument, &self.stack(copy_in(argument)?)?),
            abi::SAMPLE_BLOCKED => inspect::sample_blocked(self.recording()?, &copy_in(argument)?),
            _ => Err(ENOTTY),
        }
    }
}

impl OpenFile for Session {
    type Shared = Shared;

    fn open(shared: &Shared, waker: Arc<Waker>) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            shared: shared.clone(),
            waker,
            recording: SetOnce::new(),
            producers <- new_mutex!(None),
        })
    }

    fn ioctl(&self, request: u32, argument: UserPtr) -> Result<isize> {
        match request {
            abi::GET_VERSION => Ok(abi::VERSION as isize),
            _ => self.monitor(request, argument).map(|()| 0),
        }
    }

    fn read(&self, out: &mut UserSliceWriter) -> Result<usize> {
        if out.len() < abi::MAX_RECORD {
            return Err(EINVAL);
        }
        self.recording()?.rings.read(out)
    }

    fn has_input(&self) -> bool {
        let recording = self.recording.as_ref();
        recording.is_some_and(|recording| recording.rings.wants_reader())
    }
}
