//! The agent in a process of its own, fed with known records, and receivers on loopback.

#[path = "../../../report/tests/support/mod.rs"]
mod support;

mod decode;
mod failures;
mod folder;
mod formats;
mod receiver;
mod settings;
mod stand_in;
