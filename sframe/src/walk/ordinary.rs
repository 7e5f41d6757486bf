// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The loop for the usual kinds of frame. It fills the cache of rules, if there is one, and then makes way for a sprint.

use super::super::arch::Arch;
use super::super::stack::End;
use super::cache::{Line, Lookup, FROM_FP, FROM_SP, LEAF, OUTERMOST};
use super::frame::{offset, Position, Slot, Stop, Walker};
use super::{Memory, Reach, Text, Trace};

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
    ) -> Result<(), Stop> {
        match self.arch() {
            Arch::X86_64 => self.steps_on::<false, _>(rules, text, trace),
            Arch::Aarch64 => self.steps_on::<true, _>(rules, text, trace),
        }
    }

    /// Kept apart from its callers, so that its few variables get the machine's registers.
    #[inline(never)]
    fn steps_on<const AARCH64: bool, L: Lookup>(
        &mut self,
        rules: &mut L,
        text: &Text<'_>,
        trace: &mut Trace<'_>,
    ) -> Result<(), Stop> {
        let (arch, address_mask) = match AARCH64 {
            true => (Arch::Aarch64, !self.registers.pac_mask),
            false => (Arch::X86_64, u64::MAX),
        };
        let table = &text.table;
        let reach = Reach::of(text, self.sources);
        let mut key = self.lookup_address().wrapping_add(1);
        if !reach.has(key) {
            return Ok(());
        }
        key = reach.key(key);
        let (mut pc, mut sp) = (self.pc, self.sp);
        // Where FP was last saved, or 0 while it is as `self.fp` says.
        let mut fp_at = match self.fp {
            Slot::At(address) => address,
            _ => 0,
        };
        let room = trace.addresses.len().min(trace.sources.len());
        let mut frame = trace.len;
        let memory = &mut *self.memory;
        let (addresses, sources) = (&mut *trace.addresses, &mut *trace.sources);
        let mut result = Ok(());
        while frame < room {
            let rule = *rules.line(table, arch, key);
            if let (Some(address), Some(source)) =
                (addresses.get_mut(frame), sources.get_mut(frame))
            {
                (*address, *source) = (pc, rule.source);
            }
            if let Some(place) = trace.stack_pointers.get_mut(frame) {
                *place = sp;
            }
            let base = match (rule.kind, fp_at, &self.fp) {
                (FROM_SP, ..) => sp,
                (FROM_FP, 0, &Slot::Value(fp)) => fp,
                (FROM_FP, 1.., _) => match memory.read(fp_at) {
                    Ok(fp) => fp,
                    Err(_) => break,
                },
                (LEAF, ..) if AARCH64 && frame == 0 && rule.cfa_offset >= 0 => {
                    let Some(ra) = self.registers.live_link_register().filter(|&ra| ra != pc)
                    else {
                        break;
                    };
                    (frame, pc, sp) = (1, ra & address_mask, offset(sp, rule.cfa_offset.into()));
                    if !reach.has(pc) {
                        break;
                    }
                    key = reach.key(pc);
                    continue;
                }
                (OUTERMOST, ..) => {
                    (frame, result) = (frame.wrapping_add(1), Err(End::Complete.into()));
                    break;
                }
                _ => break,
            };
            let cfa = offset(base, rule.cfa_offset.into());
            if cfa <= sp {
                break;
            }
            let ra_at = match AARCH64 {
                true => offset(cfa, rule.ra_offset.into()),
                false => offset(cfa, Line::X86_64_RA.into()),
            };
            frame = frame.wrapping_add(1);
            sp = cfa;
            if rule.fp_offset != 0 {
                fp_at = offset(cfa, rule.fp_offset.into());
            }
            match memory.read(ra_at) {
                Ok(ra) => pc = ra & address_mask,
                Err(end) => {
                    result = Err(end.into());
                    break;
                }
            }
            if !reach.has(pc) {
                break;
            }
            key = reach.key(pc);
            if L::REMEMBERS && rules.cached(key).is_some() && memory.peeker(sp).is_some() {
                result = Err(Stop::Cached);
                break;
            }
        }
        if frame != trace.len {
            trace.len = frame;
            (self.pc, self.sp, self.position) = (pc, sp, Position::Called);
        }
        if fp_at != 0 {
            self.fp = Slot::At(fp_at);
        }
        result
    }
}
