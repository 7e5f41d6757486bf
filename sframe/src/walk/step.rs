// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! One step from any kind of frame: chooses among the table, known code and the frame pointer.

use super::super::arch::Arch;
use super::super::code::aarch64::{moves_sp, pops_record};
use super::super::code::scan::{scan, Start};
use super::super::code::Instructions;
use super::super::rule::{Cfa, Rule, Value};
use super::super::stack::{End, Source, Sources};
use super::super::table::{Action, Entry, Kind, Saves};
use super::frame::{Position, Stop, Walker};
use super::{is_aarch64_clone, Memory, Text};

/// How many instructions a scan may read where the frame pointer is a fair guess too.
const SHORT_SCAN: u32 = 128;
/// The same in the vDSO, and in what may be an aarch64 leaf, whose caller the frame pointer skips.
/// Those of OpenSSL have no tables, and long unrolled loops.
const LONG_SCAN: u32 = 4096;

impl<M: Memory> Walker<'_, M> {
    fn instructions(&mut self, text: &Text<'_>) -> Instructions<'_, M> {
        Instructions {
            memory: self.memory,
            mapping: text.mapping.0..text.mapping.1,
        }
    }

    /// Moves to the next frame, and stores in `source` what the current one was unwound by.
    #[inline(never)]
    pub(super) fn step(&mut self, text: &Text<'_>, source: &mut u8) -> Result<(), Stop> {
        let place = self
            .lookup_address()
            .wrapping_sub(text.bias)
            .wrapping_sub(text.table.origin());
        let found = text
            .table
            .find(self.arch(), place)
            .and_then(|packed| Some((packed, text.table.unpack(packed)?)));
        let Some((
            packed,
            Entry {
                action,
                source: section,
            },
        )) = found
        else {
            return self.step_without_rule(text, source);
        };
        *source = section as u8;
        match action {
            Action::Outermost => Err(End::Complete.into()),
            Action::Unsupported => Err(End::Unsupported.into()),
            Action::Signal => {
                *source = Source::Signal as u8;
                self.leave_signal_frame()
            }
            Action::Handler(_) if !self.sp_known => Err(End::Unsupported.into()),
            Action::Handler(context) => self.enter_handler(context),
            Action::Step(rule) | Action::Resume(rule) | Action::Switch(rule) => {
                let from_fp = matches!(rule.cfa, Cfa::Register { register, .. } if register == self.arch().fp());
                if !self.sp_known && !from_fp {
                    return self.guess(text, source);
                }
                if rule.ra == Value::Same && self.is_new_thread(text)? {
                    return Err(End::Complete.into());
                }
                if self.is_in_context_switch(&rule) {
                    return self.enter_context(&rule, text.table.saves(packed));
                }
                self.apply(&rule, text.table.saves(packed), packed.ra_offset.into())?;
                if matches!(action, Action::Resume(_)) {
                    *source = Source::Signal as u8;
                }
                if !matches!(action, Action::Step(_)) {
                    self.position = Position::Resumed;
                }
                Ok(())
            }
        }
    }

    /// Whether the base of the CFA has just changed, and the row has not. LLVM describes an aarch64
    /// function that is optimised for size only as it is at its calls.
    #[inline(never)]
    pub(super) fn row_is_stale(&mut self, text: &Text<'_>) -> Result<bool, End> {
        let (pc, origin) = (self.pc, text.bias.wrapping_add(text.table.origin()));
        let row = |address: u64| text.table.find(Arch::Aarch64, address.wrapping_sub(origin));
        let at_last_change = |at, instruction| {
            let (sp, fp) = (moves_sp(instruction), pops_record(instruction));
            let now = (sp || fp).then(|| row(pc))??;
            let changes_base = match now.kind {
                Kind::FromSp | Kind::Leaf => sp,
                Kind::FromFp => fp,
                _ => false,
            };
            changes_base.then(|| row(at) == Some(now))
        };
        Ok(self.instructions(text).find_before(pc, at_last_change)? == Some(true))
    }

    /// Does what [`Self::step`] does, where the row is stale.
    #[cold]
    pub(super) fn step_by_code(&mut self, text: &Text<'_>, source: &mut u8) -> Result<(), Stop> {
        let rule = self.scan(text)?.ok_or(End::Unsupported)?;
        *source = Source::FramePointer as u8;
        self.apply(&rule, &Saves::UNKNOWN, 0)
    }

    /// Whether this is the child in `clone`, before it has branched away from its parent's code.
    #[inline]
    fn is_new_thread(&mut self, text: &Text<'_>) -> Result<bool, Stop> {
        let (arch, pc) = (self.arch(), self.pc);
        Ok(self.has_all_registers()
            && (arch == Arch::X86_64 || is_aarch64_clone(self.register(8)?))
            && self.register(0)? == 0
            && self.instructions(text).follows_clone(arch, pc)?)
    }

    #[inline(never)]
    fn step_without_rule(&mut self, text: &Text<'_>, source: &mut u8) -> Result<(), Stop> {
        let (arch, pc, exact) = (self.arch(), self.pc, self.has_all_registers());
        if self.instructions(text).is_signal_return(arch, pc, exact)? {
            *source = Source::Signal as u8;
            return self.leave_signal_frame();
        }
        if self.is_new_thread(text)? {
            return Err(End::Complete.into());
        }
        match self.scan(text)? {
            Some(rule) => {
                *source = Source::FramePointer as u8;
                self.apply(&rule, &Saves::UNKNOWN, 0)
            }
            None => self.guess(text, source),
        }
    }

    /// Reads the code for a better guess than the frame pointer gives. A walk by frame pointers
    /// alone is there to be compared with, so it gets no such help.
    fn scan(&mut self, text: &Text<'_>) -> Result<Option<Rule>, Stop> {
        let (arch, pc, exact) = (self.arch(), self.pc, self.has_all_registers());
        if !self.sources.contains(Sources::FP) || self.sources == Sources::FP || !self.sp_known {
            return Ok(None);
        }
        if !exact && !text.vdso {
            // At a call, an x86-64 frame record tells all there is to know.
            let Some(left) = self
                .outer_scans_left
                .checked_sub(1)
                .filter(|_| arch == Arch::Aarch64)
            else {
                return Ok(None);
            };
            self.outer_scans_left = left;
        }
        let long = text.vdso || (arch == Arch::Aarch64 && exact && !self.has_own_record()?);
        let start = Start {
            pc,
            after_call: !exact,
            fp_on_top: arch == Arch::X86_64
                && exact
                && self.memory.read(self.sp)? == self.register(arch.fp())?,
        };
        let allowed = (if long { LONG_SCAN } else { SHORT_SCAN }).min(self.scan_budget);
        let mut left = allowed;
        let rule = scan(arch, &mut self.instructions(text), start, &mut left)?;
        self.scan_budget = self.scan_budget.wrapping_sub(allowed.wrapping_sub(left));
        Ok(rule)
    }

    /// Whether FP points to a record that holds the link register.
    fn has_own_record(&mut self) -> Result<bool, Stop> {
        let (fp, ra) = (
            self.register(self.arch().fp())?,
            self.register(self.arch().ra())?,
        );
        Ok(fp >= self.sp && self.memory.read(fp.wrapping_add(8)) == Ok(ra))
    }

    /// Trusts the frame pointer, if that is allowed.
    fn guess(&mut self, text: &Text<'_>, source: &mut u8) -> Result<(), Stop> {
        let (arch, pc) = (self.arch(), self.pc);
        *source = Source::None as u8;
        if !self.sources.contains(Sources::FP) {
            return Err(End::NoRule.into());
        }
        let fp = self.register(arch.fp())?;
        if fp == 0 {
            let outermost = self.instructions(text).is_goroutine_exit(arch, pc)?;
            return Err(if outermost {
                End::Complete
            } else {
                End::NoRule
            }
            .into());
        }
        *source = Source::FramePointer as u8;
        Ok(self.follow_frame_pointer(fp)?)
    }
}
