// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The shortest loop: callers whose rules are cached and whose words can be read at once.
//!
//! It notes nothing for the next walk, and explains no failure. It stops before any frame that it
//! cannot take, which is then left to the ordinary loop.

use super::super::table::Kind;
use super::cache::{Line, Lookup};
use super::frame::offset;

/// The return addresses that one table has the rules for.
pub(super) struct Reach {
    pub(super) lowest: u64,
    pub(super) length: u64,
    /// What turns one into its key.
    pub(super) to_key: u64,
    /// The bits of a word that are the address.
    pub(super) mask: u64,
}

impl Reach {
    #[inline(always)]
    pub(super) fn has(&self, address: u64) -> bool {
        address.wrapping_sub(self.lowest) < self.length
    }
}

/// A frame that has made a call.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) pc: u64,
    pub(super) sp: u64,
    /// Where its FP is saved, or 0 if that is in no memory.
    pub(super) fp_at: u64,
}

/// Moves on from `caller`, which is within reach, and returns the number of frames that it has stored.
#[inline(never)]
pub(super) fn run<const AARCH64: bool>(
    caller: &mut Caller,
    (rules, reach): (&impl Lookup, &Reach),
    mut peek: impl FnMut(u64) -> u64,
    addresses: &mut [u64],
    sources: &mut [u8],
) -> usize {
    let Caller {
        mut pc,
        mut sp,
        mut fp_at,
    } = *caller;
    let (room, mut count) = (addresses.len().min(sources.len()), 0);
    while count < room {
        let Some(rule) = rules.cached(pc.wrapping_add(reach.to_key)) else {
            break;
        };
        let base = match rule.kind {
            kind if kind == Kind::FromSp as u8 => sp,
            kind if kind == Kind::FromFp as u8 && fp_at != 0 => match peek(fp_at) {
                0 => break,
                fp => fp,
            },
            _ => break,
        };
        let cfa = offset(base, rule.cfa_offset.into());
        if cfa <= sp {
            break;
        }
        let ra = match AARCH64 {
            true => peek(offset(cfa, rule.ra_offset.into())) & reach.mask,
            false => peek(offset(cfa, Line::X86_64_RA.into())),
        };
        // The step out of reach may be one that has failed, so it is not taken here.
        if !reach.has(ra) {
            break;
        }
        if let (Some(address), Some(source)) = (addresses.get_mut(count), sources.get_mut(count)) {
            (*address, *source) = (pc, rule.source);
        }
        if rule.fp_offset != 0 {
            fp_at = offset(cfa, rule.fp_offset.into());
        }
        (pc, sp, count) = (ra, cfa, count.wrapping_add(1));
    }
    *caller = Caller { pc, sp, fp_at };
    count
}
