// SPDX-License-Identifier: GPL-2.0-only

//! The recipes by which one open device reads interpreters' frames, and the keys that its
//! recording has had described.
//!
//! A recipe belongs to a file. Nothing is kept for a process, so forks and containers need nothing.

use crate::{
    sframe::{
        abi::{self, Recipe},
        script,
    },
    sys::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        file::FileKey,
        memory::Payer,
        set_once::SetOnce,
        task,
    },
};
use kernel::prelude::*;

struct Attached {
    file: FileKey,
    recipe: Recipe,
}

/// What is allocated with the first recipe.
struct Tables {
    places: KVVec<SetOnce<KBox<Attached>>>,
    /// A key that is pushed out is described again.
    keys: KVVec<[Atomic<u64>; 2]>,
}

impl Tables {
    /// Context: task, may sleep.
    fn new() -> Result<Self> {
        Ok(Self {
            places: filled(abi::MAX_RECIPES, SetOnce::new)?,
            keys: filled(abi::KEY_SETS, || [0; 2].map(Atomic::new))?,
        })
    }

    /// Context: any.
    #[inline]
    fn set(&self, key: u64) -> Option<&[Atomic<u64>; 2]> {
        self.keys.get(abi::key_set(key))
    }
}

/// Context: task, may sleep.
fn filled<T>(length: usize, make: impl Fn() -> T) -> Result<KVVec<T>> {
    let mut all = KVVec::with_capacity(length, Payer::Caller.flags())?;
    for _ in 0..length {
        all.push(make(), GFP_KERNEL)?;
    }
    Ok(all)
}

pub(crate) struct Recipes {
    tables: SetOnce<Tables>,
    /// The places that have been given out, some of which may still be empty.
    count: Atomic<usize>,
}

impl Recipes {
    /// Context: any.
    pub(crate) fn new() -> Self {
        Self {
            tables: SetOnce::new(),
            count: Atomic::new(0),
        }
    }

    /// Any recipe is safe for the kernel. But it can copy any memory of any process that has its
    /// file, so it takes the right to trace them all. Context: task, may sleep.
    pub(crate) fn add(&self, recipe: &Recipe) -> Result {
        task::require_ptrace()?;
        let blob_flags = abi::Blob::OF_CODE | abi::Blob::OPTIONAL;
        if recipe.flags & !Recipe::RELATIVE != 0
            || recipe.blobs.iter().any(|it| it.flags & !blob_flags != 0)
        {
            return Err(EINVAL);
        }
        let attached = Attached {
            file: FileKey::of_descriptor(recipe.fd)?,
            recipe: Recipe { fd: 0, ..*recipe },
        };
        let attached = KBox::new(attached, Payer::Caller.flags())?;
        let latest = (self.scripts(Purpose::OneStack)).and_then(|it| it.for_file(&attached.file));
        if latest.is_some_and(|it| it.as_bytes() == attached.recipe.as_bytes()) {
            return Err(EEXIST);
        }
        if self.tables.as_ref().is_none() {
            self.tables.populate(Tables::new()?);
        }
        // Another thread may be in the middle of filling that.
        let tables = self.tables.as_ref().ok_or(EAGAIN)?;
        let place = tables.places.get(self.count.fetch_add(1, Relaxed));
        place.ok_or(EMFILE)?.populate(attached);
        Ok(())
    }

    /// Returns what a walk needs, if there is any recipe. Context: any.
    #[inline]
    pub(crate) fn scripts(&self, purpose: Purpose) -> Option<Scripts<'_>> {
        self.tables.as_ref().map(|_| Scripts {
            recipes: self,
            purpose,
        })
    }

    /// Notes the keys that some fields describe. Their record must have its time, and be sure to
    /// reach the reader, so that any record which relies on it has a later one. Context: any.
    #[inline(never)]
    pub(crate) fn note_described(&self, fields: &[u64]) {
        let Some(tables) = self.tables.as_ref() else {
            return;
        };
        for key in script::described(fields) {
            if let Some([newer, older]) = tables.set(key) {
                older.store(newer.load(Acquire), Release);
                newer.store(key, Release);
            }
        }
    }
}

/// Whom script frames are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// They must fit into a record, and its reader knows the keys of earlier ones.
    Recording,
    /// Every key is described.
    OneStack,
}

/// Recipes, of which there is at least one. Context of all: any.
#[derive(Clone, Copy)]
pub(crate) struct Scripts<'a> {
    recipes: &'a Recipes,
    pub(super) purpose: Purpose,
}

impl<'a> Scripts<'a> {
    /// Returns the latest recipe for a file. Deleting a file changes its ctime, so that does not count.
    pub(super) fn for_file(self, file: &FileKey) -> Option<&'a Recipe> {
        let places = &self.recipes.tables.as_ref()?.places;
        let given = places.iter().take(self.recipes.count.load(Relaxed));
        let mut all = given.rev().filter_map(SetOnce::as_ref);
        Some(&all.find(|it| it.file.looks_unwritten(file))?.recipe)
    }

    /// Returns what tells whether the reader has the description of a key.
    #[inline]
    pub(super) fn known_keys(self) -> impl Fn(u64) -> bool + 'a {
        let tables = self.recipes.tables.as_ref();
        let tables = tables.filter(|_| self.purpose == Purpose::Recording);
        move |key| {
            let set = tables.and_then(|tables| tables.set(key));
            set.is_some_and(|set| set.iter().any(|known| known.load(Acquire) == key))
        }
    }
}
