// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Outer frames that a cache takes over from the last stack. `Process::walk` compares each cached
//! walk with one that remembers nothing.

use crate::support::process::{Process, CACHE, STACK};
use crate::support::scene::{process, PLAIN, SPECIAL, START};
use crate::support::ARCHS;
use fastrand::Rng;
use sframe_unwind::arch::Arch;
use sframe_unwind::stack::End;
use zerocopy::FromZeros;

/// A process in which `SPECIAL` has a frame record, and its CFA is based on FP.
fn with_records(arch: Arch) -> Process {
    let rules = [
        0x0c,
        arch.fp(),
        16,
        0x80 | arch.ra(),
        1,
        0x80 | arch.fp(),
        2,
    ];
    process(arch, &[], &rules)
}

#[test]
fn an_unchanged_stack_is_read_in_bulk() {
    for arch in ARCHS {
        let mut process = process(arch, &[], &[]);
        process.put(0, &[PLAIN; 80]).put(640, &[0, START]);
        process.walk(PLAIN);
        assert_eq!(process.cached_cost.0, 0);
        // Each walk doubles what is remembered.
        process.walk(PLAIN);
        assert_eq!(process.walk(PLAIN).addresses.len(), 42);
        assert_eq!(process.cached_cost.0, 40);
        assert!(process.cached_cost.1 <= 2);
    }
}

#[test]
fn reuse_rests_while_no_stack_repeats_and_then_comes_back() {
    let steady = || {
        let mut process = process(Arch::X86_64, &[], &[]);
        process.put(0, &[PLAIN; 80]).put(640, &[0, START]);
        process
    };
    let mut others = std::iter::repeat_with(steady);
    (others.by_ref().take(12)).for_each(|mut process| drop(process.walk(PLAIN)));
    let mut process = steady();
    let mut reuses = std::iter::repeat_with(|| (process.walk(PLAIN), process.cached_cost.0).1);
    let resting = reuses.by_ref().take(200).take_while(|&it| it == 0).count();
    assert!((50..110).contains(&resting), "{resting}");
    assert!(reuses.skip(2).take(200).all(|it| it == 40));
}

#[test]
fn stack_pointers_are_given_for_frames_that_are_walked_or_taken_over() {
    for arch in ARCHS {
        let mut process = process(arch, &[], &[]);
        process.depth = 400;
        process.put(0, &[PLAIN; 600]).put(4800, &[0, START]);
        let expected = Vec::from_iter((0..302).map(|frame| STACK + 16 * frame));
        for _ in 0..4 {
            assert_eq!(process.stack_pointers(PLAIN), expected);
        }
    }
}

#[test]
fn a_changed_return_address_or_saved_fp_is_seen() {
    for arch in ARCHS {
        let mut process = with_records(arch);
        let (near, far) = (STACK + 64, STACK + 128);
        process.set(arch.fp(), STACK);
        process.put(0, &[STACK + 16, SPECIAL, near, SPECIAL]);
        process.put(64, &[0, START]).put(128, &[0, PLAIN, 0, START]);
        let short = [SPECIAL, SPECIAL, SPECIAL, START];
        process.walk(SPECIAL).assert(&short, End::Complete);
        // The return addresses of the short stack all stay where they were.
        let long = [SPECIAL, SPECIAL, SPECIAL, PLAIN, START];
        process.put(16, &[far]);
        process.walk(SPECIAL).assert(&long, End::Complete);
        process.put(136, &[START]);
        process.walk(SPECIAL).assert(&short, End::Complete);
    }
}

#[test]
fn another_process_with_the_same_words_gets_its_own_frames() {
    for (size, expected) in [
        (16, &[PLAIN, SPECIAL, PLAIN, START][..]),
        (32, &[PLAIN, SPECIAL, START]),
    ] {
        let mut process = process(Arch::X86_64, &[], &[0x0e, size]);
        process.put(0, &[0, SPECIAL, 0, PLAIN, 0, START]);
        process.walk(PLAIN).assert(expected, End::Complete);
        assert_eq!(process.cached_cost.0, 0);
    }
}

#[test]
fn stacks_that_change_at_random_are_walked_as_without_a_cache() {
    // With a cache that is kept, and with one that is often new.
    let mut reused = [0; 2];
    for seed in 0..120 {
        let (mut rng, arch) = (Rng::with_seed(seed), ARCHS[seed as usize % 2]);
        let mut process = with_records(arch);
        let frames = rng.choice([5, 40, 300, 1500]).unwrap();
        let callers = &[PLAIN, PLAIN + 4, SPECIAL, SPECIAL + 4][seed as usize % 3..][..2];
        let scramble = |process: &mut Process, rng: &mut Rng, frame: u64| {
            let fp = STACK + 16 * (frame + rng.choice([1, 1, 1, 2, 4]).unwrap());
            let caller = *rng.choice(callers).unwrap();
            process.put(16 * frame, &[fp, caller]);
        };
        (0..frames).for_each(|frame| scramble(&mut process, &mut rng, frame));
        process.put(16 * frames, &[START; 16]);
        for round in 0..60 {
            // An older cache would mostly rest.
            if seed >= 40 && round % 4 == 0 {
                CACHE.with_borrow_mut(|cache| cache.zero());
            }
            for _ in 0..rng.usize(..3) {
                let frame = rng.u64(..frames);
                scramble(&mut process, &mut rng, frame);
            }
            let sp = STACK + 16 * rng.u64(..4);
            process
                .set(arch.sp(), sp)
                .set(arch.fp(), sp + 16 * rng.u64(..3));
            process.depth = rng.choice([2000, 2000, 2000, 30]).unwrap();
            process.memory.absent = (rng.u8(..8) == 0).then(|| STACK + 8 * rng.u64(..2 * frames));
            process.walk(rng.choice([PLAIN, SPECIAL]).unwrap());
            reused[usize::from(seed >= 40)] += usize::from(process.cached_cost.0 > 0);
        }
    }
    assert!(
        reused[0] > 50 && reused[1] > 850,
        "only {reused:?} walks met the last stack"
    );
}
