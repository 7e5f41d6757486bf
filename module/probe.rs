// SPDX-License-Identifier: GPL-2.0-only

//! A sample, with values from the task's registers and memory, at each hit of a uprobe.
//!
//! Context of all: task, may sleep. So the walk needs no cookie, and the first hit's is complete.

use crate::{
    memory::zeros,
    recording::Recording,
    records::VALUE_WORDS,
    sframe::{
        abi::{self, Fetch},
        stack::End,
    },
    sys::{task::UserRegs, uprobe::Handler},
    walk_now::Walked,
    walk_patient::{Process, Trace},
};
use kernel::{prelude::*, sync::Arc, uaccess::UserSlice};

pub(crate) struct Prober {
    recording: Arc<Recording>,
    id: u64,
    fetches: KVec<Fetch>,
}

impl Prober {
    pub(crate) fn new(recording: Arc<Recording>, probe: &abi::Probe) -> Result<Self> {
        let wanted = probe.fetches.get(..probe.fetch_count as usize);
        let wanted = wanted.filter(|wanted| wanted.iter().all(is_valid));
        let mut fetches = KVec::new();
        fetches.extend_from_slice(wanted.ok_or(EINVAL)?, GFP_KERNEL)?;
        Ok(Self {
            recording,
            id: probe.id,
            fetches,
        })
    }

    /// Returns the values in the form that `abi` gives.
    fn values(&self, regs: &UserRegs) -> Result<KVVec<u64>> {
        let mut values = zeros(if self.fetches.is_empty() {
            0
        } else {
            VALUE_WORDS
        })?;
        let mut used = 0_usize;
        for fetch in &self.fetches {
            let rest = values.get_mut(used..).and_then(<[u64]>::split_first_mut);
            let (length, room) = rest.ok_or(E2BIG)?;
            let read = read_value(fetch, regs, room.as_mut_bytes());
            *length = read.map_or(Fetch::UNREADABLE, |read| read as u64);
            let words = read.unwrap_or(0).div_ceil(size_of::<u64>());
            used = used.saturating_add(words).saturating_add(1);
        }
        values.truncate(used);
        Ok(values)
    }

    fn stack(&self, regs: &UserRegs) -> Result<Trace> {
        let recording = &self.recording;
        let mut trace = Trace::new(recording.depth)?;
        trace.fill(|out| recording.walk_now(regs, out));
        if trace.walked.end.needs_sleep() {
            trace.fill(|out| match Process::of(&recording.shared, current!()) {
                Some(process) => process.walk(recording.sources, out),
                None => Walked::empty(End::NoUserStack),
            });
        }
        Ok(trace)
    }
}

fn is_valid(fetch: &Fetch) -> bool {
    fetch.base <= Fetch::PC
        && usize::from(fetch.pointers) < fetch.offsets.len()
        && matches!(fetch.size, Fetch::VALUE | Fetch::STRING | 1..=16)
        && fetch.reserved == [0; 5]
}

/// Stores the bytes that a fetch gives, and returns their number.
fn read_value(fetch: &Fetch, regs: &UserRegs, room: &mut [u8]) -> Option<usize> {
    let user = |address: u64, length| UserSlice::new(UserPtr::from_addr(address as usize), length);
    let (&first, rest) = fetch.offsets.split_first()?;
    let base = regs
        .general
        .get(usize::from(fetch.base))
        .unwrap_or(&regs.pc);
    let mut value = base.wrapping_add_signed(first);
    for &offset in rest.iter().take(fetch.pointers.into()) {
        let pointer: u64 = user(value, size_of::<u64>()).reader().read().ok()?;
        value = pointer.wrapping_add_signed(offset);
    }
    let mut bytes = [0; Fetch::MAX_STRING + 1];
    let length = match fetch.size {
        Fetch::VALUE => value.write_to_prefix(&mut bytes).map(|()| 8).ok()?,
        Fetch::STRING => {
            let reader = user(value, bytes.len()).reader();
            reader.strcpy_into_buf(&mut bytes).ok()?.count_bytes()
        }
        size => {
            let place = bytes.get_mut(..size.into())?;
            user(value, place.len()).reader().read_slice(place).ok()?;
            size.into()
        }
    };
    bytes.get(..length)?.write_to_prefix(room).ok()?;
    Some(length)
}

impl Handler for Prober {
    fn hit(&self) {
        let regs = UserRegs::current();
        let (Ok(values), Ok(trace)) = (self.values(&regs), self.stack(&regs)) else {
            return self.recording.count_sample(None);
        };
        let head = abi::SampleHead {
            ip: regs.pc,
            period: 1,
            ..self.recording.head(current!(), self.id, abi::MISC_USER)
        };
        self.recording.add_sample(head, &[], &trace, &values);
    }
}
