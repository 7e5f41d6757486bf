//! What all crates of the command share: clocks, `/proc`, values of options, and the one way to print users' text.

#![forbid(unsafe_code)]
// `eprintln!` panics if it cannot write.
#![deny(clippy::print_stderr)]

pub mod clock;
mod escape;
pub mod file;
pub mod parse;
pub mod task;

use std::io::{self, Write};

pub use escape::{decode, hex, printable, printable_json};

/// Returns a number with its noun, such as `1 sample` or `2 samples`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn host_name() -> String {
    decode(rustix::system::uname().nodename().to_bytes())
}

/// Prints a line on standard error, which may be closed or on a full disk.
pub fn say(message: impl std::fmt::Display) {
    let line = format!("sframe: {}\n", printable(&message.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}
