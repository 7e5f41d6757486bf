//! The thread that follows a recording while it is written, and finds the names that it needs.
//!
//! Finding one can take longer than the buffers last, so the writer never waits for this thread. It
//! gets what passes the [`Sieve`]. Where there is none, or it has fallen behind, it reads the file.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{anyhow, Result};
use sframe_unwind_symbols::{Collector, Saved, SharedCapture};

use super::hits::Hits;
use super::layout::Description;
use super::memo::Memo;
use super::order::Order;
use super::replay::Replay;
use super::sieve::Sieve;
use super::Summary;

/// The most bytes of records that wait for it in memory.
const MAX_WAITING: usize = 16 << 20;

/// Some whole records.
enum Piece {
    Copy(Vec<u8>),
    InFile(Range<u64>),
}

/// What has been written since the last.
struct Progress {
    pieces: Vec<Piece>,
    /// No later record is older than any of these.
    is_quiet: bool,
    /// When sampling stopped, if it has.
    stopped: Option<u64>,
}

/// What a whole recording holds, and needs.
pub(super) struct Findings {
    pub summary: Summary,
    pub objects: Vec<Saved>,
    /// By event, the number and the weight of its samples.
    pub totals: Vec<(u64, u64)>,
    pub lost_samples: u64,
}

pub(super) struct Namer {
    sieve: Option<Sieve>,
    capture: SharedCapture,
    pieces: Vec<Piece>,
    /// The bytes of the copies that it has not taken yet.
    waiting: Arc<AtomicUsize>,
    progress: Sender<Progress>,
    memos: Receiver<Vec<u8>>,
    thread: JoinHandle<Result<Findings>>,
}

impl Namer {
    /// Begins with the records at `start`.
    pub fn spawn(
        file: File,
        start: u64,
        description: Description,
        capture: SharedCapture,
    ) -> io::Result<Namer> {
        let ((progress, news), (found, memos)) = (mpsc::channel(), mpsc::channel());
        let (sieve, waiting) = (Sieve::new(&description.events), Arc::default());
        let (its_capture, its_waiting) = (capture.clone(), Arc::clone(&waiting));
        let work = move || {
            follow(
                (&file, start),
                &description,
                its_capture,
                (&news, &its_waiting),
                &found,
            )
        };
        Ok(Namer {
            sieve,
            capture,
            pieces: Vec::new(),
            waiting,
            progress,
            memos,
            thread: thread::Builder::new().spawn(work)?,
        })
    }

    /// Takes the records that were just written at the offset `start`.
    pub fn show(&mut self, records: &[u8], start: u64) {
        let is_behind = self.waiting.load(Relaxed) > MAX_WAITING;
        let passed = (self.sieve.as_mut()).map(|it| it.sift(records, &self.capture, is_behind));
        let end = start + records.len() as u64;
        match (passed.filter(|_| !is_behind), self.pieces.last_mut()) {
            (Some(passed), _) if passed.is_empty() => {}
            (Some(passed), _) => {
                self.waiting.fetch_add(passed.len(), Relaxed);
                self.pieces.push(Piece::Copy(passed));
            }
            (None, Some(Piece::InFile(last))) => last.end = end,
            (None, _) => self.pieces.push(Piece::InFile(start..end)),
        }
    }

    pub fn heard(&mut self, time: u64) {
        self.sieve.iter_mut().for_each(|sieve| sieve.hear(time));
    }

    /// Has it go on with what it was shown. If it has failed, [`Namer::finish`] tells.
    pub fn advance(&mut self, is_quiet: bool, stopped: Option<u64>) {
        let _ = self.progress.send(Progress {
            pieces: std::mem::take(&mut self.pieces),
            is_quiet,
            stopped,
        });
    }

    /// Returns the records with the names that were found since the last call.
    pub fn memos(&self) -> Vec<u8> {
        self.memos.try_iter().collect::<Vec<_>>().concat()
    }

    /// Waits until it has read all, and also returns its last memos.
    pub fn finish(mut self, time: u64) -> Result<(Findings, Vec<u8>)> {
        self.advance(true, Some(time));
        let mut findings =
            (self.thread.join()).unwrap_or_else(|it| std::panic::resume_unwind(it))?;
        let held_back = self.sieve.iter().flat_map(|sieve| &sieve.totals);
        for (total, &(samples, weight)) in findings.totals.iter_mut().zip(held_back) {
            *total = (total.0 + samples, total.1.saturating_add(weight));
            findings.summary.samples += samples;
            findings.summary.shares.with_user_stack += samples;
            findings.summary.shares.complete += samples;
        }
        Ok((findings, self.memos.iter().collect::<Vec<_>>().concat()))
    }
}

fn follow(
    (file, start): (&File, u64),
    description: &Description,
    capture: SharedCapture,
    (news, waiting): (&Receiver<Progress>, &AtomicUsize),
    found: &Sender<Vec<u8>>,
) -> Result<Findings> {
    let events = &description.events;
    let mut hits = Hits::new(file, events);
    let mut replay = Replay::new(events, &mut hits);
    // Without a sieve these are offsets in the file, where the lengths of waits and calls are filled in.
    let (mut order, mut end) = (Order::new(start, events), start);
    let mut collector = Collector::new(capture, description.wall_time);
    loop {
        let mut progress = news.recv()?;
        for later in news.try_iter() {
            progress.pieces.extend(later.pieces);
            (progress.is_quiet, progress.stopped) = (later.is_quiet, later.stopped);
        }
        replay.visitor.unread.extend(collector.newly_unread());
        let mut read = |piece: Piece, is_all| {
            let (first, mut copy) = (end, &[][..]);
            match &piece {
                Piece::Copy(bytes) => (end, copy) = (end + bytes.len() as u64, bytes),
                Piece::InFile(range) => end += range.end - range.start,
            }
            waiting.fetch_sub(copy.len(), Relaxed);
            let read_at = |bytes: &mut [u8], at: u64| match &piece {
                Piece::Copy(_) => copy.read_exact(bytes),
                Piece::InFile(range) => file.read_exact_at(bytes, range.start + (at - first)),
            };
            (order.advance(read_at, end, is_all, |it| replay.feed(it)))
                .map_err(|error| anyhow!("the recording {error}"))
        };
        (progress.pieces.into_iter()).try_for_each(|piece| read(piece, false))?;
        read(Piece::Copy(Vec::new()), progress.is_quiet)?;
        match progress.stopped {
            Some(time) => replay.end(time)?,
            None => replay.show_waiting(),
        }
        let wanted = replay.visitor.take_wanted(progress.stopped.is_some())?;
        for saved in collector.add(wanted, replay.objects()) {
            found.send(Memo::Object(saved.into()).encode())?;
        }
        if progress.stopped.is_some() {
            break;
        }
        collector.let_go(replay.objects(), replay.last_time, || replay.in_use());
    }
    let replayed = replay.into_replayed();
    let (summary, totals) = hits.finish(&replayed.objects, &collector);
    Ok(Findings {
        summary,
        objects: collector.finish(&replayed.objects),
        totals,
        lost_samples: replayed.losses.samples,
    })
}
