//! Decodes single records. `sframe_unwind::abi` describes the module's, and their "notes".

use std::ops::Range;

use sframe_unwind::abi::{self, SampleHead, SampleId, StackHead};
use sframe_unwind::stack::lookup_address;
use sframe_unwind::stack::{End, Source};
use sframe_unwind_symbols::{FileId, Mapping};
use zerocopy::little_endian::U64;
use zerocopy::FromBytes;

use super::layout::MAGIC;

pub(super) const LOST: u32 = 2;
pub(super) const COMM: u32 = 3;
pub(super) const EXIT: u32 = 4;
pub(super) const FORK: u32 = 7;
pub(super) const MMAP2: u32 = 10;
pub(super) const LOST_SAMPLES: u32 = 13;
pub(super) const SWITCH: u32 = 14;
pub(super) const SWITCH_CPU_WIDE: u32 = 15;
const KSYMBOL: u32 = 17;
const CGROUP: u32 = 19;
/// Records from this number on come from perf's tools, and have no time.
const FIRST_TOOL_RECORD: u32 = 64;
/// perf has retired this kind, and every version of it passes over one.
pub(super) const MEMO: u32 = 65;
pub(super) const FINISHED_ROUND: u32 = 68;

/// One bit of `misc` with a meaning for each kind of record: a mapping that is not executable, a
/// name that came with an exec, a fork that copies no mappings, a switch away from the thread.
pub(super) const MISC_VARIANT: u16 = 1 << 13;
pub(super) const MISC_BUILD_ID: u16 = 1 << 14;
const MISC_PREEMPTED: u16 = 1 << 14;

const KSYMBOL_TYPE_BPF: u32 = 1;
const KSYMBOL_UNREGISTER: u32 = 1;

pub(super) const HEADER_SIZE: usize = size_of::<abi::RecordHeader>();
pub(super) const END_OF_ROUND: abi::RecordHeader = abi::RecordHeader {
    kind: FINISHED_ROUND,
    misc: 0,
    size: HEADER_SIZE as u16,
};
/// The fewest bytes that a disk loses at once.
const ZEROS: usize = 512;
const ID_SIZE: usize = size_of::<SampleId>();

/// The user part of a stack, innermost frame first.
#[derive(Clone, Copy)]
pub struct UserStack<'a> {
    pub addresses: &'a [U64],
    /// The number of a `Source` for each address.
    pub sources: &'a [u8],
    pub end: End,
    /// The tagged fields of the record that has it, among which are those of a script.
    pub fields: &'a [u8],
}

impl UserStack<'_> {
    pub const fn empty(end: End) -> Self {
        UserStack {
            addresses: &[],
            sources: &[],
            end,
            fields: &[],
        }
    }

    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }

    #[inline]
    pub fn source(&self, index: usize) -> Source {
        Source::from_u8(self.sources[index]).unwrap_or(Source::None)
    }

    /// Returns the source of the rule that led to a frame: that of its callee.
    #[inline]
    pub fn found_by(&self, index: usize) -> Option<Source> {
        index.checked_sub(1).map(|callee| self.source(callee))
    }

    /// Tells whether the caller of some frame was guessed.
    #[inline]
    pub fn is_guessed(&self) -> bool {
        memchr::memchr(Source::FramePointer as u8, self.sources).is_some()
    }

    /// Tells whether a frame's address is a return address that a guess has found.
    #[inline]
    pub fn is_guessed_caller(&self, index: usize) -> bool {
        self.found_by(index) == Some(Source::FramePointer) && self.source(index) != Source::Signal
    }

    /// Returns an address in the instruction that a frame is executing.
    #[inline]
    pub fn lookup_address(&self, index: usize) -> u64 {
        lookup_address(
            self.addresses[index].get(),
            self.source(index),
            self.found_by(index),
        )
    }
}

pub(super) struct RawSample<'a> {
    pub head: SampleHead,
    pub kernel: &'a [U64],
    /// Stands for the user stack, which then comes later.
    pub cookie: Option<u64>,
    pub user: UserStack<'a>,
    /// The tagged fields that follow the notes.
    pub fields: &'a [u8],
}

pub(super) enum Record<'a> {
    Sample(RawSample<'a>),
    Stack {
        tid: u32,
        cookie: u64,
        user: UserStack<'a>,
    },
    Mapping(Mapping<'a>),
    Comm {
        pid: u32,
        tid: u32,
        name: &'a [u8],
        exec: bool,
    },
    Fork {
        pid: u32,
        tid: u32,
        parent_pid: u32,
        parent_tid: u32,
        copies_mappings: bool,
    },
    Exit {
        pid: u32,
        tid: u32,
    },
    SwitchIn {
        tid: u32,
    },
    /// A thread has left its CPU though it could go on.
    Preempted {
        tid: u32,
    },
    /// The kernel has made or freed a BPF program or a trampoline.
    KernelCode {
        code: Range<u64>,
        name: &'a [u8],
        is_bpf: bool,
        is_freed: bool,
    },
    /// A cgroup was made.
    Cgroup {
        id: u64,
        path: &'a [u8],
    },
    LostRecords(u64),
    LostSamples(u64),
    Other,
}

/// Returns the kind and the size of the record that `bytes` begin with.
#[inline]
pub(super) fn header(bytes: &[u8]) -> Option<(u32, usize)> {
    let (header, _) = abi::RecordHeader::read_from_prefix(bytes).ok()?;
    Some((header.kind, header.size.into()))
}

/// Returns the records that lie wholly in `bytes`.
pub(super) fn split(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (_, size) = header(bytes).filter(|&(_, size)| size >= HEADER_SIZE)?;
        let record;
        (record, bytes) = bytes.split_at_checked(size)?;
        Some(record)
    })
}

#[inline]
pub(super) fn time(kind: u32, record: &[u8]) -> Option<u64> {
    if kind == abi::RECORD_SAMPLE {
        return Some(SampleHead::read_from_prefix(record).ok()?.0.time);
    }
    Some(SampleId::read_from_suffix(record).ok()?.1.time)
}

/// Returns the record that `bytes` begin with and its time, unless it shows signs of damage.
///
/// `ids` are those of the recording's events. `bytes` must go on for a word, if the file does.
#[inline]
pub(super) fn whole<'a>(bytes: &'a [u8], ids: &[u64]) -> Option<(&'a [u8], u64)> {
    let (kind, size) = header(bytes).filter(|&(_, size)| size >= HEADER_SIZE && size % 8 == 0)?;
    let (record, after) = bytes.split_at_checked(size)?;
    let (id, time, entries, rest) = match kind {
        FINISHED_ROUND => return (size == HEADER_SIZE).then_some((record, 0)),
        MEMO => {
            let body = &record[HEADER_SIZE..];
            let is_text = body.starts_with(MAGIC) && !body.contains(&0);
            return is_text.then_some((record, 0));
        }
        abi::RECORD_SAMPLE => {
            let (head, rest) = SampleHead::read_from_prefix(record).ok()?;
            (head.id, head.time, head.entries, rest)
        }
        abi::RECORD_STACK => {
            let (body, id) = SampleId::read_from_suffix(record).ok()?;
            let (head, rest) = StackHead::read_from_prefix(body).ok()?;
            (id.id, id.time, head.entries, rest)
        }
        _ if (1..FIRST_TOOL_RECORD).contains(&kind) => {
            let (_, id) = SampleId::read_from_suffix(&record[HEADER_SIZE..]).ok()?;
            return ids.contains(&id.id).then_some((record, id.time));
        }
        _ => return None,
    };
    let (chain, raw) = words(rest, entries)?;
    let (raw_size, raw) = u32::read_from_prefix(raw).ok()?;
    // A sector of zeros may lie within a deep stack, or begin in a sample's last bytes.
    let mut probes = chain.iter().step_by(ZEROS / 16).skip(1);
    let has_zeros = probes.any(|word| word.get() == 0)
        || (after.starts_with(&[0; 8]) && record.ends_with(&[0; 8]));
    (ids.contains(&id) && raw_size as usize == raw.len() && !has_zeros).then_some((record, time))
}

/// Tells whether a record that claims `size` bytes has lost one, so that the next begins at its last.
#[inline]
pub(super) fn is_short(bytes: &[u8], size: usize, ids: &[u64]) -> bool {
    let is_followed = header(&bytes[size..]).is_some_and(|it| (1..=FINISHED_ROUND).contains(&it.0));
    !is_followed && whole(&bytes[size - 1..], ids).is_some()
}

/// Decodes a whole record. Returns `None` if it contradicts its own size.
#[inline]
pub(super) fn parse(record: &[u8]) -> Option<Record<'_>> {
    match header(record)?.0 {
        abi::RECORD_SAMPLE => sample(record).map(Record::Sample),
        _ => other(record),
    }
}

/// Returns the kernel's frames if the record is a sample.
#[inline]
pub(super) fn kernel_frames(record: &[u8]) -> &[U64] {
    let sample = is_sample_in(record, abi::MISC_KERNEL).then(|| sample(record));
    sample.flatten().map_or(&[], |sample| sample.kernel)
}

/// Decodes the record if it is a sample that has a user stack and nothing else.
#[inline(always)]
pub(super) fn user_sample(record: &[u8]) -> Option<RawSample<'_>> {
    let sample = is_sample_in(record, abi::MISC_USER).then(|| sample(record))??;
    (sample.kernel.is_empty() && sample.cookie.is_none()).then_some(sample)
}

#[inline]
fn is_sample_in(record: &[u8], mode: u16) -> bool {
    let header = abi::RecordHeader::read_from_prefix(record);
    header.is_ok_and(|(it, _)| it.kind == abi::RECORD_SAMPLE && it.misc & 7 == mode)
}

/// Tells whether the record is about a task or a mapping.
#[inline]
pub(super) fn is_side_band(record: &[u8]) -> bool {
    header(record).is_some_and(|(kind, _)| [MMAP2, COMM, FORK, EXIT].contains(&kind))
}

#[inline(always)]
fn sample(record: &[u8]) -> Option<RawSample<'_>> {
    let (head, rest) = SampleHead::read_from_prefix(record).ok()?;
    let (mut chain, raw) = words(rest, head.entries)?;
    let mut kernel = &chain[..0];
    if let Some((_, rest)) = chain
        .split_first()
        .filter(|(&first, _)| first == abi::CONTEXT_KERNEL)
    {
        let is_marker =
            |&word: &U64| word == abi::CONTEXT_USER || word == abi::CONTEXT_USER_DEFERRED;
        (kernel, chain) = rest.split_at(rest.iter().position(is_marker).unwrap_or(rest.len()));
    }
    let (cookie, user) = match chain {
        [] => (None, user_stack(chain, raw)?),
        [marker, user @ ..] if *marker == abi::CONTEXT_USER => (None, user_stack(user, raw)?),
        [marker, cookie] if *marker == abi::CONTEXT_USER_DEFERRED => {
            (Some(cookie.get()), UserStack::empty(End::Lost))
        }
        _ => return None,
    };
    Some(RawSample {
        head,
        kernel,
        cookie,
        user,
        fields: raw.get(notes(user.len())..)?,
    })
}

/// Returns where in the raw data the notes of so many frames end.
#[inline]
pub(super) fn notes(frames: usize) -> usize {
    (size_of::<u32>() + 1 + frames).next_multiple_of(8)
}

#[inline]
fn words(bytes: &[u8], count: u64) -> Option<(&[U64], &[u8])> {
    <[U64]>::ref_from_prefix_with_elems(bytes, count.try_into().ok()?).ok()
}

#[inline]
fn user_stack<'a>(addresses: &'a [U64], raw: &'a [u8]) -> Option<UserStack<'a>> {
    let (&end, sources) = raw.get(size_of::<u32>()..)?.split_first()?;
    Some(UserStack {
        addresses,
        sources: sources.get(..addresses.len())?,
        end: End::from_u8(end).unwrap_or(End::Unsupported),
        fields: raw.get(notes(addresses.len())..)?,
    })
}

fn other(record: &[u8]) -> Option<Record<'_>> {
    let (header, rest) = abi::RecordHeader::read_from_prefix(record).ok()?;
    let (body, id) = SampleId::read_from_suffix(rest).ok()?;
    let u32_at = |at| Some(u32::read_from_prefix(body.get(at..)?).ok()?.0);
    let u64_at = |at| Some(u64::read_from_prefix(body.get(at..)?).ok()?.0);
    let string_at = |at| body.get(at..)?.split(|&byte| byte == 0).next();
    let variant = header.misc & MISC_VARIANT != 0;

    Some(match header.kind {
        abi::RECORD_STACK => {
            let (head, rest) =
                StackHead::read_from_prefix(&record[..record.len() - ID_SIZE]).ok()?;
            let (addresses, raw) = words(rest, head.entries)?;
            Record::Stack {
                tid: id.tid,
                cookie: head.cookie,
                user: user_stack(addresses, raw)?,
            }
        }
        MMAP2 if !variant && header.misc & 7 != abi::MISC_KERNEL => Record::Mapping(Mapping {
            pid: u32_at(0)?,
            start: u64_at(8)?,
            size: u64_at(16)?,
            offset: u64_at(24)?,
            file: if header.misc & MISC_BUILD_ID != 0 {
                FileId::BuildId(body.get(36..56)?.get(..usize::from(body[32]))?.to_vec())
            } else {
                FileId::Inode {
                    major: u32_at(32)?,
                    minor: u32_at(36)?,
                    inode: u64_at(40)?,
                    generation: u64_at(48)?,
                }
            },
            path: string_at(64)?,
        }),
        COMM => Record::Comm {
            pid: u32_at(0)?,
            tid: u32_at(4)?,
            name: string_at(8)?,
            exec: variant,
        },
        FORK => Record::Fork {
            pid: u32_at(0)?,
            parent_pid: u32_at(4)?,
            tid: u32_at(8)?,
            parent_tid: u32_at(12)?,
            copies_mappings: !variant,
        },
        EXIT => Record::Exit {
            pid: u32_at(0)?,
            tid: u32_at(8)?,
        },
        KSYMBOL => Record::KernelCode {
            code: u64_at(0)?..u64_at(0)?.saturating_add(u32_at(8)?.into()),
            is_bpf: u32_at(12)? & 0xffff == KSYMBOL_TYPE_BPF,
            is_freed: u32_at(12)? >> 16 & KSYMBOL_UNREGISTER != 0,
            name: string_at(16)?,
        },
        SWITCH | SWITCH_CPU_WIDE if !variant => Record::SwitchIn { tid: id.tid },
        SWITCH | SWITCH_CPU_WIDE if header.misc & MISC_PREEMPTED != 0 => {
            Record::Preempted { tid: id.tid }
        }
        CGROUP => Record::Cgroup {
            id: u64_at(0)?,
            path: string_at(8)?,
        },
        LOST => Record::LostRecords(u64_at(8)?),
        LOST_SAMPLES => Record::LostSamples(u64_at(0)?),
        _ => Record::Other,
    })
}

/// Makes an `MMAP2` record name its file as `file` does, if that is by the inode.
pub(super) fn set_inode(record: &mut [u8], file: &FileId) {
    if let &FileId::Inode {
        major,
        minor,
        inode,
        generation,
    } = file
    {
        let misc = u16::from_le_bytes([record[4], record[5]]) & !MISC_BUILD_ID;
        record[4..6].copy_from_slice(&misc.to_le_bytes());
        let words = [u64::from(minor) << 32 | u64::from(major), inode, generation];
        record[HEADER_SIZE + 32..][..24]
            .copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }
}
