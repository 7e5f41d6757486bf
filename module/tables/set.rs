// SPDX-License-Identifier: GPL-2.0-only

//! The write-once tables of one file, for one choice of sources.
//!
//! A large file is compiled in pieces, as walks come to them, unless its whole table is asked for.

use crate::{
    kvmalloc::Kvmalloc,
    sframe::{
        elf::Layout,
        stack::Sources,
        table::{Pieces, Stats, Table},
    },
    sys::{
        atomic::{Atomic, Relaxed},
        memory::{footprint, Payer},
        set_once::SetOnce,
    },
};
use core::ops::Range;
use kernel::prelude::*;

/// The place of one table. `None` inside is a refusal: the file or piece is over a limit.
pub(crate) type Slot = SetOnce<Option<Table<Kvmalloc>>>;

/// What a build added.
pub(crate) enum Built {
    /// Another build was first, or the file is no ELF file of ours.
    Nothing,
    Refusal,
    Table(Stats),
}

pub(crate) struct TableSet {
    pub(crate) whole: Slot,
    /// How the file is divided, if it is.
    pub(crate) pieces: Option<Pieces>,
    /// One for each piece, once the first is wanted.
    slots: SetOnce<KVVec<Slot>>,
    /// The memory of the slots and of the tables.
    bytes: Atomic<u64>,
}

impl TableSet {
    /// Context: any.
    pub(crate) fn new(layout: Option<&Layout>, sources: Sources) -> Self {
        let pieces = layout.map(|layout| Pieces::new(layout, sources));
        Self {
            whole: Slot::new(),
            pieces: pieces.filter(|pieces| pieces.count() > 1),
            slots: SetOnce::new(),
            bytes: Atomic::new(0),
        }
    }

    /// Returns the table, if any, for an address of a mapping with this load bias, and the
    /// addresses that it serves. Returns `None` if that is still to be built. Pieces serve even if
    /// the whole was refused. Context: any.
    #[inline]
    pub(crate) fn find(
        &self,
        address: u64,
        bias: u64,
    ) -> Option<(Option<&Table<Kvmalloc>>, Range<u64>)> {
        let whole = self.whole.as_ref();
        if let Some(whole) = whole.filter(|whole| whole.is_some() || self.pieces.is_none()) {
            return Some((whole.as_ref(), 0..u64::MAX));
        }
        let (pieces, slots) = (self.pieces?, self.slots.as_ref()?);
        let piece = pieces.find(address.wrapping_sub(bias));
        let table = slots.get(piece)?.as_ref()?;
        Some((table.as_ref(), pieces.clip(piece, bias, 0..u64::MAX)))
    }

    /// Context: any.
    pub(crate) fn has_whole(&self) -> bool {
        matches!(self.whole.as_ref(), Some(Some(_)))
    }

    /// Context: any.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Returns the slot of a piece. Context: task, may sleep.
    #[inline(never)]
    pub(crate) fn piece(&self, piece: usize) -> Option<&Slot> {
        if self.slots.as_ref().is_none() {
            let (count, flags) = (self.pieces?.count(), Payer::Module.flags());
            let mut slots = KVVec::with_capacity(count, flags).ok()?;
            for _ in 0..count {
                slots.push(Slot::new(), flags).ok()?;
            }
            let size = footprint(&slots);
            if self.slots.populate(slots) {
                self.bytes.add(size as u64, Relaxed);
            }
        }
        // This fails for a moment, while another task is in `populate`.
        self.slots.as_ref()?.get(piece)
    }

    /// Puts a table or a refusal into one of its slots. If that is taken, it frees the table.
    ///
    /// Context: task, may sleep.
    #[inline]
    pub(crate) fn keep(&self, slot: &Slot, table: Option<Table<Kvmalloc>>) -> Built {
        let stats = table.as_ref().map(Table::stats);
        if !slot.populate(table) {
            return Built::Nothing;
        }
        stats.map_or(Built::Refusal, |stats| {
            self.bytes.add(stats.bytes as u64, Relaxed);
            Built::Table(stats)
        })
    }

    /// Returns the figures of the whole table, or else of each piece that exists. Context: any.
    pub(crate) fn stats(&self) -> impl Iterator<Item = Stats> + '_ {
        let slots = match (self.has_whole(), self.slots.as_ref()) {
            (false, Some(slots)) => slots.as_slice(),
            _ => core::slice::from_ref(&self.whole),
        };
        let tables = slots.iter().filter_map(SetOnce::as_ref);
        tables.flatten().map(Table::stats)
    }
}
