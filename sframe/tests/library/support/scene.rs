// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! A small library with the functions that most walks in the tests go through.

use super::cfi::Fde;
use super::elf::{Elf, TEXT};
use super::process::Process;
use sframe_unwind::arch::Arch;
use sframe_unwind::stack::Sources;

/// Addresses in a function with a 16-byte frame, in an outermost one, in one that a test
/// describes, and in code without rows.
pub const PLAIN: u64 = TEXT + 0x804;
pub const START: u64 = TEXT + 0x824;
pub const SPECIAL: u64 = TEXT + 0x844;
pub const BARE: u64 = TEXT + 0x904;

pub fn elf(arch: Arch, code: &[u8], more: &[Fde]) -> Elf {
    let plain = Fde::new(PLAIN - 4, 0x20, &[0x0e, 16, 0x80 | arch.ra(), 1]);
    let start = Fde::new(START - 4, 0x20, &[0x07, arch.ra()]);
    Elf::new(arch, code).eh_frame(&[&[plain, start], more].concat())
}

pub fn process(arch: Arch, code: &[u8], special: &[u8]) -> Process {
    Process::new(
        &elf(arch, code, &[Fde::new(SPECIAL - 4, 0x20, special)]),
        Sources::ALL,
    )
}
