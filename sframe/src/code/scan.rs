// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Derives a rule for code that has none, by following it to a return.
//!
//! The scan tracks only SP, FP and the link register, each in terms of the registers at its start.
//! Any path to a return gives the same rule, so it tries paths until one gets there, and abandons
//! a path at anything it does not understand. This covers PLT entries, the start files of the
//! compilers, the aarch64 vDSO, and the prologues and epilogues of code with frame pointers.

use super::super::arch::Arch;
use super::super::rule::{Rule, Value};
use super::super::stack::End;
use super::super::walk::Memory;
use super::{aarch64, x86_64, Instructions};

/// How many untried branches are remembered.
const MAX_PENDING: usize = 8;

/// What a scan knows at one instruction.
#[derive(Clone, Copy)]
pub(super) struct Machine {
    arch: Arch,
    pub(super) pc: u64,
    pub(super) sp: Value,
    pub(super) fp: Value,
    /// The link register of aarch64, or the return address once it is popped.
    pub(super) ra: Value,
    /// The first places where FP and RA were stored, and the values stored.
    stores: [Option<(Value, Value)>; 2],
}

/// Where an instruction leads.
pub(super) enum Flow {
    Next,
    Jump(u64),
    /// Either to the next instruction or to this address.
    Branch(u64),
    /// To the caller, whose registers the machine now has.
    Return,
    Stuck,
}

/// Adds a constant to a value that is a register plus a constant.
pub(super) fn plus(value: Value, addend: i32) -> Value {
    match value {
        Value::Register { register, offset } => {
            offset
                .checked_add(addend)
                .map_or(Value::Undefined, |offset| Value::Register {
                    register,
                    offset,
                })
        }
        _ => Value::Undefined,
    }
}

fn initial(register: u8) -> Value {
    Value::Register {
        register,
        offset: 0,
    }
}

impl Machine {
    /// Notes that `register`, which is FP or RA, is stored at `address`.
    pub(super) fn store(&mut self, register: u8, address: Value) {
        let [fp_store, ra_store] = &mut self.stores;
        if address == Value::Undefined {
        } else if register == self.arch.fp() {
            fp_store.get_or_insert((address, self.fp));
        } else if register == self.arch.ra() {
            ra_store.get_or_insert((address, self.ra));
        }
    }

    pub(super) fn load(&self, address: Value) -> Value {
        let stored = self
            .stores
            .iter()
            .flatten()
            .find(|(place, _)| *place == address);
        match (stored, address) {
            (Some(&(_, value)), _) => value,
            // What is below the first SP has yet to be written.
            (None, Value::Register { register, offset })
                if register != self.arch.sp() || offset >= 0 =>
            {
                Value::AtRegister { register, offset }
            }
            _ => Value::Undefined,
        }
    }

    /// Whether FP was stored at `address` with the value that it had at the start.
    pub(super) fn saved_fp_at(&self, address: Value) -> bool {
        self.load(address) == initial(self.arch.fp())
    }

    /// Whether neither SP nor FP has changed since the start.
    pub(super) fn is_untouched(&self) -> bool {
        self.sp == initial(self.arch.sp()) && self.fp == initial(self.arch.fp())
    }

    fn rule(&self) -> Option<Rule> {
        let Value::Register {
            register,
            offset: offset @ 0..,
        } = self.sp
        else {
            return None;
        };
        let settle = |value, own| match value {
            Value::Undefined => None,
            _ if value == initial(own) => Some(Value::Same),
            _ => Some(value),
        };
        Some(Rule::new(
            register,
            offset,
            settle(self.ra, self.arch.ra())?,
            settle(self.fp, self.arch.fp())?,
        ))
    }
}

/// The branches already met, as a filter that may claim too many.
#[derive(Default)]
struct Visited([u64; 8]);

impl Visited {
    /// Returns whether the branch that ends at `address` is new.
    fn insert(&mut self, arch: Arch, address: u64) -> bool {
        let bit = if arch == Arch::Aarch64 {
            address >> 2
        } else {
            address >> 1
        } as usize;
        let mask = 1u64.wrapping_shl(bit as u32);
        self.0
            .get_mut((bit >> 6) & 7)
            .is_some_and(|word| core::mem::replace(word, *word | mask) & mask == 0)
    }
}

/// Where a scan starts, and what is known there.
pub(in super::super) struct Start {
    pub(in super::super) pc: u64,
    /// `pc` is a return address, so the link register is lost.
    pub(in super::super) after_call: bool,
    /// The word at SP equals FP, as it does after the `push` of an x86-64 prologue.
    pub(in super::super) fp_on_top: bool,
}

/// Returns the rule at `start`, if a path to a return is found. Each instruction that is read
/// takes one from `budget`.
pub(in super::super) fn scan<M: Memory>(
    arch: Arch,
    code: &mut Instructions<'_, M>,
    start: Start,
    budget: &mut u32,
) -> Result<Option<Rule>, End> {
    // Many branches in a row can crowd out the one that leaves a loop. The other order finds it.
    match search(arch, code, &start, false, budget)? {
        None => search(arch, code, &start, true, budget),
        found => Ok(found),
    }
}

/// Searches depth first, going on at a branch with its target if `take_branches` is set.
#[inline(never)]
fn search<M: Memory>(
    arch: Arch,
    code: &mut Instructions<'_, M>,
    start: &Start,
    take_branches: bool,
    budget: &mut u32,
) -> Result<Option<Rule>, End> {
    let mut machine = Machine {
        arch,
        pc: start.pc,
        sp: initial(arch.sp()),
        fp: initial(arch.fp()),
        ra: if start.after_call {
            Value::Undefined
        } else {
            initial(arch.ra())
        },
        stores: [None; 2],
    };
    // A ring, in which a new branch displaces the oldest.
    let mut pending = [None; MAX_PENDING];
    let mut top = 0usize;
    let mut visited = Visited::default();
    while let Some(left) = budget.checked_sub(1) {
        *budget = left;
        let flow = match arch {
            Arch::X86_64 => x86_64::execute(&mut machine, code, start.fp_on_top)?,
            Arch::Aarch64 => aarch64::execute(&mut machine, code)?,
        };
        match flow {
            Flow::Next => continue,
            Flow::Jump(target) if visited.insert(arch, machine.pc) => {
                machine.pc = target;
                continue;
            }
            Flow::Branch(target) if visited.insert(arch, machine.pc) => {
                let other = if take_branches {
                    core::mem::replace(&mut machine.pc, target)
                } else {
                    target
                };
                top = top.wrapping_add(1);
                if let Some(place) = pending.get_mut(top % MAX_PENDING) {
                    *place = Some(Machine {
                        pc: other,
                        ..machine
                    });
                }
                continue;
            }
            Flow::Return if machine.rule().is_some() => return Ok(machine.rule()),
            _ => {}
        }
        let Some(other) = pending.get_mut(top % MAX_PENDING).and_then(Option::take) else {
            break;
        };
        (machine, top) = (other, top.wrapping_sub(1));
    }
    Ok(None)
}
