//! The way of records from the recorder to a report.
//!
//! The recorder gives records to an [`Intake`], which secures the names that they will need and
//! passes them to a [`Sink`]. [`FileSink`] is the one that writes `perf.data`, as
//! `docs/recording-format.md` describes it.
//!
//! On the way back, [`Order`] sorts records by time, and [`Replay`] is fed them one by one. It
//! gives each whole [`Sample`] to a [`Visitor`]. A report asks a [`Source`] for that, such as a
//! [`Recording`] on disk, the [`Stock`] file of `perf record`, or the agent's [`Folder`].
//! [`live`] joins both ways without a file. None of this needs the module.

#![forbid(unsafe_code)]
// `eprintln!` panics if it cannot write.
#![deny(clippy::print_stderr)]

mod arguments;
mod calls;
mod event;
mod features;
mod file_sink;
mod folder;
mod gap;
mod held;
mod hits;
mod input;
mod intake;
mod last_stack;
mod layout;
pub mod live;
mod memo;
mod namer;
mod order;
mod perf_header;
mod periods;
mod reader;
mod records;
mod replay;
mod salvage;
mod sample;
mod shortfall;
pub mod side_band;
mod sieve;
mod source;
mod stock;
mod summary;
mod tasks;
mod undefer;
mod waits;

pub use arguments::{Argument, ArgumentKind, Value};
pub use event::Event;
pub use file_sink::FileSink;
pub use folder::{Choice, Folder, Placed};
pub use gap::Gap;
pub use input::Input;
pub use intake::{Ending, Intake, Sink};
pub use layout::{Description, EventInfo, Role, Trailer};
pub use order::{Order, Timed};
pub use reader::Recording;
pub use records::UserStack;
pub use replay::{Losses, Replay, Replayed, Visitor};
pub use sample::{Course, Sample, Wait};
pub use shortfall::Shortfall;
pub use source::Source;
pub use stock::Stock;
pub use summary::{Fault, Nameless, Rule, Shares, Summary};
