// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Reads machine code, for the few places that no table describes.

pub(super) mod aarch64;
mod branches;
pub(super) mod first_frame;
pub(super) mod prologue;
pub(super) mod scan;
pub(super) mod switch;
pub(super) mod x86_64;
mod x86_64_decode;

use super::arch::Arch;
use super::stack::End;
use super::walk::Memory;
use core::ops::Range;

/// In bytes of aarch64 code.
const LONGEST_PROLOGUE: u64 = 12 * 4;

/// The instructions of one executable mapping of a process.
pub(super) struct Instructions<'a, M> {
    pub(super) memory: &'a mut M,
    pub(super) mapping: Range<u64>,
}

/// Turns memory that cannot be read at all into `None`.
pub(super) fn if_readable(word: Result<u64, End>) -> Result<Option<u64>, End> {
    match word {
        Err(end) if end.needs_sleep() => Err(end),
        word => Ok(word.ok()),
    }
}

/// Returns the size of the code that calls `rt_sigreturn`, if `word` is its start.
fn signal_return_size(arch: Arch, word: u64) -> Option<u64> {
    match arch {
        Arch::X86_64 => x86_64::signal_return_size(word),
        Arch::Aarch64 => (word == aarch64::SIGNAL_RETURN).then_some(8),
    }
}

impl<M: Memory> Instructions<'_, M> {
    /// The eight bytes at `address`. Those that are outside the mapping or unreadable are zero,
    /// which starts no sequence that is looked for.
    pub(super) fn word(&mut self, address: u64) -> Result<u64, End> {
        let start = address.min(self.mapping.end.saturating_sub(8));
        if !self.mapping.contains(&address) || start < self.mapping.start {
            return Ok(0);
        }
        let word = if_readable(self.memory.read(start))?.unwrap_or(0);
        Ok(word.wrapping_shr((address.wrapping_sub(start) as u32) << 3))
    }

    /// Returns the instructions around `address`, which may be any number, if it is in code.
    pub(super) fn around(&mut self, address: u64) -> Result<Option<Instructions<'_, M>>, End> {
        let mapping = if self.mapping.contains(&address) {
            self.mapping.clone()
        } else if self.memory.is_code(address)? {
            0..u64::MAX
        } else {
            return Ok(None);
        };
        let memory = &mut *self.memory;
        Ok(Some(Instructions { memory, mapping }))
    }

    /// Whether `address`, which may be any number, follows a call or is a signal's trampoline.
    fn is_return_address(&mut self, arch: Arch, address: u64) -> Result<bool, End> {
        let Some(mut code) = self.around(address)? else {
            return Ok(false);
        };
        let before = code.word(address.wrapping_sub(8))?;
        let last = (before >> 32) as u32;
        Ok(match arch {
            Arch::X86_64 => x86_64::ends_with_call(&before.to_le_bytes()),
            Arch::Aarch64 => aarch64::is_bl(last) || aarch64::is_blr(last),
        } || signal_return_size(arch, code.word(address)?).is_some())
    }

    /// Whether the x86-64 call before `address` can be one that returns.
    fn is_returned_to(&mut self, address: u64) -> Result<bool, End> {
        Ok(!x86_64::is_never_returned_to(
            &self.word(address)?.to_le_bytes(),
        ))
    }

    /// The sixteen bytes at `address`.
    fn bytes(&mut self, address: u64) -> Result<[u8; 16], End> {
        let (low, high) = (self.word(address)?, self.word(address.wrapping_add(8))?);
        Ok((u128::from(high) << 64 | u128::from(low)).to_le_bytes())
    }

    /// Whether `pc` is at the start of the code that calls `rt_sigreturn`, or, if `pc` is not a
    /// return address, anywhere in it or just after it.
    pub(super) fn is_signal_return(
        &mut self,
        arch: Arch,
        pc: u64,
        exact: bool,
    ) -> Result<bool, End> {
        let distances: &[u64] = match (arch, exact) {
            (_, false) => &[0],
            (Arch::X86_64, true) => &[0, 5, 7, 9],
            (Arch::Aarch64, true) => &[0, 4, 8],
        };
        for &distance in distances {
            let length = signal_return_size(arch, self.word(pc.wrapping_sub(distance))?);
            if length.is_some_and(|length| distance <= length) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the return address `pc` is the one that Go puts at the bottom of a goroutine: the
    /// second instruction of `runtime.goexit`, which is a call between a no-op and a no-op or padding.
    pub(super) fn is_goroutine_exit(&mut self, arch: Arch, pc: u64) -> Result<bool, End> {
        Ok(match arch {
            Arch::X86_64 => matches!(
                self.word(pc.wrapping_sub(1))?.to_le_bytes(),
                [0x90, 0xe8, _, _, _, _, 0x90, _]
            ),
            Arch::Aarch64 => aarch64::is_goroutine_exit(&self.bytes(pc.wrapping_sub(4))?),
        })
    }

    /// Goes back through the aarch64 instructions that lead straight up to `pc`, as far as the
    /// longest prologue takes, until `judge` has an answer for one and its address. It is asked only
    /// about those that may have SP as their base. With `past_branches`, the way may lead through
    /// conditional branches that were not taken.
    #[inline]
    pub(super) fn find_before<T>(
        &mut self,
        pc: u64,
        past_branches: bool,
        mut judge: impl FnMut(u64, u32) -> Option<T>,
    ) -> Result<Option<T>, End> {
        let lowest = pc.saturating_sub(LONGEST_PROLOGUE).max(self.mapping.start);
        let (mut at, mut pair) = (pc, None);
        while at > lowest {
            at = at.wrapping_sub(4);
            let instruction = match pair.take() {
                Some(lower) => lower,
                None => match self.memory.read(at & !7) {
                    Ok(word) if at & 4 == 0 => word as u32,
                    Ok(word) => {
                        pair = Some(word as u32);
                        (word >> 32) as u32
                    }
                    Err(End::Busy) => return Err(End::Busy),
                    // Code that has just run is in memory. An aligned read stays in its page.
                    Err(_) => break,
                },
            };
            if aarch64::ends_block(instruction) {
                if !(past_branches && aarch64::is_conditional(instruction)) {
                    break;
                }
            } else if !aarch64::may_name_sp(instruction) {
                continue;
            } else if let Some(answer) = judge(at, instruction) {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    /// Whether `pc` is in the few instructions of `clone` that parent and child share.
    pub(super) fn follows_clone(&mut self, arch: Arch, pc: u64) -> Result<bool, End> {
        let distances: &[u64] = match arch {
            Arch::X86_64 => &[2, 5, 7],
            Arch::Aarch64 => &[4, 8],
        };
        for &distance in distances {
            let code = self.bytes(pc.wrapping_sub(distance))?;
            if match arch {
                Arch::X86_64 => x86_64::is_clone(&code),
                Arch::Aarch64 => aarch64::is_clone(&code, distance),
            } {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Whether `code` starts as only the entry point of a process does.
pub(super) fn starts_process(arch: Arch, code: &[u8]) -> bool {
    match arch {
        Arch::X86_64 => x86_64::starts_process(code),
        Arch::Aarch64 => aarch64::starts_process(code),
    }
}

/// The size of the entry code at the start of `code`, for want of an FDE.
pub(super) fn entry_size(arch: Arch, code: &[u8]) -> usize {
    match arch {
        Arch::X86_64 => x86_64::entry_size(code),
        Arch::Aarch64 => aarch64::entry_size(code),
    }
}

/// Whether `code` is that which glibc's `makecontext` makes a fiber's function return to.
pub(super) fn ends_fiber(arch: Arch, code: &[u8]) -> bool {
    match arch {
        Arch::X86_64 => x86_64::ends_fiber(code),
        Arch::Aarch64 => aarch64::ends_fiber(code),
    }
}
