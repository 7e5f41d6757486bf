//! Builds the records that the kernel does not send, such as those of tasks that already exist.
//!
//! Each function returns one record for [`Intake::side_band`](crate::Intake::side_band). A time of
//! 0 puts it before all samples.

use sframe_unwind::abi::{self, RecordHeader, SampleId};
use sframe_unwind_symbols::{FileId, Mapping};
use zerocopy::IntoBytes;

use super::records::{
    self, Record, COMM, FORK, LOST_SAMPLES, MISC_BUILD_ID, MISC_VARIANT, MMAP2, SWITCH,
};

const MAX_BUILD_ID: usize = 20;
const MAX_PATH: usize = 4095;

/// Returns the record of a mapping.
pub fn mmap(mapping: &Mapping, time: u64) -> Vec<u8> {
    mmap2(mapping, abi::MISC_USER, time)
}

/// Returns the record of the kernel's text or a module's, which only perf needs.
///
/// The name is `[kernel.kallsyms]SYMBOL` with the address of SYMBOL as the offset, or `[MODULE]`.
/// Without a build ID, perf takes names from any `vmlinux` or module file that it finds, such as
/// the `vmlinux` without code in Debian's headers.
pub fn kernel_mmap(name: &str, build_id: &[u8], start: u64, size: u64, offset: u64) -> Vec<u8> {
    let mapping = Mapping {
        pid: u32::MAX,
        start,
        size,
        offset,
        file: FileId::BuildId(build_id.into()),
        path: name.as_bytes(),
    };
    mmap2(&mapping, abi::MISC_KERNEL, 0)
}

fn mmap2(mapping: &Mapping, mut misc: u16, time: u64) -> Vec<u8> {
    let mut file = [0; 24];
    match &mapping.file {
        FileId::BuildId(id) => {
            let id = &id[..id.len().min(MAX_BUILD_ID)];
            misc |= MISC_BUILD_ID;
            file[0] = id.len() as u8;
            file[4..][..id.len()].copy_from_slice(id);
        }
        &FileId::Inode {
            major,
            minor,
            inode,
            generation,
        } => {
            file[..8].copy_from_slice([major, minor].as_bytes());
            file[8..].copy_from_slice([inode, generation].as_bytes());
        }
    }
    let (ids, range) = (
        [mapping.pid; 2],
        [mapping.start, mapping.size, mapping.offset],
    );
    let access = [libc::PROT_READ | libc::PROT_EXEC, libc::MAP_PRIVATE];
    let body = [
        ids.as_bytes(),
        range.as_bytes(),
        &file,
        access.as_bytes(),
        &string(mapping.path),
    ];
    record(MMAP2, misc, ids, time, &body)
}

/// Returns the record of a thread's name.
pub fn comm(pid: u32, tid: u32, name: &[u8], time: u64) -> Vec<u8> {
    record(
        COMM,
        0,
        [pid, tid],
        time,
        &[[pid, tid].as_bytes(), &string(name)],
    )
}

/// Returns the record of a thread that exists. It inherits no mappings from `parent_pid`.
pub fn fork(pid: u32, tid: u32, parent_pid: u32, time: u64) -> Vec<u8> {
    let ids = [pid, parent_pid, tid, parent_pid];
    record(
        FORK,
        MISC_VARIANT,
        [pid, tid],
        time,
        &[ids.as_bytes(), time.as_bytes()],
    )
}

/// Returns the record of a thread getting a CPU.
pub fn switch_in(pid: u32, tid: u32, time: u64) -> Vec<u8> {
    record(SWITCH, 0, [pid, tid], time, &[])
}

/// Returns the record of samples that did not fit into the module's buffer.
pub fn lost_samples(count: u64, time: u64) -> Vec<u8> {
    record(LOST_SAMPLES, 0, [0, 0], time, &[count.as_bytes()])
}

/// Returns the process and the thread of each record that tells of a thread, and whether that lives on.
pub fn threads(records: &[u8]) -> impl Iterator<Item = (u32, u32, bool)> + '_ {
    records::split(records).filter_map(|record| match records::parse(record)? {
        Record::Fork { pid, tid, .. } => Some((pid, tid, true)),
        // The thread that executes takes the number of its process.
        Record::Comm { pid, tid, exec, .. } if exec => Some((pid, tid, true)),
        Record::Exit { pid, tid } => Some((pid, tid, false)),
        _ => None,
    })
}

pub fn are_forks_and_exits(records: &[u8]) -> bool {
    let mut kinds = records::split(records).filter_map(records::header);
    kinds.all(|(kind, _)| [records::FORK, records::EXIT].contains(&kind))
}

fn record(kind: u32, misc: u16, [pid, tid]: [u32; 2], time: u64, body: &[&[u8]]) -> Vec<u8> {
    let body = body.concat();
    let size = (size_of::<RecordHeader>() + body.len() + size_of::<SampleId>()) as u16;
    let id = SampleId {
        pid,
        tid,
        time,
        cpu: 0,
        id: 0,
    };
    [
        RecordHeader { kind, misc, size }.as_bytes(),
        &body,
        id.as_bytes(),
    ]
    .concat()
}

fn string(text: &[u8]) -> Vec<u8> {
    let mut bytes = text[..text.len().min(MAX_PATH)].to_vec();
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
    bytes
}
