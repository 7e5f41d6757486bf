// SPDX-License-Identifier: GPL-2.0-only

//! Sampling the heap by bytes: which calls get a sample, and which blocks are followed.
//!
//! Context of all: any, but for those that say otherwise.

use super::blocks::{Blocks, Word};
use crate::sys::{
    atomic::{Acquire, Atomic, Full, Relaxed, Release},
    cpu,
    memory::Payer,
    mm::MmId,
};
use kernel::prelude::*;

/// They take 4 MiB, and hold about 200,000 blocks before the first buckets overflow.
const BLOCK_WORDS: usize = 1 << 19;
/// A thread's call is in one of the `WAYS` slots from its ID's on.
const SLOTS: usize = 1 << 12;
const WAYS: usize = 8;
/// No allocator's function has a larger frame.
const LARGEST_FRAME: u64 = 4096;

impl Word for Atomic<u64> {
    fn get(&self) -> u64 {
        self.load(Relaxed)
    }

    fn replace(&self, old: u64, new: u64) -> bool {
        self.cmpxchg(old, new, Full).is_ok()
    }
}

/// A call of an allocator whose end is awaited.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) frame: u64,
    /// Where it is to store its block, or 0 if it returns that.
    pub(crate) place: u64,
    pub(crate) is_sampled: bool,
    /// Its own allocations do not count.
    pub(crate) is_outermost: bool,
}

/// A thread's ID or 0, and the words of a [`Call`], which only that thread touches.
struct Slot {
    owner: Atomic<u64>,
    frame: Atomic<u64>,
    place: Atomic<u64>,
    flags: Atomic<u64>,
}

pub(crate) struct Heap {
    blocks: KVVec<Atomic<u64>>,
    calls: KVVec<Slot>,
}

/// Context: task, may sleep.
fn filled<T>(length: usize, make: impl Fn() -> T) -> Result<KVVec<T>> {
    let mut all = KVVec::with_capacity(length, Payer::Caller.flags())?;
    for _ in 0..length {
        all.push_within_capacity(make()).map_err(|_| ENOMEM)?;
    }
    Ok(all)
}

fn thread() -> u64 {
    current!().pid() as u64
}

fn space() -> u64 {
    MmId::current().map_or(0, MmId::bits)
}

/// Returns the bytes that an allocation stands for, if it is to be sampled.
///
/// Each is drawn by itself, so no pattern in a program can keep in step with the period.
/// Context: task, may sleep.
pub(crate) fn draw(size: u64, period: u32) -> Option<u64> {
    let weight = size.max(period.into());
    (size == weight || u64::from(cpu::random_below(period)) < size).then_some(weight)
}

impl Heap {
    /// Context: task, may sleep.
    pub(crate) fn new() -> Result<Self> {
        let zero = || Atomic::new(0);
        let slot = || Slot {
            owner: zero(),
            frame: zero(),
            place: zero(),
            flags: zero(),
        };
        Ok(Self {
            blocks: filled(BLOCK_WORDS, zero)?,
            calls: filled(SLOTS + WAYS, slot)?,
        })
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        let first = thread() as usize % SLOTS;
        self.calls.iter().skip(first).take(WAYS)
    }

    fn own(&self) -> Option<(&Slot, Call)> {
        let thread = thread();
        let slot = self.slots().find(|it| it.owner.load(Relaxed) == thread)?;
        let flags = slot.flags.load(Relaxed);
        let call = Call {
            frame: slot.frame.load(Relaxed),
            place: slot.place.load(Relaxed),
            is_sampled: flags & 1 != 0,
            is_outermost: flags & 2 != 0,
        };
        Some((slot, call))
    }

    /// Tells whether this thread's new call counts. If so, it takes the place of any earlier one.
    pub(crate) fn enter(&self, frame: u64) -> bool {
        let Some((slot, outer)) = self.own() else {
            return true;
        };
        let is_within = outer.is_outermost && outer.frame.wrapping_sub(frame) < LARGEST_FRAME;
        if !is_within {
            slot.owner.store(0, Release);
        }
        !is_within
    }

    /// Notes the call that this thread has entered. Returns `false` if there is no room.
    pub(crate) fn await_end(&self, call: Call) -> bool {
        let thread = thread();
        let claim = |it: &&Slot| it.owner.cmpxchg(0, thread, Acquire).is_ok();
        let Some(slot) = self.slots().find(claim) else {
            return false;
        };
        slot.frame.store(call.frame, Relaxed);
        slot.place.store(call.place, Relaxed);
        let flags = u64::from(call.is_sampled) | u64::from(call.is_outermost) << 1;
        slot.flags.store(flags, Relaxed);
        true
    }

    /// Takes this thread's call, if it has this frame.
    pub(crate) fn end(&self, frame: u64) -> Option<Call> {
        let (slot, call) = self.own().filter(|(_, call)| call.frame == frame)?;
        slot.owner.store(0, Release);
        Some(call)
    }

    /// Forgets this thread's call, which will not end.
    pub(crate) fn abandon(&self) {
        if let Some((slot, _)) = self.own() {
            slot.owner.store(0, Release);
        }
    }

    pub(crate) fn follow(&self, block: u64) {
        Blocks(&self.blocks).add(space(), block);
    }

    /// Tells whether a block that is being freed may have been followed.
    pub(crate) fn free(&self, block: u64) -> bool {
        block != 0 && Blocks(&self.blocks).remove(space(), block)
    }
}
