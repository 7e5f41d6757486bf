//! Recordings, symbols and reports.
//!
//! [`recording`] writes `perf.data` and replays it as whole samples, [`symbols`] gives addresses
//! their names, and [`report`] is the `sframe report` command. None of it needs the module.

#![forbid(unsafe_code)]

mod escape;
pub mod recording;
pub mod report;
pub mod symbols;

pub use escape::printable;
