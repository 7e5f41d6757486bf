//! The `sframe report` command: from its command line to [`Options`], a file and an output.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail, ensure, Result};
use jiff::Zoned;
use sframe_unwind_common::{printable, say};
use sframe_unwind_recording::{Choice, Folder, Input, Recording};

use crate::flags::{percent, Selection};
use crate::options::{Format, Group, Options, View};
use crate::output::{Destination, Output};
use crate::summed::Part;

/// Symbolize a recording, and print or export it
#[derive(clap::Args, Debug)]
pub struct Args {
    /// The recording, by `sframe record` or `perf record`, or the folder of `sframe agent`; `-` is standard input
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    input: PathBuf,

    /// Write to FILE, not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The kind of report [default: by the ending of -o's file, or else text]
    #[arg(long, value_enum)]
    format: Option<Format>,

    /// What stacks begin with [default: process, but thread in folded stacks]
    #[arg(long, value_enum)]
    group: Option<Group>,

    /// Begin stacks at the innermost function, in text, a flame graph or folded stacks
    #[arg(long, alias = "inverted")]
    invert: bool,

    /// A flame graph's title [default: what was recorded, where and for how long]
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,

    /// How to arrange the samples [default: callees]
    #[arg(long, value_enum, help_heading = "Text")]
    view: Option<View>,

    /// Leave out what has less than this share of the total
    #[arg(long, visible_alias = "percent-limit", value_name = "PERCENT", default_value_t = Options::default().threshold, value_parser = percent, help_heading = "Text")]
    threshold: f64,

    /// Show numbers of samples beside the percentages, not times or events
    #[arg(short = 'n', long, help_heading = "Text")]
    show_nr_samples: bool,

    /// Rank functions by their own share, each above its callers, as perf does
    #[arg(long, help_heading = "Text")]
    no_children: bool,

    /// Accepted for perf's sake: totals are shown by default
    #[arg(long = "children", hide = true, overrides_with = "no_children")]
    _children: bool,

    /// Accepted for perf's sake: a report is never interactive
    #[arg(long = "stdio", hide = true)]
    _stdio: bool,

    #[command(flatten)]
    selection: Selection,

    #[command(flatten)]
    part: Part,
}

impl Args {
    fn options(self) -> Options {
        let named = self.output.as_deref().map(Format::of_file);
        let format = self.format.or(named).unwrap_or(Format::Text);
        let view = match self.invert || (self.no_children && format == Format::Text) {
            true => View::Callers,
            false => View::Callees,
        };
        Options {
            format,
            group: self.group,
            invert: self.invert,
            title: self.title,
            view: self.view.unwrap_or(view),
            threshold: self.threshold,
            show_nr_samples: self.show_nr_samples,
            ..self.selection.options()
        }
    }
}

/// Reports on a file. A reader that goes away early is no error.
pub fn run(args: Args) -> Result<()> {
    let input = args.input.clone();
    let path = args.output.clone().filter(|path| path.as_os_str() != "-");
    let (part, options) = (args.part.clone(), args.options());
    let times = part.times(&Zoned::now())?;
    let mut recording = open(&input, part.choice(&input, times, &options)?)?;
    let has_addresses = matches!(options.format, Format::Json | Format::Perf);
    let output = Output::new(path.as_deref(), &[&input], has_addresses)?;
    let written = match (options.format, &mut recording) {
        (Format::Perf, Input::Own(recording)) => copy_for_perf(recording, &options, output),
        (Format::Perf, _) => bail!("{} is perf's own, and needs no copy", Input::name(&input)),
        (_, recording) => crate::write(recording.source(), &options, output),
    };
    conclude(written, path.as_deref())
}

/// Opens a recording, or with a `choice` a folder, and says what is wrong with it.
pub(super) fn open(path: &Path, choice: Option<Choice>) -> Result<Input> {
    let name = Input::name(path);
    let input = match choice {
        Some(choice) => Folder::open(path, choice).map(Input::Folder),
        None => Input::open(path),
    };
    let input = input.map_err(|error| anyhow!("{} {error}", printable(&name)))?;
    for flaw in input.flaws() {
        say(format_args!("{name} {flaw}"));
    }
    Ok(input)
}

/// Explains a failure to write to `path`, or to standard output.
pub(super) fn conclude(written: Result<()>, path: Option<&Path>) -> Result<()> {
    let Err(error) = written else {
        return Ok(());
    };
    match (error.downcast_ref::<io::Error>(), path) {
        (Some(error), _) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        (Some(error), Some(path)) => Err(anyhow!("cannot write {}: {error}", path.display())),
        (Some(error), None) => Err(anyhow!("cannot write the report: {error}")),
        (None, _) => Err(error),
    }
}

fn copy_for_perf(recording: &Recording, options: &Options, mut output: Output) -> Result<()> {
    ensure!(
        !options.has_filter(),
        "--format perf copies every sample; give the filters to perf"
    );
    ensure!(
        !output.is_terminal(),
        "perf's format is not text; name a file with -o"
    );
    output.expect_kernel_addresses();
    let mut output = BufWriter::with_capacity(1 << 16, output);
    recording.write_undeferred(&mut output)?;
    Ok(output.flush()?)
}
