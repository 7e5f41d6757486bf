// SPDX-License-Identifier: GPL-2.0-only

//! Laying out the records of `abi` in a ring's room, so that a walk writes its frames in place.
//!
//! Context of all: any. Sizes count words. Nothing fails in a room of the size that [`words`] gives.

use crate::{
    sframe::abi::{self, RecordHeader, SampleHead, SampleId, StackHead},
    unwind::frames::{Frames, Room, Walked, OTHER_WORDS},
};
use core::cell::Cell;
use zerocopy::IntoBytes;

const WORD: usize = size_of::<u64>();
const SAMPLE_HEAD: usize = size_of::<SampleHead>() / WORD;
const STACK_HEAD: usize = size_of::<StackHead>() / WORD;
const SAMPLE_ID: usize = size_of::<SampleId>() / WORD;
/// The most frames of the kernel's, which is perf's default too.
pub(crate) const KERNEL_DEPTH: usize = 127;
/// The most that the fields of the module's own take in one sample.
const OWN_FIELD: usize = 4;
/// The most that a probe's fields take. Such a sample has no kernel frames.
pub(crate) const VALUE_WORDS: usize =
    abi::MAX_FETCHES * (1 + abi::Fetch::MAX_STRING.div_ceil(WORD)) + OWN_FIELD;
const _: () = assert!(VALUE_WORDS > KERNEL_DEPTH + OWN_FIELD);
/// The bytes of notes before the first frame's: their size, and the end reason.
const NOTES_HEAD: usize = 5;

/// Returns the size of the notes for so many frames.
const fn notes(frames: usize) -> usize {
    frames.saturating_add(NOTES_HEAD).div_ceil(WORD)
}

/// The most words beside the frames, their notes and a script: also two context markers and a cookie.
const FIXED: usize = SAMPLE_HEAD + VALUE_WORDS + 3;

/// Returns the words that a record needs while it is written.
///
/// A walk leaves a script's fields, the stack pointers and the sources at their end, in this order.
pub(crate) const fn words(room: Room) -> usize {
    let notes = notes(room.depth).saturating_mul(2);
    let script = room.fields.saturating_add(room.stack_pointers);
    (room.depth.saturating_add(notes)).saturating_add(script.saturating_add(FIXED))
}

const _: () = {
    let depth = abi::MAX_DEPTH as usize;
    assert!((FIXED + depth + notes(depth)) * WORD < abi::MAX_RECORD);
    assert!(FIXED + notes(7) < OTHER_WORDS);
};

/// Returns the [`abi::FieldHead`] of a field of so many words.
pub(crate) const fn field(tag: u32, words: u16) -> u64 {
    (tag as u64) << 32 | (words as u64) << 3
}

/// A record under construction.
pub(crate) struct Record<'a> {
    /// The room, less the next two.
    words: &'a mut [u64],
    stack_pointers: &'a mut [u64],
    sources: &'a mut [u8],
    /// Where a walk leaves a script's fields.
    script: usize,
    /// Where the call chain begins.
    chain: usize,
    length: usize,
}

impl<'a> Record<'a> {
    #[inline]
    fn new(words: &'a mut [u64], head: usize, room: Room) -> Option<Self> {
        let at = words.len().checked_sub(notes(room.depth))?;
        let (words, sources) = words.split_at_mut_checked(at)?;
        let at = words.len().checked_sub(room.stack_pointers)?;
        let (words, stack_pointers) = words.split_at_mut_checked(at)?;
        Some(Self {
            script: words.len().checked_sub(room.fields)?,
            words,
            stack_pointers,
            sources: sources.as_mut_bytes().get_mut(..room.depth)?,
            chain: head,
            length: head,
        })
    }

    /// Begins a sample.
    #[inline]
    pub(crate) fn sample(words: &'a mut [u64], room: Room) -> Option<Self> {
        Self::new(words, SAMPLE_HEAD, room)
    }

    /// Begins a deferred stack.
    #[inline]
    pub(crate) fn stack(words: &'a mut [u64], room: Room) -> Option<Self> {
        Self::new(words, STACK_HEAD, room)
    }

    /// Takes the next words.
    #[inline]
    fn take(&mut self, count: usize) -> Option<&mut [u64]> {
        let taken = self.words.get_mut(self.length..)?.get_mut(..count)?;
        self.length = self.length.wrapping_add(count);
        Some(taken)
    }

    #[inline]
    fn push(&mut self, word: u64) -> Option<()> {
        *self.take(1)?.first_mut()? = word;
        Some(())
    }

    /// Adds the kernel frames that `store` stores and counts.
    #[inline]
    pub(crate) fn kernel(&mut self, store: impl FnOnce(&mut [u64]) -> usize) -> Option<()> {
        self.push(abi::CONTEXT_KERNEL)?;
        let count = store(self.words.get_mut(self.length..)?.get_mut(..KERNEL_DEPTH)?);
        self.take(count.min(KERNEL_DEPTH)).map(drop)
    }

    /// Returns the place of the user frames. They count only once the record is ended with them.
    #[inline]
    pub(crate) fn frames(&mut self) -> Option<Frames<'_>> {
        let marker = usize::from(self.chain == SAMPLE_HEAD);
        let (words, fields) = self.words.split_at_mut_checked(self.script)?;
        let addresses = words.get_mut(self.length.wrapping_add(marker)..)?;
        Some(Frames {
            addresses: addresses.get_mut(..self.sources.len())?,
            sources: self.sources,
            stack_pointers: self.stack_pointers,
            fields,
        })
    }

    /// Returns the script's fields that a walk has left.
    #[inline]
    pub(crate) fn script(&self, walked: &Walked) -> &[u64] {
        let fields = self.words.get(self.script..).unwrap_or_default();
        fields.get(..walked.fields as usize).unwrap_or_default()
    }

    /// Moves those to the end of the record, which lies before them.
    #[inline(never)]
    fn add_script(&mut self, words: usize) -> Option<()> {
        let distance = self.script.checked_sub(self.length)?;
        let both = self.words.get_mut(self.length..)?;
        let both = Cell::from_mut(both).as_slice_of_cells();
        for (to, from) in both.iter().zip(both.get(distance..)?.get(..words)?) {
            to.set(from.get());
        }
        self.take(words).map(drop)
    }

    /// Ends the chain, whose length it returns, and adds the notes, the values and the script.
    #[inline]
    fn add_notes(&mut self, walked: Option<&Walked>, values: &[u64]) -> Option<u64> {
        let (frames, end, script) = walked.map_or((0, 0, 0), |it| {
            (it.frames, it.end as u8, it.fields as usize)
        });
        let entries = self.length.checked_sub(self.chain)?;
        let notes = self
            .words
            .get_mut(self.length..)?
            .get_mut(..notes(frames))?;
        self.length = self.length.wrapping_add(notes.len());
        let size = size_of_val(notes)
            .wrapping_add(size_of_val(values))
            .wrapping_add(script.wrapping_mul(WORD))
            .checked_sub(size_of::<u32>())?;
        *notes.last_mut()? = 0;
        *notes.first_mut()? = size as u64 | u64::from(end) << 32;
        let place = notes.as_mut_bytes().get_mut(NOTES_HEAD..)?;
        self.sources.get(..frames)?.write_to_prefix(place).ok()?;
        if !values.is_empty() {
            values
                .write_to(self.take(values.len())?.as_mut_bytes())
                .ok()?;
        }
        if script != 0 {
            self.add_script(script)?;
        }
        Some(entries as u64)
    }

    #[inline]
    fn header(&self, kind: u32, misc: u16) -> Option<RecordHeader> {
        let size = u16::try_from(self.length.checked_mul(WORD)?).ok()?;
        Some(RecordHeader { kind, misc, size })
    }

    /// Fills in `head`, but for its `misc`, and returns the size of the record.
    #[inline]
    fn end_sample(
        mut self,
        mut head: SampleHead,
        walked: Option<&Walked>,
        values: &[u64],
    ) -> Option<usize> {
        head.entries = self.add_notes(walked, values)?;
        head.header = self.header(abi::RECORD_SAMPLE, head.header.misc)?;
        head.write_to_prefix(self.words.as_mut_bytes()).ok()?;
        Some(self.length)
    }

    /// Ends a sample with the frames of a walk, and returns its size.
    #[inline]
    pub(crate) fn end_walked(
        mut self,
        head: SampleHead,
        walked: &Walked,
        values: &[u64],
    ) -> Option<usize> {
        if walked.frames > 0 {
            self.push(abi::CONTEXT_USER)?;
            self.take(walked.frames)?;
        }
        self.end_sample(head, Some(walked), values)
    }

    /// Ends a sample with a cookie, and returns its size.
    #[inline]
    pub(crate) fn end_deferred(
        mut self,
        head: SampleHead,
        cookie: u64,
        values: &[u64],
    ) -> Option<usize> {
        self.push(abi::CONTEXT_USER_DEFERRED)?;
        self.push(cookie)?;
        self.end_sample(head, None, values)
    }

    /// Ends a deferred stack, and returns its size.
    pub(crate) fn end_stack(mut self, cookie: u64, walked: &Walked, id: SampleId) -> Option<usize> {
        self.take(walked.frames)?;
        let entries = self.add_notes(Some(walked), &[])?;
        id.write_to(self.take(SAMPLE_ID)?.as_mut_bytes()).ok()?;
        let head = StackHead {
            header: self.header(abi::RECORD_STACK, abi::MISC_USER)?,
            cookie,
            entries,
        };
        head.write_to_prefix(self.words.as_mut_bytes()).ok()?;
        Some(self.length)
    }
}
