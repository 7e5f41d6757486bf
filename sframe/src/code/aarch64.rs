// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Sequences of aarch64 code that mean something to a walk, and one step of a scan.

use super::super::bytes::Reader;
use super::super::rule::Value;
use super::super::stack::End;
use super::super::walk::Memory;
use super::scan::{plus, Flow, Machine};
use super::Instructions;
use core::ops::Range;

const FP: u32 = 29;
const LR: u32 = 30;
const SP: u32 = 31;

const NOP: u32 = 0xd503_201f;
const BTI_C: u32 = 0xd503_245f;
const PACIASP: u32 = 0xd503_233f;
const AUTIA1716: u32 = 0xd503_219f;
const SVC: u32 = 0xd400_0001;
const RET: u32 = 0xd65f_03c0;
const RETAA: u32 = 0xd65f_0bff;
const RETAB: u32 = 0xd65f_0fff;
const BR_X16: u32 = 0xd61f_0200;
const BR_X17: u32 = 0xd61f_0220;
const BR_X30: u32 = 0xd61f_03c0;
const CMP_X0_0: u32 = 0xf100_001f;
const MOV_X0_SP: u32 = 0x9100_03e0;
const MOV_X0_X0: u32 = 0xaa00_03e0;
const MOV_X0_X19: u32 = 0xaa13_03e0;
const MOV_X29_0: u32 = 0xd280_001d;
/// `stp x16, x30, [sp, #-16]!`, which starts the first entry of a PLT.
const PLT_PUSH: u32 = 0xa9bf_7bf0;

/// `mov x8, #139; svc #0`.
pub(super) const SIGNAL_RETURN: u64 = (SVC as u64) << 32 | 0xd280_1168;

/// The first `N` instructions of `code`, padded with zeros, which are not valid ones.
pub(in super::super) fn first<const N: usize>(code: &[u8]) -> [u32; N] {
    let mut reader = Reader::new(code);
    [0; N].map(|_| reader.u32().unwrap_or(0))
}

/// The bits `low..low + count` of an instruction.
pub(super) const fn bits(instruction: u32, low: u32, count: u32) -> u32 {
    instruction.wrapping_shr(low) & !u32::MAX.wrapping_shl(count)
}

pub(super) const fn signed_bits(instruction: u32, low: u32, count: u32) -> i32 {
    let unused = u32::BITS.wrapping_sub(count);
    (instruction.wrapping_shr(low).wrapping_shl(unused) as i32).wrapping_shr(unused)
}

pub(super) const fn is_b(instruction: u32) -> bool {
    instruction >> 26 == 0b000101
}

pub(super) const fn is_bl(instruction: u32) -> bool {
    instruction >> 26 == 0b100101
}

pub(super) const fn is_blr(instruction: u32) -> bool {
    instruction >> 21 == 0x6b1
}

/// Whether an instruction stores x30 on the stack, alone or in a pair.
pub(super) const fn saves_link_register(instruction: u32) -> bool {
    let is_pair = instruction & 0xfe40_0000 == 0xa800_0000;
    let is_single = instruction & 0xfec0_0000 == 0xf800_0000;
    may_name_sp(instruction)
        && ((is_pair || is_single) && bits(instruction, 0, 5) == LR
            || is_pair && bits(instruction, 10, 5) == LR)
}

/// Whether `code` is `svc` and then a test of `x0` against zero, of which the instruction
/// `distance` bytes in is a part.
pub(super) fn is_clone(code: &[u8], distance: u64) -> bool {
    const B_EQ: u32 = 0x5400_0000;
    const CBZ_X0: u32 = 0xb400_0000;
    match first(code) {
        [SVC, CMP_X0_0, branch] => branch & 0xff00_001f == B_EQ,
        [SVC, branch, _] => branch & 0xff00_001f == CBZ_X0 && distance == 4,
        _ => false,
    }
}

pub(super) fn is_goroutine_exit(code: &[u8]) -> bool {
    matches!(first(code), [MOV_X0_X0, call, MOV_X0_X0 | 0] if is_bl(call))
}

pub(super) fn starts_process(code: &[u8]) -> bool {
    matches!(
        first(code),
        [MOV_X29_0 | MOV_X0_SP, _] | [NOP | BTI_C, MOV_X29_0 | MOV_X0_SP]
    )
}

/// `mov x0, x19; cbnz x0`.
pub(super) fn ends_fiber(code: &[u8]) -> bool {
    matches!(first(code), [MOV_X0_X19, branch] if branch & 0xff00_001f == 0xb500_0000)
}

pub(super) fn entry_size(code: &[u8]) -> usize {
    let mut size = 0;
    while let [instruction @ 1..=u32::MAX, next] = first(Reader::at(code, size).rest()) {
        size = size.wrapping_add(4);
        let is_jump_or_trap =
            is_b(instruction) || matches!(instruction >> 21, 0x6a1 | 0x6b0 | 0x6b2);
        // Padding, a landing pad, `stp` that moves SP, or `sub sp`: the call does not return.
        let new_function = matches!(next, NOP | BTI_C | PACIASP)
            || next & 0xffc0_03e0 == 0xa980_03e0
            || next & 0xff80_03ff == 0xd100_03ff;
        if is_jump_or_trap || (new_function && (is_bl(instruction) || instruction == SVC)) {
            break;
        }
    }
    size
}

/// Finds a jump that follows two calls and a landing pad, and returns the range of the last two.
pub(in super::super) fn main_stub(code: &[u8]) -> Option<Range<usize>> {
    (0..code.len() >> 2).map(|index| index << 2).find_map(|at| {
        let [start, abort, pad, jump] = first(Reader::at(code, at).rest());
        let found = is_bl(start) && is_bl(abort) && matches!(pad, NOP | BTI_C) && is_b(jump);
        found.then_some(at.wrapping_add(8)..at.wrapping_add(16))
    })
}

/// Whether an instruction moves SP by a constant: `add`, `sub`, or an access that writes back.
pub(in super::super) const fn moves_sp(instruction: u32) -> bool {
    instruction & 0xbf80_03ff == 0x9100_03ff && bits(instruction, 10, 12) != 0
        || instruction & 0x3a80_03e0 == 0x2880_03e0
        || instruction & 0x3b20_07e0 == 0x3800_07e0
}

/// Whether the field that holds the base or the first source of most instructions is that of SP.
pub(super) const fn may_name_sp(instruction: u32) -> bool {
    bits(instruction, 5, 5) == SP
}

/// Whether an instruction is `ldp x29, x30` from the stack.
pub(in super::super) const fn pops_record(instruction: u32) -> bool {
    instruction & 0xfe40_7fff == 0xa840_7bfd
}

/// Whether the next instruction may not be the one that runs next, or this is none at all.
pub(super) const fn ends_block(instruction: u32) -> bool {
    instruction == 0 || bits(instruction, 26, 3) == 0b101 && instruction >> 24 != 0xd5
}

/// Whether an instruction is `b.cond`, `cbz`, `cbnz`, `tbz` or `tbnz`.
pub(super) const fn is_conditional(instruction: u32) -> bool {
    instruction >> 24 == 0x54 || bits(instruction, 26, 5) == 0b01101
}

/// The value of a register, where 31 means SP.
fn get(machine: &Machine, register: u32) -> Value {
    match register {
        FP => machine.fp,
        SP => machine.sp,
        _ => Value::Undefined,
    }
}

/// Sets a register, where 31 means SP.
fn set(machine: &mut Machine, register: u32, value: Value) {
    match register {
        FP => machine.fp = value,
        LR => machine.ra = value,
        SP => machine.sp = value,
        _ => {}
    }
}

/// Sets a register, where 31 means the zero register.
fn set_general(machine: &mut Machine, register: u32, value: Value) {
    if register != SP {
        set(machine, register, value);
    }
}

fn load_or_store(machine: &mut Machine, instruction: u32) -> Flow {
    let field = |low, count| bits(instruction, low, count);
    let (base, size, vector) = (field(5, 5), field(30, 2), field(26, 1) == 1);
    // `mode` is 1 to add the offset to the base afterwards, and 3 to do so beforehand.
    let (registers, offset, mode, loads, whole) = match (field(27, 3), field(24, 2)) {
        (0b101, _) => {
            let scale = if vector {
                size.wrapping_add(2)
            } else {
                2 | size >> 1
            };
            let offset = signed_bits(instruction, 15, 7).wrapping_shl(scale);
            (
                [field(0, 5), field(10, 5)],
                offset,
                field(23, 2),
                field(22, 1) == 1,
                size == 2,
            )
        }
        (0b111, 0b01) => {
            let offset = field(10, 12).wrapping_shl(size) as i32;
            ([field(0, 5), SP], offset, 0, field(22, 2) != 0, size == 3)
        }
        (0b111, 0b00) if field(21, 1) == 0 => {
            let offset = signed_bits(instruction, 12, 9);
            (
                [field(0, 5), SP],
                offset,
                field(10, 2),
                field(22, 2) != 0,
                size == 3,
            )
        }
        // Of the other forms, some move their base and some load their first register.
        _ if matches!(field(0, 5), FP | LR) && !vector => return Flow::Stuck,
        (0b111, _) if field(10, 2) == 0b10 => return Flow::Next,
        _ if base >= FP && field(27, 3) != 0b011 => return Flow::Stuck,
        _ => return Flow::Next,
    };
    let moved = plus(get(machine, base), offset);
    let mut address = if mode == 1 { get(machine, base) } else { moved };
    for register in registers.into_iter().filter(|_| !vector) {
        match (loads, whole) {
            (true, true) => set_general(machine, register, machine.load(address)),
            (true, false) => set_general(machine, register, Value::Undefined),
            (false, true) => machine.store(register as u8, address),
            (false, false) => {}
        }
        address = plus(address, 8);
    }
    if mode & 1 == 1 {
        set(machine, base, moved);
    }
    Flow::Next
}

fn compute(machine: &mut Machine, instruction: u32) -> Flow {
    let field = |low, count| bits(instruction, low, count);
    let (to, sets_flags) = (field(0, 5), field(29, 1) == 1);
    let may_write_sp = match field(23, 6) {
        0b100010 if field(31, 1) == 1 && !sets_flags => {
            let amount = (if field(22, 1) == 1 {
                field(10, 12) << 12
            } else {
                field(10, 12)
            }) as i32;
            let amount = if field(30, 1) == 1 {
                amount.wrapping_neg()
            } else {
                amount
            };
            set(machine, to, plus(get(machine, field(5, 5)), amount));
            return Flow::Next;
        }
        // Other sums with an immediate, logic with an immediate, and sums with an extended register.
        0b100010 | 0b100011 => !sets_flags,
        0b100100 => field(29, 2) != 3,
        0b010110 => field(21, 1) == 1 && !sets_flags,
        _ => false,
    };
    if to != SP || may_write_sp {
        set(machine, to, Value::Undefined);
    }
    Flow::Next
}

/// Follows `br x16` or `br x17` at `pc` as a tail call, if it ends a PLT entry or a veneer, or
/// jumps to a pointer that was just copied there.
fn stub_jump<M: Memory>(
    machine: &mut Machine,
    code: &mut Instructions<'_, M>,
    pc: u64,
) -> Result<Flow, End> {
    let [push, earlier, page, last] = first(&code.bytes(pc.wrapping_sub(16))?);
    // mold's `.plt.got` has only `adrp x16` and `ldr x17, [x16, #n]`.
    if page & 0x9f00_001f == 0x9000_0010 && last & 0xffc0_03ff == 0xf940_0211 {
        return Ok(Flow::Return);
    }
    // `mov x16, xN` or the same for x17. A `switch` computes its target.
    if [earlier, page, last]
        .iter()
        .any(|instruction| instruction & 0xffe0_fffe == 0xaa00_03f0)
    {
        machine.is_sure = false;
        return Ok(Flow::Return);
    }
    // `add x16, x16, #n`.
    if last & 0xffc0_03ff != 0x9100_0210 && last != AUTIA1716 {
        return Ok(Flow::Stuck);
    }
    if push == PLT_PUSH {
        machine.sp = plus(machine.sp, 16);
    }
    Ok(Flow::Return)
}

pub(super) fn execute<M: Memory>(
    machine: &mut Machine,
    code: &mut Instructions<'_, M>,
) -> Result<Flow, End> {
    let pc = machine.pc;
    let instruction = code.word(pc)? as u32;
    let target =
        |low, count| pc.wrapping_add_signed(i64::from(signed_bits(instruction, low, count)) << 2);
    let call = |machine: &mut Machine| {
        // If the callee never returns, this path runs on into another function. That function
        // returns to the lost link register, and so gives no rule.
        machine.ra = Value::Undefined;
        Flow::Next
    };
    machine.pc = pc.wrapping_add(4);
    Ok(match instruction {
        RET | RETAA | RETAB | BR_X30 => Flow::Return,
        BR_X16 | BR_X17 => stub_jump(machine, code, pc)?,
        SVC => Flow::Next,
        _ if is_b(instruction) => Flow::Jump(target(0, 26)),
        _ if is_bl(instruction) || is_blr(instruction) => call(machine),
        _ => match (instruction >> 24, bits(instruction, 25, 4)) {
            // `b.cond`, `cbz` and `cbnz`; then `tbz` and `tbnz`.
            (0x54 | 0x34 | 0x35 | 0xb4 | 0xb5, _) => Flow::Branch(target(5, 19)),
            (0x36 | 0x37 | 0xb6 | 0xb7, _) => Flow::Branch(target(5, 14)),
            // Hints, barriers and system registers.
            (0xd5, _) => {
                if bits(instruction, 21, 1) == 1 {
                    set_general(machine, bits(instruction, 0, 5), Value::Undefined);
                }
                Flow::Next
            }
            (_, 0b1000 | 0b1001 | 0b0101 | 0b1101) => compute(machine, instruction),
            (_, 0b0100 | 0b0110 | 0b1100 | 0b1110) => load_or_store(machine, instruction),
            // `addvl` and `addpl` move by an amount that depends on the machine.
            _ if instruction & 0xffa0_f000 == 0x0420_5000 => {
                set(machine, bits(instruction, 0, 5), Value::Undefined);
                Flow::Next
            }
            // Floating point, Advanced SIMD and the rest of SVE.
            (_, 0b0111 | 0b1111 | 0b0010) => Flow::Next,
            _ => Flow::Stuck,
        },
    })
}
