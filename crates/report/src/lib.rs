//! Reports: [`write()`] makes one of any source of samples, and [`run`] is the `sframe report` command.
//! [`diff`] compares two sources, and [`watch()`] and [`digest()`] sum up each interval of a live one.
//!
//! `samples` goes through the source, `filter` chooses, `frames` names each address, and `script` adds an interpreter's frames.
//! `labels` makes the names that are shown, and `stacks` sums them up. Each format has a file of its own.

#![forbid(unsafe_code)]
// `eprintln!` panics if it cannot write.
#![deny(clippy::print_stderr)]

mod calls;
mod command;
pub mod diff;
mod digest;
mod filter;
mod firefox;
mod flags;
mod folded;
mod frame;
mod frames;
mod json;
mod labels;
mod live;
mod measure;
mod options;
mod output;
mod page;
mod pprof;
mod profile;
mod samples;
mod script;
mod span;
mod stacks;
mod summed;
mod svg;
mod text;
mod title;
mod tree;
mod values;
mod waits;
mod watch;

use std::io::{BufWriter, Write};

use anyhow::{anyhow, bail, ensure, Result};
use sframe_unwind_common::{printable, say};
use sframe_unwind_recording::{EventInfo, Role, Source};

pub use self::command::{run, Args};
pub use self::digest::{digest, Digest, Digester};
pub use self::frame::Kind;
pub use self::labels::Label;
pub use self::measure::Measure;
pub use self::options::{Format, Group, Options, Pattern, View};
pub use self::output::Destination;
pub use self::pprof::Owner;
pub use self::profile::Profile;
use self::samples::Samples;
pub use self::span::Window;
pub use self::stacks::Total;
pub use self::tree::Row;
pub use self::watch::watch;
pub use sframe_unwind_script::Shown;

/// Writes a report on the samples of `source`. An error of `out` is an [`std::io::Error`].
pub fn write(source: &mut dyn Source, options: &Options, out: impl Destination) -> Result<()> {
    let events = choose_events(options, source)?;
    options.check()?;
    let at_terminal = out.is_terminal();
    ensure!(
        !(at_terminal && options.format == Format::Pprof),
        "pprof's format is not text; name a file with -o"
    );
    let mut out = BufWriter::with_capacity(1 << 16, out);
    let mut samples = Samples::new(options, source, events, at_terminal);
    match options.format {
        Format::Text if options.view == View::Waits => waits::write(&mut samples, &mut out),
        Format::Text => text::write(&mut samples, at_terminal, &mut out),
        Format::Folded => folded::write(&mut samples, &mut out),
        Format::Json => json::write(&mut samples, &mut out),
        Format::Svg => svg::write(&mut samples, &mut out),
        Format::Pprof => pprof::write(&mut samples, &mut out),
        Format::Firefox => firefox::write(&mut samples, &mut out),
        Format::Perf => bail!("only a file can be copied for perf"),
    }?;
    Ok(out.flush()?)
}

/// Returns the indices of the events to report.
fn choose_events(options: &Options, source: &dyn Source) -> Result<Vec<usize>> {
    let events = &source.description().events;
    let having = |test: &dyn Fn(&EventInfo) -> bool| {
        Vec::from_iter((0..events.len()).filter(|&index| test(&events[index])))
    };
    let named = having(&|event| event.role != Role::Marks).into_iter();
    let names = Vec::from_iter(named.map(|index| printable(&events[index].name))).join(", ");

    if options.view == View::Waits {
        let off_cpu = having(&|event| event.off_cpu);
        ensure!(
            options.format == Format::Text,
            "--view waits is text; for other formats, leave it out"
        );
        ensure!(
            !off_cpu.is_empty(),
            "{} has no waits; record with --off-cpu --wakers",
            printable(source.name())
        );
        return Ok(off_cpu);
    }
    if let Some(wanted) = &options.event {
        let exact = events.iter().position(|event| event.name == *wanted);
        let unmodified = |event: &EventInfo| {
            event
                .name
                .rsplit_once(':')
                .is_some_and(|(name, _)| name == wanted)
        };
        let found = exact.or_else(|| events.iter().position(unmodified));
        let name = printable(source.name());
        let missing = || anyhow!("{name} has no event `{wanted}`; choose from {names}");
        return found.map(|index| vec![index]).ok_or_else(missing);
    }
    // JSON has each sample once, under the event that has taken it.
    let wall = having(&|event| event.role == Role::Wall);
    if !wall.is_empty() && options.format != Format::Json {
        return Ok(wall);
    }
    let shown = having(&|event| !matches!(event.role, Role::Marks | Role::Wakers | Role::Wall));
    ensure!(
        !shown.is_empty(),
        "{} has no event to show",
        printable(source.name())
    );
    if shown.len() == 1 || matches!(options.format, Format::Text | Format::Json) {
        return Ok(shown);
    }
    // The agent always samples the CPUs, and a recording has waits because they were asked for.
    let waits = events.iter().position(|event| event.off_cpu);
    let index = waits.filter(|_| !source.is_summed()).unwrap_or(0);
    let name = printable(&events[index].name);
    say(format_args!("showing {name}; --event chooses from {names}"));
    Ok(vec![index])
}
