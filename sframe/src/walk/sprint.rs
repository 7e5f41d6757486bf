// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The shortest way: through frames whose rules are cached and whose words can be read at once.
//!
//! It needs no table, only the [`Reach`] of each file, and so most stacks never leave it. It explains
//! no failure. It stops before any frame that it cannot take, which is then left to the other loops.

use super::super::arch::Arch;
use super::super::code::aarch64::{moves_sp, pops_record};
use super::super::code::Instructions;
use super::super::stack::Sources;
use super::cache::{Line, Lookup, FROM_FP, FROM_SP, LEAF, OUTERMOST};
use super::frame::{offset, Position, Slot, Walker};
use super::last_stack::{Recall, Step};
use super::{CodeMap, Memory, Text, Trace};

/// From below this, no number of frames leads round the end of the addresses.
const HIGHEST_SP: u64 = u64::MAX / 2;

/// The addresses that one table has the rules for in one mapping, and where a
/// [`WalkCache`](super::WalkCache) keeps those rules.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    /// They count as return addresses, which are one more than the address whose rule applies.
    lowest: u64,
    length: u64,
    /// The key of the lowest.
    first_key: u64,
}

impl Reach {
    /// Returns that of `text` for a walk with these sources.
    #[inline(always)]
    pub(super) fn of(text: &Text<'_>, sources: Sources) -> Self {
        let table = &text.table;
        let origin = text.bias.wrapping_add(table.origin());
        // A return address at the very end of the mapping may be the uretprobe trampoline.
        let lowest = text.start.max(origin).saturating_add(1);
        let end = text.end.min(origin.saturating_add(table.span()));
        Self {
            lowest,
            length: match table.is_within(sources) {
                true => end.saturating_sub(lowest),
                false => 0,
            },
            first_key: table.key(lowest.wrapping_sub(origin).wrapping_sub(1)),
        }
    }

    /// Tells whether it has the rule for the instruction at `address`.
    #[inline(always)]
    fn contains(&self, address: u64) -> bool {
        self.has(address.wrapping_add(1))
    }

    #[inline(always)]
    pub(super) fn has(&self, return_address: u64) -> bool {
        return_address.wrapping_sub(self.lowest) < self.length
    }

    #[inline(always)]
    pub(super) fn key(&self, return_address: u64) -> u64 {
        (return_address.wrapping_sub(self.lowest)).wrapping_add(self.first_key)
    }
}

/// The frame that a sprint has come to.
struct Runner {
    pc: u64,
    /// The key of its rule.
    key: u64,
    sp: u64,
    /// Where its FP is saved, or 0 if that is in no memory.
    fp_at: u64,
    /// Its FP in that case, or 0 if that is not known.
    fp: u64,
    /// The bits of a word that are a return address.
    mask: u64,
}

/// Why [`run`] has returned.
#[derive(PartialEq, Eq)]
enum Halt {
    OutOfReach,
    /// The frame looks like one of the last stack.
    Familiar,
    Complete,
    Stuck,
}

impl<M: Memory> Walker<'_, M> {
    /// Takes as many frames as it can, and tells whether the last was the outermost.
    ///
    /// Out of line, so that its frame is not below the reading of code.
    #[inline(never)]
    pub(super) fn sprint(
        &mut self,
        (rules, last_stack): (&impl Lookup, &mut impl Recall),
        code: &mut impl CodeMap,
        trace: &mut Trace<'_>,
    ) -> bool {
        let is_innermost = self.position == Position::Innermost;
        let is_usual = match is_innermost {
            true => !self.doubts_first_row,
            false => self.position == Position::Called,
        };
        if !is_usual || !self.can_take_ordinary_steps() || self.sp > HIGHEST_SP {
            return false;
        }
        let is_aarch64 = self.arch() == Arch::Aarch64;
        let (fp_at, fp) = match self.fp {
            Slot::At(address) => (address, 0),
            Slot::Value(fp) => (0, fp),
            Slot::Unknown => (0, 0),
        };
        let mut runner = Runner {
            pc: self.pc,
            key: 0,
            sp: self.sp,
            fp_at,
            fp,
            mask: !self.registers.pac_mask,
        };
        let (first, mut address) = (trace.len, self.lookup_address());
        last_stack.enter(first);
        if is_innermost {
            last_stack.exclude(first);
        }
        let mut halt = Halt::OutOfReach;
        // The uretprobe trampoline starts its page.
        while halt == Halt::OutOfReach && address & 0xfff != 0xfff {
            let reach = code.reach(address, self.sources);
            let Some(reach) = reach.filter(|reach| reach.contains(address)) else {
                break;
            };
            runner.key = reach.key(address.wrapping_add(1));
            let mut has_leapt = false;
            if is_aarch64 && trace.len == 0 {
                let leaf = rules.cached(runner.key).filter(|rule| rule.kind == LEAF);
                if !self.row_is_surely_current(leaf.is_some()) {
                    break;
                }
                has_leapt =
                    (leaf.and_then(|rule| self.leave_leaf(&mut runner, rule, trace))).is_some();
                if has_leapt {
                    runner.key = reach.key(runner.pc);
                }
            }
            if !has_leapt || reach.has(runner.pc) {
                let Some(peek) = self.memory.peeker(runner.sp) else {
                    break;
                };
                let way = (rules, &reach, peek);
                halt = match is_aarch64 {
                    true => run_on::<true>(&mut runner, way, last_stack, trace),
                    false => run_on::<false>(&mut runner, way, last_stack, trace),
                };
            }
            last_stack.leave(trace.len);
            if halt == Halt::Familiar {
                if last_stack.resume(self.memory, runner.mask, trace) {
                    return true;
                }
                halt = Halt::OutOfReach;
            }
            address = runner.pc.wrapping_sub(1);
        }
        if halt == Halt::Complete {
            last_stack.complete(trace);
            return true;
        }
        if trace.len != first {
            (self.pc, self.sp, self.position) = (runner.pc, runner.sp, Position::Called);
            if runner.fp_at != 0 {
                self.fp = Slot::At(runner.fp_at);
            }
        }
        false
    }

    /// Tells that [`Self::row_is_stale`] would find no change of the base. The answer is not cached: each
    /// process can change its own copy of the code.
    #[inline]
    fn row_is_surely_current(&mut self, is_leaf: bool) -> bool {
        // Looking past the start of the mapping can only find more.
        let mut code = Instructions {
            memory: self.memory,
            mapping: 0..self.pc,
        };
        let changes_base = |_, it| (moves_sp(it) || pops_record(it)).then_some(());
        code.find_before(self.pc, is_leaf, changes_base) == Ok(None)
    }

    /// Takes the innermost aarch64 frame, if its return address is still in x30.
    #[inline]
    fn leave_leaf(&self, runner: &mut Runner, rule: &Line, trace: &mut Trace<'_>) -> Option<()> {
        (rule.cfa_offset >= 0).then_some(())?;
        let ra = (self.registers.live_link_register()).filter(|&ra| ra != runner.pc)?;
        *trace.push_at(runner.pc, runner.sp).ok()? = rule.source;
        (runner.pc, runner.sp) = (ra & runner.mask, offset(runner.sp, rule.cfa_offset.into()));
        Some(())
    }
}

/// Chooses the shortest form of [`run`].
#[inline(always)]
fn run_on<const AARCH64: bool>(
    runner: &mut Runner,
    way: (&impl Lookup, &Reach, impl FnMut(u64) -> u64),
    last_stack: &mut impl Recall,
    trace: &mut Trace<'_>,
) -> Halt {
    match (
        last_stack.is_listening(),
        trace.len < trace.stack_pointers.len(),
    ) {
        (true, _) => run::<AARCH64, true>(runner, way, last_stack, trace),
        (false, true) => run::<AARCH64, true>(runner, way, &mut (), trace),
        (false, false) => run::<AARCH64, false>(runner, way, &mut (), trace),
    }
}

/// Moves on from a frame that is within reach. Kept apart from its callers, so that its few variables
/// get the machine's registers.
#[inline(never)]
fn run<const AARCH64: bool, const WITH_SP: bool>(
    runner: &mut Runner,
    (rules, reach, mut peek): (&impl Lookup, &Reach, impl FnMut(u64) -> u64),
    last_stack: &mut impl Recall,
    trace: &mut Trace<'_>,
) -> Halt {
    let (mut key, mut sp, mut fp_at) = (runner.key, runner.sp, runner.fp_at);
    let (addresses, sources) = (&mut *trace.addresses, &mut *trace.sources);
    let (room, mut frame) = (addresses.len().min(sources.len()), trace.len);
    let (mut pc, mut halt) = (runner.pc, Halt::Stuck);
    while frame < room {
        let Some(rule) = rules.cached(key) else {
            break;
        };
        if let (Some(address), Some(source)) = (addresses.get_mut(frame), sources.get_mut(frame)) {
            (*address, *source) = (pc, rule.source);
        }
        if let Some(place) = (trace.stack_pointers.get_mut(frame)).filter(|_| WITH_SP) {
            *place = sp;
        }
        // A line that counts from SP leads upwards.
        let (mut cfa, mut fp) = (offset(sp, rule.cfa_offset.into()), 0);
        let step = |ra_at, fp| Step {
            sp,
            fp_at,
            ra_at,
            fp,
        };
        if rule.kind != FROM_SP {
            seldom();
            fp = match (rule.kind, fp_at) {
                (FROM_FP, 0) => {
                    last_stack.exclude(frame);
                    runner.fp
                }
                (FROM_FP, _) => peek(fp_at),
                _ => 0,
            };
            cfa = offset(fp, rule.cfa_offset.into());
            if fp == 0 || cfa <= sp || cfa > HIGHEST_SP {
                if rule.kind == OUTERMOST {
                    last_stack.note(frame, step(0, 0));
                    (frame, halt) = (frame.wrapping_add(1), Halt::Complete);
                }
                break;
            }
        }
        let (ra_at, mask) = match AARCH64 {
            true => (offset(cfa, rule.ra_offset.into()), runner.mask),
            false => (offset(cfa, Line::X86_64_RA.into()), u64::MAX),
        };
        last_stack.note(frame, step(ra_at, fp));
        let ra = peek(ra_at) & mask;
        let next_fp_at = match rule.fp_offset {
            0 => fp_at,
            by => offset(cfa, by.into()),
        };
        if !reach.has(ra) {
            seldom();
            if ra != 0 {
                (pc, sp, fp_at, frame) = (ra, cfa, next_fp_at, frame.wrapping_add(1));
                halt = match last_stack.meets(pc, sp, fp_at) {
                    true => Halt::Familiar,
                    false => Halt::OutOfReach,
                };
            }
            break;
        }
        (pc, sp, fp_at, frame) = (ra, cfa, next_fp_at, frame.wrapping_add(1));
        if last_stack.meets(pc, sp, fp_at) {
            halt = Halt::Familiar;
            break;
        }
        key = reach.key(ra);
    }
    (runner.pc, runner.sp, runner.fp_at, trace.len) = (pc, sp, fp_at, frame);
    halt
}

/// Keeps a branch out of the loop's straight path.
#[cold]
#[inline]
fn seldom() {}
