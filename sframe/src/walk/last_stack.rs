// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Remembers the last complete stack. Most samples share their outer frames with the one before.
//!
//! An ordinary step depends only on PC, SP, the place of FP, the map of code, and one or two words
//! of the stack. So from a frame that agrees with a remembered one in the first four, the rest of
//! the walk is the same if all those words still are. Reading them again takes a fraction of the
//! instructions of walking, and no read waits for the one before.
//!
//! Noting a step doubles its cost. So where too little is reused, it rests for a while.

use super::{Memory, Trace, Version};
use zerocopy::IntoBytes;
use zerocopy_derive::FromZeros;

/// The outermost frames that are kept.
const FRAMES: usize = 1024;
/// The most frames that one walk adds. It adds no more than it has reused and a few, so that little
/// is spent on stacks that never come again.
const NEW_FRAMES: usize = 128;
const FEW_FRAMES: usize = 12;
/// The checks that may fail in one walk, each of which can read all that is kept.
const TRIES: u8 = 3;
/// A walk loses this much, and wins twice as much if it takes over all its frames.
const STAKE: usize = 16;
/// With more losses it rests. Learning a stack of [`FRAMES`] takes less.
const MAX_LOSSES: usize = 7 * STAKE;
/// The walks of one rest.
const REST: u8 = 200;

/// One ordinary step.
#[derive(Clone, Copy, FromZeros)]
pub(super) struct Step {
    pub(super) sp: u64,
    /// Where the frame's FP is saved, or 0 if it is in no memory.
    pub(super) fp_at: u64,
    pub(super) ra_at: u64,
    /// What was read at `fp_at`, or 0 if the step does not use FP.
    pub(super) fp: u64,
}

#[derive(Clone, Copy, FromZeros)]
struct Frame {
    sp: u64,
    fp_at: u64,
    /// How many reads of FP this frame and those outside it make.
    fp_reads: usize,
}

/// What a sprint tells of its frames, by their numbers. `()` remembers nothing.
pub(super) trait Recall {
    /// A walk begins.
    fn begin(&mut self, _version: impl FnOnce() -> Option<Version>) {}

    /// Whether this walk is to tell of its frames.
    fn is_listening(&self) -> bool {
        false
    }

    /// Ordinary steps follow from this frame on.
    fn enter(&mut self, _frame: usize) {}

    /// They end before this frame.
    fn leave(&mut self, _frame: usize) {}

    /// This frame's step depends on more than is remembered.
    fn exclude(&mut self, _frame: usize) {}

    fn note(&mut self, _frame: usize, _step: Step) {}

    /// Whether the frame that a step has led to looks like a remembered one.
    fn meets(&mut self, _pc: u64, _sp: u64, _fp_at: u64) -> bool {
        false
    }

    /// The last step was that of the outermost frame.
    fn complete(&mut self, _trace: &Trace<'_>) {}

    /// Completes `trace` from the frame that it has met, if nothing has changed from there on.
    /// Return addresses have only the bits of `mask`.
    fn resume(&mut self, _memory: &mut impl Memory, _mask: u64, _trace: &mut Trace<'_>) -> bool {
        false
    }
}

impl Recall for () {}

#[derive(FromZeros)]
pub(super) struct LastStack {
    /// That of the map of code.
    version: Version,
    is_listening: bool,
    losses: usize,
    /// The walks that are left of a rest.
    rest: u8,
    len: usize,
    /// How many frames, from the outermost, the current walk may still meet.
    ahead: usize,
    tries: u8,
    /// The frames of its latest unbroken series of ordinary steps, and a ring of those steps.
    first: usize,
    end: usize,
    steps: [Step; NEW_FRAMES],
    /// The frames, innermost first, fill the ends of these, and so do their reads of FP.
    frames: [Frame; FRAMES],
    addresses: [u64; FRAMES],
    sources: [u8; FRAMES],
    ra_places: [u64; FRAMES],
    fp_places: [u64; FRAMES],
    fp_values: [u64; FRAMES],
}

/// The last `count` elements, or none if there are not so many.
#[inline(always)]
fn last<T>(array: &[T; FRAMES], count: usize) -> &[T] {
    array.get(FRAMES.wrapping_sub(count)..).unwrap_or_default()
}

/// Sets the element that has `outer` others after it.
#[inline(always)]
fn set<T>(array: &mut [T; FRAMES], outer: usize, value: T) {
    if let Some(place) = array.get_mut((FRAMES - 1).wrapping_sub(outer)) {
        *place = value;
    }
}

/// Reads the words at `places`, and returns how many have the expected bits of `mask` before one has
/// not. If all have, `room` holds the expected words.
#[inline(always)]
fn agreeing(
    memory: &mut impl Memory,
    (places, expected): (&[u64], &[u64]),
    mask: u64,
    room: &mut [u64],
) -> Option<usize> {
    let room = room.get_mut(..expected.len())?;
    memory.read_many(places.get(..room.len())?, room)?;
    // Without a branch for each word this unrolls, and nearly always all agree.
    let mut difference = 0;
    for index in 0..expected.len() {
        difference |= room.get(index)? ^ expected.get(index)?;
    }
    if difference & mask != 0 {
        let differs = |&index: &usize| {
            room.get(index).map(|word| word & mask) != expected.get(index).copied()
        };
        return (0..expected.len()).find(differs);
    } else if difference != 0 {
        expected.write_to(room.as_mut_bytes()).ok()?;
    }
    Some(expected.len())
}

impl LastStack {
    #[inline]
    fn is_worth_trying(&mut self) -> bool {
        if let Some(rest) = self.rest.checked_sub(1) {
            self.rest = rest;
            return false;
        }
        self.losses = self.losses.saturating_add(STAKE);
        if self.losses > MAX_LOSSES {
            (self.rest, self.losses) = (REST, 0);
        }
        true
    }

    #[inline]
    fn fp_reads(&self, count: usize) -> usize {
        (last(&self.frames, count).first()).map_or(0, |frame| frame.fp_reads)
    }

    /// Replaces all but the outermost `kept` frames by the new steps, as far as there is room.
    #[inline(never)]
    fn extend(&mut self, kept: usize, trace: &Trace<'_>) {
        let (mut len, mut fp_reads) = (kept, self.fp_reads(kept));
        let room = NEW_FRAMES.min(FRAMES.saturating_sub(kept));
        let most = room.min(kept.wrapping_add(FEW_FRAMES));
        for frame in (self.first.max(self.end.saturating_sub(most))..self.end).rev() {
            let (Some(&step), Some(&address), Some(&source)) = (
                self.steps.get(frame % NEW_FRAMES),
                trace.addresses.get(frame),
                trace.sources.get(frame),
            ) else {
                break;
            };
            if step.fp != 0 {
                set(&mut self.fp_places, fp_reads, step.fp_at);
                set(&mut self.fp_values, fp_reads, step.fp);
                fp_reads = fp_reads.wrapping_add(1);
            }
            let Step { sp, fp_at, .. } = step;
            let frame = Frame {
                sp,
                fp_at,
                fp_reads,
            };
            set(&mut self.frames, len, frame);
            set(&mut self.ra_places, len, step.ra_at);
            set(&mut self.addresses, len, address);
            set(&mut self.sources, len, source);
            len = len.wrapping_add(1);
        }
        self.len = len;
    }

    /// Appends the frames that are ahead to `trace`, if they still hold. Otherwise it gives the
    /// number of outer frames that might, unless it could not tell.
    #[inline]
    fn check(
        &self,
        memory: &mut impl Memory,
        mask: u64,
        trace: &mut Trace<'_>,
    ) -> Option<Result<(), usize>> {
        let count = self.ahead;
        let addresses = trace.addresses.get_mut(trace.len..)?.get_mut(..count)?;
        let sources = trace.sources.get_mut(trace.len..)?.get_mut(..count)?;
        let (pc, callers) = last(&self.addresses, count).split_first()?;

        let fp_reads = self.fp_reads(count);
        let fps = (
            last(&self.fp_places, fp_reads),
            last(&self.fp_values, fp_reads),
        );
        if fp_reads != 0 && agreeing(memory, fps, u64::MAX, addresses)? != fp_reads {
            return Some(Err(callers.len()));
        }
        let (first, rest) = addresses.split_first_mut()?;
        let returns = (last(&self.ra_places, count), callers);
        let agreed = agreeing(memory, returns, mask, rest)?;
        if agreed != callers.len() {
            return Some(Err(callers.len().wrapping_sub(agreed)));
        }
        *first = *pc;
        last(&self.sources, count).write_to(sources).ok()?;
        let stack_pointers = trace.stack_pointers.get_mut(trace.len..);
        let stack_pointers = stack_pointers.unwrap_or_default().iter_mut();
        for (place, frame) in stack_pointers.zip(last(&self.frames, count)) {
            *place = frame.sp;
        }
        trace.len = trace.len.wrapping_add(count);
        Some(Ok(()))
    }
}

impl Recall for LastStack {
    #[inline]
    fn is_listening(&self) -> bool {
        self.is_listening
    }

    #[inline]
    fn begin(&mut self, version: impl FnOnce() -> Option<Version>) {
        let version = version().filter(|_| self.is_worth_trying());
        self.is_listening = version.is_some();
        let Some(version) = version else {
            return;
        };
        // Even looking at another process's frames would let the time taken tell where they are.
        if version != self.version {
            (self.len, self.version) = (0, version);
        }
        (self.ahead, self.tries) = (self.len, TRIES);
        (self.first, self.end) = (0, 0);
    }

    #[inline]
    fn enter(&mut self, frame: usize) {
        if self.end != frame {
            self.first = frame;
        }
    }

    #[inline]
    fn leave(&mut self, frame: usize) {
        self.end = frame;
    }

    #[inline]
    fn exclude(&mut self, frame: usize) {
        self.first = frame.wrapping_add(1);
    }

    #[inline(always)]
    fn note(&mut self, frame: usize, step: Step) {
        if let Some(place) = self.steps.get_mut(frame % NEW_FRAMES) {
            *place = step;
        }
    }

    #[inline(always)]
    fn meets(&mut self, pc: u64, sp: u64, fp_at: u64) -> bool {
        while let Some(frame) = last(&self.frames, self.ahead).first() {
            if frame.sp >= sp {
                return frame.sp == sp
                    && frame.fp_at == fp_at
                    && last(&self.addresses, self.ahead).first() == Some(&pc);
            }
            self.ahead = self.ahead.wrapping_sub(1);
        }
        false
    }

    #[inline]
    fn complete(&mut self, trace: &Trace<'_>) {
        if self.is_listening {
            self.extend(0, trace);
        }
    }

    #[inline(never)]
    fn resume(&mut self, memory: &mut impl Memory, mask: u64, trace: &mut Trace<'_>) -> bool {
        self.tries = self.tries.saturating_sub(1);
        self.ahead = match self.check(memory, mask, trace) {
            Some(Ok(())) => {
                let won = self.ahead.wrapping_mul(2 * STAKE).checked_div(trace.len);
                self.losses = self.losses.saturating_sub(won.unwrap_or(0));
                self.extend(self.ahead, trace);
                return true;
            }
            Some(Err(outer)) if self.tries != 0 => outer,
            _ => 0,
        };
        false
    }
}
