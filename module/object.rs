// SPDX-License-Identifier: GPL-2.0-only

//! What is known of one version of one executable file: its layout and its write-once tables.

use crate::{
    gate::Gate,
    image::Image,
    memory::Kvmalloc,
    sframe::{
        elf::{Interrupted, Layout},
        stack::Sources,
        table::{Stats, Table},
        Error,
    },
    stretch::Stretch,
    sys::{
        cpu::{self, SECOND},
        file::FileKey,
        mm::Mapping,
        task::User,
    },
    tables::{Built, Slot, Tables},
    ARCH,
};
use kernel::{
    alloc::{flags::GFP_KERNEL, AllocError},
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// After so many changes in a short time, a file is not read again for its ctime alone, which a
/// stranger may be moving. For that long, a rewrite goes unseen if it keeps the size and the mtime.
const RESTLESS: u32 = 4;
const CTIME_TRUST: u64 = 10 * SECOND;

/// A choice of sources that holds this much gets no further pieces. No whole table is as large.
const MAX_BYTES: u64 = 64 << 20;

/// Any number of tasks may hold smaller files. The table of libc is less than half of this.
const LARGE_BYTES: u64 = 256 << 10;

/// Turns a file's own fault into `None`, which is remembered. A shortage or an I/O error is not, or
/// one process could spoil the file for all.
fn lasting<T>(result: Result<T, Error>) -> Result<Option<T>, Interrupted> {
    match result {
        Err(error) if error.is_transient() => Err(Interrupted),
        result => Ok(result.ok()),
    }
}

/// Takes the outcome of a build. Out of line, so that no copy of it is below the build's frames.
///
/// Context: task, may sleep.
#[inline(never)]
fn keep(
    tables: &Tables,
    slot: &Slot,
    built: &mut Result<Table<Kvmalloc>, Error>,
) -> Result<Built, Interrupted> {
    let table = lasting(core::mem::replace(built, Err(Error::Interrupted)))?;
    Ok(tables.keep(slot, table))
}

/// Reads the headers, and gives `None` if it is no ELF file of ours. The caller has the
/// image's turn. Context: task, may sleep.
pub(crate) fn read_layout(image: &mut Image) -> Result<Option<Layout>, Interrupted> {
    let reading = image.begin_reading()?;
    let layout = Layout::read(image);
    image.end_reading(reading)?;
    Ok(lasting(layout)?.filter(|layout| layout.arch() == ARCH))
}

/// Returns what is added to a file's addresses in a mapping of it. Context: any.
pub(crate) fn load_bias(layout: &Layout, mapping: &Mapping) -> Option<u64> {
    let range = mapping.range();
    let length = range.end.saturating_sub(range.start);
    layout.load_bias(range.start, length, mapping.offset())
}

/// How often a file has changed lately.
#[derive(Clone, Copy)]
pub(crate) struct Churn {
    pub(crate) changes: u32,
    pub(crate) since: u64,
}

/// A file in the cache.
pub(crate) struct Object {
    pub(crate) key: FileKey,
    /// What brought it into the cache, as in `abi::Object::registered`.
    pub(crate) origin: u32,
    /// Whom it counts against.
    pub(crate) user: User,
    /// Until when a new ctime alone does not make it stale.
    trusted_until: u64,
    pub(crate) churn: Churn,
    pub(crate) layout: Option<Layout>,
    /// One for each choice of `.sframe` and `.eh_frame`.
    tables: [Tables; 4],
    /// Lets one task build at a time. It has its own `Arc`, so that waiters need not hold this one.
    pub(crate) building: Arc<Gate>,
    /// It was used since the cache last looked for something to drop.
    used: Atomic<u32>,
}

impl Object {
    /// Context: task, may sleep.
    pub(crate) fn new(
        image: &Image,
        origin: u32,
        churn: Churn,
        layout: Option<Layout>,
    ) -> Result<Arc<Self>, AllocError> {
        let building = Arc::new(Gate::new(1, 1), GFP_KERNEL)?;
        let tables = |sources| Tables::new(layout.as_ref(), sources);
        let object = Self {
            key: *image.key(),
            origin,
            // Root owns any number of files that are no programs, and anybody can map those.
            user: layout.as_ref().map_or_else(User::current, |_| image.user()),
            trusted_until: match churn.changes {
                ..RESTLESS => 0,
                _ => cpu::now().saturating_add(CTIME_TRUST),
            },
            churn,
            tables: [
                tables(Sources::FP),
                tables(Sources::SFRAME),
                tables(Sources::EH_FRAME),
                tables(Sources::ALL),
            ],
            layout,
            building,
            used: Atomic::new(1),
        };
        Arc::new(object, GFP_KERNEL)
    }

    /// Tells whether it stands for the file that has `key` now. Context: any.
    #[inline]
    pub(crate) fn matches(&self, key: &FileKey) -> bool {
        self.key.looks_unwritten(key) && (self.key == *key || cpu::now() < self.trusted_until)
    }

    /// Context: any.
    fn tables(&self, sources: Sources) -> &Tables {
        let [neither, sframe, eh_frame, both] = &self.tables;
        let wants = |source| sources.contains(source);
        match (wants(Sources::SFRAME), wants(Sources::EH_FRAME)) {
            (false, false) => neither,
            (true, false) => sframe,
            (false, true) => eh_frame,
            (true, true) => both,
        }
    }

    /// Tells whether a table for `sources` was built or refused: one that covers the link-time
    /// `address`, or with `None` the whole file's. Context: any.
    pub(crate) fn is_ready(&self, sources: Sources, address: Option<u64>) -> bool {
        let tables = self.tables(sources);
        self.layout.is_none()
            || match address {
                Some(address) => tables.find(address, 0).is_some(),
                None => tables.whole.as_ref().is_some(),
            }
    }

    /// Tells whether it is large enough to be compiled in pieces. Context: any.
    pub(crate) fn is_divided(&self, sources: Sources) -> bool {
        self.tables(sources).pieces.is_some()
    }

    /// Turns an address in a mapping into a link-time one, if the file has code there.
    ///
    /// Context: any.
    pub(crate) fn link_address(&self, mapping: &Mapping, address: u64) -> Option<u64> {
        Some(address.wrapping_sub(load_bias(self.layout.as_ref()?, mapping)?))
    }

    /// Describes a mapping of the file around an address, unless the table for that is still to be
    /// built. Context: any.
    #[inline]
    pub(crate) fn stretch(
        &self,
        mapping: &Mapping,
        address: u64,
        sources: Sources,
    ) -> Option<Stretch<'_>> {
        // Look first, so that the CPUs can go on sharing the cache line.
        if self.used.load(Relaxed) == 0 {
            self.used.store(1, Relaxed);
        }
        let mut stretch = Stretch::bare(mapping);
        if let Some(bias) = (self.layout.as_ref()).and_then(|layout| load_bias(layout, mapping)) {
            let (table, range) = self.tables(sources).find(address, bias)?;
            stretch.narrow(range);
            stretch.table = table.map(|table| (table, bias));
        }
        Some(stretch)
    }

    /// Returns the piece that covers the link-time `address`, if there are pieces, and the slot for
    /// that or for the whole. Context: task, may sleep.
    #[inline(never)]
    fn slot(&self, sources: Sources, address: Option<u64>) -> Option<(Option<usize>, &Slot)> {
        let tables = self.tables(sources);
        let Some((pieces, address)) = tables.pieces.zip(address) else {
            return Some((None, &tables.whole));
        };
        let piece = pieces.find(address);
        Some((Some(piece), tables.piece(piece)?))
    }

    /// Builds a table for `sources`, unless it exists: one that covers the link-time `address`, or
    /// with `None` the whole file's. The caller has the image's turn.
    ///
    /// Context: task, may sleep.
    pub(crate) fn build(
        &self,
        image: &mut Image,
        sources: Sources,
        address: Option<u64>,
    ) -> Result<Built, Interrupted> {
        let tables = self.tables(sources);
        let Some(layout) = self.layout.as_ref().filter(|_| !tables.has_whole()) else {
            return Ok(Built::Nothing);
        };
        let (piece, slot) = self.slot(sources, address).ok_or(Interrupted)?;
        if slot.as_ref().is_some() {
            return Ok(Built::Nothing);
        }
        // A table is large, and each move of one would take kernel stack that the build needs.
        let reading = image.begin_reading()?;
        let mut built = match piece {
            None => Table::build(image, layout, sources | Sources::FP),
            Some(_) if tables.bytes() > MAX_BYTES => Err(Error::TooManyRows),
            Some(piece) => Table::build_piece(image, layout, sources | Sources::FP, piece),
        };
        image.end_reading(reading)?;
        keep(tables, slot, &mut built)
    }

    /// Returns the figures for each choice of sources that has tables, the widest last.
    ///
    /// Context: task.
    pub(crate) fn stats(&self) -> impl Iterator<Item = Stats> + '_ {
        (self.tables.iter()).filter_map(|tables| tables.stats().reduce(Stats::plus))
    }

    /// Returns the memory that the file holds. Context: any.
    pub(crate) fn bytes(&self) -> u64 {
        let own = size_of::<(Self, Gate)>() as u64;
        (self.tables.iter().map(Tables::bytes)).fold(own, u64::saturating_add)
    }

    /// Tells whether it holds much memory, or may come to. Context: any.
    pub(crate) fn is_large(&self, sources: Sources) -> bool {
        self.bytes() > LARGE_BYTES || self.is_divided(sources)
    }

    /// Tells whether it was used since the last call. Context: any.
    pub(crate) fn take_used(&self) -> bool {
        self.used.xchg(0, Relaxed) != 0
    }
}
