// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Derives a rule for code from which no path leads to a return, by finding the function's entry and
//! following the code from there.

use super::super::arch::Arch;
use super::super::rule::{Rule, Value};
use super::super::stack::End;
use super::super::walk::Memory;
use super::aarch64::{ends_block, is_bl, moves_sp, saves_link_register, signed_bits};
use super::scan::{scan_from, Start};
use super::{if_readable, Instructions, LONGEST_PROLOGUE};

/// The words of an x86-64 frame that are searched for its return address.
const FRAME_WORDS: i32 = 16;

/// How many bytes before an address its function may begin.
const FUNCTION_BYTES: u64 = 1024;

/// Returns the rule at `start`. The error is [`End::Complete`] if the function has no caller.
#[inline(always)]
pub(in super::super) fn rule<M: Memory>(
    arch: Arch,
    code: &mut Instructions<'_, M>,
    start: &Start,
    budget: &mut u32,
) -> Result<Option<Rule>, End> {
    match arch {
        Arch::X86_64 => search_frame(code, start, budget),
        Arch::Aarch64 => follow_entry(code, start, budget),
    }
}

/// Returns the target of the direct call that `address` follows, if that may be the entry of the
/// function at `pc`.
fn callee<M: Memory>(
    arch: Arch,
    code: &mut Instructions<'_, M>,
    address: u64,
    pc: u64,
) -> Result<Option<u64>, End> {
    let is_near = code.mapping.contains(&address);
    let before = if is_near {
        code.word(address.wrapping_sub(8))?
    } else {
        0
    };
    let last = (before >> 32) as u32;
    let distance = match arch {
        Arch::X86_64 if (before >> 24) as u8 == 0xe8 => (last as i32).into(),
        Arch::Aarch64 if is_bl(last) => (i64::from(signed_bits(last, 0, 26)) << 2).wrapping_sub(4),
        _ => return Ok(None),
    };
    let entry = address.wrapping_add_signed(distance);
    Ok((pc.wrapping_sub(entry) < FUNCTION_BYTES).then_some(entry))
}

/// A word is the return address if its call leads here, with just that much on the stack. No direct
/// call leads to the functions of musl that call `main` and a thread's, but their callers are known.
#[inline(never)]
fn search_frame<M: Memory>(
    code: &mut Instructions<'_, M>,
    start: &Start,
    budget: &mut u32,
) -> Result<Option<Rule>, End> {
    const ARCH: Arch = Arch::X86_64;
    let is_second = start.after_call && code.passes_result_on(ARCH, start.pc)?;
    for offset in (0..FRAME_WORDS).map(|word| word << 3) {
        let slot = start.sp.wrapping_add_signed(offset.into());
        let Some(word) = if_readable(code.memory.read(slot))? else {
            break;
        };
        if let Some(entry) = callee(ARCH, code, word, start.pc)? {
            let rule = scan_from(ARCH, code, entry, start, budget)?;
            if rule.is_some_and(|rule| start.return_slot(ARCH, &rule) == Some(slot)) {
                return Ok(rule);
            }
        }
        if !is_second || slot & 15 != 8 {
            continue;
        }
        if let Some(mut caller) = code.around(word)? {
            if caller.is_first_frame(ARCH, word)? {
                let register = ARCH.sp();
                let ra = Value::AtRegister { register, offset };
                let size = offset.wrapping_add(8);
                return Ok(Some(Rule::new(register, size, ra, Value::Undefined)));
            }
        }
    }
    Ok(None)
}

/// Returns where the last aarch64 prologue before `pc` begins that saves the link register.
fn last_prologue<M: Memory>(code: &mut Instructions<'_, M>, pc: u64) -> Result<Option<u64>, End> {
    let (mut at, mut entry) = (pc, None);
    while pc.wrapping_sub(at) < FUNCTION_BYTES {
        at = at.wrapping_sub(4);
        let instruction = code.word(at)? as u32;
        match entry {
            None if saves_link_register(instruction) => entry = Some(at),
            None => {}
            Some(_) if ends_block(instruction) => break,
            Some(_) if moves_sp(instruction) => entry = Some(at),
            Some(_) => {}
        }
    }
    Ok(entry)
}

/// Returns the entry of the aarch64 function at the exact `pc`. The link register tells it after a
/// direct call. After any other, it is found only while `pc` is in the prologue.
#[inline(never)]
fn exact_entry<M: Memory>(
    code: &mut Instructions<'_, M>,
    start: &Start,
) -> Result<Option<u64>, End> {
    let (pc, link) = (start.pc, start.link_register & !start.pac_mask);
    if let entry @ Some(_) = callee(Arch::Aarch64, code, link, pc)? {
        return Ok(entry);
    }
    let mut end = pc;
    while end.wrapping_sub(pc) < LONGEST_PROLOGUE && !ends_block(code.word(end)? as u32) {
        end = end.wrapping_add(4);
    }
    let is_save = |at, instruction| saves_link_register(instruction).then_some(at);
    let save = match code.find_before(pc, false, is_save)? {
        None => code.find_before(end, false, is_save)?,
        save => save,
    };
    match save {
        Some(save) => Ok(last_prologue(code, save.wrapping_add(4))?.map(|entry| entry.min(pc))),
        None => Ok(None),
    }
}

/// A function that has made no call is found by [`exact_entry`], and any other by its prologue.
#[inline(never)]
fn follow_entry<M: Memory>(
    code: &mut Instructions<'_, M>,
    start: &Start,
    budget: &mut u32,
) -> Result<Option<Rule>, End> {
    const ARCH: Arch = Arch::Aarch64;
    let entry = match start.after_call {
        true => last_prologue(code, start.pc)?,
        false => exact_entry(code, start)?,
    };
    let Some(entry) = entry else {
        return Ok(None);
    };
    let Some(rule) = scan_from(ARCH, code, entry, start, budget)? else {
        return Ok(None);
    };
    match start.return_address(ARCH, code, &rule)? {
        // musl's `_start` clears the link register, and comes here by tail calls.
        Some(0) if start.after_call && code.passes_result_on(ARCH, start.pc)? => Err(End::Complete),
        Some(address) if code.is_return_address(ARCH, address)? => Ok(Some(rule)),
        _ => Ok(None),
    }
}
