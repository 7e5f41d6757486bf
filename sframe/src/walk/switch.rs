// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Steps from code that is moving a thread to another stack. Once the old one can no longer be
//! found, the place that is about to be jumped to counts as the caller.

use super::super::arch::Arch;
use super::super::code::switch::X30_IN_CONTEXT;
use super::super::rule::{Cfa, Rule, Value};
use super::super::stack::End;
use super::super::table::Saves;
use super::frame::{offset, Position, Slot, Stop, Walker};
use super::Memory;

impl<M: Memory> Walker<'_, M> {
    /// Whether `rule` is that of `longjmp` or `setcontext`, which have their buffer as the CFA.
    #[inline]
    pub(super) fn is_in_context_switch(&self, rule: &Rule) -> bool {
        let arch = self.arch();
        match (arch, rule.cfa) {
            (Arch::X86_64, Cfa::Register { register, .. }) => {
                let in_buffer = register != arch.sp() && register != arch.fp();
                in_buffer && rule.sp != Value::Same && self.has_all_registers()
            }
            (Arch::Aarch64, Cfa::Register { register: 0, .. }) => rule.sp == Value::Same,
            (Arch::Aarch64, Cfa::Register { register: 9, .. }) => rule.ra == X30_IN_CONTEXT,
            _ => false,
        }
    }

    #[cold]
    pub(super) fn enter_context(&mut self, rule: &Rule, saves: &Saves) -> Result<(), Stop> {
        /// A signal frame is this much, and then a context.
        const SIGINFO: u64 = 128;
        match (self.arch(), rule.ra) {
            (Arch::X86_64, _) => {
                self.apply(rule, saves, 0)?;
                self.position = Position::Resumed;
                Ok(())
            }
            // On aarch64 glibc's rows leave out SP and PC.
            (Arch::Aarch64, X30_IN_CONTEXT) => {
                let context = match rule.cfa {
                    Cfa::Register { register: 9, .. } => match self.left_by_leaf(9) {
                        Some(context) => context,
                        None => self.register(9)?,
                    },
                    _ => self.register(0)?,
                };
                self.take_registers_from(context.wrapping_sub(SIGINFO))
            }
            // `longjmp` has only parked its own return address so far.
            (Arch::Aarch64, Value::Register { .. }) => {
                let leaf = Rule::new(self.arch().sp(), 0, rule.ra, Value::Same);
                self.apply(&leaf, &Saves::UNKNOWN, 0)
            }
            // It has its target only in a scrambled form.
            (Arch::Aarch64, _) => Err(End::Unsupported.into()),
        }
    }

    /// Moves to the handler that libgcc's `_Unwind_Context` describes. That begins with the address
    /// of each saved register, then has the CFA and the PC, and later the size of pushed arguments.
    #[cold]
    pub(super) fn enter_handler(&mut self, cfa_offset: i32) -> Result<(), Stop> {
        const PC: i32 = 8;
        const ARGUMENTS: i32 = 64;
        let arch = self.arch();
        let (base, fp) = match arch {
            Arch::X86_64 => (arch.fp(), (6 - 18) * 8),
            Arch::Aarch64 => (arch.sp(), (29 - 98) * 8),
        };
        let cfa = offset(self.register(base)?, cfa_offset);
        let mut field = |at| self.memory.read(offset(cfa, at));
        let (sp, pc, fp) = (field(0)?, field(PC)?, field(fp)?);
        let sp = sp.wrapping_add(field(ARGUMENTS)?);
        if sp == self.sp {
            return Err(End::BadStack.into());
        }
        (self.pc, self.sp, self.fp) = (pc & !self.registers.pac_mask, sp, Slot::At(fp));
        self.position = Position::Resumed;
        self.forget_saved();
        Ok(())
    }
}
