// SPDX-License-Identifier: GPL-2.0-only

//! Per-CPU buffers that any context can write records into, and `read` empties.
//!
//! A writer builds its record in place. So that it always gets one piece of memory, each ring has
//! room for a whole record past its end, and what lands there is then copied to the start.

use super::cpu::{IrqsOff, PerCpu, Waker};
use core::cell::UnsafeCell;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc, Mutex,
    },
    uaccess::UserSliceWriter,
};

const WORD: usize = size_of::<u64>();

/// One buffer, with one writer and one reader at a time. Positions and sizes count words.
///
/// # Invariants
///
/// - `capacity` is a power of two, and `words` is longer by the [`Rings::room`] of a record.
/// - `head - tail`, wrapping, is at most `capacity`. The words between the two are whole records,
///   which only the reader touches. All other words are the writer's.
/// - Only the ring's CPU writes, with interrupts off, and after it has set `busy`.
struct Ring {
    words: KVVec<UnsafeCell<u64>>,
    capacity: usize,
    head: Atomic<usize>,
    tail: Atomic<usize>,
    busy: Atomic<u32>,
}

// SAFETY: By the invariants no two parties touch the same word.
unsafe impl Sync for Ring {}

impl Ring {
    /// Context: task, may sleep.
    fn new(capacity: usize, room: usize) -> Result<Self> {
        let length = capacity.checked_add(room).ok_or(EINVAL)?;
        if !capacity.is_power_of_two() || room > capacity {
            return Err(EINVAL);
        }
        let mut words = KVVec::with_capacity(length, GFP_KERNEL | __GFP_ZERO | __GFP_NOWARN)?;
        // SAFETY: That many elements are allocated, and they are zero.
        unsafe { words.inc_len(length) };
        Ok(Self {
            words,
            capacity,
            head: Atomic::new(0),
            tail: Atomic::new(0),
            busy: Atomic::new(0),
        })
    }

    /// Returns the index of a position. Context: any.
    fn index(&self, position: usize) -> usize {
        position & self.capacity.wrapping_sub(1)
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
        let mut length = self.head.load(Acquire).wrapping_sub(tail);
        let limit = out.len() / WORD;
        if length > limit {
            length = 0;
            loop {
                // SAFETY: A record starts there, since `length <= limit` is short of the head.
                let header = unsafe { self.at(tail.wrapping_add(length)).read() };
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
        self.tail.store(tail.wrapping_add(length), Release);
        Ok(())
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
    rings: PerCpu<[Ring; 2]>,
    /// The words that a writer gets.
    room: usize,
    waker: Arc<Waker>,
    /// Makes its holder the only reader, and says which CPU to begin with.
    #[pin]
    reader: Mutex<usize>,
}

impl Rings {
    /// Makes buffers of `bytes`, a power of two, whose writers get `room` words.
    ///
    /// Context: task, may sleep.
    pub(crate) fn new(bytes: usize, room: usize, waker: Arc<Waker>) -> impl PinInit<Self, Error> {
        let capacity = bytes / WORD;
        let nested = (capacity / 8).max(room.saturating_mul(2).next_power_of_two());
        try_pin_init!(Self {
            rings: PerCpu::new(|| Ok([Ring::new(capacity, room)?, Ring::new(nested, room)?]))?,
            room,
            waker,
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
        let used = head.wrapping_sub(ring.tail.load(Acquire));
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
            ring.head.store(head.wrapping_add(length), Release);
            if used < ring.watermark() && used.saturating_add(length) >= ring.watermark() {
                self.waker.wake();
            }
        }
        ring.busy.store(0, Release);
        fits
    }

    /// Tells whether some buffer has reached its watermark. Context: any.
    pub(crate) fn wants_reader(&self) -> bool {
        self.rings.iter().flatten().any(|ring| {
            let tail = ring.tail.load(Acquire);
            ring.head.load(Relaxed).wrapping_sub(tail) >= ring.watermark()
        })
    }

    /// Moves whole records to `out`, from each CPU once. Returns their bytes.
    ///
    /// Context: task, may sleep.
    pub(crate) fn read(&self, out: &mut UserSliceWriter) -> Result<usize> {
        let mut first = self.reader.lock();
        let cpus = self.rings.iter();
        *first = first.wrapping_add(1).checked_rem(cpus.len()).unwrap_or(0);
        let space = out.len();
        let mut written = 0;
        let count = cpus.len();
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
