// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Recognises the code of libgcc and glibc that moves a thread to another stack, where their rows
//! describe neither the old stack nor the new. Positions count from the start of a function.

use super::super::arch::Arch;
use super::super::bytes::Reader;
use super::super::rule::{Rule, Value};
use super::aarch64::{bits, first, is_b, is_bl, signed_bits};
use super::x86_64_decode::{decode, Operation};
use core::ops::Range;

/// Where one of libgcc's `_Unwind_` functions enters a handler.
///
/// Each ends by calling a function that overwrites its saved registers with the handler's, and then
/// passes the handler's CFA and address, two neighbouring words of its frame, to a debugger's hook.
pub(in super::super) struct Landing {
    /// The return address of the first of those calls.
    pub(in super::super) start: usize,
    /// The offset of the handler's CFA from FP on x86-64, and from SP on aarch64.
    pub(in super::super) context: i32,
    /// If the code then jumps to an epilogue: the end of the jump, and its target.
    pub(in super::super) jump: Option<(usize, usize)>,
}

pub(in super::super) fn landing(arch: Arch, code: &[u8]) -> Option<Landing> {
    match arch {
        Arch::X86_64 => (0..code.len()).find_map(|at| x86_64_landing(code, at)),
        Arch::Aarch64 => words(code, 0).find_map(|(at, _)| aarch64_landing(code, at)),
    }
}

/// The instructions between the two calls are at most this many.
const BETWEEN_CALLS: usize = 6;

fn x86_64_landing(code: &[u8], call: usize) -> Option<Landing> {
    let [0xe8, _, _, _, _, after @ ..] = code.get(call..)? else {
        return None;
    };
    let (mut rest, mut cfa, mut address) = (after, None, None);
    for _ in 0..BETWEEN_CALLS + 1 {
        // `mov n(%rbp), %reg`. The CFA is the hook's first argument.
        if let [rex @ (0x48 | 0x4c), 0x8b, operands, a, b, c, d, ..] = *rest {
            let offset = Some(i32::from_le_bytes([a, b, c, d]));
            match (rex, operands) {
                (0x48, 0xbd) => cfa = offset,
                _ if operands & 0xc7 == 0x85 => address = offset,
                _ => {}
            }
        }
        match decode(rest)? {
            (Operation::Other, len) => rest = rest.get(len..)?,
            (Operation::Call, _) if cfa?.checked_add(8) == address => {
                return Some(Landing {
                    start: call.wrapping_add(5),
                    context: cfa?,
                    jump: None,
                })
            }
            _ => return None,
        }
    }
    None
}

/// The aarch64 instructions of `code` from `start` on, with their positions.
fn words(code: &[u8], start: usize) -> impl Iterator<Item = (usize, u32)> + Clone + '_ {
    let word = move |at| (at, Reader::at(code, at).u32().unwrap_or(0));
    (start >> 2..code.len() >> 2).map(move |index| word(index << 2))
}

fn aarch64_landing(code: &[u8], call: usize) -> Option<Landing> {
    let mut rest = words(code, call);
    rest.next().filter(|&(_, word)| is_bl(word))?;
    let mut near = rest.clone().take(BETWEEN_CALLS + 1);
    let (hook, _) = near.find(|&(_, word)| is_bl(word))?;
    // `ldr xN, [sp, #n]`, as N and n.
    let mut loads = (rest.clone().take_while(|&(at, _)| at < hook))
        .filter(|(_, word)| word & 0xffc0_03e0 == 0xf940_03e0)
        .map(|(_, word)| (bits(word, 0, 5), bits(word, 10, 12) << 3));
    let (_, cfa) = loads.clone().find(|&(register, _)| register == 0)?;
    loads.find(|&(_, offset)| offset == cfa.wrapping_add(8))?;
    // The first jump or return ends the path.
    let (at, word) = rest.find(|&(_, word)| is_b(word) || matches!(word >> 21, 0x6b0 | 0x6b2))?;
    let target = at.checked_add_signed((signed_bits(word, 0, 26) as isize) << 2);
    Some(Landing {
        start: call.wrapping_add(4),
        context: cfa as i32,
        jump: (target.filter(|_| is_b(word))).map(|target| (at.wrapping_add(4), target)),
    })
}

/// The sizes that glibc's `swapcontext` may have. It has one row.
pub(in super::super) const SWAPCONTEXT_SIZES: Range<u32> = 224..320;

/// If `code` is glibc's `swapcontext`, returns the rules that its row hides, in ascending order.
/// On x86-64 they lead to an exact address.
pub(in super::super) fn swapcontext(arch: Arch, code: &[u8]) -> Option<[(Range<usize>, Rule); 3]> {
    match arch {
        Arch::X86_64 => x86_64_swapcontext(code),
        Arch::Aarch64 => aarch64_swapcontext(code),
    }
}

/// It loads SP from the context in `%rdx`, then other registers, and pushes the context's PC.
fn x86_64_swapcontext(code: &[u8]) -> Option<[(Range<usize>, Rule); 3]> {
    const RDX: u8 = 1;
    let end_of = |from: usize, within: usize, bytes: &[u8]| {
        let starts = |at: &usize| Reader::at(code, *at).rest().starts_with(bytes);
        let at = (from..from.saturating_add(within)).find(starts)?;
        Some(at.wrapping_add(bytes.len()))
    };
    let loaded = end_of(0, code.len(), &[0x48, 0x8b, 0xa2, 0xa0, 0, 0, 0])?;
    let pushed = end_of(loaded, 32, &[0x48, 0x8b, 0x8a, 0xa8, 0, 0, 0, 0x51])?;
    let returned = end_of(pushed, 32, &[0x31, 0xc0, 0xc3])?;
    let in_context = Rule {
        sp: Value::AtCfa(0xa0),
        ..Rule::new(RDX, 0, Value::AtCfa(0xa8), Value::AtCfa(0x78))
    };
    let on_stack = Rule::new(Arch::X86_64.sp(), 8, Value::AtCfa(-8), Value::Same);
    Some([
        (loaded..pushed, in_context),
        (pushed..returned, on_stack),
        // It needs only two.
        (0..0, on_stack),
    ])
}

/// It saves x30 as the context's x1, and points x30 to a stub that undoes this.
fn aarch64_swapcontext(code: &[u8]) -> Option<[(Range<usize>, Rule); 3]> {
    const BTI_J: u32 = 0xd503_249f;
    const MOV_X30_X1: u32 = 0xaa01_03fe;
    const RET: u32 = 0xd65f_03c0;
    const ADD_X2_X0_40: u32 = 0x9100_a002;
    const X1_IN_CONTEXT: i32 = 192;
    let mut rest = words(code, 0);
    let (replaced, _) = rest.find(|(_, word)| word & 0x9f00_001f == 0x1000_001e)?;
    let (moved, _) = rest.find(|&(_, word)| word == ADD_X2_X0_40)?;
    let (stub, _) =
        rest.find(|&(at, _)| first(Reader::at(code, at).rest()) == [BTI_J, MOV_X30_X1, RET])?;
    let leaf = |ra| Rule::new(Arch::Aarch64.sp(), 0, ra, Value::Same);
    let saved = |register, offset| leaf(Value::AtRegister { register, offset });
    let in_x1 = leaf(Value::Register {
        register: 1,
        offset: 0,
    });
    let [replaced, moved] = [replaced, moved].map(|at| at.wrapping_add(4));
    Some([
        (replaced..moved, saved(0, X1_IN_CONTEXT)),
        (moved..stub, saved(2, X1_IN_CONTEXT - 40)),
        (stub..stub.wrapping_add(8), in_x1),
    ])
}

/// Where aarch64's `setcontext` finds x30, with the context as its CFA.
pub(in super::super) const X30_IN_CONTEXT: Value = Value::AtCfa(424);

/// If `head` is the part of aarch64's `setcontext` before its rows describe the context, returns
/// the position from which that has moved from x0 to x9.
pub(in super::super) fn setcontext_move(head: &[u8]) -> Option<usize> {
    const MOV_X9_X0: u32 = 0xaa00_03e9;
    const MOV_X0_X9: u32 = 0xaa09_03e0;
    let (at, _) = (words(head, 0).take(2)).find(|&(_, word)| word == MOV_X9_X0)?;
    let ends_with_move = head.ends_with(&MOV_X0_X9.to_le_bytes());
    ends_with_move.then_some(at.wrapping_add(4))
}
