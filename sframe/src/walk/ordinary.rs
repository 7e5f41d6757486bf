// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The loop that nearly all frames go through.

use super::super::arch::Arch;
use super::super::stack::End;
use super::super::table::Kind;
use super::cache::{Line, Lookup};
use super::frame::{offset, Position, Slot, Stop, Walker};
use super::last_stack::{Recall, Step};
use super::sprint::{self, Caller, Reach};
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
        last_stack: &mut impl Recall,
        text: &Text<'_>,
        trace: &mut Trace<'_>,
    ) -> Result<(), Stop> {
        match (self.arch(), last_stack.is_listening()) {
            (Arch::X86_64, true) => self.steps_on::<false, _>(rules, last_stack, text, trace),
            (Arch::X86_64, false) => self.steps_on::<false, _>(rules, &mut (), text, trace),
            (Arch::Aarch64, true) => self.steps_on::<true, _>(rules, last_stack, text, trace),
            (Arch::Aarch64, false) => self.steps_on::<true, _>(rules, &mut (), text, trace),
        }
    }

    /// Kept apart from its callers, so that its few variables get the machine's registers.
    #[inline(never)]
    fn steps_on<const AARCH64: bool, L: Lookup>(
        &mut self,
        rules: &mut L,
        last_stack: &mut impl Recall,
        text: &Text<'_>,
        trace: &mut Trace<'_>,
    ) -> Result<(), Stop> {
        let (arch, address_mask) = match AARCH64 {
            true => (Arch::Aarch64, !self.registers.pac_mask),
            false => (Arch::X86_64, u64::MAX),
        };
        let table = &text.table;
        let origin = text.bias.wrapping_add(table.origin());
        // These return addresses are in both the mapping and the table.
        // One at the very end of the mapping may be the uretprobe trampoline, so it is left out.
        let lowest = text.start.max(origin).saturating_add(1);
        let end = text.end.min(origin.saturating_add(table.span()));
        let reach = Reach {
            lowest,
            length: end.saturating_sub(lowest),
            to_key: table.key(0).wrapping_sub(origin).wrapping_sub(1),
            mask: address_mask,
        };

        let mut key = self.lookup_address().wrapping_add(1);
        if !reach.has(key) {
            return Ok(());
        }
        key = key.wrapping_add(reach.to_key);
        let (mut pc, mut sp) = (self.pc, self.sp);
        // Where FP was last saved, or 0 while it is as `self.fp` says.
        let mut fp_at = match self.fp {
            Slot::At(address) => address,
            _ => 0,
        };
        let mut room = trace.addresses.len().min(trace.sources.len());
        let mut frame = trace.len;
        if frame < trace.stack_pointers.len() {
            room = room.min(frame.saturating_add(last_stack.steps_kept()));
        }
        last_stack.enter(frame);
        if self.position != Position::Called {
            last_stack.exclude(frame);
        }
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
            let step = |ra_at, fp| Step {
                sp,
                fp_at,
                ra_at,
                fp,
                uses_fp: rule.kind == FROM_FP,
            };
            let base = match (rule.kind, fp_at, &self.fp) {
                (FROM_SP, ..) => sp,
                (FROM_FP, 0, &Slot::Value(fp)) => {
                    last_stack.exclude(frame);
                    fp
                }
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
                    key = pc.wrapping_add(reach.to_key);
                    continue;
                }
                (OUTERMOST, ..) => {
                    last_stack.note(frame, step(0, 0));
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
            last_stack.note(frame, step(ra_at, base));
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
            if last_stack.meets(pc, sp, fp_at) {
                result = Err(Stop::Familiar);
                break;
            }
            if !reach.has(pc) {
                break;
            }
            if let Some(((peek, addresses), sources)) = (L::REMEMBERS && last_stack.is_deaf())
                .then(|| memory.peeker())
                .flatten()
                .zip(addresses.get_mut(frame..))
                .zip(sources.get_mut(frame..))
            {
                let mut caller = Caller { pc, sp, fp_at };
                let count =
                    sprint::run::<AARCH64>(&mut caller, (rules, &reach), peek, addresses, sources);
                (frame, Caller { pc, sp, fp_at }) = (frame.wrapping_add(count), caller);
            }
            key = pc.wrapping_add(reach.to_key);
        }
        if frame != trace.len {
            if trace.len < trace.stack_pointers.len() {
                last_stack.give_stack_pointers(self.sp, frame, trace);
            }
            trace.len = frame;
            (self.pc, self.sp, self.position) = (pc, sp, Position::Called);
        }
        if fp_at != 0 {
            self.fp = Slot::At(fp_at);
        }
        last_stack.leave(frame);
        if matches!(result, Err(Stop::End(End::Complete))) {
            last_stack.complete(trace);
        }
        result
    }
}
