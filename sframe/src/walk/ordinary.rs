// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The loop that nearly all frames go through.

use super::super::arch::Arch;
use super::super::stack::End;
use super::super::table::Kind;
use super::cache::{Line, Lookup};
use super::frame::{offset, Position, Slot, Walker};
use super::{Memory, Text, Trace};

const FROM_SP: u8 = Kind::FromSp as u8;
const FROM_FP: u8 = Kind::FromFp as u8;
const LEAF: u8 = Kind::Leaf as u8;
const OUTERMOST: u8 = Kind::Outermost as u8;

impl<M: Memory> Walker<'_, M> {
    /// Steps through the frames in `text` whose CFA is SP or FP plus a constant and whose return
    /// address is on the stack or still in x30.
    /// Leaves anything unusual about a frame to [`Self::step`].
    #[inline]
    pub(super) fn ordinary_steps(
        &mut self,
        rules: &mut impl Lookup,
        text: &Text<'_>,
        trace: &mut Trace<'_>,
    ) -> Result<(), End> {
        match self.arch() {
            Arch::X86_64 => self.ordinary_steps_on::<false>(rules, text, trace),
            Arch::Aarch64 => self.ordinary_steps_on::<true>(rules, text, trace),
        }
    }

    /// Kept apart from its callers, so that its few variables get the machine's registers.
    #[inline(never)]
    fn ordinary_steps_on<const AARCH64: bool>(
        &mut self,
        rules: &mut impl Lookup,
        text: &Text<'_>,
        trace: &mut Trace<'_>,
    ) -> Result<(), End> {
        let (arch, address_mask) = match AARCH64 {
            true => (Arch::Aarch64, !self.registers.pac_mask),
            false => (Arch::X86_64, u64::MAX),
        };
        let table = &text.table;
        let origin = text.bias.wrapping_add(table.origin());
        // The return addresses in `lowest..lowest + reach` are in both the mapping and the table.
        // One at the very end of the mapping may be the uretprobe trampoline, so it is left out.
        let lowest = text.start.max(origin).saturating_add(1);
        let reach = text
            .end
            .min(origin.saturating_add(table.span()))
            .saturating_sub(lowest);
        let return_address_to_key = table.key(0).wrapping_sub(origin).wrapping_sub(1);

        let mut key = self.lookup_address().wrapping_add(1);
        if key.wrapping_sub(lowest) >= reach {
            return Ok(());
        }
        key = key.wrapping_add(return_address_to_key);
        let (mut pc, mut sp) = (self.pc, self.sp);
        // Where FP was last saved, or 0 while it is as `self.fp` says.
        let mut fp_at = 0;
        let addresses = trace.addresses.get_mut(trace.len..).unwrap_or_default();
        let sources = trace.sources.get_mut(trace.len..).unwrap_or_default();
        let room = addresses.len().min(sources.len());
        let mut count = 0;
        let memory = &mut *self.memory;
        let innermost = self.position == Position::Innermost;
        let mut result = Ok(());
        while count < room {
            let rule = rules.line(table, arch, key);
            if let (Some(address), Some(source)) =
                (addresses.get_mut(count), sources.get_mut(count))
            {
                (*address, *source) = (pc, rule.source);
            }
            let base = match (rule.kind, fp_at, &self.fp) {
                (FROM_SP, ..) => sp,
                (FROM_FP, 0, &Slot::Value(fp)) => fp,
                (FROM_FP, fp_at @ 1.., _) | (FROM_FP, _, &Slot::At(fp_at)) => {
                    match memory.read(fp_at) {
                        Ok(fp) => fp,
                        Err(_) => break,
                    }
                }
                (LEAF, ..) if AARCH64 && count == 0 && rule.cfa_offset >= 0 => {
                    let Some(ra) = self
                        .registers
                        .live_link_register()
                        .filter(|&ra| innermost && ra != pc)
                    else {
                        break;
                    };
                    (count, pc, sp) = (1, ra & address_mask, offset(sp, rule.cfa_offset.into()));
                    if pc.wrapping_sub(lowest) >= reach {
                        break;
                    }
                    key = pc.wrapping_add(return_address_to_key);
                    continue;
                }
                (OUTERMOST, ..) => {
                    (count, result) = (count.wrapping_add(1), Err(End::Complete));
                    break;
                }
                _ => break,
            };
            let cfa = offset(base, rule.cfa_offset.into());
            if cfa <= sp {
                break;
            }
            count = count.wrapping_add(1);
            sp = cfa;
            if rule.fp_offset != 0 {
                fp_at = offset(cfa, rule.fp_offset.into());
            }
            let ra_offset = if AARCH64 {
                rule.ra_offset
            } else {
                Line::X86_64_RA
            };
            match memory.read(offset(cfa, ra_offset.into())) {
                Ok(ra) => pc = ra & address_mask,
                Err(end) => {
                    result = Err(end);
                    break;
                }
            }
            if pc.wrapping_sub(lowest) >= reach {
                break;
            }
            key = pc.wrapping_add(return_address_to_key);
        }
        if count != 0 {
            trace.len = trace.len.wrapping_add(count);
            (self.pc, self.sp, self.position) = (pc, sp, Position::Called);
        }
        if fp_at != 0 {
            self.fp = Slot::At(fp_at);
        }
        result
    }
}
