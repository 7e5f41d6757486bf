// SPDX-License-Identifier: GPL-2.0-only

//! What one CPU's walks have lately found of each process's code.
//!
//! The way from an address to its table leads through a VMA, a file and the cache. While the process's map
//! stays as it was, only the last two can have changed, and only those are checked.
//!
//! Context of all: any.

use crate::{
    sframe::stack::Sources,
    sys::{
        hash,
        mm::{Kind, Mapping, Place},
        stable_map::{MappedInode, StableMap},
    },
    tables::{
        cache::{Cache, EntryHandle},
        file::CachedFile,
        range::CodeRange,
    },
};
use kernel::sync::rcu;
use zerocopy_derive::FromZeros;

const INDEX_BITS: u32 = 10;
/// A process may have so many lines, from the one that its number chooses on.
const WINDOW: usize = 8;

/// One mapping of a file.
#[derive(FromZeros)]
#[repr(C, align(64))]
struct Line {
    file: MappedInode,
    start: u64,
    end: u64,
    bias: u64,
    entry: EntryHandle,
}

#[derive(FromZeros)]
pub(super) struct MappingCache {
    lines: [Line; (1 << INDEX_BITS) + WINDOW],
    /// Says which line goes when none is free.
    turn: usize,
}

/// The lines of the current process, for one walk.
pub(super) struct Window<'a> {
    map: StableMap<'a>,
    cache: &'a Cache,
    lines: &'a mut [Line; WINDOW],
    turn: &'a mut usize,
    /// A bit for each line that this walk has checked or made.
    checked: u8,
}

impl MappingCache {
    /// There is none while the map is being changed.
    #[inline]
    pub(super) fn window<'a>(
        &'a mut self,
        cache: &'a Cache,
        rcu: &'a rcu::Guard,
    ) -> Option<Window<'a>> {
        let map = StableMap::current(rcu)?;
        let first = hash(map.serial(), u64::BITS - INDEX_BITS);
        Some(Window {
            lines: self.lines.get_mut(first..)?.first_chunk_mut()?,
            map,
            cache,
            turn: &mut self.turn,
            checked: 0,
        })
    }
}

impl<'a> Window<'a> {
    pub(super) fn map(&self) -> &StableMap<'_> {
        &self.map
    }

    /// Describes the code at an address, if its line holds and its table is built.
    #[inline(always)]
    pub(super) fn find(&mut self, address: u64, sources: Sources) -> Option<CodeRange<'a>> {
        // The owner comes first, so that the time taken does not depend on another process's addresses.
        let is_it =
            |line: &Line| self.map.has(&line.file) && (line.start..line.end).contains(&address);
        let index = self.lines.iter().position(is_it)?;
        let (line, bit) = (self.lines.get_mut(index)?, 1_u8.wrapping_shl(index as u32));
        let entry = self.cache.redeem(line.entry, self.map.rcu());
        let entry = match entry {
            Some(entry) if self.checked & bit != 0 || entry.serves(&self.map.key(&line.file)?) => {
                entry
            }
            _ => {
                line.file = MappedInode::NONE;
                return None;
            }
        };
        self.checked |= bit;
        entry.narrow_range(
            CodeRange::of_file(line.start..line.end),
            address,
            line.bias,
            sources,
        )
    }

    /// Notes what this walk has found of a mapping, if possible in place of a line that is of no use any more.
    #[inline(never)]
    pub(super) fn keep(&mut self, mapping: &Mapping, entry: &CachedFile, bias: u64) -> Option<()> {
        // `prctl` changes the place of moved text with no change of the map.
        let is_plain =
            mapping.kind() == Kind::FileText && matches!(mapping.place(), Place::Offset(_));
        let entry = is_plain.then(|| self.cache.handle(entry, self.map.rcu()))??;
        let core::ops::Range { start, end } = mapping.range();
        let line = Line {
            file: self.map.inode_at(start)?,
            start,
            end,
            bias,
            entry,
        };
        let is_free = |old: &Line| {
            self.map.outdates(&old.file) || (self.map.has(&old.file) && old.start == start)
        };
        *self.turn = self.turn.wrapping_add(1);
        let index = self.lines.iter().position(is_free).unwrap_or(*self.turn) % WINDOW;
        *self.lines.get_mut(index)? = line;
        self.checked |= 1_u8.wrapping_shl(index as u32);
        Some(())
    }
}
