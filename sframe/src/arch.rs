// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The architectures, and the DWARF numbers of the registers that unwinding needs.

/// The most callee-saved registers that an architecture has, SP, FP and RA aside.
pub const MAX_CALLEE_SAVED: usize = 10;

/// A little-endian 64-bit architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// AMD64.
    X86_64,
    /// 64-bit Arm.
    Aarch64,
}

impl Arch {
    /// The stack pointer.
    pub const fn sp(self) -> u8 {
        match self {
            Self::X86_64 => 7,
            Self::Aarch64 => 31,
        }
    }

    /// The frame pointer.
    pub const fn fp(self) -> u8 {
        match self {
            Self::X86_64 => 6,
            Self::Aarch64 => 29,
        }
    }

    /// The column of the return address. Only on aarch64 is it a register.
    pub const fn ra(self) -> u8 {
        match self {
            Self::X86_64 => 16,
            Self::Aarch64 => 30,
        }
    }

    /// The position of `register` among the callee-saved registers other than SP and FP.
    pub(super) const fn callee_saved_index(self, register: u8) -> Option<usize> {
        match (self, register) {
            (Self::X86_64, 3) => Some(0),
            (Self::X86_64, 12..=15) => Some(register.wrapping_sub(11) as usize),
            (Self::Aarch64, 19..=28) => Some(register.wrapping_sub(19) as usize),
            _ => None,
        }
    }
}
