// SPDX-License-Identifier: GPL-2.0-only

//! Stacks for stock perf and BPF, in place of the kernel's frame-pointer walks.
//!
//! Their callers take addresses only, with no end reason and no second chance. So a walk that
//! misses a table or a page goes on by frame pointers, as the kernel's would have, and queues task
//! work to fetch what it missed before the next walk.

mod frame_pointers;
mod join;

use crate::{
    record::held_files::{FileHolders, MmapNotifier},
    sframe::{
        arch::Arch,
        stack::{End, Sources},
    },
    sys::{
        file::{FileKey, MappedFile},
        ftrace::Replacement,
        hotplug::Scratch,
        mm::Mapping,
        task::{self, Phase, UserRegs},
        ARCH,
    },
    unwind::{
        atomic::{self, OnMiss},
        frames::{Frames, Room, Walked},
        prefetch::Prefetcher,
        sleepable::Process,
        trace::Trace,
        unwinder::Unwinder,
    },
};
use kernel::{prelude::*, sync::Arc};

/// More frames than a perf record can hold.
const MAX_DEPTH: usize = 8192;

/// The instructions that a deferred walk waits for: enough for a small library or a piece.
const DEFERRED_WAIT: u64 = 3_000_000;

pub(crate) struct DropIn {
    unwinder: Unwinder,
    prefetcher: Arc<Prefetcher>,
    mmap_notifier: MmapNotifier,
    /// For the frames' sources, which nobody here reads.
    sources: Scratch<[u8; MAX_DEPTH]>,
}

impl DropIn {
    /// Context: task, may sleep.
    pub(crate) fn new(
        unwinder: Unwinder,
        prefetcher: Arc<Prefetcher>,
        holders: Arc<FileHolders>,
    ) -> Result<Self> {
        Ok(Self {
            sources: Scratch::new(&unwinder.hotplug)?,
            unwinder,
            prefetcher,
            mmap_notifier: MmapNotifier::new(holders)?,
        })
    }

    /// Context: any.
    fn walk_atomic(&self, regs: &UserRegs, frames: &mut [u64]) -> Walked {
        let walk = |sources: &mut [u8; MAX_DEPTH]| {
            let out = &mut Frames {
                addresses: frames,
                sources,
                ..Frames::default()
            };
            atomic::walk(&self.unwinder, Sources::ALL, OnMiss::Guess, None, regs, out)
        };
        let walked = self.sources.with(walk);
        walked.unwrap_or(Walked::empty(End::Busy))
    }

    /// Out of line, so that its frame is not below a build for the prefetcher. Context: task, may sleep.
    #[inline(never)]
    fn walk_sleepable(&self, frames: &mut [u64]) -> usize {
        let regs = UserRegs::current();
        let mut walked = self.walk_atomic(&regs, frames);
        if walked.missed.is_some() {
            let process = Process::of(&self.unwinder, current!());
            if let Some((process, mut trace)) =
                process.zip(Trace::new(Room::plain(frames.len())).ok())
            {
                process.wait_at_most(DEFERRED_WAIT);
                trace.fill(|out| process.walk(Sources::ALL, None, out));
                // A table that is out of reach even now costs less as a guess.
                if !trace.walked.end.needs_sleep() {
                    walked = trace.copy_to(&mut Frames {
                        addresses: frames,
                        ..Frames::default()
                    });
                }
            }
        }
        self.after_walk(&walked);
        self.finish(&regs, frames, &walked)
    }

    /// Context: any.
    fn after_walk(&self, walked: &Walked) {
        // A change of the map is over by the time that task work could run.
        if let Some(address) = walked.missed.filter(|_| walked.end != End::Busy) {
            self.prefetcher.after_miss(address, false);
        }
    }

    /// Counts a walk, and returns the number of frames to give. Context: any.
    fn finish(&self, regs: &UserRegs, frames: &mut [u64], walked: &Walked) -> usize {
        self.unwinder.stats.count_drop_in(walked.missed.is_some());
        let length = match walked.end {
            End::Complete | End::Depth => walked.frames,
            _ => frame_pointers::follow(regs, frames, walked.frames),
        };
        // Since frame pointers lose the caller of a leaf, perf's reports add x30 - 1 on aarch64,
        // unless they find just that address there. With x30 itself they would show it twice.
        if let (Arch::Aarch64, Some([_, caller, ..])) = (ARCH, frames.get_mut(..length)) {
            let x30 = regs
                .general
                .get(30)
                .map(|x30| task::link_register(x30 & !regs.pac_mask));
            if Some(*caller) == x30.map(|x30| x30 & !regs.pac_mask) {
                *caller = caller.wrapping_sub(1);
            }
        }
        length
    }
}

/// While exec loads a program, the registers are still those of the old one. For a few instructions
/// at the end this cannot tell, and the stack is the old PC, as the kernel's would be. Context: any.
fn has_user_stack() -> bool {
    task::current_phase() != Phase::NoUserStack && task::program_address() != 0
}

/// The two walks are out of line, so that neither has the other's frame below it.
impl Replacement for DropIn {
    #[inline(never)]
    fn callchain(&self, regs: &UserRegs, frames: &mut [u64]) -> usize {
        self.unwinder.demand.note_request();
        if !has_user_stack() {
            return 0;
        }
        let walked = self.walk_atomic(regs, frames);
        self.after_walk(&walked);
        self.finish(regs, frames, &walked)
    }

    #[inline(never)]
    fn deferred(&self, frames: &mut [u64]) -> usize {
        self.unwinder.demand.note_request();
        if !has_user_stack() {
            return 0;
        }
        // perf gives no user stack to samples that come after this walk in the same kernel entry.
        self.prefetcher.flush();
        self.walk_sleepable(frames)
    }

    fn mapped(&self, mapping: &Mapping, file: &MappedFile) {
        self.mmap_notifier.offer(mapping.range().start, file);
        self.prefetcher.after_mmap(mapping);
    }

    fn shared(&self, key: &FileKey) {
        if self.unwinder.cache.invalidate(key) {
            self.mmap_notifier.note_shared(key);
        }
    }

    fn stack_user_added(&self) {
        self.prefetcher.stack_user_added();
    }

    fn release(&self) {
        self.unwinder.demand.count_stack_user(false);
    }
}
