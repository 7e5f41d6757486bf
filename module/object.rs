// SPDX-License-Identifier: GPL-2.0-only

//! What is known of one version of one executable file: its layout and its write-once tables.

use crate::{
    gate::{Gate, PATIENCE},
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
    ARCH,
};
use kernel::sync::{
    atomic::{Atomic, Relaxed},
    SetOnce,
};

/// After so many changes in a short time, a file is not read again for its ctime alone, which a
/// stranger may be moving. For that long, a rewrite goes unseen if it keeps the size and the mtime.
const RESTLESS: u32 = 4;
const CTIME_TRUST: u64 = 10 * SECOND;

/// Turns a file's own fault into `None`, which is remembered. A shortage or an I/O error is not, or
/// one process could spoil the file for all.
fn lasting<T>(result: Result<T, Error>) -> Result<Option<T>, Interrupted> {
    match result {
        Err(error) if error.is_transient() => Err(Interrupted),
        result => Ok(result.ok()),
    }
}

/// Reads the headers, and gives `None` if it is no ELF file of ours. Context: task, may sleep.
pub(crate) fn read_layout(image: &mut Image) -> Result<Option<Layout>, Interrupted> {
    let _turn = image.turn(true)?;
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
    /// One for each choice of `.sframe` and `.eh_frame`. `None` inside is a refusal.
    tables: [SetOnce<Option<Table<Kvmalloc>>>; 4],
    building: Gate,
    /// It was used since the cache last looked for something to drop.
    used: Atomic<u32>,
}

impl Object {
    /// Context: task.
    pub(crate) fn new(image: &Image, origin: u32, churn: Churn, layout: Option<Layout>) -> Self {
        Self {
            key: *image.key(),
            origin,
            // Root owns any number of files that are no programs, and anybody can map those.
            user: layout.as_ref().map_or_else(User::current, |_| image.user()),
            trusted_until: match churn.changes {
                ..RESTLESS => 0,
                _ => cpu::now().saturating_add(CTIME_TRUST),
            },
            churn,
            layout,
            tables: Default::default(),
            building: Gate::new(1, 1),
            used: Atomic::new(1),
        }
    }

    /// Tells whether it stands for the file that has `key` now. Context: any.
    #[inline]
    pub(crate) fn matches(&self, key: &FileKey) -> bool {
        self.key.looks_unwritten(key) && (self.key == *key || cpu::now() < self.trusted_until)
    }

    /// Context: any.
    fn slot(&self, sources: Sources) -> &SetOnce<Option<Table<Kvmalloc>>> {
        let [neither, sframe, eh_frame, both] = &self.tables;
        let wants = |source| sources.contains(source);
        match (wants(Sources::SFRAME), wants(Sources::EH_FRAME)) {
            (false, false) => neither,
            (true, false) => sframe,
            (false, true) => eh_frame,
            (true, true) => both,
        }
    }

    /// Tells whether a walk with these sources has nothing to wait for. Context: any.
    pub(crate) fn is_ready(&self, sources: Sources) -> bool {
        self.layout.is_none() || self.slot(sources).as_ref().is_some()
    }

    /// Describes a mapping of the file, unless its table is still to be built. Context: any.
    #[inline]
    pub(crate) fn stretch(&self, mapping: &Mapping, sources: Sources) -> Option<Stretch<'_>> {
        // Look first, so that the CPUs can go on sharing the cache line.
        if self.used.load(Relaxed) == 0 {
            self.used.store(1, Relaxed);
        }
        let mut stretch = Stretch::bare(mapping);
        if let Some(layout) = &self.layout {
            let table = self.slot(sources).as_ref()?;
            stretch.table = table.as_ref().zip(load_bias(layout, mapping));
        }
        Some(stretch)
    }

    /// Makes sure of the table for `sources`. If this call built it, gives its figures, or `None`
    /// inside for a refusal. Context: task, may sleep.
    pub(crate) fn build(
        &self,
        image: &mut Image,
        sources: Sources,
    ) -> Result<Option<Option<Stats>>, Interrupted> {
        let Some(layout) = &self.layout else {
            return Ok(None);
        };
        if self.is_ready(sources) {
            return Ok(None);
        }
        image.check_reach()?;
        // All threads of a process tend to miss at once, and one build will do. But the builder
        // may be starved or stuck, which must not hold up the others.
        let _builder = self.building.enter(PATIENCE);
        if self.is_ready(sources) {
            return Ok(None);
        }
        let _turn = image.turn(false)?;
        // A table is large, and each move of one would take kernel stack that the build needs.
        let reading = image.begin_reading()?;
        let mut built = Table::build(image, layout, sources | Sources::FP);
        image.end_reading(reading)?;
        self.keep(&mut built, sources)
    }

    /// Takes the outcome of a build, and answers as [`Self::build`] does. Context: task.
    #[inline(never)]
    fn keep(
        &self,
        built: &mut Result<Table<Kvmalloc>, Error>,
        sources: Sources,
    ) -> Result<Option<Option<Stats>>, Interrupted> {
        let table = lasting(core::mem::replace(built, Err(Error::Interrupted)))?;
        let stats = table.as_ref().map(Table::stats);
        Ok(self.slot(sources).populate(table).then_some(stats))
    }

    /// Returns the figures of the tables that exist, the widest choice last. Context: any.
    pub(crate) fn stats(&self) -> impl Iterator<Item = Stats> + '_ {
        let tables = self.tables.iter().filter_map(SetOnce::as_ref);
        tables.flatten().map(Table::stats)
    }

    /// Returns the memory that the file holds. Context: any.
    pub(crate) fn bytes(&self) -> u64 {
        let tables = self.stats().map(|stats| stats.bytes as u64);
        tables.fold(size_of::<Self>() as u64, u64::saturating_add)
    }

    /// Tells whether it was used since the last call. Context: any.
    pub(crate) fn take_used(&self) -> bool {
        self.used.xchg(0, Relaxed) != 0
    }
}
