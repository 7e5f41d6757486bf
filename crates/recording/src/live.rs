//! Replays a recording while it is made, and keeps none of it.
//!
//! A [`LiveSink`] passes records in batches to a [`Live`] in another thread. That replays each batch
//! twice: to find the names that it needs, as the namer does for a file, and then to a [`Watcher`].

use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustc_hash::FxHashSet;
use sframe_unwind_common::clock;
use sframe_unwind_symbols::{Collector, Saved, SharedCapture, Site, Wanted};
use zerocopy::IntoBytes;

use crate::intake::ROUND;
use crate::{
    records, Description, Ending, Event, Losses, Order, Replay, Sample, Sink, Summary, Timed,
    Visitor,
};

/// A batch is passed on with the round in which it reaches so many bytes.
const BATCH_SIZE: usize = 1 << 20;

/// Empty rounds are a good part of what a long interval costs, so it has fewer.
const ROUNDS: u64 = 10;
const LONGEST_ROUND: Duration = Duration::from_secs(1);

/// Receives the samples of a recording that goes on.
pub trait Watcher: Visitor {
    /// Is given the names for the samples that follow, in place of all earlier ones.
    fn names(&mut self, names: Vec<Saved>);

    /// Is told that the samples since the last call make up an interval.
    fn interval(&mut self, interval: Interval) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct Interval {
    /// By the clock of the records, in nanoseconds.
    pub start: u64,
    pub length: u64,
    /// The samples that the recorder has lost in it, and the records of tasks and mappings.
    pub lost: u64,
    pub lost_records: u64,
    /// The recording's end has cut it short.
    pub is_last: bool,
}

/// Ends a live recording, from any thread.
#[derive(Clone, Default)]
pub struct Stopper(Arc<AtomicBool>);

impl Stopper {
    pub fn stop(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_stopped(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

struct Batch {
    records: Vec<u8>,
    /// The interval that ends with it.
    ends: Option<Range<u64>>,
    /// When sampling stopped, if it has.
    stopped: Option<u64>,
}

pub struct LiveSink {
    /// When the replay falls behind, this blocks, and the module counts what is lost.
    batches: SyncSender<Batch>,
    stopper: Stopper,
    records: Vec<u8>,
    interval: u64,
    /// When this interval began, once sampling has.
    began: Option<u64>,
    /// One that ended with the last round. Its records are in order after the next.
    ended: Option<Range<u64>>,
    on_start: Option<Box<dyn FnOnce()>>,
}

pub struct Live {
    pub description: Description,
    batches: Receiver<Batch>,
    capture: SharedCapture,
    stopper: Stopper,
}

/// Makes the sink of a recording.
pub type Open<'a> = Box<dyn FnOnce(&[Event], SharedCapture) -> io::Result<LiveSink> + 'a>;

/// Has `record` make a recording in this thread, and `follow` take it in another, until either has ended.
pub fn run<T>(
    interval: Duration,
    stopper: &Stopper,
    record: impl FnOnce(Open) -> Result<T>,
    follow: impl FnOnce(&Live) -> Result<()> + Send,
) -> Result<T> {
    thread::scope(|scope| {
        let mut follower = None;
        let recorded = record(Box::new(|events, capture| {
            let (sink, live) = channel(events, capture, interval, stopper);
            follower = Some(thread::Builder::new().spawn_scoped(scope, move || follow(&live))?);
            Ok(sink)
        }));
        let followed = follower.map_or(Ok(()), |follower| {
            (follower.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        followed.and(recorded)
    })
}

/// Returns both ends of a recording that is cut into intervals.
fn channel(
    events: &[Event],
    capture: SharedCapture,
    interval: Duration,
    stopper: &Stopper,
) -> (LiveSink, Live) {
    capture.lock().is_lean = true;
    let (sender, batches) = mpsc::sync_channel(1);
    let sink = LiveSink {
        batches: sender,
        stopper: stopper.clone(),
        records: Vec::new(),
        interval: interval.as_nanos() as u64,
        began: None,
        ended: None,
        on_start: None,
    };
    let live = Live {
        description: Description::new(events),
        batches,
        capture,
        stopper: stopper.clone(),
    };
    (sink, live)
}

impl LiveSink {
    /// Has it call `action` once sampling has begun.
    pub fn on_start(mut self, action: impl FnOnce() + 'static) -> LiveSink {
        self.on_start = Some(Box::new(action));
        self
    }

    fn send(&mut self, ends: Option<Range<u64>>, stopped: Option<u64>) {
        // A replay that has gone has stopped the recording, and tells why itself.
        let _ = self.batches.send(Batch {
            records: std::mem::take(&mut self.records),
            ends,
            stopped,
        });
    }
}

impl Sink for LiveSink {
    fn append(&mut self, records: &[u8]) -> io::Result<()> {
        self.records.extend_from_slice(records);
        Ok(())
    }

    fn started(&mut self) {
        self.began = Some(clock::now());
        if let Some(action) = self.on_start.take() {
            action();
        }
    }

    fn patience(&self) -> Duration {
        let end = self.began.filter(|_| self.ended.is_none());
        let left = end.map_or(0, |began| {
            (began + self.interval).saturating_sub(clock::now())
        });
        Duration::from_nanos(left.min(self.interval / ROUNDS)).clamp(ROUND, LONGEST_ROUND)
    }

    fn has_enough(&self) -> bool {
        self.stopper.is_stopped()
    }

    fn end_round(&mut self) -> io::Result<()> {
        let now = clock::now();
        self.append(records::END_OF_ROUND.as_bytes())?;
        let ended = self.ended.take();
        if let Some(began) = self.began.filter(|began| now >= began + self.interval) {
            (self.began, self.ended) = (Some(now), Some(began..now));
        }
        if ended.is_some() || self.records.len() >= BATCH_SIZE {
            self.send(ended, None);
        }
        Ok(())
    }

    fn finish(mut self, ending: Ending) -> Result<Option<Summary>> {
        let start = self.ended.take().map(|it| it.start).or(self.began);
        let start = start.map_or(ending.time, |start| start.min(ending.time));
        self.send(Some(start..ending.time), Some(ending.time));
        Ok(None)
    }
}

impl Live {
    /// Returns when the recording has ended, or was told to.
    pub fn replay(&self, watcher: &mut impl Watcher) -> Result<()> {
        let (events, mut needs) = (&self.description.events, Needs::default());
        let (mut scout, mut replay) = (
            Replay::new(events, &mut needs),
            Replay::new(events, watcher),
        );
        let mut collector = Collector::new(self.capture.clone(), self.description.wall_time);
        let (mut order, mut end, mut lost) = (Order::new(0, events), 0, Losses::default());
        for batch in self
            .batches
            .iter()
            .take_while(|_| !self.stopper.is_stopped())
        {
            let (mut unread, is_last) = (&batch.records[..], batch.stopped.is_some());
            end += unread.len() as u64;
            let (mut sorted, mut places) = (Vec::new(), Vec::new());
            let read = |bytes: &mut [u8], _| unread.read_exact(bytes);
            order.advance(read, end, is_last, |record| {
                sorted.extend_from_slice(record.bytes);
                places.push((record.time, record.offset));
                scout.feed(record)
            })?;
            batch.stopped.map_or(Ok(()), |time| scout.end(time))?;

            let mut wanted = std::mem::take(scout.visitor).wanted;
            wanted.is_last = is_last;
            (replay.visitor).names(collector.answer(wanted, scout.objects()));

            for (bytes, (time, offset)) in records::split(&sorted).zip(places) {
                replay.feed(Timed {
                    bytes,
                    time,
                    offset,
                })?;
            }
            batch.stopped.map_or(Ok(()), |time| replay.end(time))?;

            // Both have seen the same, so they give up the same address spaces, and count their turns alike.
            let time = scout.last_time;
            if let Some((objects, in_use)) = scout.tidy() {
                collector.keep_only(objects, in_use, time);
            }
            if let Some((objects, in_use)) = replay.tidy() {
                objects.keep_only(in_use, |_| false);
            }
            if let Some(times) = batch.ends {
                let before = std::mem::replace(&mut lost, replay.losses());
                (replay.visitor).interval(Interval {
                    start: times.start,
                    length: times.end - times.start,
                    lost: lost.samples - before.samples,
                    lost_records: lost.side_band - before.side_band,
                    is_last,
                })?;
            }
        }
        Ok(())
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        self.stopper.stop();
    }
}

/// The places that the samples of one batch are in.
#[derive(Default)]
struct Needs {
    wanted: Wanted,
    /// Each address, with the version of its address space.
    seen: FxHashSet<(u64, u64)>,
}

impl Visitor for Needs {
    fn sample(&mut self, sample: &Sample) -> Result<()> {
        let Sample {
            kernel,
            user,
            space,
            ..
        } = sample;
        // Only the names tell which were interrupted, and which are return addresses.
        for address in kernel.iter().map(|it| it.get()) {
            let both = [address, address.wrapping_sub(1)];
            (self.wanted.names).extend(both.map(|it| Site::kernel(it).place));
        }
        for address in (0..user.len()).map(|index| user.lookup_address(index)) {
            let is_new = self.seen.insert((address, space.version));
            if let Some(site) = is_new.then(|| space.locate(address)).flatten() {
                self.wanted.names.insert(site.place);
                self.wanted.names.extend(site.listed);
            }
        }
        Ok(())
    }
}
