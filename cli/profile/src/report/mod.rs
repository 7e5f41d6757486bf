//! The report command.
