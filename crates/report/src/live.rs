//! Names the samples of a recording that goes on, for what sums up each interval of it.

use anyhow::Result;
use sframe_unwind_recording::live::{Interval, Live, Watcher};
use sframe_unwind_recording::{Sample, Visitor};
use sframe_unwind_symbols::{Saved, Search, Symbols};

use crate::filter::Filter;
use crate::frames::{FrameId, Frames};
use crate::options::Options;
use crate::stacks::Total;

/// The frames of one batch are few.
const CACHE_BITS: u32 = 12;

/// Keeps nothing from one interval to the next.
pub(super) trait Tally {
    /// Takes a sample that has passed the filters, and its frames, innermost first.
    fn add(&mut self, sample: &Sample, stack: &[FrameId], frames: &Frames);

    /// Is told that frames will be numbered anew.
    fn forget_frames(&mut self);

    fn cgroup(&mut self, _id: u64, _path: &[u8]) {}

    /// `idle` is what was left out of the first event as the idle task's.
    fn interval(&mut self, interval: Interval, idle: Total) -> Result<()>;
}

/// Returns when the recording has ended. `events` are the indices of those to keep.
pub(super) fn follow(
    live: &Live,
    options: &Options,
    events: Vec<usize>,
    tally: impl Tally,
) -> Result<()> {
    live.replay(&mut Namer {
        options,
        filter: Filter::new(options, &live.description.events, events, None),
        frames: frames(options, Vec::new()),
        tally,
    })
}

fn frames(options: &Options, names: Vec<Saved>) -> Frames<'_> {
    Frames::with_cache(options, Symbols::new(Search::here(0), names), CACHE_BITS)
}

struct Namer<'a, T> {
    options: &'a Options,
    filter: Filter<'a>,
    frames: Frames<'a>,
    tally: T,
}

impl<T: Tally> Visitor for Namer<'_, T> {
    fn sample(&mut self, sample: &Sample) -> Result<()> {
        let add = |sample: &Sample, stack: &[FrameId], frames: &Frames, _: &_| {
            self.tally.add(sample, stack, frames);
            Ok(())
        };
        Ok(self.filter.pass(sample, &mut self.frames, add)?)
    }

    fn fields(&mut self, fields: &[u8]) {
        self.filter.scripts.decoder.learn(fields);
    }

    fn cgroup(&mut self, id: u64, path: &[u8]) {
        self.tally.cgroup(id, path);
    }
}

impl<T: Tally> Watcher for Namer<'_, T> {
    fn names(&mut self, names: Vec<Saved>) {
        self.frames = frames(self.options, names);
        self.filter.scripts.forget_frames();
        self.tally.forget_frames();
    }

    fn interval(&mut self, interval: Interval) -> Result<()> {
        let idle = std::mem::take(&mut self.filter.idle[0]);
        self.tally.interval(interval, idle)
    }
}
