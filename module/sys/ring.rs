// SPDX-License-Identifier: GPL-2.0-only

//! Per-CPU buffers that any context can write records into, and `read` empties.
//!
//! A writer builds its record in place. So that it always gets one piece of memory, each ring has
//! room for a whole record past its end, and what lands there is then copied to the start.

use super::{
    atomic::{Acquire, Atomic, Relaxed, Release},
    cpu::{self, Cpu, IrqsOff, PollQueue},
    hotplug::{ForCpu, Hotplug, Online},
    memory::{self, NodeArray, Payer},
};
use core::cell::UnsafeCell;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    uaccess::UserSliceWriter,
};

const WORD: usize = size_of::<u64>();

/// One buffer, with one writer and one reader at a time. Positions and sizes count words.
///
/// # Invariants
///
/// - `words` is longer than `capacity` by the [`Rings::room`] of a record, which is no more.
/// - Positions count modulo twice the capacity, so that full differs from empty. The head is at
///   most `capacity` ahead of the tail. The words between the two are whole records, which only the
///   reader touches. All other words are the writer's.
/// - Only the ring's CPU writes, with interrupts off, and after it has set `busy`.
struct Ring {
    words: NodeArray<UnsafeCell<u64>>,
    capacity: usize,
    head: Atomic<usize>,
    tail: Atomic<usize>,
    busy: Atomic<u32>,
}

// SAFETY: By the invariants no two parties touch the same word.
unsafe impl Sync for Ring {}

impl Ring {
    /// Makes a ring that takes `length` words in all. Context: task, may sleep.
    fn new(cpu: Cpu, length: usize, room: usize) -> Result<Self> {
        let capacity = length
            .checked_sub(room)
            .filter(|&capacity| capacity >= room);
        Ok(Self {
            capacity: capacity.ok_or(EINVAL)?,
            words: NodeArray::new(cpu.node(), length, Payer::Caller)?,
            head: Atomic::new(0),
            tail: Atomic::new(0),
            busy: Atomic::new(0),
        })
    }

    /// Returns the index of a position. Context: any.
    fn index(&self, position: usize) -> usize {
        position.checked_sub(self.capacity).unwrap_or(position)
    }

    /// Returns the position that is `words`, at most the capacity, further on. Context: any.
    fn advance(&self, position: usize, words: usize) -> usize {
        let (next, lap) = (position.wrapping_add(words), self.capacity.wrapping_mul(2));
        next.checked_sub(lap).unwrap_or(next)
    }

    /// Returns the words from one position to a later one. Context: any.
    fn distance(&self, tail: usize, head: usize) -> usize {
        let lap = if head < tail {
            self.capacity.wrapping_mul(2)
        } else {
            0
        };
        head.wrapping_add(lap).wrapping_sub(tail)
    }

    /// Returns the address of a position. Context: any.
    fn at(&self, position: usize) -> *mut u64 {
        UnsafeCell::raw_get(self.words.as_ptr()).wrapping_add(self.index(position))
    }

    /// Returns the fill at which the reader is woken. Context: any.
    fn watermark(&self) -> usize {
        self.capacity / 4
    }

    /// Moves as many whole records as fit to `out`. Context: task, may sleep.
    ///
    /// # Safety
    ///
    /// The caller is the only reader.
    unsafe fn drain(&self, out: &mut UserSliceWriter) -> Result {
        let tail = self.tail.load(Relaxed);
        let mut length = self.distance(tail, self.head.load(Acquire));
        let limit = out.len() / WORD;
        if length > limit {
            length = 0;
            loop {
                // SAFETY: A record starts there, since `length <= limit` is short of the head.
                let header = unsafe { self.at(self.advance(tail, length)).read() };
                // The top 16 bits of a `perf_event_header` are the record's size.
                match length.saturating_add(((header >> 48) as usize / WORD).max(1)) {
                    next if next <= limit => length = next,
                    _ => break,
                }
            }
        }
        let first = length.min(self.capacity.saturating_sub(self.index(tail)));
        for (start, words) in [(tail, first), (0, length.saturating_sub(first))] {
            // SAFETY: Both pieces are inside the ring and between tail and head, so they are ours.
            let words = unsafe { core::slice::from_raw_parts(self.at(start), words) };
            out.write_slice(zerocopy::IntoBytes::as_bytes(words))?;
        }
        self.tail.store(self.advance(tail, length), Release);
        Ok(())
    }
}

/// The sizes of one CPU's rings, in words.
struct Plan {
    lengths: [usize; 2],
    room: usize,
}

impl ForCpu for [Ring; 2] {
    type Plan = Plan;

    fn new(cpu: Cpu, plan: &Plan) -> Result<Self> {
        let [first, second] = plan.lengths;
        if !memory::can_spare(first.saturating_add(second).saturating_mul(WORD)) {
            return Err(ENOMEM);
        }
        Ok([
            Ring::new(cpu, first, plan.room)?,
            Ring::new(cpu, second, plan.room)?,
        ])
    }
}

/// How much a record matters when its buffer is nearly full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    /// It leaves the last eighth of the buffer alone.
    Low,
    /// It may use all of the buffer.
    High,
}

/// The buffers of one recording.
#[pin_data]
pub(crate) struct Rings {
    /// The second ring of a CPU is for an NMI or an exception that interrupts a write to the first.
    rings: Online<[Ring; 2]>,
    /// The words that a writer gets.
    room: usize,
    pollers: Arc<PollQueue>,
    /// Makes its holder the only reader, and says which CPU to begin with.
    #[pin]
    reader: Mutex<usize>,
}

impl Rings {
    /// Makes buffers whose writers get `room` words. They take `bytes` for each CPU, or more if
    /// that would not hold a few records. Context: task, may sleep.
    pub(crate) fn new(
        hotplug: &Arc<Hotplug>,
        bytes: usize,
        room: usize,
        pollers: Arc<PollQueue>,
    ) -> impl PinInit<Self, Error> + use<'_> {
        let (words, least) = (bytes / WORD, room.saturating_mul(3));
        let nested = (words / 8).max(least);
        let lengths = [words.saturating_sub(nested).max(least), nested];
        try_pin_init!(Self {
            rings: match memory::can_spare(bytes.saturating_mul(cpu::online())) {
                true => Online::new(hotplug, Plan { lengths, room })?,
                false => return Err(ENOMEM),
            },
            room,
            pollers,
            reader <- new_mutex!(0),
        })
    }

    /// Lets `fill` build a record that begins with a `perf_event_header`, and keeps as many words
    /// as it returns, if any. Returns `false`, without calling it, if there is no space.
    ///
    /// Context: any. `fill` gets the CPU's number, and runs with interrupts off.
    #[inline]
    pub(crate) fn write(
        &self,
        priority: Priority,
        fill: impl FnOnce(&mut [u64], u32) -> Option<usize>,
    ) -> bool {
        let _irqs = IrqsOff::new();
        let Some((cpu, rings)) = self.rings.local() else {
            return false;
        };
        // Whatever interrupts us between this look and the store has finished when we go on.
        let Some(ring) = rings.iter().find(|ring| ring.busy.load(Relaxed) == 0) else {
            return false;
        };
        ring.busy.store(1, Relaxed);
        core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);

        let head = ring.head.load(Relaxed);
        let used = ring.distance(ring.tail.load(Acquire), head);
        let spare = match priority {
            Priority::Low => ring.capacity / 8,
            Priority::High => 0,
        };
        let fits = ring.capacity.saturating_sub(used) >= self.room.saturating_add(spare);
        if fits {
            // SAFETY: We are the writer, and `room` words from the head are free or past the end.
            let room = unsafe { core::slice::from_raw_parts_mut(ring.at(head), self.room) };
            let length = fill(room, cpu).unwrap_or(0).min(self.room);
            let end = ring.index(head).saturating_add(length);
            if let Some(excess @ 1..) = end.checked_sub(ring.capacity) {
                let start = ring.at(0);
                // SAFETY: `excess <= room <= capacity`, so the source is allocated and apart from
                // the target, which is part of the free space that was checked above.
                unsafe { start.copy_from_nonoverlapping(start.add(ring.capacity), excess) };
            }
            ring.head.store(ring.advance(head, length), Release);
            if used < ring.watermark() && used.saturating_add(length) >= ring.watermark() {
                self.pollers.wake();
            }
        }
        ring.busy.store(0, Release);
        fits
    }

    /// Tells whether some buffer has reached its watermark. Context: any.
    pub(crate) fn wants_reader(&self) -> bool {
        self.rings.iter().flatten().any(|ring| {
            let tail = ring.tail.load(Acquire);
            ring.distance(tail, ring.head.load(Relaxed)) >= ring.watermark()
        })
    }

    /// Moves whole records to `out`, from each CPU once. Returns their bytes.
    ///
    /// Context: task, may sleep.
    pub(crate) fn read(&self, out: &mut UserSliceWriter) -> Result<usize> {
        let mut first = self.reader.lock();
        let cpus = self.rings.iter();
        let count = cpus.clone().count();
        *first = first.wrapping_add(1).checked_rem(count).unwrap_or(0);
        let space = out.len();
        let mut written = 0;
        for ring in cpus.cycle().skip(*first).take(count).flatten() {
            // SAFETY: We hold `reader`.
            match unsafe { ring.drain(out) } {
                Ok(()) => written = space.saturating_sub(out.len()),
                Err(error) if written == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(written)
    }
}
