// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Writes `.eh_frame` around call frame instructions that tests give as bytes.

use sframe_unwind::arch::Arch;

#[derive(Clone, Default)]
pub struct Fde {
    pub start: u64,
    pub size: u32,
    pub signal: bool,
    pub instructions: Vec<u8>,
}

impl Fde {
    pub fn new(start: u64, size: u32, instructions: &[u8]) -> Self {
        Self {
            start,
            size,
            signal: false,
            instructions: instructions.to_vec(),
        }
    }
}

fn append(section: &mut Vec<u8>, mut entry: Vec<u8>) {
    entry.resize(entry.len().next_multiple_of(4), 0);
    section.extend((entry.len() as u32).to_le_bytes());
    section.extend(entry);
}

/// Writes a section that will be at `address`, and returns it with the offset of each FDE.
/// Every FDE has a CIE of its own, like that of gcc but for a code alignment of 1.
pub fn encode(arch: Arch, address: u64, fdes: &[Fde]) -> (Vec<u8>, Vec<usize>) {
    let (mut section, mut offsets) = (Vec::new(), Vec::new());
    for fde in fdes {
        let augmentation: &[u8] = if fde.signal { b"zRS\0" } else { b"zR\0" };
        let initial: &[u8] = match arch {
            Arch::X86_64 => &[0x0c, 7, 8, 0x90, 1],
            Arch::Aarch64 => &[0x0c, 31, 0],
        };
        let cie = section.len();
        append(
            &mut section,
            [
                &[0, 0, 0, 0, 1],
                augmentation,
                &[1, 0x78, arch.ra(), 1, 0x1b],
                initial,
            ]
            .concat(),
        );
        let offset = section.len();
        let start = fde.start.wrapping_sub(address + offset as u64 + 8) as u32;
        let words = [(offset + 4 - cie) as u32, start, fde.size].map(u32::to_le_bytes);
        append(
            &mut section,
            [words.as_flattened(), &[0], &fde.instructions].concat(),
        );
        offsets.push(offset);
    }
    section.extend([0; 4]);
    (section, offsets)
}

/// Writes an `.eh_frame_hdr` that will be at `address`, for FDEs at these offsets in `section`.
pub fn index(address: u64, section: u64, offsets: &[usize], starts: &[u64]) -> Vec<u8> {
    let relative = |to: u64| to.wrapping_sub(address) as u32;
    let entries = offsets
        .iter()
        .zip(starts)
        .flat_map(|(&offset, &start)| [relative(start), relative(section + offset as u64)]);
    let words = [0x3b03_1b01, relative(section) - 4, offsets.len() as u32]
        .into_iter()
        .chain(entries);
    words.flat_map(u32::to_le_bytes).collect()
}
