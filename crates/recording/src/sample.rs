//! A whole sample, as a visitor gets it.

use std::rc::Rc;

use sframe_unwind::abi::{self, FieldHead, SampleHead};
use sframe_unwind_script::fields;
use sframe_unwind_symbols::{Objects, Space};
use zerocopy::little_endian::U64;
use zerocopy::FromBytes;

use super::{arguments, Argument, Placed, Role, UserStack, Value};

/// A sample with all that belongs to it.
#[derive(Clone)]
pub struct Sample<'a> {
    /// The index of its event in the description.
    pub event: usize,
    pub role: Role,
    pub head: &'a SampleHead,
    /// Its place in the file.
    pub offset: u64,
    pub comm: &'a Rc<str>,
    /// The name of its process's main thread.
    pub process: &'a Rc<str>,
    /// The period, the nanoseconds of a wait or a call, or the bytes of allocations.
    pub weight: u64,
    pub cookie: Option<u64>,
    /// The kernel's frames, innermost first.
    pub kernel: &'a [U64],
    pub user: UserStack<'a>,
    /// With these, its frames are named already, and each address is an index into them.
    pub spots: Option<&'a [Placed]>,
    /// The mappings at the time of the sample.
    pub space: &'a Space,
    pub objects: &'a Objects,
    /// What its event's probe was asked for.
    pub(super) asked: &'a [Argument],
    /// The tagged fields of its record.
    pub(super) fields: &'a [u8],
    pub course: Course<'a>,
}

impl Sample<'_> {
    /// Tells whether the thread was working, or waiting, for the module.
    pub fn is_own_work(&self) -> bool {
        self.head.header.misc & abi::MISC_OWN_WORK != 0
    }

    /// Returns what a call that was timed has returned.
    pub fn result(&self) -> Option<Value<'static>> {
        match (self.role, self.course) {
            (Role::Calls { result, .. }, Course::Returned(word)) => Some(result.of_word(word)),
            _ => None,
        }
    }

    /// Returns the address of the futex that the thread waits on.
    pub fn futex(&self) -> Option<u64> {
        words(self.fields, FieldHead::FUTEX).map(|[address]| address)
    }

    /// Returns the ID of the thread's cgroup.
    pub fn cgroup(&self) -> Option<u64> {
        words(self.fields, FieldHead::CGROUP).map(|[id]| id)
    }

    /// Returns the names and the values of a probe's arguments.
    pub fn arguments(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        arguments::values(self.asked, self.fields)
    }
}

/// What followed on a sample.
#[derive(Clone, Copy)]
pub enum Course<'a> {
    /// Nothing: it stands for a moment.
    Instant,
    Wait(Wait<'a>),
    /// Its call gave this result, or this block.
    Returned(u64),
    /// Its call was not seen to return, or gave no block. It weighs nothing.
    Unfinished,
}

/// A time off the CPU.
#[derive(Clone, Copy)]
pub struct Wait<'a> {
    /// The thread lacked only a CPU.
    pub is_preempted: bool,
    /// It lasted until the end of the recording.
    pub is_unended: bool,
    /// An interrupt's sample has the thread 0.
    pub waker: Option<&'a Sample<'a>>,
}

/// Returns the words of the first field with this tag.
pub(super) fn words<const N: usize>(raw: &[u8], tag: u32) -> Option<[u64; N]> {
    let (_, bytes) = fields::split(raw).find(|field| field.0 == tag)?;
    Some(<[u64; N]>::read_from_prefix(bytes).ok()?.0)
}
