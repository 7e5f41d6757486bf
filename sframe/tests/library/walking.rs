// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The walker, on stacks that are arrays.

use crate::support::cfi::Fde;
use crate::support::elf::{Elf, TEXT};
use crate::support::process::{words, Process, CACHE, PROBE_AREA, STACK};
use crate::support::sframe::{Function, Row, Version};
use crate::support::ARCHS;
use sframe_unwind::arch::Arch::{self, Aarch64, X86_64};
use sframe_unwind::stack::{End, Source, Sources};
use sframe_unwind::walk::RuleCache;

/// Addresses in a function with a 16-byte frame, in an outermost one, in one that a test
/// describes, and in code without rows.
const PLAIN: u64 = TEXT + 0x804;
const START: u64 = TEXT + 0x824;
const SPECIAL: u64 = TEXT + 0x844;
const BARE: u64 = TEXT + 0x904;

fn elf(arch: Arch, code: &[u8], more: &[Fde]) -> Elf {
    let plain = Fde::new(PLAIN - 4, 0x20, &[0x0e, 16, 0x80 | arch.ra(), 1]);
    let start = Fde::new(START - 4, 0x20, &[0x07, arch.ra()]);
    Elf::new(arch, code).eh_frame(&[&[plain, start], more].concat())
}

fn process(arch: Arch, code: &[u8], special: &[u8]) -> Process {
    Process::new(
        &elf(arch, code, &[Fde::new(SPECIAL - 4, 0x20, special)]),
        Sources::ALL,
    )
}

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
        let misses = CACHE.with_borrow(RuleCache::misses);
        let mut process = process(X86_64, &[], &[0x0e, size]);
        process.put(0, &[0, SPECIAL, 0, START]);
        let expected: &[u64] = if size == 16 {
            &[SPECIAL, SPECIAL, START]
        } else {
            &[SPECIAL, START]
        };
        process.walk(SPECIAL).assert(expected, End::Complete);
        assert_eq!(
            CACHE.with_borrow(RuleCache::misses) - misses,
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
