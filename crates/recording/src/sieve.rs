//! Keeps from the namer the samples that would tell it nothing: whole, proven stacks of known addresses.
//!
//! The namer puts records in order, and follows every process. The sieve does neither. It holds a
//! sample back only if each of its addresses was in an earlier one that had the same mappings. That is sure
//! when both are later than the last change to their process, and earlier than any change that may still come.

use rustc_hash::{FxHashMap, FxHashSet};
use sframe_unwind::stack::End;
use sframe_unwind_symbols::{may_be_generated, SharedCapture};
use zerocopy::little_endian::U64;
use zerocopy::IntoBytes;

use crate::records::{self, RawSample, Record};
use crate::{EventInfo, Role};

const NEAR_BITS: u32 = 13;
/// With so many addresses, it begins anew.
const MAX_SEEN: usize = 1 << 19;
/// The multiplier of Fibonacci hashing.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
/// So many frames are compared with those of the last sample at once.
const BLOCK: usize = 16;

#[derive(Clone, Copy, Default)]
struct Process {
    /// It is mixed into addresses, and differs where mappings do.
    salt: u64,
    changed: u64,
    /// A child's generated code has names of its own.
    generates: bool,
    /// It has a file without names, whose samples the namer counts.
    has_unread: bool,
}

pub(super) struct Sieve {
    ids: Vec<u64>,
    processes: FxHashMap<u32, Process>,
    salts: u64,
    /// Salted addresses, and a cache of those, in which each is at its slot or beside it.
    seen: FxHashSet<u64>,
    near: Box<[u64; 1 << NEAR_BITS]>,
    /// Every change from before this time has been seen.
    heard: u64,
    /// The processes that have ended, and when. Their last samples come after the news of that.
    ended: Vec<(u32, u64)>,
    /// By event, the number and the weight of the samples that were held back.
    pub totals: Vec<(u64, u64)>,
}

impl Sieve {
    /// There is none for samples that depend on one another.
    pub fn new(events: &[EventInfo]) -> Option<Sieve> {
        let is_plain = |event: &EventInfo| event.role == Role::Plain && !event.off_cpu;
        events.iter().all(is_plain).then(|| Sieve {
            ids: events.iter().map(|event| event.id).collect(),
            processes: FxHashMap::default(),
            salts: 0,
            seen: FxHashSet::default(),
            near: Box::new([0; 1 << NEAR_BITS]),
            heard: 0,
            ended: Vec::new(),
            totals: vec![(0, 0); events.len()],
        })
    }

    /// Is told that every change from before `time` has been seen, at the start of a round.
    pub fn hear(&mut self, time: u64) {
        let last = std::mem::replace(&mut self.heard, time);
        self.ended.retain(|&(pid, end)| {
            if end < last && self.processes.get(&pid).is_some_and(|it| it.changed <= end) {
                self.processes.remove(&pid);
            }
            end >= last
        });
    }

    /// Returns the records that the namer needs. With `passes_all` that is all, and they are not copied.
    pub fn sift(&mut self, records: &[u8], capture: &SharedCapture, passes_all: bool) -> Vec<u8> {
        let (mut passed, mut last) = (Vec::new(), (0, &[][..]));
        for record in records::split(records) {
            let is_known = match records::user_sample(record) {
                Some(sample) => !passes_all && self.holds_back(&sample, &mut last),
                None => {
                    self.note(record, capture);
                    false
                }
            };
            if !is_known && !passes_all {
                passed.extend_from_slice(record);
            }
        }
        passed
    }

    /// `last` is the salt and the stack of a sample whose addresses are all known.
    #[inline]
    fn holds_back<'a>(&mut self, sample: &RawSample<'a>, last: &mut (u64, &'a [U64])) -> bool {
        let RawSample { head, user, .. } = sample;
        let is_settled = |it: &&Process| it.changed < head.time && head.time < self.heard;
        let process = self.processes.get(&head.pid).filter(is_settled);
        let event = self.ids.iter().position(|&id| id == head.id);
        let (
            Some(&Process {
                salt,
                has_unread: false,
                ..
            }),
            Some(event),
        ) = (process, event)
        else {
            return false;
        };
        let mut new = user.addresses;
        let (last_salt, before) = std::mem::replace(last, (salt, new));
        if last_salt == salt {
            let blocks = new.rchunks_exact(BLOCK).zip(before.rchunks_exact(BLOCK));
            let shared = blocks.take_while(|(a, b)| a[0] == b[0] && a.as_bytes() == b.as_bytes());
            new = &new[..new.len() - shared.count() * BLOCK];
        }
        let mut is_known = true;
        let (fours, rest) = new.split_at(new.len() / 4 * 4);
        let mut ask = |address: &U64| {
            let key = address.get() ^ salt;
            if self.near[slot(key)] != key {
                is_known &= self.recall(key);
            }
        };
        // This is unrolled.
        (fours.chunks_exact(4)).for_each(|four| four.iter().for_each(&mut ask));
        rest.iter().for_each(ask);
        is_known &= user.end == End::Complete && !user.is_guessed();
        if is_known {
            let (samples, weight) = &mut self.totals[event];
            (*samples, *weight) = (*samples + 1, weight.saturating_add(head.period));
        }
        is_known
    }

    /// Tells whether a key was seen, as it is from now on.
    #[cold]
    fn recall(&mut self, key: u64) -> bool {
        let place = slot(key);
        if self.near[place ^ 1] == key {
            return true;
        }
        if self.seen.len() >= MAX_SEEN {
            self.seen.clear();
        }
        self.near[place ^ 1] = std::mem::replace(&mut self.near[place], key);
        !self.seen.insert(key)
    }

    fn note(&mut self, record: &[u8], capture: &SharedCapture) {
        let time = || records::time(records::MMAP2, record).unwrap_or(u64::MAX);
        match records::is_side_band(record)
            .then(|| records::parse(record))
            .flatten()
        {
            Some(Record::Mapping(mapping)) => {
                let process = self.change(mapping.pid, time());
                process.generates |=
                    may_be_generated(&mapping) || sframe_unwind_symbols::is_node(&mapping);
                process.has_unread |= capture.lock().is_unread(&mapping);
            }
            Some(Record::Comm { pid, exec, .. }) if exec => drop(self.change(pid, time())),
            Some(Record::Fork {
                pid,
                parent_pid,
                copies_mappings,
                ..
            }) if pid != parent_pid && copies_mappings => {
                let (parent, time) = (self.processes.get(&parent_pid).copied(), time());
                let child = self.change(pid, time);
                let parent = parent.unwrap_or(Process {
                    generates: true,
                    ..Process::default()
                });
                (child.generates, child.has_unread) = (parent.generates, parent.has_unread);
                if parent.changed < time && !parent.generates {
                    child.salt = parent.salt;
                }
            }
            Some(Record::Exit { pid, tid }) if pid == tid => self.ended.push((pid, time())),
            _ => {}
        }
    }

    fn change(&mut self, pid: u32, time: u64) -> &mut Process {
        self.salts += 1;
        let process = self.processes.entry(pid).or_default();
        (process.salt, process.changed) =
            (self.salts.wrapping_mul(SPREAD), process.changed.max(time));
        process
    }
}

#[inline]
fn slot(key: u64) -> usize {
    ((key as u32).wrapping_mul((SPREAD >> 32) as u32) >> (u32::BITS - NEAR_BITS)) as usize
}
