// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The loop that nearly all frames go through.

use super::super::arch::Arch;
use super::super::stack::End;
use super::super::table::Kind;
use super::frame::{offset, Position, Slot, Walker};
use super::{Memory, Text, Trace};

impl<M: Memory> Walker<'_, M> {
    /// Steps through frames whose CFA is SP or FP plus a constant and whose return address is on
    /// the stack. Returns whether it stopped at some other frame in `text`.
    #[inline]
    pub(super) fn ordinary_steps(
        &mut self,
        text: &Text<'_>,
        trace: &mut Trace<'_>,
    ) -> Result<bool, End> {
        match self.arch() {
            Arch::X86_64 => self.ordinary_steps_on::<false>(text, trace),
            Arch::Aarch64 => self.ordinary_steps_on::<true>(text, trace),
        }
    }

    /// Kept apart from its callers, so that its few variables get the machine's registers.
    #[inline(never)]
    fn ordinary_steps_on<const AARCH64: bool>(
        &mut self,
        text: &Text<'_>,
        trace: &mut Trace<'_>,
    ) -> Result<bool, End> {
        let (arch, address_mask) = match AARCH64 {
            true => (Arch::Aarch64, !self.registers.pac_mask),
            false => (Arch::X86_64, u64::MAX),
        };
        let table = &text.table;
        let origin = text.bias.wrapping_add(table.origin());
        // Return addresses in `text` are below `lowest + reach`. One at its very end may be the
        // uretprobe trampoline, so it counts as outside.
        let lowest = text.start.wrapping_add(1);
        let reach = text.end.saturating_sub(lowest);
        let before_origin = origin.wrapping_add(1);

        let (mut pc, mut sp) = (self.pc, self.sp);
        let mut place = self.lookup_address().wrapping_sub(origin);
        // Where FP was last saved, or 0 while it is as `self.fp` says.
        let mut fp_at = 0;
        let depth = trace.addresses.len().min(trace.sources.len());
        let addresses = trace.addresses.get_mut(..depth).unwrap_or_default();
        let sources = trace.sources.get_mut(..depth).unwrap_or_default();
        let memory = &mut *self.memory;
        let mut len = trace.len;
        let result = loop {
            let Some(rule) = table.find(arch, place) else {
                break Ok(true);
            };
            let base = match (rule.kind, fp_at, self.fp) {
                (Kind::FromSp, ..) => sp,
                (Kind::FromFp, 0, Slot::Value(fp)) => fp,
                (Kind::FromFp, fp_at @ 1.., _) | (Kind::FromFp, _, Slot::At(fp_at)) => {
                    match memory.read(fp_at) {
                        Ok(fp) => fp,
                        Err(_) => break Ok(true),
                    }
                }
                _ => break Ok(true),
            };
            let cfa = offset(base, rule.cfa_offset);
            let Some((address, source)) = addresses
                .get_mut(len)
                .zip(sources.get_mut(len))
                .filter(|_| cfa > sp)
            else {
                break Ok(true);
            };
            (*address, *source) = (pc, rule.source as u8);
            len = len.wrapping_add(1);
            pc = match memory.read(offset(cfa, rule.ra_offset.into())) {
                Ok(ra) => ra & address_mask,
                Err(end) => break Err(end),
            };
            sp = cfa;
            if rule.fp_offset != 0 {
                fp_at = offset(cfa, rule.fp_offset.into());
            }
            if pc.wrapping_sub(lowest) >= reach {
                break Ok(false);
            }
            place = pc.wrapping_sub(before_origin);
        };
        if len != trace.len {
            (trace.len, self.pc, self.sp, self.position) = (len, pc, sp, Position::Called);
        }
        if fp_at != 0 {
            self.fp = Slot::At(fp_at);
        }
        result
    }
}
