// SPDX-License-Identifier: GPL-2.0-only

//! What a hit means to each role of a [`Watch`]. Context of all: task, may sleep.

use super::{
    encode::field,
    heap::{self, Call, Heap},
    probe::Prober,
    recording::Recording,
};
use crate::{
    sframe::{
        abi::{FieldHead, Watch},
        walk::Memory,
    },
    sys::{
        task::{UserRegs, GENERAL_REGISTERS},
        uprobe::Handler,
        ARCH,
    },
    unwind::sleepable::Process,
};
use kernel::{prelude::*, sync::Arc};

/// What a return takes off the stack.
const RETURN_ADDRESS: u64 = if cfg!(CONFIG_X86_64) { 8 } else { 0 };
/// The DWARF number of the register with a function's result, on both architectures.
const RESULT: u8 = 0;

pub(crate) struct WatchHandler {
    prober: Prober,
    /// A role that is about the heap has it.
    heap: Option<Arc<Heap>>,
    mark_id: u64,
    period: u32,
    role: u32,
    is_outermost: bool,
    size: u8,
    count: u8,
    freed: u8,
    place: u8,
}

pub(crate) fn is_about_heap(watch: &Watch) -> bool {
    matches!(watch.role, Watch::ALLOCATE | Watch::ALLOCATED | Watch::FREE)
}

pub(crate) fn is_valid(watch: &Watch) -> bool {
    let is_register = |number: u8| usize::from(number) < GENERAL_REGISTERS;
    let is_optional = |number: &u8| is_register(*number) || *number == Watch::NONE;
    let (fits, flags) = match watch.role {
        Watch::HIT | Watch::EXIT | Watch::ALLOCATED => (true, 0),
        Watch::CALL => (true, Watch::TRAP_RETURN),
        Watch::FREE => (is_register(watch.freed), 0),
        Watch::ALLOCATE => (
            watch.period != 0
                && is_register(watch.size)
                && ([watch.count, watch.freed, watch.place].iter()).all(is_optional),
            match watch.flags & Watch::TRAP_RETURN {
                0 => 0,
                _ => Watch::TRAP_RETURN | Watch::OUTERMOST,
            },
        ),
        _ => (false, 0),
    };
    fits && watch.flags & !(flags | Watch::EVERYWHERE) == 0
}

fn register(regs: &UserRegs, number: u8) -> Option<u64> {
    regs.general.get(usize::from(number)).copied()
}

fn stack_pointer(regs: &UserRegs) -> u64 {
    register(regs, ARCH.sp()).unwrap_or(0)
}

impl WatchHandler {
    pub(crate) fn new(
        recording: Arc<Recording>,
        watch: &Watch,
        heap: Option<Arc<Heap>>,
    ) -> Result<Self> {
        Ok(Self {
            prober: Prober::new(recording, &watch.probe)?,
            heap,
            mark_id: watch.mark_id,
            period: watch.period,
            role: watch.role,
            is_outermost: watch.flags & Watch::OUTERMOST != 0,
            size: watch.size,
            count: watch.count,
            freed: watch.freed,
            place: watch.place,
        })
    }

    /// Samples a call. Tells whether the reader will get that.
    fn call(&self, regs: &UserRegs, period: u64) -> bool {
        let fields = [field(FieldHead::CALL, 1), stack_pointer(regs)];
        self.prober.sample(regs, period, &fields)
    }

    #[inline(never)]
    fn free(&self, heap: &Heap, regs: &UserRegs) {
        if let Some(block) = register(regs, self.freed).filter(|&block| heap.free(block)) {
            let fields = [field(FieldHead::FREED, 1), block];
            self.prober.recording.add_mark(self.mark_id, &fields);
        }
    }

    /// Tells whether the call's end is wanted.
    fn allocate(&self, heap: &Heap, regs: &UserRegs) -> bool {
        // Once the call has ended, another thread may have been given the old block.
        self.free(heap, regs);
        let frame = stack_pointer(regs);
        if regs.compat || !heap.enter(frame) {
            return false;
        }
        let count = register(regs, self.count).unwrap_or(1);
        let size = register(regs, self.size).and_then(|size| size.checked_mul(count));
        let weight = size.and_then(|size| heap::draw(size, self.period));
        let call = Call {
            frame,
            place: register(regs, self.place).unwrap_or(0),
            is_sampled: weight.is_some_and(|weight| self.call(regs, weight)),
            is_outermost: self.is_outermost,
        };
        if !call.is_sampled && !call.is_outermost {
            return false;
        }
        let has_room = heap.await_end(call);
        if !has_room && call.is_sampled {
            self.prober.recording.count_sample(None);
        }
        has_room
    }

    /// Returns the block that a call has stored, given its result.
    fn stored(&self, place: u64, result: u64) -> Option<u64> {
        (result as u32 == 0).then_some(())?;
        let process = Process::of(&self.prober.recording.unwinder, current!())?.observed();
        let mut memory = process.memory().ok()?;
        memory.read(place).ok()
    }

    #[inline(never)]
    fn end(&self, regs: &UserRegs, frame: u64) {
        let mut result = register(regs, RESULT).unwrap_or(0);
        if let Some(heap) = &self.heap {
            let Some(call) = heap.end(frame).filter(|call| call.is_sampled) else {
                return;
            };
            if call.place != 0 {
                result = self.stored(call.place, result).unwrap_or(0);
            }
            if result != 0 {
                heap.follow(result);
            }
        }
        let fields = [field(FieldHead::RETURN, 3), self.prober.id, frame, result];
        self.prober.recording.add_mark(self.mark_id, &fields);
    }
}

impl Handler for WatchHandler {
    fn hit(&self) -> bool {
        let regs = UserRegs::current();
        match (self.role, &self.heap) {
            (Watch::CALL, _) => return self.call(&regs, 1),
            (Watch::ALLOCATE, Some(heap)) => return self.allocate(heap, &regs),
            (Watch::FREE, Some(heap)) => self.free(heap, &regs),
            (Watch::EXIT | Watch::ALLOCATED, _) => self.end(&regs, stack_pointer(&regs)),
            _ => _ = self.prober.sample(&regs, 1, &[]),
        }
        false
    }

    fn returned(&self) {
        let regs = UserRegs::current();
        self.end(&regs, stack_pointer(&regs).wrapping_sub(RETURN_ADDRESS));
    }
}
