//! Makes the [`Profile`] of each interval, for `sframe top`.

use anyhow::Result;
use sframe_unwind_common::host_name;
use sframe_unwind_recording::live::{Interval, Live};
use sframe_unwind_recording::{EventInfo, Sample, Shares};

use crate::frames::{FrameId, Frames};
use crate::labels::{Detail, LabelId, Labels};
use crate::live::{follow, Tally};
use crate::options::Options;
use crate::profile::Profile;
use crate::stacks::{Stacks, Total};
use crate::title::Programs;

/// Calls `each` with the first event's profile of every interval, until the recording ends.
pub fn watch(
    live: &Live,
    options: &Options,
    each: impl FnMut(Profile) -> Result<()>,
) -> Result<()> {
    let watch = Watch {
        options,
        event: &live.description.events[0],
        labels: Labels::new(options, Detail::Kinds),
        path: Vec::new(),
        sums: Sums::default(),
        each,
    };
    follow(live, options, vec![0], watch)
}

#[derive(Default)]
struct Sums {
    stacks: Stacks,
    total: Total,
    shares: Shares,
    programs: Programs,
}

struct Watch<'a, F> {
    options: &'a Options,
    event: &'a EventInfo,
    labels: Labels<'a>,
    path: Vec<LabelId>,
    sums: Sums,
    each: F,
}

impl<F: FnMut(Profile) -> Result<()>> Tally for Watch<'_, F> {
    fn add(&mut self, sample: &Sample, stack: &[FrameId], frames: &Frames) {
        if !sample.is_own_work() {
            self.labels.path(sample, stack, frames, &mut self.path);
            self.sums.stacks.add(&self.path, sample.weight);
            self.sums.total.add(sample.weight);
            self.sums.shares.add(sample);
            self.sums.programs.add(sample);
        }
    }

    fn forget_frames(&mut self) {
        self.labels.forget_frames();
    }

    fn interval(&mut self, interval: Interval, idle: Total) -> Result<()> {
        let sums = std::mem::take(&mut self.sums);
        let labels = std::mem::replace(&mut self.labels, Labels::new(self.options, Detail::Kinds));
        (self.each)(Profile {
            title: (sums.programs).title(self.event, Some(&host_name()), interval.length),
            event: self.event.clone(),
            interval,
            total: sums.total,
            idle,
            shares: sums.shares,
            stacks: sums.stacks.into_vec(),
            labels: labels.list,
        })
    }
}
