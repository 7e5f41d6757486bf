//! The samples that a report is about: filtered, and with their frames looked up.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{anyhow, Result};
use sframe_unwind_common::{printable, say};
use sframe_unwind_recording::{EventInfo, Gap, Losses, Role, Sample, Source, Visitor};
use sframe_unwind_symbols::{boot_id, Debuginfod, Objects, Search, Symbols};

use super::filter::Filter;
use super::frames::{FrameId, Frames};
use super::options::{Format, Options};
use super::script::Scripts;
use super::span;
use super::stacks::{Total, Unit};

/// Work that is done sooner shows no progress.
const PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Samples<'a> {
    pub options: &'a Options,
    pub source: &'a dyn Source,
    /// The indices of the events to report. Only text and JSON get more than one.
    pub events: Vec<usize>,
    pub frames: Frames<'a>,
    /// These three are known once the samples have been gone through.
    pub objects: Objects,
    /// By event, what was left out as the idle task's.
    pub idle: Vec<Total>,
    /// The waker of a wait is given just before that.
    pub shows_wakers: bool,
    weights_differ: bool,
    shows_progress: bool,
}

impl<'a> Samples<'a> {
    pub fn new(
        options: &'a Options,
        source: &'a mut dyn Source,
        events: Vec<usize>,
        at_terminal: bool,
    ) -> Self {
        let search = Search {
            same_boot: source.description().boot_id == boot_id(),
            began: source.description().wall_time,
            folders: (options.debug_dir.iter().cloned().chain(source.cache())).collect(),
            debuginfod: Debuginfod::from_env(),
        };
        let symbols = Symbols::new(search, source.take_symbols());
        // JSON is printed while the work goes on, and the two would mix.
        let shows_progress =
            io::stderr().is_terminal() && !(at_terminal && options.format == Format::Json);
        Samples {
            options,
            source,
            events,
            frames: Frames::new(options, symbols),
            objects: Objects::default(),
            idle: Vec::new(),
            shows_wakers: false,
            weights_differ: false,
            shows_progress,
        }
    }

    /// Returns the event of a format that shows only one.
    pub fn event(&self) -> &EventInfo {
        &self.source.description().events[self.events[0]]
    }

    /// Returns what such a format counts in, once the samples have been gone through.
    pub fn unit(&self) -> Unit {
        match self.event() {
            event if event.is_timed() => Unit::Microseconds,
            event if event.is_in_bytes() => Unit::Bytes,
            event if !event.clock && self.weights_differ => Unit::Events,
            _ => Unit::Samples,
        }
    }

    /// Returns the nanoseconds of the recording that the report covers.
    pub fn length(&self) -> Result<u64> {
        let span = span::of(self.source)?;
        let window = self.options.time.map(|window| window.within(&span));
        Ok(span::length(&span::overlap(
            &span,
            &window.unwrap_or(0..u64::MAX),
        )))
    }

    /// Calls `each` with every sample that passes the filters, and its frames, innermost first.
    ///
    /// The program's frames are no part of the module's own work. Only JSON shows them there.
    pub fn for_each(
        &mut self,
        mut each: impl FnMut(&Sample, &[FrameId], &Frames) -> io::Result<()>,
    ) -> Result<()> {
        self.for_each_with_scripts(|sample, stack, frames, _| each(sample, stack, frames))
    }

    /// The same, for a format that has a place of its own for a script's frames.
    pub fn for_each_with_scripts(
        &mut self,
        each: impl FnMut(&Sample, &[FrameId], &Frames, &Scripts) -> io::Result<()>,
    ) -> Result<()> {
        let span = self.options.time.map(|_| span::of(self.source));
        let events = &self.source.description().events;
        let mut pass = Pass {
            filter: Filter::new(self.options, events, self.events.clone(), span.transpose()?),
            frames: &mut self.frames,
            each,
            event: self.events[0],
            weights: (u64::MAX, 0),
            progress: self.shows_progress.then(|| Progress {
                due: Instant::now() + PATIENCE,
                shown: false,
            }),
        };
        pass.filter.shows_wakers = self.shows_wakers;
        let replayed = self.source.replay(&mut pass);
        let Pass {
            filter,
            weights,
            progress,
            ..
        } = pass;
        drop(progress);
        let replayed = replayed.map_err(|error| match error.is::<io::Error>() {
            true => error,
            false => anyhow!("{} {error}", printable(self.source.name())),
        })?;

        (self.objects, self.weights_differ) = (replayed.objects, weights.0 < weights.1);
        warn_of(replayed.losses);
        let trailer = self.source.trailer();
        Gap::explain(&trailer.gaps).into_iter().for_each(say);
        trailer.shortfalls.iter().for_each(|it| say(it.explain()));
        let idle: u64 = filter.idle.iter().map(|it| it.samples).sum();
        match filter.why_empty() {
            Some(reason) => say(format_args!("{}: {reason}", self.source.name())),
            // Text has a line of its own for them.
            None if idle > 0 && self.options.format != Format::Text => say(format_args!(
                "{idle} samples of the idle task are left out; --idle shows them"
            )),
            None => {}
        }
        self.idle = filter.idle;
        if filter.kept > 0
            && !self.source.is_summed()
            && (self.options.inline || (self.options.lines && !filter.has_scripts))
            && !self.frames.symbols.has_dwarf()
        {
            say("no debug information was found; build with -g, or use --debug-dir or DEBUGINFOD_URLS");
        }
        Ok(())
    }
}

fn warn_of(losses: Losses) {
    if losses.damaged > 0 {
        say(format_args!(
            "{} bytes are part of no whole record, and were passed over; if they told of tasks or \
             mappings, later names may be wrong",
            losses.damaged
        ));
    }
    if losses.samples > 0 {
        say(format_args!(
            "the recorder lost {} samples, which this report lacks",
            losses.samples
        ));
    }
    if losses.side_band > 0 {
        say(format_args!(
            "the recorder lost {} records of tasks and mappings, so names and off-CPU times may be \
             wrong",
            losses.side_band
        ));
    }
}

/// One way through the samples.
struct Pass<'a, 'b, F> {
    filter: Filter<'a>,
    frames: &'a mut Frames<'b>,
    each: F,
    /// The first event to report, and its least and greatest weight, whatever the filters.
    event: usize,
    weights: (u64, u64),
    progress: Option<Progress>,
}

impl<F: FnMut(&Sample, &[FrameId], &Frames, &Scripts) -> io::Result<()>> Visitor
    for Pass<'_, '_, F>
{
    fn sample(&mut self, sample: &Sample) -> Result<()> {
        if sample.event == self.event {
            self.weights = (
                self.weights.0.min(sample.weight),
                self.weights.1.max(sample.weight),
            );
        }
        Ok(self.filter.pass(sample, self.frames, &mut self.each)?)
    }

    fn wants_live_blocks(&self) -> bool {
        self.filter.chooses(Role::Live)
    }

    fn fields(&mut self, fields: &[u8]) {
        self.filter.scripts.decoder.learn(fields);
    }

    fn progress(&mut self, fraction: f64) {
        let now = Instant::now();
        if let Some(progress) = self
            .progress
            .as_mut()
            .filter(|progress| progress.due <= now)
        {
            let percent = fraction * 100.0;
            let _ = write!(
                io::stderr(),
                "\rsframe: reading the recording, {percent:.0}%"
            );
            progress.due = now + PATIENCE / 5;
            progress.shown = true;
        }
    }
}

/// A line on the terminal, which is wiped in the end.
struct Progress {
    due: Instant,
    shown: bool,
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
