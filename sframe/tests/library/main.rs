// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Tests of the library through its public interface, as one program so that it links once.

mod contexts;
mod eh_frame;
mod fixtures;
mod hostile;
mod layout;
mod pieces;
mod properties;
mod regressions;
mod reuse;
mod scanning;
mod support;
mod walking;
