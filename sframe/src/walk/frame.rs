// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! What is known of the registers in the current frame, and how a rule changes that.

use super::super::arch::{Arch, MAX_CALLEE_SAVED};
use super::super::limits;
use super::super::rule::{Cfa, Rule, Value};
use super::super::stack::{End, Sources};
use super::super::table::{Saved, Saves};
use super::descent::Descents;
use super::{Memory, Registers};

/// How many scans of outer frames may be of no use in one walk.
const OUTER_SCANS: u8 = 3;

/// Why a step did not happen.
pub(super) enum Stop {
    End(End),
    /// A rule needs a callee-saved register, and those were not tracked so far.
    NeedsRegisters,
    /// Its rule is cached, so a sprint can go on from it.
    Cached,
}

impl From<End> for Stop {
    fn from(end: End) -> Self {
        Self::End(end)
    }
}

/// Where the value of a register is. Memory is read only when a rule needs the value.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    Value(u64),
    At(u64),
    Unknown,
}

/// How control left a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Position {
    /// It has not: all registers are known.
    Innermost,
    /// By a signal, whose trampoline has this SP: all registers are in the signal frame.
    Interrupted(u64),
    /// It will be jumped to, so its PC is exact. Only callee-saved registers are known.
    Resumed,
    /// Go's runtime has stopped it on aarch64. Its PC is exact, and this is its link register.
    Suspended(u64),
    /// By a call, so its PC is a return address. Only callee-saved registers are known.
    Called,
}

/// The state of one walk, at its current frame.
pub(super) struct Walker<'a, M> {
    pub(super) registers: &'a Registers<'a>,
    pub(super) sources: Sources,
    pub(super) memory: &'a mut M,
    pub(super) position: Position,
    pub(super) pc: u64,
    /// SP, or without `sp_known` a lower bound of it.
    pub(super) sp: u64,
    pub(super) sp_known: bool,
    pub(super) fp: Slot,
    /// The other callee-saved registers. Few stacks need them, so a walk first goes without.
    saved: Option<[Slot; MAX_CALLEE_SAVED]>,
    pub(super) outer_scans_left: u8,
    /// What is left of [`limits::SCANNED_INSTRUCTIONS`].
    pub(super) scan_budget: u32,
    /// The SP at the last return address that a probe had replaced, or 0.
    pub(super) last_probe_sp: u64,
    /// Without `sp_known`, the PC of the frame whose record has led here.
    pub(super) callee_pc: u64,
    /// The row of the innermost frame has proved wrong.
    pub(super) doubts_first_row: bool,
    pub(super) descents: Descents,
    /// An inner frame has given this thread of a Go program another goroutine.
    pub(super) has_new_goroutine: bool,
}

/// The offset of a register from the SP of a signal trampoline. [`PC`] stands for the PC.
fn signal_frame_offset(arch: Arch, register: u8) -> Option<u64> {
    const X86_64: [u8; 16] = [
        144, 136, 152, 128, 112, 104, 120, 160, 40, 48, 56, 64, 72, 80, 88, 96,
    ];
    match (arch, register) {
        (Arch::X86_64, PC) => Some(168),
        (Arch::X86_64, _) => X86_64.get(usize::from(register)).copied().map(u64::from),
        (Arch::Aarch64, ..=PC) => Some((u64::from(register) << 3).wrapping_add(312)),
        (Arch::Aarch64, _) => None,
    }
}

/// The number after the last general register of aarch64.
const PC: u8 = 32;

pub(super) fn offset(address: u64, offset: i32) -> u64 {
    address.wrapping_add_signed(offset.into())
}

impl<'a, M: Memory> Walker<'a, M> {
    #[inline]
    pub(super) fn new(registers: &'a Registers<'a>, sources: Sources, memory: &'a mut M) -> Self {
        let mut walker = Self {
            registers,
            sources,
            memory,
            position: Position::Innermost,
            pc: 0,
            sp: 0,
            sp_known: true,
            fp: Slot::Unknown,
            saved: None,
            outer_scans_left: 0,
            scan_budget: 0,
            last_probe_sp: 0,
            callee_pc: 0,
            doubts_first_row: false,
            descents: Descents::default(),
            has_new_goroutine: false,
        };
        walker.start();
        walker
    }

    #[inline]
    pub(super) fn start(&mut self) {
        let Registers {
            arch, pc, general, ..
        } = self.registers;
        let value = |register: u8| general.get(usize::from(register)).copied().unwrap_or(0);
        (self.position, self.pc) = (Position::Innermost, *pc);
        (self.sp, self.sp_known, self.fp) = (value(arch.sp()), true, Slot::Value(value(arch.fp())));
        (self.outer_scans_left, self.last_probe_sp) = (OUTER_SCANS, 0);
        self.scan_budget = limits::SCANNED_INSTRUCTIONS;
        (self.descents, self.has_new_goroutine) = Default::default();
    }

    /// Goes back to the innermost frame, and tracks the callee-saved registers from now on.
    #[cold]
    pub(super) fn restart_with_registers(&mut self) {
        self.start();
        self.saved = Some([Slot::Unknown; MAX_CALLEE_SAVED]);
        self.capture_saved();
    }

    /// Sets the callee-saved registers in a frame where all registers are known.
    fn capture_saved(&mut self) {
        let registers = if self.saved.is_some() { 0..PC } else { 0..0 };
        for register in registers {
            let slot = self.slot(register).unwrap_or(Slot::Unknown);
            let index = self.arch().callee_saved_index(register);
            if let Some(place) = self
                .saved
                .as_mut()
                .zip(index)
                .and_then(|(saved, index)| saved.get_mut(index))
            {
                *place = slot;
            }
        }
    }

    /// The module walks only its own. Saying so drops the other's steps from its code and its stack.
    #[inline]
    pub(super) fn arch(&self) -> Arch {
        match (cfg!(MODULE), cfg!(target_arch = "aarch64")) {
            (true, true) => Arch::Aarch64,
            (true, false) => Arch::X86_64,
            (false, _) => self.registers.arch,
        }
    }

    #[inline]
    pub(super) fn can_take_ordinary_steps(&self) -> bool {
        self.sp_known && self.saved.is_none()
    }

    pub(super) fn has_all_registers(&self) -> bool {
        matches!(
            self.position,
            Position::Innermost | Position::Interrupted(_)
        )
    }

    /// The address whose rule applies. A call can be the last instruction of its function.
    #[inline]
    pub(super) fn lookup_address(&self) -> u64 {
        self.pc
            .wrapping_sub((self.position == Position::Called).into())
    }

    fn slot(&self, register: u8) -> Result<Slot, Stop> {
        let arch = self.arch();
        if register == arch.sp() {
            return Ok(if self.sp_known {
                Slot::Value(self.sp)
            } else {
                Slot::Unknown
            });
        } else if register == arch.fp() {
            return Ok(self.fp);
        }
        let place = signal_frame_offset(arch, register).filter(|_| register != PC);
        let slot = match (self.position, arch.callee_saved_index(register)) {
            (Position::Innermost, _) => place
                .and(self.registers.general.get(usize::from(register)))
                .copied()
                .map(Slot::Value),
            (Position::Interrupted(frame), _) => {
                place.map(|place| Slot::At(frame.wrapping_add(place)))
            }
            (Position::Suspended(link), _) if register == arch.ra() => Some(Slot::Value(link)),
            (_, Some(index)) => self
                .saved
                .as_ref()
                .ok_or(Stop::NeedsRegisters)?
                .get(index)
                .copied(),
            (_, None) => None,
        };
        Ok(slot.unwrap_or(Slot::Unknown))
    }

    fn resolve(&mut self, slot: Slot) -> Result<u64, End> {
        match slot {
            Slot::Value(value) => Ok(value),
            Slot::At(address) => self.memory.read(address),
            Slot::Unknown => Err(End::Unsupported),
        }
    }

    pub(super) fn register(&mut self, register: u8) -> Result<u64, Stop> {
        let slot = self.slot(register)?;
        Ok(self.resolve(slot)?)
    }

    fn cfa(&mut self, cfa: Cfa) -> Result<u64, Stop> {
        let (place, addend) = match cfa {
            Cfa::Register {
                register,
                offset: by,
            } => return Ok(offset(self.register(register)?, by)),
            Cfa::Stored {
                register,
                offset: by,
                addend,
            } => (offset(self.register(register)?, by), addend),
            Cfa::Indexed {
                register,
                index,
                offset: by,
                addend,
            } => (
                offset(self.register(register)?, by).wrapping_add(self.register(index)? << 3),
                addend,
            ),
            Cfa::Chained {
                register,
                offset: by,
                field,
                addend,
            } => {
                let place = offset(self.register(register)?, by);
                (offset(self.memory.read(place)?, field.into()), addend)
            }
            Cfa::Plt { .. } | Cfa::Inexpressible => return Err(End::Unsupported.into()),
        };
        Ok(offset(self.memory.read(place)?, addend.into()))
    }

    /// Where the caller's value of a register is, given what [`Value::Same`] means for it.
    fn locate(&mut self, value: Value, cfa: u64, same: Slot) -> Result<Slot, Stop> {
        Ok(match value {
            Value::Same => same,
            Value::Undefined | Value::Inexpressible => Slot::Unknown,
            Value::AtCfa(by) => Slot::At(offset(cfa, by)),
            Value::Cfa(by) => Slot::Value(offset(cfa, by)),
            Value::AtRegister {
                register,
                offset: by,
            }
            | Value::Register {
                register,
                offset: by,
            } => {
                let slot = self.slot(register)?;
                match (slot, value) {
                    (Slot::Unknown, _) => slot,
                    (_, Value::AtRegister { .. }) => Slot::At(offset(self.resolve(slot)?, by)),
                    _ => Slot::Value(offset(self.resolve(slot)?, by)),
                }
            }
        })
    }

    /// Returns a scratch register, if this aarch64 frame has called the innermost one and that has
    /// no frame. It is for code that is known to rely on its callee to leave the register alone.
    pub(super) fn left_by_leaf(&self, register: u8) -> Option<u64> {
        let (arch, mask) = (self.arch(), !self.registers.pac_mask);
        let value = |register: u8| self.registers.general.get(usize::from(register)).copied();
        let is_caller = arch == Arch::Aarch64
            && self.position == Position::Called
            && self.sp == value(arch.sp())?
            && self.pc == value(arch.ra())? & mask;
        value(register).filter(|_| is_caller)
    }

    /// Finds the return address of an aarch64 function that has no frame, and has moved x30 to a
    /// scratch register to call the innermost one, as `setjmp` does.
    fn parked_return_address(&self, rule: &Rule, cfa: u64) -> Option<u64> {
        let Value::Register {
            register: register @ ..19,
            offset: 0,
        } = rule.ra
        else {
            return None;
        };
        let pc = self.left_by_leaf(register)? & !self.registers.pac_mask;
        let has_no_frame = (rule.sp, rule.fp) == (Value::Same, Value::Same) && cfa == self.sp;
        (has_no_frame && pc != self.pc).then_some(pc)
    }

    /// Moves to the caller. `saves` counts from `ra_offset` above the CFA.
    pub(super) fn apply(&mut self, rule: &Rule, saves: &Saves, ra_offset: i32) -> Result<(), Stop> {
        let cfa = self.cfa(rule.cfa)?;
        if let Some(pc) = self.parked_return_address(rule, cfa) {
            self.pc = pc;
            return Ok(());
        }
        // A call has overwritten the link register, and it takes stack to save that.
        let called = matches!(self.position, Position::Called | Position::Resumed);
        // A CFA that does not count from SP may be on another stack. `Descents` judges that.
        let from_sp =
            matches!(rule.cfa, Cfa::Register { register, .. } if register == self.arch().sp());
        let stays_or_sinks =
            (cfa < self.sp && from_sp) || (cfa == self.sp && called && self.sp_known);
        if (rule.sp == Value::Same && stays_or_sinks) || (rule.ra == Value::Same && called) {
            return Err(End::BadStack.into());
        }
        let link_register = self.slot(self.arch().ra())?;
        let pc = self.locate(rule.ra, cfa, link_register)?;
        let sp = self.locate(rule.sp, cfa, Slot::Value(cfa))?;
        let fp = self.locate(rule.fp, cfa, self.fp)?;
        let caller = (
            self.resolve(pc)? & !self.registers.pac_mask,
            self.resolve(sp)?,
        );
        if caller == (self.pc, self.sp) {
            return Err(End::BadStack.into());
        }
        (self.pc, self.sp) = caller;
        (self.fp, self.sp_known, self.position) = (fp, true, Position::Called);
        if let Some(slots) = &mut self.saved {
            for (slot, saved) in slots.iter_mut().zip(saves.iter()) {
                match saved {
                    Saved::Same => {}
                    Saved::Unknown => *slot = Slot::Unknown,
                    Saved::At(by) => {
                        *slot = Slot::At(offset(cfa, ra_offset).wrapping_add_signed(by))
                    }
                }
            }
        }
        Ok(())
    }

    /// Moves to the caller through the frame record that FP points to.
    pub(super) fn follow_frame_pointer(&mut self, fp: u64) -> Result<(), End> {
        let above = fp.checked_add(16).ok_or(End::BadStack)?;
        // Go keeps the record of an aarch64 frame one word below SP.
        let slack = if self.arch() == Arch::Aarch64 { 8 } else { 0 };
        if fp & 7 != 0 || fp.wrapping_add(slack) < self.sp {
            return Err(End::BadStack);
        }
        self.callee_pc = self.pc;
        self.pc = self.memory.read(fp.wrapping_add(8))? & !self.registers.pac_mask;
        (self.sp, self.fp, self.position) = (above, Slot::At(fp), Position::Called);
        // An aarch64 frame may have its record anywhere.
        self.sp_known = self.arch() == Arch::X86_64;
        self.forget_saved();
        Ok(())
    }

    pub(super) fn forget_saved(&mut self) {
        if let Some(slots) = &mut self.saved {
            slots.fill(Slot::Unknown);
        }
    }

    /// Moves from a signal trampoline to the frame that the signal interrupted.
    pub(super) fn leave_signal_frame(&mut self) -> Result<(), Stop> {
        let frame = if self.sp_known {
            self.sp
        } else {
            self.find_signal_frame()?
        };
        self.take_registers_from(frame)
    }

    /// Moves to the frame whose registers are laid out at `frame` as a signal's are.
    pub(super) fn take_registers_from(&mut self, frame: u64) -> Result<(), Stop> {
        let arch = self.arch();
        let place = |register| frame.wrapping_add(signal_frame_offset(arch, register).unwrap_or(0));
        (self.pc, self.sp) = (
            self.memory.read(place(PC))?,
            self.memory.read(place(arch.sp()))?,
        );
        (self.fp, self.sp_known) = (Slot::At(place(arch.fp())), true);
        self.position = Position::Interrupted(frame);
        self.capture_saved();
        Ok(())
    }

    /// Finds an aarch64 signal frame from FP. The kernel points that at a copy of the interrupted
    /// FP and link register, which follows the frame unless the frame has extra context.
    fn find_signal_frame(&mut self) -> Result<u64, Stop> {
        const SIZE: u64 = 4688;
        let record = self.register(Arch::Aarch64.fp())?;
        let frame = record.wrapping_sub(SIZE);
        let saved =
            frame.wrapping_add(signal_frame_offset(Arch::Aarch64, Arch::Aarch64.fp()).unwrap_or(0));
        for word in [0, 8] {
            if frame < self.sp
                || self.memory.read(saved.wrapping_add(word))?
                    != self.memory.read(record.wrapping_add(word))?
            {
                return Err(End::Unsupported.into());
            }
        }
        Ok(frame)
    }
}
