// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The walker, on stacks that are arrays.

use crate::support::cfi::Fde;
use crate::support::elf::TEXT;
use crate::support::process::{words, Process, CACHE, PROBE_AREA, STACK};
use crate::support::scene::{elf, process, BARE, PLAIN, SPECIAL, START};
use crate::support::sframe::{Function, Row, Version};
use crate::support::ARCHS;
use sframe_unwind::arch::Arch::{Aarch64, X86_64};
use sframe_unwind::stack::{End, Source, Sources};

#[test]
fn an_ordinary_frame_costs_one_read_and_a_mapping_one_search() {
    for arch in ARCHS {
        let mut process = process(arch, &[], &[]);
        process.put(0, &[PLAIN; 80]).put(640, &[0, START]);
        assert_eq!(process.walk(PLAIN).addresses.len(), 42);
        // aarch64 also looks at the code before the PC.
        let reads = if arch == Aarch64 { 42 } else { 41 };
        assert_eq!((process.memory.reads, process.code.finds), (reads, 1));
    }
}

#[test]
fn the_cache_looks_each_address_up_once_and_never_confuses_two_tables() {
    for size in [16, 32] {
        let misses = CACHE.with_borrow(|cache| cache.misses());
        let mut process = process(X86_64, &[], &[0x0e, size]);
        process.put(0, &[0, SPECIAL, 0, START]);
        let expected: &[u64] = if size == 16 {
            &[SPECIAL, SPECIAL, START]
        } else {
            &[SPECIAL, START]
        };
        process.walk(SPECIAL).assert(expected, End::Complete);
        assert_eq!(
            CACHE.with_borrow(|cache| cache.misses()) - misses,
            expected.len() as u64
        );
    }
}

#[test]
fn the_depth_limit_ends_only_a_stack_that_is_deeper() {
    for arch in ARCHS {
        let mut process = process(arch, &[], &[]);
        process.put(0, &[0, PLAIN, 0, START]);
        for (depth, end) in [
            (0, End::Depth),
            (1, End::Depth),
            (2, End::Depth),
            (3, End::Complete),
        ] {
            process.depth = depth;
            process
                .walk(PLAIN)
                .assert(&[PLAIN, PLAIN, START][..depth], end);
        }
    }
}

#[test]
fn a_return_address_outside_executable_memory_is_no_frame() {
    for arch in ARCHS {
        let mut process = process(arch, &[], &[]);
        for address in [0, STACK, TEXT, u64::MAX] {
            process.put(0, &[0, address]).set(arch.fp(), STACK);
            process.walk(PLAIN).assert(&[PLAIN], End::BadStack);
            process.walk(BARE).assert(&[BARE], End::BadStack);
        }
        process.walk(STACK).assert(&[STACK], End::NoRule);
    }
}

#[test]
fn a_guess_must_move_up_an_aligned_stack_and_be_allowed() {
    for arch in ARCHS {
        let mut process = process(arch, &[], &[]);
        process
            .put(0, &[STACK, BARE])
            .set(arch.fp(), STACK)
            .walk(BARE)
            .assert(&[BARE, BARE], End::BadStack);
        process
            .put(20, &[0, START])
            .set(arch.fp(), STACK + 20)
            .walk(BARE)
            .assert(&[BARE], End::BadStack);
        process
            .set(arch.fp(), u64::MAX - 7)
            .walk(BARE)
            .assert(&[BARE], End::BadStack);
        process.sources = Sources::SFRAME | Sources::EH_FRAME;
        assert_eq!(
            process
                .set(arch.fp(), STACK)
                .walk(BARE)
                .assert(&[BARE], End::NoRule)
                .sources,
            [Source::None]
        );
    }
}

#[test]
fn what_a_sleeping_walk_could_get_is_never_guessed_around() {
    for arch in ARCHS {
        let mut process = process(arch, &[], &[]);
        process
            .put(0, &[0, STACK, 0, START])
            .set(arch.fp(), STACK + 16);
        process.code.failure = Some((STACK - 1, End::NoTable));
        process.walk(PLAIN).assert(&[PLAIN, STACK], End::NoTable);
        process.code.failure = Some((STACK - 1, End::Busy));
        process.walk(PLAIN).assert(&[PLAIN], End::Busy);
        for (pc, absent) in [(PLAIN, STACK + 8), (BARE, BARE)] {
            process.memory.absent = Some(absent);
            process.walk(pc).assert(&[pc], End::NotResident);
        }
    }
}

#[test]
fn an_inexpressible_rule_ends_the_stack() {
    let mut process = process(X86_64, &[], &[0x0f, 1, 0x96]);
    process
        .put(0, &[0, SPECIAL, 0, START])
        .set(6, STACK + 16)
        .walk(PLAIN)
        .assert(&[PLAIN, SPECIAL], End::Unsupported);
}

#[test]
fn a_cfa_in_a_callee_saved_register_works_in_outer_frames() {
    for (arch, register) in [3, 12, 15]
        .map(|r| (X86_64, r))
        .into_iter()
        .chain([19, 28].map(|r| (Aarch64, r)))
    {
        let ra = 0x80 | arch.ra();
        let (saver, by_sframe) = (TEXT + 4, TEXT + 0x24);
        let fdes = [
            Fde::new(SPECIAL - 4, 0x20, &[0x0c, register, 16, ra, 1]),
            Fde::new(TEXT, 0x20, &[0x0e, 16, ra, 1, 0x80 | register, 2]),
        ];
        let functions =
            [TEXT, TEXT + 0x20].map(|start| Function::new(start, 0x20, [Row::frame(arch, 0, 16)]));
        let mut process = Process::new(
            &elf(arch, &[], &fdes).sframe(Version::V3, &functions),
            Sources::ALL,
        );
        process
            .put(0, &[0, SPECIAL])
            .put(0x108, &[START])
            .set(register, STACK + 0x100);
        process
            .walk(PLAIN)
            .assert(&[PLAIN, SPECIAL, START], End::Complete);
        // SFrame does not say what became of the register, unless `.eh_frame` has the function too.
        process
            .walk(by_sframe)
            .assert(&[by_sframe, SPECIAL], End::Unsupported);
        process
            .set(register, 1)
            .put(0, &[0, saver, STACK + 0x100, PLAIN, 0, SPECIAL]);
        let stack = process.walk(PLAIN);
        assert_eq!(
            stack
                .assert(&[PLAIN, saver, PLAIN, SPECIAL, START], End::Complete)
                .sources[1],
            Source::SFrame
        );
    }
}

#[test]
fn a_caller_saved_register_is_known_only_where_nothing_was_called() {
    let mut process = process(X86_64, &[], &[0x0c, 10, 0]);
    process
        .put(0, &[0, SPECIAL])
        .put(0xf8, &[START])
        .set(10, STACK + 0x100);
    process
        .walk(SPECIAL)
        .assert(&[SPECIAL, START], End::Complete);
    process
        .walk(PLAIN)
        .assert(&[PLAIN, SPECIAL], End::Unsupported);
}

#[test]
fn a_realigned_frame_works_as_an_outer_frame() {
    let mut process = process(
        X86_64,
        &[],
        &[0x10, 6, 2, 0x76, 0, 0x0f, 3, 0x76, 0x78, 0x06],
    );
    process
        .put(0, &[0, SPECIAL])
        .set(6, STACK + 0x40)
        .put(0x38, &[STACK + 0x80, STACK + 0x100]);
    process.put(0x78, &[BARE]).put(0x100, &[0, START]);
    process
        .walk(PLAIN)
        .assert(&[PLAIN, SPECIAL, BARE, START], End::Complete);
}

#[test]
fn vfork_has_its_return_address_in_a_register() {
    let mut process = process(X86_64, &[], &[0x0e, 0, 0x09, 16, 5]);
    process
        .set(5, PLAIN)
        .put(8, &[START])
        .walk(SPECIAL)
        .assert(&[SPECIAL, PLAIN, START], End::Complete);
}

/// The rows are those of LLVM at `-Oz`: one after the whole prologue, and none for the epilogue.
#[test]
fn aarch64_rows_that_lag_behind_the_code_give_no_wrong_frame() {
    let code = words(&[
        0xa9be_7bfd, // stp x29, x30, [sp, #-32]!
        0xa901_4ff4, // stp x20, x19, [sp, #16]
        0x9100_03fd, // mov x29, sp
        0x9400_0100, // bl
        0xa941_4ff4, // ldp x20, x19, [sp, #16]
        0xa8c2_7bfd, // ldp x29, x30, [sp], #32
        0xd503_201f, // nop
        0xd65f_03c0, // ret
    ]);
    let (frame, caller) = (STACK + 0x100, STACK + 0x120);
    for base in [29, 31] {
        let fde = Fde::new(TEXT, 32, &[0x4c, 0x0c, base, 32, 0x9d, 4, 0x9e, 3]);
        let file = elf(Aarch64, &code, &[fde]);
        for index in 0..8 {
            let pc = TEXT + 4 * index;
            let mut process = Process::new(&file, Sources::ALL);
            process
                .set(
                    31,
                    if (1..6).contains(&index) {
                        frame
                    } else {
                        caller
                    },
                )
                .set(
                    29,
                    if (3..6).contains(&index) {
                        frame
                    } else {
                        caller
                    },
                )
                .set(30, if (4..6).contains(&index) { pc } else { PLAIN })
                .put(0x100, &[caller, PLAIN, 0, 0, 0, START])
                .walk(pc)
                .assert(&[pc, PLAIN, START], End::Complete);
        }
    }
}

/// The row's SP leads to an old return address, by which the walk would come to a good end.
#[test]
fn an_empty_aarch64_fde_is_not_believed_after_a_loop() {
    for branch in [0x54ff_ffe1, 0xb5ff_fff4, 0x3707_fff4] {
        // str x20, [sp, #-32]!; subs x20, x20, #1; b.ne, cbnz or tbnz; ldr x20, [sp], #32; ret
        let code = words(&[0xf81e_0ff4, 0xf100_0694, branch, 0xf842_07f4, 0xd65f_03c0]);
        let file = elf(Aarch64, &code, &[Fde::new(TEXT, 20, &[])]);
        let mut process = Process::new(&file, Sources::ALL);
        process.set(30, PLAIN);
        (process
            .put(0, &[0, PLAIN, 0, PLAIN, 0, START])
            .walk(TEXT + 12))
        .assert(&[TEXT + 12, PLAIN, START], End::Complete);
    }
}

/// The row's SP leads to an old return address, and then out of code.
#[test]
fn an_empty_fde_is_not_believed_if_the_stack_then_goes_bad() {
    const JUNK: u64 = 0x77;
    // nop; ldr x20, [sp], #32; ret
    let aarch64 = words(&[0xd503_201f, 0xf842_07f4, 0xd65f_03c0]);
    // add $32, %rsp; ret
    let x86_64 = vec![0x48, 0x83, 0xc4, 0x20, 0xc3];
    for (arch, code, stack) in [
        (Aarch64, aarch64, [0, PLAIN, 0, JUNK, 0, START, 0]),
        (X86_64, x86_64, [PLAIN, 0, JUNK, 0, PLAIN, 0, START]),
    ] {
        let file = elf(arch, &code, &[Fde::new(TEXT, code.len() as _, &[])]);
        let mut process = Process::new(&file, Sources::ALL);
        (process.set(30, PLAIN).put(0, &stack).walk(TEXT))
            .assert(&[TEXT, PLAIN, START], End::Complete);
        process.memory.absent = Some(TEXT);
        assert_eq!(process.walk(TEXT).end, End::NotResident);
    }
}

#[test]
fn a_stale_aarch64_row_is_not_remembered_as_good_while_its_code_cannot_be_read() {
    // stp x29, x30, [sp, #-32]!; ldp x29, x30, [sp], #32; nop; ret
    let code = words(&[0xa9be_7bfd, 0xa8c2_7bfd, 0xd503_201f, 0xd65f_03c0]);
    let fde = Fde::new(TEXT, 16, &[0x44, 0x0e, 32, 0x9d, 4, 0x9e, 3]);
    let mut process = Process::new(&elf(Aarch64, &code, &[fde]), Sources::ALL);
    process.set(30, START).put(0, &[0, PLAIN, 0, 0, 0, START]);
    process.memory.absent = Some(TEXT);
    assert_eq!(process.walk(TEXT + 8).addresses[1], PLAIN);
    process.memory.absent = None;
    (process.walk(TEXT + 8)).assert(&[TEXT + 8, START], End::Complete);
}

#[test]
fn an_aarch64_row_that_returns_to_its_first_state_is_not_stale() {
    // stp x19, x20, [sp, #-16]!; ldp x19, x20, [sp], #16; ret
    let code = words(&[0xa9bf_53f3, 0xa8c1_53f3, 0xd65f_03c0]);
    let fde = Fde::new(TEXT, 12, &[0x44, 0x0e, 16, 0x44, 0x0e, 0]);
    let mut process = Process::new(&elf(Aarch64, &code, &[fde]), Sources::ALL);
    let stack = process.set(30, START).walk(TEXT + 8);
    stack.assert(&[TEXT + 8, START], End::Complete);
    assert_eq!(stack.sources[0], Source::EhFrame);
}

#[test]
fn a_return_address_that_a_uretprobe_replaced_is_restored_or_ends_the_stack() {
    for arch in ARCHS {
        let mut process = process(arch, &[], &[]);
        process
            .put(0, &[0, PROBE_AREA, 0, PROBE_AREA])
            .set(arch.fp(), STACK + 16);
        process.code.probes = vec![(STACK + 32, START), (STACK + 16, PLAIN)];
        process
            .walk(PLAIN)
            .assert(&[PLAIN, PLAIN, START], End::Complete);
        process
            .walk(PROBE_AREA + 8)
            .assert(&[PROBE_AREA + 8], End::Unsupported);
        for probe in [(STACK + 32, START), (STACK + 16, PROBE_AREA)] {
            process.code.probes = vec![probe];
            process.walk(PLAIN).assert(&[PLAIN], End::Unsupported);
        }
    }
}
