// SPDX-License-Identifier: GPL-2.0-only

//! The write-once tables of one file, for one choice of sources.
//!
//! A large file is compiled in pieces, as walks come to them, unless its whole table is asked for.

use crate::{
    memory::Kvmalloc,
    sframe::table::{Pieces, Stats, Table},
};
use core::ops::Range;
use kernel::{prelude::*, sync::SetOnce};

/// `None` inside is a refusal.
pub(crate) type Slot = SetOnce<Option<Table<Kvmalloc>>>;

#[derive(Default)]
pub(crate) struct Tables {
    pub(crate) whole: Slot,
    divided: SetOnce<(Pieces, KVVec<Slot>)>,
}

impl Tables {
    /// Returns the table, if any, for an address of a mapping with this load bias, and the
    /// addresses that it serves. Returns `None` if that is still to be built. The pieces of a file
    /// that `is_divided` serve even if the whole was refused. Context: any.
    #[inline]
    pub(crate) fn find(
        &self,
        address: u64,
        bias: u64,
        is_divided: impl FnOnce() -> bool,
    ) -> Option<(Option<&Table<Kvmalloc>>, Range<u64>)> {
        if let Some(whole) = self
            .whole
            .as_ref()
            .filter(|whole| whole.is_some() || !is_divided())
        {
            return Some((whole.as_ref(), 0..u64::MAX));
        }
        let (pieces, slots) = self.divided.as_ref()?;
        let piece = pieces.find(address.wrapping_sub(bias));
        let table = slots.get(piece)?.as_ref()?;
        Some((table.as_ref(), pieces.clip(piece, bias, 0..u64::MAX)))
    }

    /// Context: any.
    pub(crate) fn has_whole(&self) -> bool {
        matches!(self.whole.as_ref(), Some(Some(_)))
    }

    /// Returns the slot of a piece, and the bytes that were allocated for that.
    ///
    /// Context: task, may sleep.
    #[inline(never)]
    pub(crate) fn piece(&self, pieces: Pieces, piece: usize) -> Option<(&Slot, usize)> {
        let mut bytes = 0;
        if self.divided.as_ref().is_none() {
            let flags = GFP_KERNEL | __GFP_NOWARN;
            let mut slots = KVVec::with_capacity(pieces.count(), flags).ok()?;
            for _ in 0..pieces.count() {
                slots.push(Slot::new(), flags).ok()?;
            }
            let size = size_of_val(slots.as_slice());
            if self.divided.populate((pieces, slots)) {
                bytes = size;
            }
        }
        // This fails for a moment, while another task is in `populate`.
        Some((self.divided.as_ref()?.1.get(piece)?, bytes))
    }

    /// Returns the figures of the whole table, or else of each piece that exists. Context: any.
    pub(crate) fn stats(&self) -> impl Iterator<Item = Stats> + '_ {
        let slots = match (self.has_whole(), self.divided.as_ref()) {
            (false, Some((_, slots))) => slots.as_slice(),
            _ => core::slice::from_ref(&self.whole),
        };
        let tables = slots.iter().filter_map(SetOnce::as_ref);
        tables.flatten().map(Table::stats)
    }
}
