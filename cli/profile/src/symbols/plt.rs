//! Names the stubs of the procedure linkage table, which have no symbols.
//!
//! Linkers differ in the size and order of stubs. So each one is named after the relocation of the
//! slot that it really jumps through.

use object::elf;
use object::read::elf::{FileHeader, Rela, SectionHeader, SectionTable, Sym};
use object::{LittleEndian, ReadRef};
use rustc_hash::FxHashMap;

use super::elf::LE;
use super::table::Table;

const STUB_SIZE: u64 = 16;

/// Given code and its address, returns the slot that it jumps through if it is a stub.
type Decoder = fn(&[u8], u64) -> Option<u64>;

pub(super) fn name_stubs<'a, H: FileHeader<Endian = LittleEndian>, R: ReadRef<'a>>(
    machine: u16,
    sections: &SectionTable<'a, H, R>,
    stubs: &[&H::SectionHeader],
    data: R,
    table: &mut Table,
) {
    let Some(slots) = slots(sections, data) else {
        return;
    };
    for section in stubs {
        let code = section.data(LE, data).unwrap_or_default();
        let base: u64 = section.sh_addr(LE).into();
        let (step, slot_of): (_, Decoder) = match machine {
            elf::EM_X86_64 => (STUB_SIZE as usize, x86_64_slot),
            elf::EM_AARCH64 => (4, aarch64_slot),
            _ => return,
        };
        for at in (0..code.len()).step_by(step) {
            let start = base.wrapping_add(at as u64);
            if let Some(name) = slot_of(&code[at..], start).and_then(|slot| slots.get(&slot)) {
                table.push(
                    start..start.saturating_add(STUB_SIZE),
                    &[name, &b"@plt"[..]].concat(),
                    false,
                );
            }
        }
    }
}

/// Returns the name of the function whose address goes into each slot.
fn slots<'a, H: FileHeader<Endian = LittleEndian>, R: ReadRef<'a>>(
    sections: &SectionTable<'a, H, R>,
    data: R,
) -> Option<FxHashMap<u64, &'a [u8]>> {
    let (_, section) = sections.section_by_name(LE, b".rela.plt")?;
    let (relocations, link) = section.rela(LE, data).ok()??;
    let section = sections.section(link).ok()?;
    let symbols: &[H::Sym] = section.data_as_array(LE, data).ok()?;
    let strings = sections
        .section(section.link(LE))
        .ok()?
        .data(LE, data)
        .ok()?;
    let slot = |relocation: &H::Rela| {
        let symbol = symbols.get(relocation.r_sym(LE, false) as usize)?;
        let name = strings
            .get(symbol.st_name(LE) as usize..)?
            .split(|&byte| byte == 0)
            .next()?;
        (!name.is_empty()).then(|| (relocation.r_offset(LE).into(), name))
    };
    Some(relocations.iter().filter_map(slot).collect())
}

/// Decodes `[endbr64;] [bnd] jmp *slot(%rip)`.
fn x86_64_slot(code: &[u8], address: u64) -> Option<u64> {
    let rest = code.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(code);
    let rest = rest.strip_prefix(&[0xf2]).unwrap_or(rest);
    let (distance, rest) = rest.strip_prefix(&[0xff, 0x25])?.split_first_chunk()?;
    let next = address.wrapping_add((code.len() - rest.len()) as u64);
    Some(next.wrapping_add_signed(i32::from_le_bytes(*distance).into()))
}

/// Decodes `adrp x16, page; ldr x17, [x16, offset]`.
fn aarch64_slot(code: &[u8], address: u64) -> Option<u64> {
    let pair = u64::from_le_bytes(*code.first_chunk()?);
    let (adrp, ldr) = (pair & 0xffff_ffff, pair >> 32);
    if adrp & 0x9f00_001f != 0x9000_0010 || ldr & 0xffc0_03ff != 0xf940_0211 {
        return None;
    }
    let pages = (((adrp >> 5 & 0x7_ffff) << 2 | adrp >> 29 & 3) << 43) as i64 >> 43;
    Some(
        (address & !0xfff)
            .wrapping_add_signed(pages << 12)
            .wrapping_add((ldr >> 10 & 0xfff) * 8),
    )
}
