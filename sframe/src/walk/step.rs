// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! One step from any kind of frame: chooses among the table, known code and the frame pointer.

use super::super::arch::Arch;
use super::super::code::aarch64::{moves_sp, pops_record};
use super::super::code::Instructions;
use super::super::rule::{Cfa, Rule, Value};
use super::super::stack::{End, Source, Sources};
use super::super::table::{Action, Entry, Kind, Saves};
use super::frame::{Position, Stop, Walker};
use super::{is_aarch64_clone, Memory, Text};

/// What came of looking for the row of a frame.
enum Row {
    Followed,
    Missing,
    /// It counts from SP, which a step by a frame record has lost.
    NeedsSp,
}

impl<M: Memory> Walker<'_, M> {
    pub(super) fn instructions(&mut self, text: &Text<'_>) -> Instructions<'_, M> {
        Instructions {
            memory: self.memory,
            mapping: text.mapping.0..text.mapping.1,
        }
    }

    /// Moves to the next frame, and stores in `source` what the current one was unwound by.
    #[inline(always)]
    pub(super) fn step(&mut self, text: &Text<'_>, source: &mut u8) -> Result<(), Stop> {
        loop {
            match self.step_by_row(text, source)? {
                Row::Followed => return Ok(()),
                Row::Missing => return self.step_without_rule(text, source),
                Row::NeedsSp => self.recover_sp(text)?,
            }
        }
    }

    /// Out of line, so that its frame is not below the reading of code.
    #[inline(never)]
    fn step_by_row(&mut self, text: &Text<'_>, source: &mut u8) -> Result<Row, Stop> {
        let place = self
            .lookup_address()
            .wrapping_sub(text.bias)
            .wrapping_sub(text.table.origin());
        let found = text
            .table
            .find(self.arch(), place)
            .filter(|packed| packed.source != Source::Go || self.sources.contains(Sources::GO))
            .and_then(|packed| Some((packed, text.table.unpack(packed)?)));
        let Some((
            packed,
            Entry {
                action,
                source: section,
            },
        )) = found
        else {
            return Ok(Row::Missing);
        };
        *source = section as u8;
        let stepped = match action {
            Action::Outermost => Err(End::Complete.into()),
            Action::Unsupported => Err(End::Unsupported.into()),
            Action::Signal => {
                *source = Source::Signal as u8;
                self.leave_signal_frame()
            }
            Action::Handler(_) if !self.sp_known => Err(End::Unsupported.into()),
            Action::Handler(context) => self.enter_handler(context),
            Action::Go(crossing, depth) => {
                self.cross((crossing, depth), text.table.saves(packed), source)
            }
            Action::Step(rule) | Action::Resume(rule) | Action::Switch(rule) => {
                let from_fp = matches!(rule.cfa, Cfa::Register { register, .. } if register == self.arch().fp());
                if !self.sp_known && !from_fp {
                    // Without a record of its own, its FP would lead past its caller.
                    if rule.fp == Value::Same && section != Source::Go {
                        return Ok(Row::NeedsSp);
                    }
                    return self.guess(text, source).map(|()| Row::Followed);
                }
                if rule.ra == Value::Same && self.is_new_thread(text)? {
                    return Err(End::Complete.into());
                }
                if self.is_in_context_switch(&rule) {
                    return (self.enter_context(&rule, text.table.saves(packed)))
                        .map(|()| Row::Followed);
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
        };
        stepped.map(|()| Row::Followed)
    }

    /// Whether the base of the CFA has just changed, and the row has not. LLVM describes an aarch64
    /// function that is optimised for size only as it is at its calls. And assembly may have an FDE
    /// without instructions, whose one row is that of a leaf.
    #[inline(never)]
    pub(super) fn row_is_stale(&mut self, text: &Text<'_>) -> Result<bool, End> {
        let (pc, origin) = (self.pc, text.bias.wrapping_add(text.table.origin()));
        let row = |address: u64| text.table.find(Arch::Aarch64, address.wrapping_sub(origin));
        let Some(now) = row(pc) else {
            return Ok(false);
        };
        let at_last_change = |at, instruction| {
            let changes_base = match now.kind {
                Kind::FromSp | Kind::Leaf => moves_sp(instruction),
                Kind::FromFp => pops_record(instruction),
                _ => false,
            };
            changes_base.then(|| row(at) == Some(now))
        };
        let mut code = self.instructions(text);
        Ok(code.find_before(pc, now.kind == Kind::Leaf, at_last_change)? == Some(true))
    }

    /// Returns the rule that the code gives, if that shows a frame and the row is that of a function's
    /// entry.
    pub(super) fn hidden_frame(&mut self, text: &Text<'_>) -> Result<Option<Rule>, Stop> {
        let (arch, register) = (self.arch(), self.arch().sp());
        let (kind, offset) = match arch {
            Arch::X86_64 => (Kind::FromSp, 8),
            Arch::Aarch64 => (Kind::Leaf, 0),
        };
        let origin = text.bias.wrapping_add(text.table.origin());
        let row = text.table.find(arch, self.pc.wrapping_sub(origin));
        if row.is_none_or(|row| (row.kind, row.cfa_offset) != (kind, offset)) {
            return Ok(None);
        }
        let at_entry = Cfa::Register { register, offset };
        Ok(self.scan(text)?.filter(|rule| rule.cfa != at_entry))
    }

    /// Does what [`Self::step`] does, where the row is stale.
    #[cold]
    pub(super) fn step_by_code(&mut self, text: &Text<'_>, source: &mut u8) -> Result<(), Stop> {
        let end = match self.doubts_first_row {
            true => End::BadStack,
            false => End::Unsupported,
        };
        let rule = self.scan(text)?.ok_or(end)?;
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
        if self.is_new_thread(text)? || self.is_first_frame(text)? {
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
