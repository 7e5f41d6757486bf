// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Tables for parts of a large file, so that the cost follows the code that is sampled.

use super::super::bytes::Reader;
use super::super::eh_frame::{Function, Index};
use super::super::elf::{EhFrame, Extent, File, Layout};
use super::super::stack::Sources;
use super::super::storage::{Allocator, Buffer};
use super::super::{limits, Error};
use super::compile::{Compiler, PEEK_WORK};
use super::spans::Span;
use super::Table;
use core::ops::Range;

/// The base-2 logarithm of the size of a piece. It has one or two thousand rows.
const PIECE_SHIFT: u32 = 17;

/// How a file's text is divided among tables.
#[derive(Clone, Copy, Debug)]
pub struct Pieces {
    start: u64,
    count: usize,
}

impl Pieces {
    /// Divides a file that is large and has an index of `.eh_frame`, unless `sources` would unwind
    /// it by SFrame. Any other file is one piece.
    pub fn new(layout: &Layout, sources: Sources) -> Self {
        let start = layout.text_start();
        let count = (layout.text_end().saturating_sub(start) >> PIECE_SHIFT).wrapping_add(1);
        let divide = sources.contains(Sources::EH_FRAME)
            && !(sources.contains(Sources::SFRAME) && layout.sframe().is_some())
            && layout.has_large_index()
            && count <= limits::PIECES;
        Self {
            start,
            count: if divide { count as usize } else { 1 },
        }
    }

    /// The number of pieces, which is at least one.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The number of the piece for a link-time address. Every address has one.
    #[inline]
    pub fn find(&self, address: u64) -> usize {
        ((address.saturating_sub(self.start) >> PIECE_SHIFT) as usize)
            .min(self.count.wrapping_sub(1))
    }

    /// Narrows a mapping with this load bias to the part that the table of `piece` is for.
    #[inline]
    pub fn clip(&self, piece: usize, bias: u64, mapping: Range<u64>) -> Range<u64> {
        let range = self.range(piece);
        let start = if piece == 0 {
            0
        } else {
            range.start.wrapping_add(bias)
        };
        let end = if range.end == u64::MAX {
            u64::MAX
        } else {
            range.end.wrapping_add(bias)
        };
        mapping.start.max(start)..mapping.end.min(end)
    }

    fn range(&self, piece: usize) -> Range<u64> {
        let boundary = |piece: usize| match piece {
            0 => 0,
            _ if piece >= self.count => u64::MAX,
            _ => self.start.saturating_add((piece as u64) << PIECE_SHIFT),
        };
        boundary(piece)..boundary(piece.saturating_add(1))
    }
}

impl<A: Allocator> Table<A> {
    /// Builds a table that equals that of [`Self::build`] at the addresses of one of the [`Pieces`].
    #[inline]
    pub fn build_piece(
        file: &mut impl File,
        layout: &Layout,
        sources: Sources,
        piece: usize,
    ) -> Result<Self, Error> {
        let pieces = Pieces::new(layout, sources);
        match pieces.count() {
            1 => Self::build(file, layout, sources),
            _ => Self::build_range(file, layout, pieces.range(piece)),
        }
    }

    /// Out of line, so that its frame and that of a whole build are never on one stack.
    #[inline(never)]
    fn build_range(
        file: &mut impl File,
        layout: &Layout,
        range: Range<u64>,
    ) -> Result<Self, Error> {
        let mut compiler = Compiler::<A, _>::new(file, layout)?;
        compiler.limit_to_piece(range);
        let result = match layout.eh_frame(compiler.file) {
            Ok(Some(EhFrame {
                section,
                index: Some(index),
            })) => compiler.eh_frame_piece(section, index),
            Ok(_) => Err(Error::BadIndex),
            Err(error) => Err(error),
        };
        let spans = compiler.tolerate(result)?.unwrap_or_default();
        compiler.finish(spans)
    }
}

/// Buffers for one FDE and its CIE.
struct Entries<A: Allocator> {
    section: Extent,
    fde: A::Buffer<u8>,
    cie: A::Buffer<u8>,
    cie_address: Option<u64>,
}

impl<A: Allocator, F: File> Compiler<'_, A, F> {
    /// Reads the CIE or FDE at `address` into `buffer`.
    fn read_entry(
        &mut self,
        section: Extent,
        address: u64,
        buffer: &mut A::Buffer<u8>,
    ) -> Result<(), Error> {
        /// Most entries are shorter, and so take one read.
        const GUESS: usize = 128;
        self.charge(PEEK_WORK)?;
        let extent = section.starting_at(address).ok_or(Error::TruncatedEntry)?;
        buffer.try_resize(GUESS, 0)?;
        let read = extent.peek(self.file, buffer)?;
        let length = Reader::new(read).u32().ok_or(Error::TruncatedEntry)?;
        let (size, read) = ((length as usize).wrapping_add(4), read.len());
        if size as u64 > extent.size {
            return Err(Error::TruncatedEntry);
        }
        self.charge(size)?;
        buffer.try_resize(size, 0)?;
        if size > read {
            extent.peek(self.file, buffer)?;
        }
        Ok(())
    }

    fn read_function<'e>(
        &mut self,
        entries: &'e mut Entries<A>,
        address: u64,
    ) -> Result<Function<'e>, Error> {
        self.read_entry(entries.section, address, &mut entries.fde)?;
        let pointer = Reader::at(&entries.fde, 4)
            .u32()
            .ok_or(Error::TruncatedEntry)?;
        let cie_address = address.wrapping_add(4).wrapping_sub(pointer.into());
        if entries.cie_address.take() != Some(cie_address) {
            self.read_entry(entries.section, cie_address, &mut entries.cie)?;
        }
        entries.cie_address = Some(cie_address);
        Function::from_parts(self.layout.arch(), &entries.cie, &entries.fde, address)
    }

    /// Compiles the functions that start in the piece, and the one that reaches into it.
    fn eh_frame_piece(
        &mut self,
        section: Extent,
        index_extent: Extent,
    ) -> Result<A::Buffer<Span>, Error> {
        let mut header = [0; Index::MAX_HEADER_SIZE];
        let index = Index::parse(
            index_extent.peek(self.file, &mut header)?,
            index_extent.address,
        )?;
        let entry_at = |number| {
            index_extent
                .starting_at(index.entry_address(number))
                .ok_or(Error::BadIndex)
        };
        // As for the whole table, a count that overruns the index stands for what is there.
        let present = entry_at(0)?.size as usize / Index::ENTRY_SIZE;
        let count = index.count().min(present as u64);
        let mut starting_before = |address| {
            let (mut low, mut high) = (0, count);
            while low < high {
                let middle = low.wrapping_add(high.wrapping_sub(low) >> 1);
                match index
                    .parse_entry(entry_at(middle)?.peek(self.file, &mut [0; Index::ENTRY_SIZE])?)
                {
                    Some((start, _)) if start < address => low = middle.wrapping_add(1),
                    _ => high = middle,
                }
            }
            Ok::<_, Error>(low)
        };
        // One more at each end: empty functions may come between, and a patch may reach back.
        let first = starting_before(self.range.start)?.saturating_sub(2);
        let end = starting_before(self.range.end)?.saturating_add(1);
        let size = end
            .saturating_sub(first)
            .saturating_mul(Index::ENTRY_SIZE as u64);
        self.charge(size as usize)?;
        let table = entry_at(first)?.first(size).load::<A>(self.file)?;

        let mut entries = Entries::<A> {
            section,
            fde: Default::default(),
            cie: Default::default(),
            cie_address: None,
        };
        let mut places = A::Buffer::default();
        let mut table = Reader::new(&table);
        while let Some((_, address)) = table
            .take(Index::ENTRY_SIZE)
            .and_then(|entry| index.parse_entry(entry))
        {
            let offset = address.wrapping_sub(section.address) as u32;
            let function = self.read_function(&mut entries, address);
            let result = function.and_then(|function| {
                self.place(&mut places, function.start, function.size, offset)
            });
            self.tolerate_function(result)?;
        }
        self.each_function(&mut places, |this, place, spans| {
            let function = this.read_function(
                &mut entries,
                section.address.wrapping_add(place.descriptor.into()),
            )?;
            this.eh_frame_function(&function, place, spans)
        })
    }
}
