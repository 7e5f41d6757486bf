// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The records that `read` returns.

use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout};

plain! {
    /// `perf_event_header`.
    pub struct RecordHeader {
        /// [`RECORD_SAMPLE`] or [`RECORD_STACK`].
        pub kind: u32,
        /// [`MISC_KERNEL`] or [`MISC_USER`], and in a sample perhaps [`MISC_OWN_WORK`].
        pub misc: u16,
        /// The bytes of the whole record.
        pub size: u16,
    }

    /// The fixed part of a sample.
    ///
    /// Records are those of `perf.data`, for an event with [`SAMPLE_TYPE`], `sample_id_all`,
    /// `defer_callchain` and `CLOCK_MONOTONIC`. A sample is a [`SampleHead`], `entries` words of call
    /// chain, and perf's raw data: a `u32` size, then that many bytes, which are the stack's notes. The
    /// chain is [`CONTEXT_KERNEL`] and the kernel's frames if it was taken in the kernel, then one of:
    ///
    /// - [`CONTEXT_USER`] and the user frames;
    /// - [`CONTEXT_USER_DEFERRED`] and a cookie, with an end reason of 0 in the notes;
    /// - nothing, with the reason in the notes.
    ///
    /// The stack of a cookie is a [`StackHead`], `entries` user frames, notes in the same form (a `u32`
    /// size and the bytes), and a [`SampleId`]. It is later in time than every sample with its cookie.
    ///
    /// Notes are an [`End`](super::super::stack::End), then a [`Source`](super::super::stack::Source) for each user
    /// frame, a byte each, and zeros up to the next multiple of 8 in the record. Frames are innermost
    /// first.
    ///
    /// After the notes, a sample's raw data go on with any number of fields. Each is a [`FieldHead`] and
    /// its bytes, padded to whole words. A reader passes over a tag that it does not know. A sample of a
    /// [`Probe`](super::Probe) begins with a field for each [`Fetch`](super::Fetch), in their order. A stack that passes through a file
    /// with a [`Recipe`](super::Recipe) has that script's fields, after its notes: in the sample, or in the stack of its cookie.
    pub struct SampleHead {
        /// The header.
        pub header: RecordHeader,
        /// The event's `id`.
        pub id: u64,
        /// The sampled address.
        pub ip: u64,
        /// The process, or 0 if it is outside the recorder's namespace.
        pub pid: u32,
        /// The thread, likewise.
        pub tid: u32,
        /// Nanoseconds of `CLOCK_MONOTONIC`.
        pub time: u64,
        /// The CPU.
        pub cpu: u64,
        /// The events that the sample stands for.
        pub period: u64,
        /// The words of the call chain.
        pub entries: u64,
    }

    /// The fixed part of a deferred stack.
    pub struct StackHead {
        /// The header.
        pub header: RecordHeader,
        /// The cookie of the samples that share the stack.
        pub cookie: u64,
        /// The number of frames.
        pub entries: u64,
    }

    /// What ends each record that is not a sample.
    pub struct SampleId {
        /// The process.
        pub pid: u32,
        /// The thread.
        pub tid: u32,
        /// Nanoseconds of `CLOCK_MONOTONIC`.
        pub time: u64,
        /// The CPU.
        pub cpu: u64,
        /// The event's `id`.
        pub id: u64,
    }
}

/// The start of a field of a sample.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct FieldHead {
    /// The bytes that follow, without their padding.
    pub length: u32,
    /// What they mean.
    pub tag: u32,
}

impl FieldHead {
    /// The tag of what a [`Fetch`](super::Fetch) gave.
    pub const VALUE: u32 = 0;
    /// The tag of a [`ScriptHead`](super::ScriptHead) and its entries.
    pub const SCRIPT: u32 = 1;
    /// The tag of a [`SubjectHead`](super::SubjectHead) and its blobs.
    pub const SUBJECT: u32 = 2;
    /// The tag of a word: the address of the futex in the thread's system call.
    pub const FUTEX: u32 = 3;
    /// The tag of a word: the thread that is being woken.
    pub const WAKEE: u32 = 4;
    /// The tag of a word: the frame of the call that begins.
    pub const CALL: u32 = 5;
    /// The tag of three words: the `id` of a call's sample, its frame, and its result or its block.
    pub const RETURN: u32 = 6;
    /// The tag of a word: the block that is being freed.
    pub const FREED: u32 = 7;
    /// The tag of a word: the ID of the thread's version 2 cgroup.
    pub const CGROUP: u32 = 8;
    /// The tag and the length for a [`Fetch`](super::Fetch) that failed. No bytes follow.
    pub const UNREADABLE: u32 = u32::MAX;

    /// Returns how many bytes follow, without their padding.
    pub const fn size(&self) -> usize {
        match self.tag {
            Self::UNREADABLE => 0,
            _ => self.length as usize,
        }
    }
}

/// `PERF_RECORD_SAMPLE`.
pub const RECORD_SAMPLE: u32 = 9;
/// `PERF_RECORD_CALLCHAIN_DEFERRED`.
pub const RECORD_STACK: u32 = 22;
/// `PERF_RECORD_MISC_KERNEL`.
pub const MISC_KERNEL: u16 = 1;
/// `PERF_RECORD_MISC_USER`.
pub const MISC_USER: u16 = 2;
/// A bit that perf leaves unused: the task was working, or waiting, for the module.
pub const MISC_OWN_WORK: u16 = 1 << 11;
/// `PERF_SAMPLE_` `IP`, `TID`, `TIME`, `CALLCHAIN`, `CPU`, `PERIOD`, `RAW` and `IDENTIFIER`.
pub const SAMPLE_TYPE: u64 = 1 | 1 << 1 | 1 << 2 | 1 << 5 | 1 << 7 | 1 << 8 | 1 << 10 | 1 << 16;
/// `PERF_CONTEXT_KERNEL`.
pub const CONTEXT_KERNEL: u64 = -128_i64 as u64;
/// `PERF_CONTEXT_USER`.
pub const CONTEXT_USER: u64 = -512_i64 as u64;
/// `PERF_CONTEXT_USER_DEFERRED`.
pub const CONTEXT_USER_DEFERRED: u64 = -640_i64 as u64;

/// Returns the cookie that `cpu` makes from `counter`, or `None` if the counter must be skipped.
///
/// The low 48 bits are never all zero, so that no cookie is zero.
pub const fn cookie(cpu: u16, counter: u64) -> Option<u64> {
    match counter & 0xffff_ffff_ffff {
        0 => None,
        low => Some(low | (cpu as u64) << 48),
    }
}

#[cfg(test)]
mod tests {
    use super::cookie;

    #[test]
    fn regression_6_cookie_is_counter_and_cpu_and_never_zero() {
        assert_eq!(cookie(1, 0x2a), Some(0x1_0000_0000_002a));
        assert_eq!(cookie(0, 0), None);
        assert_eq!(cookie(0, 1 << 48), None);
        // A counter that wraps must not reach into another CPU's cookies.
        assert_eq!(cookie(0, 1 << 48 | 5), Some(5));
        assert_eq!(cookie(u16::MAX, u64::MAX), Some(u64::MAX));
    }
}
