//! `sframe agent`: samples the whole machine, and delivers a profile of each interval.
//!
//! The main thread is the recorder. A second one sums up its samples, gives them their `labels`, and has
//! `delivery` write the profiles: to the folder's `store`, and to the `spool` of each `server`. Each spool
//! has a thread that empties it, so no server can hold up the other two. `metrics` counts all that.

#![forbid(unsafe_code)]
// `eprintln!` panics if it cannot write.
#![deny(clippy::print_stderr)]

mod cgroups;
mod client;
mod delivery;
mod labels;
mod metrics;
mod options;
mod server;
mod spool;
mod store;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{ensure, Result};
use sframe_unwind_recorder::record::Machine;
use sframe_unwind_recording::live::{self, Open, Stopper};

use self::delivery::Delivery;
pub use self::options::Args;

/// Returns when a signal has ended the recording.
pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.interval >= Duration::from_secs(1),
        "give an --interval of at least a second"
    );
    // The kernel would in time round each small heap up to huge pages, which doubles the agent's memory.
    rustix::thread::disable_transparent_huge_pages(true)?;
    let machine = Machine {
        frequency: args.freq,
        off_cpu: args.off_cpu,
    };
    serve(&args, |open| machine.stream(open))
}

/// Delivers the recording that `record` makes. Its first event is a clock, and any second has looks at waits.
pub fn serve<T>(args: &Args, record: impl FnOnce(Open) -> Result<T>) -> Result<T> {
    let mut delivery = Delivery::new(args)?;
    let announce = delivery.announcer();
    let record = |open: Open| {
        record(Box::new(|events, capture| {
            Ok(open(events, capture)?.on_start(announce))
        }))
    };
    let recorded = live::run(args.interval, &Stopper::default(), record, |live| {
        sframe_unwind_report::digest(live, &mut delivery)
    });
    delivery.finish();
    recorded
}
