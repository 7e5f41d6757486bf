// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Remembers the rules of recent addresses. A profile meets the same return addresses again and
//! again, and a hit takes a fraction of the instructions of a lookup.

use super::super::arch::Arch;
use super::super::table::{Kind, View};
use super::last_stack::LastStack;
use zerocopy_derive::FromZeros;

const INDEX_BITS: u32 = 12;

// The kinds of a `Line` that the loops tell apart.
pub(super) const FROM_SP: u8 = Kind::FromSp as u8;
pub(super) const FROM_FP: u8 = Kind::FromFp as u8;
pub(super) const LEAF: u8 = Kind::Leaf as u8;
pub(super) const OUTERMOST: u8 = Kind::Outermost as u8;

/// A rule of the kinds that the walk's inner loop handles.
#[derive(Clone, Copy, Default, FromZeros)]
#[repr(C, align(16))]
pub(super) struct Line {
    /// The [`View::key`] of the address. No address has key 0.
    pub(super) key: u64,
    pub(super) cfa_offset: i16,
    pub(super) ra_offset: i16,
    pub(super) fp_offset: i16,
    /// A [`Kind`].
    pub(super) kind: u8,
    pub(super) source: u8,
}

impl Line {
    /// The one place for the return address that the inner loop supports on x86-64.
    pub(super) const X86_64_RA: i16 = -8;

    /// Looks up `key`. A rule that does not fit, or none, is remembered as [`Kind::General`].
    #[inline(always)]
    pub(super) fn look_up(table: &View<'_>, arch: Arch, key: u64) -> Self {
        let fitting = table
            .find(arch, key.wrapping_sub(table.key(0)))
            .and_then(|rule| {
                let usual = arch == Arch::Aarch64
                    || matches!(rule.ra_offset, Self::X86_64_RA)
                    || rule.kind == Kind::Outermost;
                let rises = rule.kind != Kind::FromSp || rule.cfa_offset > 0;
                Some(Self {
                    key,
                    cfa_offset: rule.cfa_offset.try_into().ok().filter(|_| usual && rises)?,
                    ra_offset: rule.ra_offset,
                    fp_offset: rule.fp_offset,
                    kind: rule.kind as u8,
                    source: rule.source as u8,
                })
            });
        fitting.unwrap_or(Self {
            key,
            kind: Kind::General as u8,
            ..Self::default()
        })
    }
}

/// Where the inner loop gets its rules.
pub(super) trait Lookup {
    /// Whether [`Self::cached`] ever finds anything.
    const REMEMBERS: bool = false;

    fn line(&mut self, table: &View<'_>, arch: Arch, key: u64) -> &Line;

    fn cached(&self, _key: u64) -> Option<&Line> {
        None
    }
}

/// A single line goes to the table each time.
impl Lookup for Line {
    #[inline(always)]
    fn line(&mut self, table: &View<'_>, arch: Arch, key: u64) -> &Line {
        *self = Self::look_up(table, arch, key);
        self
    }
}

/// What earlier walks found, in 192 KiB: rules, and the last complete stack. It starts as all zeros.
/// Keep it on the heap.
///
/// A rule belongs to one address of one table, tables never change, and the stack is checked
/// against memory and the map's version. So a cache can serve all processes and never has to be cleared.
#[derive(FromZeros)]
pub struct WalkCache {
    pub(super) rules: Rules,
    pub(super) last_stack: LastStack,
}

impl WalkCache {
    /// How many lookups had to go to a table.
    pub fn misses(&self) -> u64 {
        self.rules.misses
    }
}

#[derive(FromZeros)]
pub(super) struct Rules {
    /// Pairs of lines, the newer one first.
    sets: [[Line; 2]; 1 << INDEX_BITS],
    misses: u64,
}

#[cold]
#[inline(never)]
fn refill(set: &mut [Line; 2], misses: &mut u64, table: &View<'_>, arch: Arch, key: u64) {
    *misses = misses.wrapping_add(1);
    // If the older always went, three addresses of one stack would push each other out for ever.
    let [newer, older] = *set;
    let spares_older = older.key != 0 && *misses & 1 == 0;
    *set = [
        Line::look_up(table, arch, key),
        if spares_older { older } else { newer },
    ];
}

#[inline(always)]
fn index(key: u64) -> usize {
    ((key as u32).wrapping_mul(0x9e37_79b1) >> (u32::BITS - INDEX_BITS)) as usize
}

#[expect(
    clippy::indexing_slicing,
    reason = "an index has only `INDEX_BITS` bits"
)]
impl Lookup for Rules {
    const REMEMBERS: bool = true;

    #[inline(always)]
    fn cached(&self, key: u64) -> Option<&Line> {
        let [newer, older] = &self.sets[index(key)];
        match newer.key == key {
            true => Some(newer),
            false => Some(older).filter(|older| older.key == key),
        }
    }

    #[inline(always)]
    fn line(&mut self, table: &View<'_>, arch: Arch, key: u64) -> &Line {
        let set = &mut self.sets[index(key)];
        if set[0].key != key {
            if set[1].key == key {
                return &set[1];
            }
            refill(set, &mut self.misses, table, arch, key);
        }
        &set[0]
    }
}
