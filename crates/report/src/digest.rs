//! Makes profiles for pprof of each interval, for `sframe agent`.

use anyhow::Result;
use sframe_unwind_common::clock;
use sframe_unwind_pprof::Profile;
use sframe_unwind_recording::live::{Interval, Live};
use sframe_unwind_recording::{EventInfo, Sample, Shares};

use crate::frames::{FrameId, Frames};
use crate::live::{follow, Tally};
use crate::options::Options;
use crate::pprof::{Owner, Sums};
use crate::stacks::Total;

/// All samples of one interval.
pub struct Digest {
    pub interval: Interval,
    /// One for each event.
    pub profiles: Vec<Profile>,
    pub shares: Shares,
}

/// Labels the samples of a recording that goes on, and takes their sums.
pub trait Digester {
    /// Is told of a cgroup that was made while the recording went on.
    fn cgroup(&mut self, id: u64, path: &[u8]);

    fn labels(&mut self, owner: &Owner) -> Vec<(String, String)>;

    fn take(&mut self, digest: Digest);
}

/// Returns when the recording has ended.
pub fn digest(live: &Live, digester: &mut impl Digester) -> Result<()> {
    let events = &live.description.events;
    let options = Options {
        idle: true,
        lines: true,
        ..Options::default()
    };
    let all = AllSums {
        events,
        sums: events.iter().map(|_| Sums::default()).collect(),
        shares: Shares::default(),
        digester,
    };
    follow(live, &options, (0..events.len()).collect(), all)
}

struct AllSums<'a, D> {
    events: &'a [EventInfo],
    sums: Vec<Sums>,
    shares: Shares,
    digester: &'a mut D,
}

impl<D: Digester> Tally for AllSums<'_, D> {
    fn add(&mut self, sample: &Sample, stack: &[FrameId], frames: &Frames) {
        self.sums[sample.event].add(sample, stack, frames);
        self.shares.add(sample);
    }

    fn forget_frames(&mut self) {
        self.sums.iter_mut().for_each(Sums::forget_frames);
    }

    fn cgroup(&mut self, id: u64, path: &[u8]) {
        self.digester.cgroup(id, path);
    }

    fn interval(&mut self, interval: Interval, _: Total) -> Result<()> {
        let start = clock::wall_time(interval.start);
        let profile = |(sums, event): (&mut Sums, _)| Profile {
            start,
            length: interval.length,
            ..std::mem::take(sums).finish(event, |owner| self.digester.labels(owner))
        };
        let profiles = self.sums.iter_mut().zip(self.events).map(profile).collect();
        self.digester.take(Digest {
            interval,
            profiles,
            shares: std::mem::take(&mut self.shares),
        });
        Ok(())
    }
}
