//! What a report is made from.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::Result;
use sframe_unwind_symbols::Saved;

use crate::{features, Description, Order, Recording, Replay, Replayed, Timed, Trailer, Visitor};

/// Samples, and what is needed to describe and name them.
pub trait Source {
    /// Returns what to call it in a message.
    fn name(&self) -> &str;

    fn description(&self) -> &Description;

    fn trailer(&self) -> &Trailer;

    /// Returns the name of the machine that was recorded.
    fn host(&self) -> Option<String> {
        None
    }

    /// Tells whether each stack says why it ends. If not, all pass for complete.
    fn knows_ends(&self) -> bool {
        true
    }

    /// Tells whether it has only sums of stacks that are named already.
    fn is_summed(&self) -> bool {
        false
    }

    /// Returns where its recorder keeps copies of programs.
    fn cache(&self) -> Option<PathBuf> {
        None
    }

    /// Takes the names that the recorder has secured out of the trailer.
    fn take_symbols(&mut self) -> Vec<Saved>;

    /// Gives every sample to `visitor`, at the time when it becomes whole. An error that is not the
    /// visitor's is a sentence without its subject, the [name](Source::name).
    fn replay(&self, visitor: &mut dyn Visitor) -> Result<Replayed>;
}

/// Bytes of the file between two reports of progress.
const PROGRESS_STEP: u64 = 1 << 20;

impl Recording {
    /// Visits the whole records in order of time, and returns how many bytes were damaged.
    pub(super) fn each_record(&self, visit: impl FnMut(Timed) -> Result<()>) -> Result<u64> {
        let read_at = |bytes: &mut [u8], at| self.file.read_exact_at(bytes, at);
        let mut order = Order::new(self.data.start, &self.description.events);
        order.advance(read_at, self.data.end, true, visit)?;
        Ok(order.passed_over)
    }
}

impl Source for Recording {
    fn name(&self) -> &str {
        &self.name
    }

    fn description(&self) -> &Description {
        &self.description
    }

    fn trailer(&self) -> &Trailer {
        &self.trailer
    }

    fn host(&self) -> Option<String> {
        features::hostname(&self.file)
    }

    fn take_symbols(&mut self) -> Vec<Saved> {
        std::mem::take(&mut self.trailer.objects)
    }

    fn replay(&self, visitor: &mut dyn Visitor) -> Result<Replayed> {
        let mut replay = Replay::new(&self.description.events, visitor);
        let mut reported = 0;
        let passed_over = self.each_record(|record| {
            if record.offset > reported + PROGRESS_STEP {
                reported = record.offset;
                (replay.visitor).progress(reported as f64 / self.data.end as f64);
            }
            replay.feed(record)
        })?;
        replay.end(self.trailer.end_time.unwrap_or(replay.last_time))?;
        let mut replayed = replay.into_replayed();
        replayed.losses.damaged += passed_over;
        Ok(replayed)
    }
}
