//! `sframe diff`: what has changed between two recordings.
//!
//! Each `side` is summed up as for a report. `names` finds what is the same in both, `comparison`
//! joins them, and `noise` tells changes from chance. `table` and `graph` write the result.

mod comparison;
mod graph;
mod names;
mod noise;
mod side;
mod table;

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure, Result};
use clap::ValueEnum;
use jiff::Zoned;
use sframe_unwind_common::{printable, say};
use sframe_unwind_recording::{EventInfo, Input, Source};

use self::comparison::Comparison;
use self::side::Side;
use crate::command::{conclude, open};
use crate::flags::Selection;
use crate::options::{Format, Group, Options};
use crate::output::{Destination, Output};
use crate::summed::{self, Moment, Part};

/// Show what has changed between two recordings
#[derive(clap::Args, Debug)]
pub struct Args {
    /// The earlier recording, by `sframe record` or `perf record`, or a folder of `sframe agent`
    #[arg(default_value = "perf.data.old")]
    before: PathBuf,

    /// The later one [default: perf.data, or the same folder]
    after: Option<PathBuf>,

    /// Write to FILE, not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The kind of comparison [default: by the ending of -o's file, or else text]
    #[arg(long, value_enum)]
    format: Option<Form>,

    /// How to make up for recordings of different lengths
    #[arg(long, value_enum, default_value = "share")]
    scale: Scale,

    /// What stacks begin with [default: process, but thread in folded stacks]
    #[arg(long, value_enum)]
    group: Option<Group>,

    /// A flame graph's title
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,

    /// The most rows of a table
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Text")]
    limit: u32,

    /// Also list changes that may be noise
    #[arg(long, help_heading = "Text")]
    all: bool,

    #[command(flatten)]
    selection: Selection,

    #[command(flatten)]
    part: Part,

    /// Compare with as long a time that begins then [default: with one folder, the time just before --since]
    #[arg(long, value_name = "TIME", value_parser = summed::moment, allow_hyphen_values = true, requires = "since")]
    baseline: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Form {
    /// Tables of the largest changes
    Text,
    /// A flame graph of AFTER, red where it has grown and blue where it has shrunk
    Svg,
    /// `STACK BEFORE AFTER`, not scaled
    Folded,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scale {
    /// Compare each function's share of its recording
    Share,
    /// Compare amounts for each second of recording, as for a server under one load
    Time,
    /// Compare amounts as they are, as for two runs that did the same work
    None,
}

pub fn run(args: Args) -> Result<()> {
    let path = args.output.filter(|path| path.as_os_str() != "-");
    let format = match args.format {
        Some(Form::Text) => Format::Text,
        Some(Form::Svg) => Format::Svg,
        Some(Form::Folded) => Format::Folded,
        None => path.as_deref().map_or(Format::Text, Format::of_file),
    };
    ensure!(
        matches!(format, Format::Text | Format::Svg | Format::Folded),
        "the ending of -o's file asks for a format that diff lacks; choose text, svg or folded with --format"
    );
    let options = Options {
        format,
        group: args.group,
        ..args.selection.options()
    };
    options.check()?;
    let after = args.after.unwrap_or_else(|| match args.before.is_dir() {
        true => args.before.clone(),
        false => "perf.data".into(),
    });
    let paths = [&*args.before, &after];
    let output = Output::new(path.as_deref(), &paths, false)?;

    let [mut before, mut after] = open_both(paths, &args.part, args.baseline, &options)?;
    let (before, after) = (before.source(), after.source());
    let events = choose_events(&options, before, after)?;
    let sides = [
        Side::read(before, events[0], &options)?,
        Side::read(after, events[1], &options)?,
    ];
    let comparison = Comparison::new(sides, args.scale)?;

    let at_terminal = output.is_terminal();
    let mut out = BufWriter::with_capacity(1 << 16, output);
    let written = match format {
        Format::Svg => graph::draw(&comparison, args.title, &mut out),
        Format::Folded => graph::fold(&comparison, &mut out),
        _ => table::write(
            &comparison,
            args.limit as usize,
            args.all,
            at_terminal,
            &mut out,
        ),
    };
    conclude(written.and_then(|()| Ok(out.flush()?)), path.as_deref())
}

fn open_both(
    paths: [&Path; 2],
    part: &Part,
    baseline: Option<Moment>,
    options: &Options,
) -> Result<[Input; 2]> {
    let now = Zoned::now();
    let later = part.times(&now)?;
    let is_one_folder = paths[0].is_dir() && paths[0] == paths[1];
    let end = later.end.min(now.timestamp().as_millisecond());
    let length = end.saturating_sub(later.start);
    let earlier = match baseline.map(|it| it.resolve(&now, -1)).transpose()? {
        Some(start) => start..start + length,
        None if !is_one_folder => later.clone(),
        None if part.since.is_some() => later.start - length..later.start,
        None => bail!("give --since, to compare that time of the folder with the one before it"),
    };
    let open = |path: &Path, times| {
        // The flags of a folder leave a recording beside it alone.
        let choice = match path.is_dir() || !paths.iter().any(|it| it.is_dir()) {
            true => part.choice(path, times, options)?,
            false => None,
        };
        let mut input = open(path, choice)?;
        if let Input::Folder(folder) = &mut input {
            folder.name_by_time();
        }
        anyhow::Ok(input)
    };
    Ok([open(paths[0], earlier)?, open(paths[1], later)?])
}

/// Returns the index in each recording of an event that both have.
fn choose_events(options: &Options, before: &dyn Source, after: &dyn Source) -> Result<[usize; 2]> {
    let [first, second] = [before, after].map(|it| &it.description().events);
    if options.event.is_some() {
        let chosen = |source| crate::choose_events(options, source).map(|events| events[0]);
        return Ok([chosen(before)?, chosen(after)?]);
    }
    let shared = first.iter().enumerate().filter_map(|(index, event)| {
        let same = second.iter().position(|it| it.name == event.name);
        let alike = || second.iter().position(|it| bare(it) == bare(event));
        Some([index, same.or_else(alike)?])
    });
    let shared: Vec<_> = shared.collect();
    let names = |events: &[EventInfo]| {
        Vec::from_iter(events.iter().map(|event| printable(&event.name))).join(", ")
    };
    let Some(&chosen) = shared.first() else {
        bail!(
            "{} has {}, and {} has {}; record both with the same -e",
            printable(before.name()),
            names(first),
            printable(after.name()),
            names(second)
        );
    };
    if shared.len() > 1 {
        let name = &first[chosen[0]].name;
        say(format_args!(
            "comparing {name}; --event chooses from {}",
            names(first)
        ));
    }
    Ok(chosen)
}

/// Returns an event's name without modifiers such as `:u` or `:ppp`.
fn bare(event: &EventInfo) -> &str {
    match event.name.rsplit_once(':') {
        Some((name, rest)) if rest.chars().all(|it| "ukhHGpP".contains(it)) => name,
        _ => &event.name,
    }
}
