// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Walks where a thread changes stacks, and where a stack begins.

use crate::support::cfi::Fde;
use crate::support::elf::TEXT;
use crate::support::process::{words, Process, STACK};
use crate::support::scene::{elf, process, BARE, PLAIN, SPECIAL, START};
use crate::support::ARCHS;
use sframe_unwind::arch::Arch::{self, Aarch64, X86_64};
use sframe_unwind::stack::{End, Source, Sources};

#[test]
fn longjmp_and_setcontext_lead_to_the_exact_address_of_their_target() {
    let target = PLAIN - 4;
    let mut longjmp = process(X86_64, &[], &[0x0c, 5, 0, 0x09, 7, 8, 0x09, 16, 1]);
    longjmp
        .set(5, 0x1000)
        .set(8, STACK + 0x100)
        .set(1, target)
        .put(0x108, &[START]);
    longjmp
        .walk(SPECIAL)
        .assert(&[SPECIAL, target, START], End::Complete);

    let mut setcontext = process(Aarch64, &[], &[0x0c, 0, 0, 0x11, 30, 0x4b]);
    setcontext
        .set(0, STACK)
        .put(424, &[0, STACK + 0x400, target])
        .put(0x408, &[START]);
    setcontext
        .walk(SPECIAL)
        .assert(&[SPECIAL, target, START], End::Complete);

    let mut scrambled = process(Aarch64, &[], &[0x0c, 0, 0, 0x11, 30, 0x75]);
    scrambled
        .set(0, STACK)
        .put(88, &[PLAIN])
        .walk(SPECIAL)
        .assert(&[SPECIAL], End::Unsupported);
}

/// `swapcontext` jumps there with a stub in x30, and it calls a leaf with its context in x9.
#[test]
fn aarch64_setcontext_leads_to_its_target_from_its_first_instruction() {
    const NOP: u32 = 0xd503_201f;
    let (leaf, target) = (TEXT + 0x40, PLAIN - 4);
    let code = words(&[0xaa00_03e9, NOP, NOP, 0xaa09_03e0, NOP]);
    let fdes = [
        Fde::new(TEXT, 20, &[0x50, 0x0c, 0, 0, 0x11, 30, 0x4b]),
        Fde::new(leaf, 4, &[]),
    ];
    let mut process = Process::new(&elf(Aarch64, &code, &fdes), Sources::ALL);
    process
        .put(424, &[0, STACK + 0x400, target])
        .put(0x408, &[START]);
    let mut check = |[x0, x9, x30]: [u64; 3], inner: &[u64]| {
        let stack = process.set(0, x0).set(9, x9).set(30, x30).walk(inner[0]);
        stack.assert(&[inner, &[target, START]].concat(), End::Complete);
    };
    check([STACK, 0, PLAIN], &[TEXT]);
    check([0, STACK, PLAIN], &[TEXT + 4]);
    check([0, STACK, TEXT + 12], &[leaf, TEXT + 12]);
}

/// For two instructions its row puts the return address in x0, which holds that of its last call.
#[test]
fn aarch64_fork_is_left_through_its_frame() {
    let leaf = TEXT + 0x40;
    let in_frame = [0x0e, 16, 0x9e, 1];
    let in_x0 = [0x48, 0x0a, 0x09, 30, 0, 0x48, 0x0b];
    let fdes = [
        Fde::new(TEXT, 24, &[&in_frame[..], &in_x0].concat()),
        Fde::new(leaf, 4, &[]),
    ];
    let mut process = Process::new(&elf(Aarch64, &[], &fdes), Sources::ALL);
    process.set(0, TEXT + 4).set(30, TEXT + 12).put(8, &[START]);
    for inner in [&[TEXT + 8][..], &[TEXT + 12], &[leaf, TEXT + 12]] {
        let stack = process.walk(inner[0]);
        stack.assert(&[inner, &[START]].concat(), End::Complete);
    }
}

const TRAMPOLINE: u64 = TEXT + 4;

/// Code with a signal trampoline, and the offsets of SP and the PC in the signal frame.
fn signal_code(arch: Arch) -> (Vec<u8>, u64) {
    match arch {
        X86_64 => (
            vec![
                0x90, 0x90, 0x90, 0x90, 0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05,
            ],
            160,
        ),
        Aarch64 => (words(&[0xd503_201f, 0xd280_1168, 0xd400_0001]), 560),
    }
}

#[test]
fn signals_nest_change_stacks_and_interrupt_a_first_instruction() {
    for arch in ARCHS {
        let (code, sp) = signal_code(arch);
        let mut process = process(arch, &code, &[]);
        process.sources = Sources::EH_FRAME;
        // The handlers run on a stack above that of the program, whose leaf has not moved SP yet.
        let leaf = SPECIAL - 4;
        process
            .set(arch.sp(), STACK + 0x1000)
            .put(0x1008, &[TRAMPOLINE])
            .put(0x1010 + sp, &[STACK + 0x2000, PLAIN - 4]);
        process
            .put(0x2008, &[TRAMPOLINE])
            .put(0x2010 + sp - 8, &[START, STACK, leaf])
            .put(0, &[START]);
        let stack = process.walk(PLAIN);
        stack.assert(
            &[PLAIN, TRAMPOLINE, PLAIN - 4, TRAMPOLINE, leaf, START],
            End::Complete,
        );
        assert_eq!(
            stack.sources[..3],
            [Source::EhFrame, Source::Signal, Source::EhFrame]
        );

        for offset in if arch == X86_64 { [0, 7, 9] } else { [0, 4, 8] } {
            process.set(arch.sp(), STACK + 0x2010);
            process
                .walk(TRAMPOLINE + offset)
                .assert(&[TRAMPOLINE + offset, leaf, START], End::Complete);
        }
    }
}

#[test]
fn a_signal_frame_that_leads_to_itself_ends_at_the_depth_limit() {
    for arch in ARCHS {
        let (code, sp) = signal_code(arch);
        process(arch, &code, &[])
            .put(sp, &[STACK, TRAMPOLINE])
            .walk(TRAMPOLINE)
            .assert(&[TRAMPOLINE; 64], End::Depth);
    }
}

#[test]
fn an_aarch64_handler_with_only_a_frame_record_finds_the_signal_frame() {
    let mut process = process(Aarch64, &signal_code(Aarch64).0, &[]);
    let record = 0x40 + 4688;
    process
        .set(29, STACK)
        .put(0, &[STACK + record, TRAMPOLINE])
        .put(0x40 + 544, &[7, START, STACK + 0x2000, SPECIAL]);
    process
        .put(record, &[7, START])
        .walk(BARE)
        .assert(&[BARE, TRAMPOLINE, SPECIAL, START], End::Complete);
    process
        .put(record, &[8, START])
        .walk(BARE)
        .assert(&[BARE, TRAMPOLINE], End::Unsupported);
}

#[test]
fn the_child_of_clone_does_not_inherit_the_frames_of_its_parent() {
    // syscall; test %rax,%rax; jl; je; ret, which has no FDE.
    let x86_64 = process(
        X86_64,
        &[0x0f, 0x05, 0x48, 0x85, 0xc0, 0x7c, 9, 0x74, 1, 0xc3],
        &[],
    );
    // svc #0; cmp x0, #0; b.eq; ret, which has the FDE of a leaf.
    let code = words(&[0xd400_0001, 0xf100_001f, 0x5400_0040, 0xd65f_03c0]);
    let aarch64 = Process::new(
        &elf(Aarch64, &code, &[Fde::new(TEXT, 16, &[])]),
        Sources::ALL,
    );
    for (mut process, offsets) in [(x86_64, &[2, 5, 7][..]), (aarch64, &[4, 8])] {
        process.put(0, &[START]).set(30, START).set(8, 435);
        for pc in offsets.iter().map(|offset| TEXT + offset) {
            process
                .set(0, 1234)
                .walk(pc)
                .assert(&[pc, START], End::Complete);
            process.set(0, 0).walk(pc).assert(&[pc], End::Complete);
        }
    }
}

#[test]
fn a_fiber_ends_where_makecontext_points_it_whatever_comes_before() {
    let x86_64 = vec![0x48, 0x89, 0xdc, 0x48, 0x8b, 0x3c, 0x24];
    for (arch, code, size) in [
        (X86_64, x86_64, 26),
        (Aarch64, words(&[0xaa13_03e0, 0xb5ff_f000]), 12),
    ] {
        let before = Fde::new(TEXT, 0x20, &[0x0e, 16, 0x80 | arch.ra(), 1]);
        let elf = elf(
            arch,
            &[vec![0; 0x20], code].concat(),
            &[before, Fde::new(TEXT + 0x20, size, &[])],
        );
        let mut process = Process::new(&elf, Sources::ALL);
        process.put(0, &[0, TEXT + 0x20, PLAIN, PLAIN]);
        process
            .walk(TEXT + 0x1c)
            .assert(&[TEXT + 0x1c, TEXT + 0x20], End::Complete);
    }
}

#[test]
fn a_goroutine_is_complete_at_goexit() {
    let x86_64 = vec![0x90, 0xe8, 0, 0, 0, 0, 0x90];
    for (arch, code, exit) in [
        (X86_64, x86_64, TEXT + 1),
        (
            Aarch64,
            words(&[0xaa00_03e0, 0x9400_0000, 0xaa00_03e0]),
            TEXT + 4,
        ),
        (Aarch64, words(&[0xaa00_03e0, 0x9400_0000, 0]), TEXT + 4),
    ] {
        let mut process = process(arch, &code, &[]);
        // On aarch64, Go keeps the record one word below SP.
        process
            .set(arch.sp(), if arch == Aarch64 { STACK + 16 } else { STACK })
            .set(arch.fp(), STACK + 8);
        process
            .put(8, &[STACK + 40, BARE])
            .put(40, &[0, exit])
            .walk(BARE)
            .assert(&[BARE, BARE, exit], End::Complete);
    }
}
