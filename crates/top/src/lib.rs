//! `sframe top`: what is hot now.
//!
//! The main thread is the recorder. A second one replays its records, and makes a profile of each
//! interval. Those are printed by `batch`, or go to a third thread, which owns the `screen`: it keeps
//! the `state` that keys change, and has that `draw`n.

#![forbid(unsafe_code)]
// `eprintln!` panics if it cannot write.
#![deny(clippy::print_stderr)]

mod batch;
mod draw;
mod muffler;
mod save;
mod screen;
mod state;
mod targets;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{ensure, Result};
use sframe_unwind_common::parse;
use sframe_unwind_recorder::record;
use sframe_unwind_recording::live::{self, Open, Stopper};
use sframe_unwind_report::{Options, Profile, Shown};

use self::screen::Screen;
use self::state::State;
use self::targets::Targets;

/// Show what is hot now, in a command, in running processes or on the whole machine
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    display: Display,
}

// How to show a recording. A doc comment would become the command's description.
#[derive(clap::Args)]
#[command(next_help_heading = "Display")]
pub struct Display {
    /// The time that each table covers
    #[arg(short = 'd', long, value_name = "TIME", default_value = "2s", value_parser = parse::duration)]
    interval: Duration,
    /// Print one plain table after the other, as without a terminal
    #[arg(long, alias = "stdio")]
    batch: bool,
    /// Stop after so many tables
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// Sort by what functions take with all that they call, not alone
    #[arg(long, alias = "children")]
    by_total: bool,
    /// The most rows of a printed table
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    /// Hide the kernel's frames and threads; time in the kernel counts for the function that entered it
    #[arg(long)]
    no_kernel: bool,
    /// Keep the samples of the idle task
    #[arg(long)]
    idle: bool,
}

impl Args {
    pub fn recording(&self) -> &record::Args {
        &self.targets.0
    }
}

/// Returns the code to exit with.
pub fn run(Args { targets, display }: Args) -> Result<ExitCode> {
    show(&display, targets.0.frames(), |open| {
        record::stream(targets.0, open)
    })
}

/// Shows the recording of one event that `record` makes, until either has ended.
pub fn show<T>(
    display: &Display,
    frames: Shown,
    record: impl FnOnce(Open) -> Result<T>,
) -> Result<T> {
    let stopper = Stopper::default();
    if display.batch || !io::stdout().is_terminal() {
        return follow(display, frames, &stopper, record, batch::printer(display));
    }
    ensure!(
        std::env::var_os("TERM").is_none_or(|name| name != "dumb"),
        "this terminal cannot move its cursor; use --batch"
    );
    let screen = Screen::open(State::new(display.by_total), &stopper)?;
    let result = follow(display, frames, &stopper, record, screen.viewer());
    // What a recording has come to would otherwise go with the screen.
    let last = screen.close();
    let result = result?;
    last?.map_or(Ok(()), batch::printer(display))?;
    Ok(result)
}

/// Records in this thread, and gives `each` the profiles in another.
fn follow<T>(
    display: &Display,
    frames: Shown,
    stopper: &Stopper,
    record: impl FnOnce(Open) -> Result<T>,
    mut each: impl FnMut(Profile) -> Result<()> + Send,
) -> Result<T> {
    let options = &Options {
        frames,
        no_kernel: display.no_kernel,
        idle: display.idle,
        ..Options::default()
    };
    let mut count = 0;
    let counted = move |profile| {
        count += 1;
        if display.iterations == Some(count) {
            stopper.stop();
        }
        each(profile)
    };
    live::run(display.interval, stopper, record, |live| {
        sframe_unwind_report::watch(live, options, counted)
    })
}
