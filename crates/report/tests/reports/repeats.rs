//! Samples whose addresses have been seen before, which the recorder does not look at twice.

use std::fs;

use sframe_unwind_common::clock::now;

use crate::support::{Program, Sample, Scene, FORK, PID};

const CHILD: u32 = PID + 1;

/// Two libraries that have other names at the same addresses.
fn twins(scene: &Scene) -> [Program; 2] {
    let build = |name| Program::with_functions(scene.path(name), &[name, "unused"], &[]);
    let twins = ["old", "new"].map(build);
    assert_eq!(twins[0].stack(&["old"]), twins[1].stack(&["new"]));
    twins
}

fn add(scene: &mut Scene, pid: u32, times: std::ops::Range<u64>, stack: &[u64]) {
    for time in times {
        let sample = Sample::at(time, stack.to_vec());
        scene.add(&Sample { pid, ..sample });
    }
}

/// Returns the stacks as the names in the recording alone give them.
fn folded(mut scene: Scene, programs: &[Program], samples: u64) -> String {
    let summary = scene.finish(now() + 1000);
    assert_eq!([summary.samples, summary.shares.complete], [samples; 2]);
    (programs.iter()).for_each(|program| fs::remove_file(&program.path).unwrap());
    scene.folded(&[])
}

#[test]
fn they_all_count_and_one_new_frame_among_them_is_named() {
    let mut scene = Scene::new();
    let app = scene.program(&["usual", "rare"]);
    scene.writer().heard(1000);
    let usual = app.stack(&["usual"; 40]);
    let rare = [&usual[..20], &app.stack(&["rare"]), &usual[21..]].concat();
    // In one piece, as they come from the module.
    let stacks = [&usual, &usual, &usual, &rare, &usual];
    let bytes = |(time, stack): (u64, &Vec<u64>)| Sample::at(time, stack.clone()).bytes();
    scene.add_bytes(&Vec::from_iter((1..).zip(stacks).flat_map(bytes)));
    let folded = folded(scene, &[app], 5);
    assert!(folded.contains(";usual;rare;usual;"), "{folded}");
}

#[test]
fn an_address_is_named_anew_after_another_file_was_mapped_there() {
    let mut scene = Scene::new();
    let [old, new] = twins(&scene);
    let start = now();
    scene.map(&old, PID, start + 1);
    scene.writer().heard(start + 100);
    add(
        &mut scene,
        PID,
        start + 10..start + 20,
        &old.stack(&["old"]),
    );
    // The recorder hears of the change only after these.
    add(
        &mut scene,
        PID,
        start + 110..start + 115,
        &old.stack(&["old"]),
    );
    scene.map(&new, PID, start + 105);
    assert_eq!(folded(scene, &[old, new], 15), "app;new 5\napp;old 10\n");
}

#[test]
fn a_sample_from_before_a_change_does_not_vouch_for_later_ones() {
    let mut scene = Scene::new();
    let [old, new] = twins(&scene);
    let start = now();
    scene.map(&old, PID, start + 1);
    scene.map(&new, PID, start + 50);
    scene.writer().heard(start + 100);
    add(
        &mut scene,
        PID,
        start + 45..start + 50,
        &old.stack(&["old"]),
    );
    add(
        &mut scene,
        PID,
        start + 51..start + 54,
        &old.stack(&["old"]),
    );
    assert_eq!(folded(scene, &[old, new], 8), "app;new 3\napp;old 5\n");
}

#[test]
fn a_child_and_its_parent_may_differ_at_one_address() {
    let mut scene = Scene::new();
    let [old, new] = twins(&scene);
    let start = now();
    scene.map(&old, PID, start + 1);
    scene.task_record(FORK, [CHILD, CHILD], start + 2);
    scene.map(&new, CHILD, start + 3);
    scene.writer().heard(start + 100);
    add(
        &mut scene,
        PID,
        start + 10..start + 14,
        &old.stack(&["old"]),
    );
    add(
        &mut scene,
        CHILD,
        start + 20..start + 22,
        &old.stack(&["old"]),
    );
    assert_eq!(folded(scene, &[old, new], 6), "app;new 2\napp;old 4\n");
}

#[test]
fn a_process_that_takes_the_number_of_an_ended_one_has_names_of_its_own() {
    const EXIT: u32 = 4;
    let mut scene = Scene::new();
    let [old, new] = twins(&scene);
    let (start, stack) = (now(), old.stack(&["old"]));
    scene.task_record(FORK, [CHILD, CHILD], start + 1);
    scene.map(&old, CHILD, start + 2);
    scene.task_record(EXIT, [CHILD, CHILD], start + 30);
    scene.writer().heard(start + 40);
    add(&mut scene, CHILD, start + 10..start + 14, &stack);
    scene.task_record(FORK, [CHILD, CHILD], start + 50);
    scene.map(&new, CHILD, start + 51);
    scene.writer().heard(start + 100);
    add(&mut scene, CHILD, start + 60..start + 62, &stack);
    assert_eq!(folded(scene, &[old, new], 6), "app;new 2\napp;old 4\n");
}
