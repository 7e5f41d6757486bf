//! Reads records in the order of their times, with the memory of two batches.
//!
//! The file has them in the order in which the CPUs' buffers were emptied. A record that follows
//! the end of a round is no older than anything in the round before that one. So each batch of
//! whole rounds releases all that is left of the batch before it.

use std::mem;
use std::os::unix::fs::FileExt;

use anyhow::{anyhow, Result};
use sframe_unwind::abi;

use super::reader::{damaged, Recording};
use super::records::{self, HEADER_SIZE};

const READ_SIZE: usize = 1 << 18;

#[derive(Clone, Copy)]
struct Entry {
    /// Twice the time, and 1 more for a deferred stack: it follows samples of the same instant.
    rank: u64,
    /// The record's place in the file.
    offset: u64,
    size: usize,
}

/// A piece of the file. The buffer only grows, so that it is cleared no more than once.
#[derive(Default)]
struct Batch {
    offset: u64,
    buffer: Vec<u8>,
    filled: usize,
}

/// A record, and how far the reading has come.
pub(super) struct Timed<'a> {
    pub bytes: &'a [u8],
    pub time: u64,
    pub offset: u64,
}

impl Recording {
    /// Calls `visit` with each record of the kernel or the module, oldest first.
    pub(super) fn in_order(&self, mut visit: impl FnMut(Timed) -> Result<()>) -> Result<()> {
        let mut older = Batch::default();
        let mut newer = Batch {
            offset: self.data.start,
            ..Batch::default()
        };
        let mut queue = Vec::new();
        let mut limit = 0;
        loop {
            let next = self.fill(&mut newer, &mut queue)?;
            queue.sort_by_key(|entry| entry.rank);
            let due = match next {
                Some(_) => queue.partition_point(|entry| entry.rank <= limit),
                None => queue.len(),
            };
            limit = queue.last().map_or(limit, |entry| entry.rank.max(limit));
            for entry in queue.drain(..due) {
                let batch = if entry.offset < newer.offset {
                    &older
                } else {
                    &newer
                };
                let bytes = &batch.buffer[(entry.offset - batch.offset) as usize..][..entry.size];
                visit(Timed {
                    bytes,
                    time: entry.rank >> 1,
                    offset: entry.offset,
                })?;
            }

            let Some(next) = next else { return Ok(()) };
            mem::swap(&mut older, &mut newer);
            let rest = &older.buffer[next..older.filled];
            newer.offset = older.offset + next as u64;
            newer.filled = 0;
            newer.extend(rest.len()).copy_from_slice(rest);
        }
    }

    /// Reads on until `batch` holds the end of a round, and queues the records before the last such
    /// end. Returns where the rest begins in the batch, or `None` at the end of the file.
    fn fill(&self, batch: &mut Batch, queue: &mut Vec<Entry>) -> Result<Option<usize>> {
        let mut at = 0;
        loop {
            let read_at = batch.offset + batch.filled as u64;
            let left = self.data.end - read_at;
            let room = batch.extend(left.min(READ_SIZE as u64) as usize);
            self.file
                .read_exact_at(room, read_at)
                .map_err(|error| anyhow!("cannot be read: {error}"))?;

            let mut round_end = None;
            let mut sound = true;
            let bytes = &batch.buffer[..batch.filled];
            while let Some((kind, size)) = records::header(&bytes[at..]) {
                sound = size >= HEADER_SIZE && size % 8 == 0;
                let Some(record) = bytes.get(at..at + size).filter(|_| sound) else {
                    break;
                };
                let offset = batch.offset + at as u64;
                at += size;
                if kind == records::FINISHED_ROUND {
                    round_end = Some((at, queue.len()));
                } else if kind < records::FIRST_TOOL_RECORD {
                    let time = records::time(kind, record).ok_or_else(|| damaged(offset))?;
                    let rank = time << 1 | u64::from(kind == abi::RECORD_STACK);
                    queue.push(Entry { rank, offset, size });
                }
            }

            if !sound || left <= READ_SIZE as u64 {
                // Only a file that was never finished may end in the middle of a record.
                if at < batch.filled && self.trailer.is_some() {
                    return Err(damaged(batch.offset + at as u64));
                }
                return Ok(None);
            }
            if let Some((next, queued)) = round_end {
                queue.truncate(queued);
                return Ok(Some(next));
            }
        }
    }
}

impl Batch {
    /// Adds `size` bytes, and returns them to be filled in.
    fn extend(&mut self, size: usize) -> &mut [u8] {
        let start = self.filled;
        self.filled += size;
        if self.buffer.len() < self.filled {
            self.buffer.resize(self.filled, 0);
        }
        &mut self.buffer[start..self.filled]
    }
}
