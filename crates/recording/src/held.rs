//! A sample that is kept until it is whole.

use std::cell::OnceCell;
use std::rc::Rc;

use sframe_unwind::abi::SampleHead;
use sframe_unwind::stack::End;
use sframe_unwind_symbols::Objects;
use zerocopy::little_endian::U64;

use super::records::{RawSample, UserStack};
use super::tasks::Task;
use super::{Course, EventInfo, Sample, Wait};

#[derive(Clone)]
pub(super) struct Held {
    pub event: usize,
    pub head: SampleHead,
    offset: u64,
    pub task: Task,
    pub weight: u64,
    pub cookie: Option<u64>,
    kernel: Vec<U64>,
    pub fields: Box<[u8]>,
    pub user: OnceCell<OwnedStack>,
    pub state: State,
    /// The visitor was shown it as it is.
    pub is_shown: bool,
}

/// What will be its [`Course`].
#[derive(Clone)]
pub(super) enum State {
    Instant,
    Waiting(Box<Waiting>),
    Returned(u64),
    Unfinished,
}

#[derive(Clone, Default)]
pub(super) struct Waiting {
    pub is_preempted: bool,
    pub is_unended: bool,
    pub waker: Option<Rc<Held>>,
}

#[derive(Clone)]
pub(super) struct OwnedStack {
    addresses: Box<[U64]>,
    sources: Box<[u8]>,
    end: End,
    fields: Box<[u8]>,
}

impl From<UserStack<'_>> for OwnedStack {
    fn from(user: UserStack) -> OwnedStack {
        OwnedStack {
            addresses: user.addresses.into(),
            sources: user.sources.into(),
            end: user.end,
            fields: user.fields.into(),
        }
    }
}

impl Held {
    pub fn new(event: usize, raw: &RawSample, offset: u64, task: Task) -> Held {
        Held {
            event,
            head: raw.head,
            offset,
            task,
            weight: raw.head.period,
            cookie: raw.cookie,
            kernel: raw.kernel.to_vec(),
            fields: raw.fields.into(),
            user: match raw.cookie {
                Some(_) => OnceCell::new(),
                None => OwnedStack::from(raw.user).into(),
            },
            state: State::Instant,
            is_shown: false,
        }
    }

    pub fn set_user(&mut self, user: UserStack) {
        self.user.get_or_init(|| user.into());
        self.is_shown = false;
    }

    /// Returns the cookie whose stack it lacks.
    pub fn awaited(&self) -> Option<u64> {
        self.cookie.filter(|_| self.user.get().is_none())
    }

    pub fn awaited_by_waker(&self) -> Option<u64> {
        self.waker()?.awaited()
    }

    pub fn waker(&self) -> Option<&Held> {
        match &self.state {
            State::Waiting(waiting) => waiting.waker.as_deref(),
            _ => None,
        }
    }

    pub fn as_sample<'a>(
        &'a self,
        user: Option<UserStack<'a>>,
        waker: Option<&'a Sample<'a>>,
        events: &'a [EventInfo],
        objects: &'a Objects,
    ) -> Sample<'a> {
        let own = self.user.get().map(|user| UserStack {
            addresses: &user.addresses,
            sources: &user.sources,
            end: user.end,
            fields: &user.fields,
        });
        Sample {
            event: self.event,
            head: &self.head,
            offset: self.offset,
            comm: &self.task.comm,
            process: &self.task.process,
            weight: self.weight,
            cookie: self.cookie,
            kernel: &self.kernel,
            user: user.or(own).unwrap_or(UserStack::empty(End::Lost)),
            spots: None,
            space: &self.task.space,
            asked: &events[self.event].arguments,
            fields: &self.fields,
            objects,
            role: events[self.event].role,
            course: match &self.state {
                State::Instant => Course::Instant,
                State::Waiting(waiting) => Course::Wait(Wait {
                    is_preempted: waiting.is_preempted,
                    is_unended: waiting.is_unended,
                    waker,
                }),
                State::Returned(result) => Course::Returned(*result),
                State::Unfinished => Course::Unfinished,
            },
        }
    }
}
