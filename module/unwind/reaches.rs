// SPDX-License-Identifier: GPL-2.0-only

//! What one CPU's walks have lately found of each process's code.
//!
//! The way from an address to its table leads through a VMA, a file and the cache. While the process's map
//! stays as it was, only the last two can have changed, and checking those takes a fifth of the way.
//!
//! Context of all: any.

use crate::{
    sframe::{stack::Sources, walk::Reach},
    sys::{
        hash,
        stable_map::{Sighting, StableMap},
    },
    tables::{
        cache::{Cache, Ticket},
        file::CachedFile,
        range::CodeRange,
    },
};
use kernel::sync::{rcu, Arc};
use zerocopy_derive::FromZeros;

const INDEX_BITS: u32 = 10;
/// A process may have so many lines, from the one that its number chooses on.
const WINDOW: usize = 8;

#[derive(FromZeros)]
#[repr(C, align(64))]
struct Line {
    file: Sighting,
    reach: Reach,
    entry: Ticket,
    sources: u32,
}

#[derive(FromZeros)]
pub(super) struct Reaches {
    lines: [Line; (1 << INDEX_BITS) + WINDOW],
    /// Says which line goes when none is free.
    turn: usize,
}

/// The lines of the current process, for one walk.
pub(super) struct Window<'a> {
    map: StableMap<'a>,
    lines: &'a mut [Line; WINDOW],
    turn: &'a mut usize,
    /// A bit for each line that this walk has checked or made.
    checked: u8,
}

impl Reaches {
    /// There is none while the map is being changed.
    #[inline]
    pub(super) fn window<'a>(&'a mut self, rcu: &'a rcu::Guard) -> Option<Window<'a>> {
        let map = StableMap::current(rcu)?;
        let first = hash(map.serial(), u64::BITS - INDEX_BITS);
        Some(Window {
            lines: self.lines.get_mut(first..)?.first_chunk_mut()?,
            map,
            turn: &mut self.turn,
            checked: 0,
        })
    }
}

impl Window<'_> {
    pub(super) fn map(&self) -> &StableMap<'_> {
        &self.map
    }

    #[inline(always)]
    fn position(&self, address: u64, sources: Sources) -> Option<usize> {
        self.lines.iter().position(|line| {
            line.reach.contains(address)
                && self.map.has(&line.file)
                && line.sources == sources.bits()
        })
    }

    /// Returns the reach for an address, if a walk through the cache would give the same.
    #[inline]
    pub(super) fn find(&mut self, address: u64, sources: Sources, cache: &Cache) -> Option<Reach> {
        let index = self.position(address, sources)?;
        let line = self.lines.get_mut(index)?;
        let bit = 1_u8.wrapping_shl(index as u32);
        if self.checked & bit == 0 {
            let key = self.map.key(&line.file)?;
            if !cache.honours(line.entry, &key, self.map.rcu()) {
                line.file = Sighting::NONE;
                return None;
            }
            self.checked |= bit;
        }
        Some(line.reach)
    }

    /// Notes what the cache has given for an address in this walk, if possible in place of a line that is of
    /// no use any more.
    #[inline(never)]
    pub(super) fn keep(
        &mut self,
        address: u64,
        (entry, code): (&Arc<CachedFile>, CodeRange<'_>),
        (cache, sources): (&Cache, Sources),
    ) -> Option<()> {
        let reach = code
            .reach(sources)
            .filter(|reach| reach.contains(address))?;
        let line = Line {
            file: self.map.sight(address)?,
            reach,
            entry: cache.ticket(entry, self.map.rcu())?,
            sources: sources.bits(),
        };
        // An older line for this address may be that of a piece, whose file has a whole table by now.
        let free = (self.position(address, sources))
            .or_else(|| (self.lines.iter()).position(|line| self.map.outdates(&line.file)));
        *self.turn = self.turn.wrapping_add(1);
        let index = free.unwrap_or(*self.turn) % WINDOW;
        *self.lines.get_mut(index)? = line;
        self.checked |= 1_u8.wrapping_shl(index as u32);
        Some(())
    }
}
