// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! How to read an interpreter's frames, and the fields that come of it.

use super::Stack;
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most recipes of one open device.
pub const MAX_RECIPES: usize = 256;
/// The most words of the target that one sample reads by a recipe.
pub const MAX_SCRIPT_READS: u32 = 1 << 15;
/// The most bytes of fields that [`GET_SCRIPT_STACK`](super::GET_SCRIPT_STACK) gives.
pub const MAX_SCRIPT_BYTES: usize = 1 << 19;

/// Returns the one of [`KEY_SETS`] that the key of a subject belongs to. A recording relies on a
/// description only until two more of its set have been given.
pub const fn key_set(key: u64) -> usize {
    (key >> 32) as usize % KEY_SETS
}

/// See [`key_set`].
pub const KEY_SETS: usize = 1 << 14;

plain! {
    /// Takes the word at a base plus `offset`, shifts it to the right, and keeps the bits of `mask`.
    /// With a mask of 0 it is *absent*: it reads nothing and gives 0.
    pub struct Load {
        /// What is added to the base.
        pub offset: i32,
        /// It counts modulo 64.
        pub shift: u32,
        /// The bits to keep.
        pub mask: u64,
    }

    /// Loads, each of which has the result of the one before as its base. It ends at the first that
    /// is absent, and at a null pointer. With none it gives its base.
    pub struct Path {
        /// The loads.
        pub loads: [Load; 3],
    }

    /// Bytes to copy from a subject, such as its name. The loads have the object as their base.
    pub struct Blob {
        /// From the subject to the object that holds the bytes. If that is null, there are none.
        pub object: Path,
        /// The number of units.
        pub length: Load,
        /// The bytes of a unit, or absent for 1.
        pub unit: Load,
        /// The bytes begin at the object plus `start`, plus this times `stride`.
        pub selector: Load,
        /// Goes into [`BlobHead::form`].
        pub form: Load,
        /// See `selector`.
        pub start: i32,
        /// See `selector`.
        pub stride: i32,
        /// The most bytes to copy, up to 65,535.
        pub limit: u32,
        /// The constants of [`Blob`].
        pub flags: u32,
    }

    /// How to read the frames of the interpreter in one file. It has no jumps.
    ///
    /// A *thread* is the interpreter's record of one. It has *groups* of *frames*, a group for each call
    /// of the interpreter's loop. A frame runs a *subject*, such as a function. Addresses are those of link time.
    pub struct Recipe {
        /// The file, open for reading.
        pub fd: i32,
        /// Copied into [`ScriptHead`], so that a reader knows what the numbers mean.
        pub dialect: u32,
        /// A random number, which keeps a target from choosing keys.
        pub salt: u64,
        /// The start and the end of the file's code.
        pub text: [u64; 2],
        /// The same for two parts of the interpreter's loop.
        pub loops: [[u64; 2]; 2],
        /// The address of a variable.
        pub root: u64,
        /// From `root` to the first thread.
        pub threads: Path,
        /// From a thread to the next one.
        pub next_thread: Load,
        /// Of a thread. The one that has frames is taken, and whose key is at most `key_distance`
        /// below the task's thread pointer. If this is absent, the first is.
        pub thread_key: Load,
        /// See `thread_key`.
        pub key_distance: u64,
        /// From a thread to its innermost group. If it is absent, the thread is its only group.
        pub first_group: Load,
        /// From a group to the next outer one. If it is present, groups lie on the machine's stack,
        /// and the last frame of each must lead to the first of the next.
        pub next_group: Load,
        /// From a group to its innermost frame.
        pub top: Load,
        /// From a frame to its caller.
        pub next: Load,
        /// Of a frame: a number below 64.
        pub kind: Load,
        /// A bit for each kind of frame that runs nothing, and lies on the machine's stack.
        pub markers: u64,
        /// A bit for each kind of frame that may be the last of its group.
        pub group_ends: u64,
        /// From a frame to its subject. A frame without one is left out.
        pub subject: Load,
        /// Of a subject: not 0 if it has code. If it is absent, all have.
        pub has_code: Load,
        /// From a frame whose subject has code to its position. Its first load is made of any frame.
        pub position: Path,
        /// From the subject to what that position counts from, with [`Recipe::RELATIVE`].
        pub origin: Path,
        /// Of a frame. If it is present, `origin` gives an array of words, and this picks one.
        pub index: Load,
        /// The offset of that array's first word.
        pub first_element: u64,
        /// Of a subject: what tells it from others that had its address. Where this gives 0, all of
        /// its description is read in each sample.
        pub check: Load,
        /// From a subject with code to the numbers in its description. One without loads gives 0.
        pub facts: [Path; 4],
        /// The bytes in its description.
        pub blobs: [Blob; 3],
        /// The constants of [`Recipe`].
        pub flags: u64,
    }

    /// A [`Stack`] with the fields that a sample would have.
    pub struct ScriptStack {
        /// As for [`GET_STACK`](super::GET_STACK).
        pub stack: Stack,
        /// In: the address of the room for the fields.
        pub fields: u64,
        /// In: its bytes, up to [`MAX_SCRIPT_BYTES`]. Out: those that were used.
        pub size: u64,
    }

    /// The start of a field with the tag [`SCRIPT`](super::FieldHead::SCRIPT). Entries follow, innermost first.
    pub struct ScriptHead {
        /// That of the recipe.
        pub dialect: u32,
        /// The number of the [`End`](super::super::stack::End) that says why there are no more entries.
        pub end: u16,
        /// That of the one which says why the frames from some point on have a key of 0, or else 0.
        pub unnamed: u16,
    }

    /// A script's frame, or a place on the machine's stack.
    pub struct ScriptEntry {
        /// That of the frame's subject, or 0 if the subject could not be described.
        pub key: u64,
        /// The low bits of the frame's position.
        pub position: u32,
        /// But for a frame, the index of a machine frame or [`ScriptEntry::NOWHERE`].
        pub holder: u16,
        /// The frame's kind.
        pub kind: u8,
        /// A constant of [`ScriptEntry`].
        pub role: u8,
    }

    /// The start of a field with the tag [`SUBJECT`](super::FieldHead::SUBJECT). Three blobs follow,
    /// each a [`BlobHead`] and its bytes, padded to whole words.
    ///
    /// A key is described in the first record that has it, and seldom again.
    pub struct SubjectHead {
        /// What frames know it by.
        pub key: u64,
        /// What [`Recipe::facts`] gave.
        pub facts: [u64; 4],
    }

    /// The start of a blob.
    pub struct BlobHead {
        /// The bytes that follow, without their padding.
        pub length: u16,
        /// 1 if the object has more, and else 0.
        pub is_cut: u16,
        /// What [`Blob::form`] gave.
        pub form: u32,
    }
}

impl Blob {
    /// Only a subject with code has it.
    pub const OF_CODE: u32 = 1;
    /// It is left out when room is short.
    pub const OPTIONAL: u32 = 2;
}

impl Recipe {
    /// Positions count from `origin`.
    pub const RELATIVE: u64 = 1;
}

impl ScriptEntry {
    /// The role of a frame.
    pub const FRAME: u8 = 0;
    /// That of a marker or a group. Its holder runs the frames since the last such entry.
    pub const ANCHOR: u8 = 1;
    /// That of a machine frame in [`Recipe::loops`]. These come last, and only where anchors may be missing.
    pub const LOOP: u8 = 2;
    /// No frame of the interpreter's file holds the anchor.
    pub const NOWHERE: u16 = u16::MAX;
}
