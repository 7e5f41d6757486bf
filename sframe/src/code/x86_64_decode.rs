// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Decodes the common x86-64 instructions, as far as they affect control flow, SP and FP.

use super::super::bytes::Reader;

/// The numbers of `rsp` and `rbp` in instructions, which differ from DWARF's.
const RSP: u8 = 4;
const RBP: u8 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    /// Anything that goes on to the next instruction and changes neither SP nor FP.
    Other,
    Push,
    PushFp,
    Pop,
    PopFp,
    /// `SP += n`.
    AddSp(i32),
    /// `SP = FP + n`.
    SpFromFp(i32),
    /// `FP = SP`.
    FpFromSp,
    Leave,
    ChangeSp,
    ChangeFp,
    Call,
    Return,
    /// These three hold a distance from the next instruction.
    Jump(i32),
    Branch(i32),
    JumpThrough(i32),
    /// Any other jump, or a trap.
    Stop,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operand {
    Register(u8),
    /// `[register + n]`.
    Based(u8, i32),
    /// `[next instruction + n]`.
    Relative(i32),
    OtherMemory,
}

struct Decoder<'a> {
    bytes: Reader<'a>,
    rex: u8,
    /// There is an operand-size prefix.
    narrow: bool,
}

fn write(operand: Operand) -> Operation {
    match operand {
        Operand::Register(RSP) => Operation::ChangeSp,
        Operand::Register(RBP) => Operation::ChangeFp,
        _ => Operation::Other,
    }
}

impl Decoder<'_> {
    fn wide(&self) -> bool {
        self.rex & 8 != 0
    }

    /// The register in the low three bits of `byte`.
    fn base(&self, byte: u8) -> u8 {
        byte & 7 | (self.rex & 1) << 3
    }

    /// Reads a ModRM byte and what belongs to it. Returns the `reg` field and the other operand.
    fn operands(&mut self) -> Option<(u8, Operand)> {
        let byte = self.bytes.u8()?;
        let (mode, register) = (byte >> 6, (byte >> 3) & 7 | (self.rex & 4) << 1);
        if mode == 3 {
            return Some((register, Operand::Register(self.base(byte))));
        }
        let sib = if byte & 7 == 4 {
            Some(self.bytes.u8()?)
        } else {
            None
        };
        let base = self.base(sib.unwrap_or(byte));
        let baseless = mode == 0 && base & 7 == 5;
        let offset = match mode {
            0 if !baseless => 0,
            1 => self.bytes.i8()?.into(),
            _ => self.bytes.i32()?,
        };
        let indexed = sib.is_some_and(|sib| (sib >> 3) & 7 != 4 || self.rex & 2 != 0);
        let operand = match (baseless, sib) {
            (true, None) => Operand::Relative(offset),
            (false, _) if !indexed => Operand::Based(base, offset),
            _ => Operand::OtherMemory,
        };
        Some((register, operand))
    }

    fn immediate(&mut self, byte: bool) -> Option<i32> {
        match (byte, self.narrow && !self.wide()) {
            (true, _) => self.bytes.i8().map(i32::from),
            (false, true) => self.bytes.i16().map(i32::from),
            (false, false) => self.bytes.i32(),
        }
    }

    fn skip_immediate(&mut self, byte: bool, operation: Operation) -> Option<Operation> {
        self.immediate(byte).map(|_| operation)
    }

    fn writes_register(&mut self) -> Option<Operation> {
        Some(write(Operand::Register(self.operands()?.0)))
    }

    fn writes_operand(&mut self) -> Option<Operation> {
        Some(write(self.operands()?.1))
    }

    fn copy(&self, to: Operand, from: Operand) -> Operation {
        match (to, from, self.wide()) {
            (Operand::Register(RBP), Operand::Register(RSP), true) => Operation::FpFromSp,
            (Operand::Register(RSP), Operand::Register(RBP), true) => Operation::SpFromFp(0),
            _ => write(to),
        }
    }

    fn one_byte(&mut self, opcode: u8) -> Option<Operation> {
        use Operation::{Branch, Jump, Other, Pop, Push};
        let byte_sized = opcode & 1 == 0;
        match opcode {
            // The eight arithmetic operations, the last of which is `cmp`.
            0x38..=0x3b | 0x84 | 0x85 => self.operands().map(|_| Other),
            0x00..=0x3d => match opcode & 7 {
                0 | 1 => self.writes_operand(),
                2 | 3 => self.writes_register(),
                4 | 5 => self.skip_immediate(byte_sized, Other),
                _ => None,
            },
            0x50..=0x57 => Some(if self.base(opcode) == RBP {
                Operation::PushFp
            } else {
                Push
            }),
            0x58..=0x5f => Some(match self.base(opcode) {
                RBP => Operation::PopFp,
                RSP => Operation::ChangeSp,
                _ => Pop,
            }),
            0x63 | 0x8a => self.writes_register(),
            0x68 | 0x6a => self.skip_immediate(opcode == 0x6a, Push),
            0x69 | 0x6b => self
                .writes_register()
                .and_then(|op| self.skip_immediate(opcode == 0x6b, op)),
            0x70..=0x7f => self.immediate(true).map(Branch),
            0x80 | 0x81 | 0x83 => {
                let (kind, operand) = self.operands()?;
                let value = self.immediate(opcode != 0x81)?;
                Some(match (kind & 7, operand, self.wide()) {
                    (7, ..) => Other,
                    (0, Operand::Register(RSP), true) => Operation::AddSp(value),
                    (5, Operand::Register(RSP), true) => Operation::AddSp(value.checked_neg()?),
                    _ => write(operand),
                })
            }
            0x88 | 0xd0..=0xd3 | 0xfe => self.writes_operand(),
            0x89 => self
                .operands()
                .map(|(from, to)| self.copy(to, Operand::Register(from))),
            0x8b => self
                .operands()
                .map(|(to, from)| self.copy(Operand::Register(to), from)),
            0x8d => Some(match (self.operands()?, self.wide()) {
                ((RSP, Operand::Based(RSP, offset)), true) => Operation::AddSp(offset),
                ((RSP, Operand::Based(RBP, offset)), true) => Operation::SpFromFp(offset),
                ((register, _), _) => write(Operand::Register(register)),
            }),
            0x90 | 0x98 | 0x99 | 0xa4..=0xa7 | 0xaa..=0xaf | 0xfc => Some(Other),
            0xa8 | 0xa9 => self.skip_immediate(byte_sized, Other),
            0xb0..=0xbf => {
                let operation = write(Operand::Register(self.base(opcode)));
                match opcode >= 0xb8 && self.wide() {
                    true => self.bytes.u64().map(|_| operation),
                    false => self.skip_immediate(opcode < 0xb8, operation),
                }
            }
            0xc0 | 0xc1 | 0xc6 | 0xc7 => self
                .writes_operand()
                .and_then(|op| self.skip_immediate(opcode != 0xc7, op)),
            0xc3 => Some(Operation::Return),
            0xc9 => Some(Operation::Leave),
            0xcc | 0xf4 => Some(Operation::Stop),
            0xe8 => self.bytes.i32().map(|_| Operation::Call),
            0xe9 => self.bytes.i32().map(Jump),
            0xeb => self.immediate(true).map(Jump),
            0xf6 | 0xf7 => match self.operands().map(|(kind, operand)| (kind & 7, operand))? {
                (0 | 1, _) => self.skip_immediate(byte_sized, Other),
                (2 | 3, operand) => Some(write(operand)),
                _ => Some(Other),
            },
            0xff => match self.operands().map(|(kind, operand)| (kind & 7, operand))? {
                (0 | 1, operand) => Some(write(operand)),
                (2, _) => Some(Operation::Call),
                (4, Operand::Relative(offset)) => Some(Operation::JumpThrough(offset)),
                (6, _) => Some(Push),
                _ => Some(Operation::Stop),
            },
            _ => None,
        }
    }

    fn two_byte(&mut self, opcode: u8) -> Option<Operation> {
        match opcode {
            // `syscall`, `rdtsc` and `cpuid`.
            0x05 | 0x31 | 0xa2 => Some(Operation::Other),
            0x0b => Some(Operation::Stop),
            0x80..=0x8f => self.bytes.i32().map(Operation::Branch),
            // Conversions to integers, conditional moves, products, bit scans and extensions.
            0x2c | 0x2d | 0x40..=0x50 | 0xaf | 0xb6..=0xb8 | 0xbc..=0xbf | 0xd7 => {
                self.writes_register()
            }
            0x7e | 0x90..=0x9f | 0xb0 | 0xb1 => self.writes_operand(),
            // Hints, `endbr64`, `bt`, and SSE operations that leave the general registers alone.
            0x10..=0x1f | 0x28..=0x2f | 0x51..=0x6f | 0x74..=0x76 | 0x7f | 0xa3 | 0xd1..=0xfe => {
                self.operands().map(|_| Operation::Other)
            }
            _ => None,
        }
    }
}

/// Returns the operation and the size of the first instruction of `code`, if it is a known one.
pub(super) fn decode(code: &[u8]) -> Option<(Operation, usize)> {
    let mut decoder = Decoder {
        bytes: Reader::new(code),
        rex: 0,
        narrow: false,
    };
    let mut opcode = decoder.bytes.u8()?;
    while matches!(opcode, 0x2e | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3) {
        decoder.narrow |= opcode == 0x66;
        opcode = decoder.bytes.u8()?;
    }
    if opcode & 0xf0 == 0x40 {
        decoder.rex = core::mem::replace(&mut opcode, decoder.bytes.u8()?);
    }
    let operation = match opcode {
        0x0f => decoder
            .bytes
            .u8()
            .and_then(|opcode| decoder.two_byte(opcode))?,
        _ => decoder.one_byte(opcode)?,
    };
    Some((
        operation,
        code.len().wrapping_sub(decoder.bytes.rest().len()),
    ))
}
