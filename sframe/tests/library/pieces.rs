// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Large files, built piece by piece.

use crate::support::cfi::{self, Fde};
use crate::support::elf::{Elf, EH_FRAME, TEXT};
use crate::support::{root_file, section, table};
use fastrand::Rng;
use sframe_unwind::arch::Arch::X86_64;
use sframe_unwind::elf::Layout;
use sframe_unwind::stack::Sources;
use sframe_unwind::storage::Heap;
use sframe_unwind::table::{Pieces, Table};
use sframe_unwind::Error;
use std::ops::Range;

const TEXT_SIZE: u64 = 0x14_0000;

/// A program of many small functions, and one that covers a whole piece.
fn large_program() -> Vec<u8> {
    let mut rng = Rng::with_seed(7);
    let (mut fdes, mut start) = (Vec::new(), TEXT);
    while start < TEXT + TEXT_SIZE - 100 {
        let size = if fdes.len() == 9000 {
            0x9_0000
        } else {
            rng.u32(..70)
        };
        let mut instructions = vec![0; rng.choice([0, 0, 0, 0, 0, 0, 0, 200]).unwrap()];
        instructions.extend([0x44, 0x0e, rng.u8(2..16) * 8]);
        fdes.push(Fde::new(start, size, &instructions));
        start += u64::from(size) + rng.u64(..3);
    }
    let mut elf = Elf::new(X86_64, &vec![0; TEXT_SIZE as usize]).eh_frame(&fdes);
    (elf.fixed, elf.entry) = (true, fdes[12_000].start);
    elf.bytes()
}

fn check_pieces(mut file: &[u8], text: Range<u64>, stride: usize) -> usize {
    const BIAS: u64 = 0x7f00_0000_0000;
    let whole = table(file, Sources::ALL);
    let layout = Layout::read(&mut file).unwrap();
    let pieces = Pieces::new(&layout, Sources::ALL);
    let mut next = text.start;
    for piece in pieces.find(text.start)..=pieces.find(text.end - 1) {
        let part = Table::<Heap>::build_piece(&mut file, &layout, Sources::ALL, piece).unwrap();
        assert_eq!(part.stats().first_fault, None);
        let mapped = pieces.clip(piece, BIAS, BIAS + text.start..BIAS + text.end);
        assert_eq!(mapped.start - BIAS, next);
        for address in (next..mapped.end - BIAS).step_by(stride) {
            assert_eq!(pieces.find(address), piece);
            assert_eq!(
                part.view().lookup(address),
                whole.view().lookup(address),
                "{address:#x}"
            );
        }
        next = mapped.end - BIAS;
    }
    assert_eq!(next, text.end);
    pieces.count()
}

#[test]
fn pieces_tile_the_text_and_equal_the_whole_table() {
    assert_eq!(
        check_pieces(&large_program(), TEXT - 10..TEXT + TEXT_SIZE + 10, 1),
        11
    );
    let small = Elf::new(X86_64, &[]).eh_frame(&[Fde::new(TEXT, 8, &[])]);
    assert_eq!(check_pieces(&small.bytes(), TEXT - 10..TEXT + 20, 1), 1);
    let with_sframe = include_bytes!("../fixtures/v2-x86_64-spin");
    let (start, text) = section(with_sframe, ".text");
    assert_eq!(
        check_pieces(with_sframe, start..start + text.len() as u64, 1),
        1
    );
}

fn index_offset(file: &[u8]) -> usize {
    let is_header = |window| window == [1, 0x1b, 3, 0x3b];
    file.windows(4).position(is_header).unwrap()
}

#[test]
fn a_large_file_whose_index_has_no_usable_table_is_built_whole() {
    const UNSIGNED_OFFSETS: u8 = 0x33;
    let mut bytes = large_program();
    let rows = table(&bytes, Sources::ALL).stats().rows;
    let table_encoding = index_offset(&bytes) + 3;
    bytes[table_encoding] = UNSIGNED_OFFSETS;
    assert_eq!(table(&bytes, Sources::ALL).stats().rows, rows);
    assert_eq!(check_pieces(&bytes, TEXT..TEXT + TEXT_SIZE, 7), 1);
}

#[test]
fn pieces_equal_the_whole_table_if_the_count_overruns_the_index() {
    let mut bytes = large_program();
    let third_byte_of_count = index_offset(&bytes) + 10;
    bytes[third_byte_of_count] += 1;
    assert_eq!(check_pieces(&bytes, TEXT..TEXT + TEXT_SIZE, 7), 11);
}

#[test]
fn a_damaged_index_causes_no_panic() {
    let good = large_program();
    let index = index_offset(&good);
    let mut faults = 0;
    for seed in 0..40 {
        let (mut rng, mut bytes) = (Rng::with_seed(seed), good.clone());
        bytes[index + rng.usize(..40)] = rng.u8(..);
        (0..2000).for_each(|_| bytes[rng.usize(index + 12..good.len())] = rng.u8(..));
        let layout = Layout::read(&mut &*bytes).unwrap();
        match Table::<Heap>::build_piece(&mut &*bytes, &layout, Sources::ALL, rng.usize(..12)) {
            Ok(table) => faults += usize::from(table.stats().first_fault.is_some()),
            Err(error) => assert!(error.is_limit(), "seed {seed}"),
        }
    }
    assert!(faults > 10);
}

#[test]
fn entries_that_cannot_be_read_count_as_work() {
    const ENTRIES: usize = 200_000;
    let (mut section, offsets) = cfi::encode(X86_64, EH_FRAME, &[Fde::new(TEXT, 8, &[])]);
    section[offsets[0]..][..4].copy_from_slice(&0x1000_0000_u32.to_le_bytes());
    let bytes = Elf::new(X86_64, &vec![0; TEXT_SIZE as usize])
        .eh_frame_bytes(&section, &offsets.repeat(ENTRIES), &vec![TEXT; ENTRIES])
        .bytes();
    let layout = Layout::read(&mut &*bytes).unwrap();
    let built = Table::<Heap>::build_piece(&mut &*bytes, &layout, Sources::ALL, 0);
    assert_eq!(built.err(), Some(Error::TooMuchWork));
}

#[test]
#[ignore = "needs the toolchain root"]
fn libllvm_fits_whole_and_in_pieces() {
    let file = root_file("usr/lib/x86_64-linux-gnu/libLLVM-19.so");
    let (start, text) = section(&file, ".text");
    assert!(check_pieces(&file, start..start + text.len() as u64, 61) > 100);
}
