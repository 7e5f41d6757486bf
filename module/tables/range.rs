// SPDX-License-Identifier: GPL-2.0-only

//! A range of executable addresses, and the table that describes it. Context of all: any.

use crate::{
    kvmalloc::Kvmalloc,
    sframe::{
        table::{Table, View},
        walk::{Code, Text},
    },
    sys::mm::{Kind, Mapping},
};

/// No page is smaller.
const BLOCK_BITS: u32 = 12;

/// What the library's [`Text`] says, in a third of the bytes: a walk copies it several times.
#[derive(Clone, Copy)]
pub(crate) struct CodeRange<'a> {
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// Those of the whole mapping, whose length is cut to 16 TiB.
    mapping_start: u64,
    mapping_blocks: u32,
    /// The table, and what is added to its addresses.
    pub(crate) table: Option<(&'a Table<Kvmalloc>, u64)>,
    vdso: bool,
}

impl<'a> CodeRange<'a> {
    /// Returns all of a mapping, without a table.
    pub(crate) fn bare(mapping: &Mapping) -> Self {
        Self {
            vdso: mapping.kind() == Kind::Vdso,
            ..Self::of_file(mapping.range())
        }
    }

    /// The same for a mapping of a file.
    #[inline]
    pub(crate) fn of_file(core::ops::Range { start, end }: core::ops::Range<u64>) -> Self {
        let blocks = end.saturating_sub(start) >> BLOCK_BITS;
        Self {
            start,
            end,
            mapping_start: start,
            mapping_blocks: blocks.try_into().unwrap_or(u32::MAX),
            table: None,
            vdso: false,
        }
    }

    /// Leaves only what is in `range`.
    #[inline]
    pub(crate) fn narrow(&mut self, range: core::ops::Range<u64>) {
        (self.start, self.end) = (self.start.max(range.start), self.end.min(range.end));
    }

    #[inline(always)]
    pub(crate) fn code(self) -> Code<'a> {
        let length = u64::from(self.mapping_blocks) << BLOCK_BITS;
        let text = |table, bias| {
            Code::Text(Text {
                start: self.start,
                end: self.end,
                mapping: (self.mapping_start, self.mapping_start.wrapping_add(length)),
                bias,
                table,
                vdso: self.vdso,
            })
        };
        match self.table {
            Some((table, bias)) => text(table.view(), bias),
            None => text(View::EMPTY, 0),
        }
    }
}
