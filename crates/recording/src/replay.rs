//! Turns records into whole samples: each with its thread's name, its mappings, its deferred stack
//! and what became of its wait, its call or its block.

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use sframe_unwind_symbols::{ObjectId, Objects, Space};

use super::calls::Calls;
use super::held::{Held, State};
use super::order::Timed;
use super::records::{self, RawSample, Record, UserStack};
use super::tasks::Tasks;
use super::waits::Waits;
use super::{Course, EventInfo, Role, Sample};

/// Receives the samples of a recording.
pub trait Visitor {
    fn sample(&mut self, sample: &Sample) -> Result<()>;

    /// Is told now and then which fraction of the file has been read.
    fn progress(&mut self, _fraction: f64) {}

    /// Is shown what there is so far of a sample that is not whole yet.
    fn waiting(&mut self, _sample: &Sample) {}

    /// Tells whether to keep each block of the heap until it is freed, for the samples of those that never are.
    fn wants_live_blocks(&self) -> bool {
        true
    }

    /// Is told of a cgroup that has been made.
    fn cgroup(&mut self, _id: u64, _path: &[u8]) {}

    fn memo(&mut self, _record: &[u8]) {}

    /// Is shown the fields of each stack that has any, before any sample that may rely on them.
    fn fields(&mut self, _fields: &[u8]) {}
}

/// The nanoseconds between two turns of [`Replay::tidy`], for each process and at most.
const TIDY_PAUSE: u64 = 50_000_000;
const LONGEST_TIDY_PAUSE: u64 = 60_000_000_000;

/// What the recorder could not keep.
#[derive(Clone, Copy, Default)]
pub struct Losses {
    pub samples: u64,
    /// Records of names, mappings and switches.
    pub side_band: u64,
    /// The bytes of the file that are part of no whole record.
    pub damaged: u64,
}

/// What is left when all records have been seen.
pub struct Replayed {
    pub objects: Objects,
    pub losses: Losses,
    pub last_time: u64,
}

/// The state of a recording at one time, which is fed the records in order.
pub struct Replay<'a, V: ?Sized> {
    events: &'a [EventInfo],
    pub visitor: &'a mut V,
    pub last_time: u64,
    tidied: u64,
    tasks: Tasks,
    /// The index of the wall clock's event.
    wall: Option<usize>,
    waits: Waits,
    calls: Calls,
    /// By cookie, the samples that lack only stacks.
    deferred: FxHashMap<u64, Vec<Held>>,
    losses: Losses,
}

impl<'a, V: Visitor + ?Sized> Replay<'a, V> {
    pub fn new(events: &'a [EventInfo], visitor: &'a mut V) -> Self {
        Replay {
            events,
            visitor,
            last_time: 0,
            tidied: 0,
            tasks: Tasks::default(),
            wall: events.iter().position(|event| event.role == Role::Wall),
            waits: Waits::default(),
            calls: Calls::default(),
            deferred: FxHashMap::default(),
            losses: Losses::default(),
        }
    }

    /// Takes the next record, and gives the visitor the samples that are whole with it.
    #[inline]
    pub fn feed(&mut self, record: Timed) -> Result<()> {
        if records::header(record.bytes).is_some_and(|(kind, _)| kind == records::MEMO) {
            self.visitor.memo(record.bytes);
            return Ok(());
        }
        let Some(parsed) = records::parse(record.bytes) else {
            self.losses.damaged += record.bytes.len() as u64;
            return Ok(());
        };
        self.last_time = record.time;
        self.record(parsed, record.time, record.offset)
    }

    /// Returns the files and other code that have been mapped so far.
    pub fn objects(&self) -> &Objects {
        &self.tasks.objects
    }

    pub fn losses(&self) -> Losses {
        self.losses
    }

    pub fn into_replayed(self) -> Replayed {
        Replayed {
            objects: self.tasks.objects,
            losses: self.losses,
            last_time: self.last_time,
        }
    }

    /// Shows the visitor what is new of the samples that wait.
    pub fn show_waiting(&mut self) {
        let all = (self.waits.blocked.values_mut()).chain(self.calls.running.values_mut());
        let all = all.chain(self.deferred.values_mut().flatten());
        for held in all.filter(|held| !held.is_shown) {
            held.is_shown = true;
            (self.visitor).waiting(&held.as_sample(None, None, self.events, &self.tasks.objects));
        }
    }

    /// Returns the objects that a sample may yet be in, without being mapped again.
    pub fn in_use(&self) -> FxHashSet<ObjectId> {
        let held = (self.waits.blocked.values()).chain(self.calls.running.values());
        let held = held.chain(self.deferred.values().flatten());
        let waiting = held.filter(|held| !held.is_shown || held.awaited().is_some());
        let spaces = (self.tasks.live_spaces()).chain(waiting.map(|held| &*held.task.space));
        let mut versions = FxHashSet::default();
        let spaces = spaces.filter(|space| versions.insert(space.version));
        spaces.flat_map(Space::objects).collect()
    }

    /// Forgets the threads that are long gone. If any object may have lost its last use since the last
    /// call, it returns them all, and those that something still refers to.
    pub(super) fn tidy(&mut self) -> Option<(&mut Objects, FxHashSet<ObjectId>)> {
        // It goes through every mapping, so it is the rarer the more processes there are.
        let pause = (self.tasks.spaces().len() as u64 * TIDY_PAUSE).min(LONGEST_TIDY_PAUSE);
        let is_due = self.last_time.saturating_sub(self.tidied) >= pause;
        (is_due && self.tasks.tidy(self.last_time)).then_some(())?;
        self.tidied = self.last_time;
        let held = (self.waits.blocked.values()).chain(self.calls.running.values());
        let held = held.chain(self.deferred.values().flatten());
        let held = held.flat_map(|held| [Some(held), held.waker()]).flatten();
        let spaces = (self.tasks.spaces()).chain(held.map(|held| &*held.task.space));
        let mut versions = FxHashSet::default();
        let spaces = spaces.filter(|space| versions.insert(space.version));
        let used = spaces.flat_map(|it| it.objects().chain(it.program).chain(it.generated));
        let used = used.collect();
        Some((&mut self.tasks.objects, used))
    }

    #[inline]
    fn record(&mut self, record: Record, time: u64, offset: u64) -> Result<()> {
        match record {
            Record::Sample(sample) => {
                let is_its = |event: &EventInfo| event.id == sample.head.id;
                let event = self.events.iter().position(is_its).unwrap_or_default();
                self.sample(event, &sample, offset)?;
            }
            Record::Stack { tid, cookie, user } => self.stack(tid, cookie, user)?,
            Record::SwitchIn { tid } => self.wake(tid, time)?,
            Record::Preempted { tid } => self.waits.preempt(tid),
            Record::Exit { tid, .. } => {
                self.wake(tid, time)?;
                self.tasks.exit(tid, time);
            }
            Record::Mapping(mapping) => self.tasks.map(&mapping),
            Record::Comm {
                pid,
                tid,
                name,
                exec,
            } => {
                if exec {
                    self.calls.retire(pid);
                }
                self.tasks.rename(pid, tid, name, exec, time);
            }
            Record::Fork {
                pid,
                tid,
                parent_pid,
                parent_tid,
                copies_mappings,
            } => {
                if pid == tid && pid != parent_pid && copies_mappings {
                    self.calls.retire(pid);
                }
                self.tasks
                    .fork(pid, tid, (parent_pid, parent_tid), copies_mappings, time);
            }
            Record::LostRecords(count) => {
                self.losses.side_band = self.losses.side_band.saturating_add(count);
            }
            Record::LostSamples(count) => {
                self.waits.doubt_wakers();
                self.losses.samples = self.losses.samples.saturating_add(count);
            }
            Record::Cgroup { id, path } => self.visitor.cgroup(id, path),
            Record::KernelCode { .. } | Record::Other => {}
        }
        Ok(())
    }

    #[inline]
    fn sample(&mut self, event: usize, sample: &RawSample, offset: u64) -> Result<()> {
        let RawSample {
            head,
            kernel,
            cookie,
            user,
            fields,
        } = sample;
        if !user.fields.is_empty() {
            self.visitor.fields(user.fields);
        }
        let task = self.tasks.get(head.pid, head.tid);
        let EventInfo { off_cpu, role, .. } = self.events[event];
        if cookie.is_some() || off_cpu || role != Role::Plain {
            return self.hold(Held::new(event, sample, offset, task));
        }
        let sample = Sample {
            event,
            head,
            offset,
            comm: &task.comm,
            process: &task.process,
            weight: head.period,
            cookie: None,
            kernel,
            user: *user,
            spots: None,
            space: &task.space,
            asked: &self.events[event].arguments,
            fields,
            objects: &self.tasks.objects,
            role,
            course: Course::Instant,
        };
        give(self.visitor, self.wall, sample)
    }

    /// Takes a sample that is not whole by itself.
    fn hold(&mut self, mut held: Held) -> Result<()> {
        let (event, head) = (&self.events[held.event], held.head);
        match event.role {
            Role::Marks => {
                let wants_live = self.visitor.wants_live_blocks();
                let Some(held) = self.calls.mark(&held, self.events) else {
                    return Ok(());
                };
                self.deliver(&held, None)?;
                if self.events[held.event].role == Role::Allocated && wants_live {
                    self.calls.follow(held);
                }
                return Ok(());
            }
            Role::Calls { .. } | Role::Allocated => {
                return (self.calls.begin(held, event.role))
                    .map_or(Ok(()), |it| self.deliver(&it, None));
            }
            Role::Wakers => self.waits.note_waker(held.clone()),
            _ if event.off_cpu => {
                (held.weight, held.state) = (0, State::Waiting(Box::default()));
                // The idle task waits for nothing, and neither does a thread on its last switch.
                if !held.task.exited && !matches!(head.tid, 0 | u32::MAX) {
                    let earlier = self.waits.begin(held);
                    return earlier.map_or(Ok(()), |it| self.release(it));
                }
            }
            _ => {}
        }
        self.release(held)
    }

    fn stack(&mut self, tid: u32, cookie: u64, user: UserStack) -> Result<()> {
        self.visitor.fields(user.fields);
        self.waits.note_stack(tid, cookie, user);
        for mut held in self.deferred.remove(&cookie).unwrap_or_default() {
            let is_its_own = held.user.get().is_none();
            match held.awaited_by_waker() {
                None => self.deliver(&held, is_its_own.then_some(user))?,
                Some(_) => {
                    held.set_user(user);
                    self.release(held)?;
                }
            }
        }
        Ok(())
    }

    /// Ends a thread's time off the CPU.
    fn wake(&mut self, tid: u32, time: u64) -> Result<()> {
        (self.waits.end(tid, time)).map_or(Ok(()), |held| self.release(held))
    }

    /// Delivers a sample whose weight is known, now or once its stack and its waker's are.
    fn release(&mut self, held: Held) -> Result<()> {
        match held.awaited().or_else(|| held.awaited_by_waker()) {
            Some(cookie) => self.deferred.entry(cookie).or_default().push(held),
            None => self.deliver(&held, None)?,
        }
        Ok(())
    }

    /// Delivers the samples that still wait, when sampling has stopped at `time`.
    pub fn end(&mut self, time: u64) -> Result<()> {
        let by_time = |mut all: Vec<Held>| {
            all.sort_by_key(|held| (held.head.time, held.head.tid));
            all
        };
        for held in by_time(self.waits.end_all(time)) {
            self.release(held)?;
        }
        let lost = self.deferred.drain().flat_map(|(_, samples)| samples);
        let rest = lost.chain(self.calls.end_all(self.events)).collect();
        (by_time(rest).iter()).try_for_each(|held| self.deliver(held, None))
    }

    fn deliver(&mut self, held: &Held, user: Option<UserStack>) -> Result<()> {
        let (events, objects) = (self.events, &self.tasks.objects);
        let waker = held
            .waker()
            .map(|it| it.as_sample(None, None, events, objects));
        let sample = held.as_sample(user, waker.as_ref(), events, objects);
        let is_time = events[held.event].role == Role::Plain;
        give(self.visitor, self.wall.filter(|_| is_time), sample)
    }
}

/// Gives a sample as one of its own event, and perhaps of the wall clock too.
#[inline]
fn give<V: Visitor + ?Sized>(visitor: &mut V, wall: Option<usize>, sample: Sample) -> Result<()> {
    visitor.sample(&sample)?;
    wall.map_or(Ok(()), |event| {
        visitor.sample(&Sample {
            event,
            role: Role::Wall,
            ..sample
        })
    })
}
