//! Samples that stand for different amounts.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;
use sframe_unwind::abi;
use sframe_unwind_recording::Event;

use crate::support::{Sample, Scene, CLOCK, PERIOD};

/// Returns three samples in `trickle` and one in `burst`, of the software event with that number.
fn with_periods(config: u64, trickle: u64, burst: u64) -> Scene {
    let mut scene = Scene::of(vec![Event {
        name: "event".into(),
        event: abi::Event {
            id: CLOCK,
            kind: 1,
            config,
            ..abi::Event::default()
        },
        ..Event::default()
    }]);
    let app = scene.program(&["trickle", "burst"]);
    for (name, period) in [("trickle", trickle); 3]
        .into_iter()
        .chain([("burst", burst)])
    {
        let mut bytes = Sample::at(1, app.stack(&[name])).bytes();
        let at = std::mem::offset_of!(abi::SampleHead, period);
        bytes[at..][..8].copy_from_slice(&period.to_le_bytes());
        scene.add_bytes(&bytes);
    }
    scene.finish(2);
    scene
}

#[test]
fn every_format_uses_weights_that_differ() {
    const PAGE_FAULTS: u64 = 2;
    let scene = with_periods(PAGE_FAULTS, 1, 297);
    assert_eq!(scene.folded(&[]), "app;burst 297\napp;trickle 3\n");
    assert_eq!(scene.folded(&["--symbol", "burst"]), "app;burst 297\n");
    assert!(scene
        .report(&["--format", "svg"])
        .contains("trickle (3 events, 1.00%)"));
    let profile: Value = serde_json::from_str(&scene.report(&["--format", "firefox"])).unwrap();
    assert_eq!(
        profile["threads"][0]["samples"]["weight"],
        serde_json::json!([1, 1, 1, 297])
    );

    let samples = "app;burst 1\napp;trickle 3\n";
    assert_eq!(with_periods(PAGE_FAULTS, 50, 50).folded(&[]), samples);
    assert_eq!(with_periods(0, 1000, 2000).folded(&[]), samples);
}

#[test]
fn a_clock_that_ran_for_longer_than_its_samples_show_is_told_of() {
    for (ran, is_told) in [(105, false), (500, true)] {
        let mut scene = Scene::new();
        let stack = scene.program(&["main"]).stack(&["main"]);
        (0..100).for_each(|time| scene.add(&Sample::at(time, stack.clone())));
        scene.writer().ran(CLOCK, ran * PERIOD);
        assert_eq!(scene.finish(100).shortfalls.len(), usize::from(is_told));
        let heading = "100 samples, 0.025 s on the CPU (the event ran for 0.125 s),";
        assert_eq!(scene.report(&[]).contains(heading), is_told);
    }
}

#[test]
fn a_clock_that_gave_no_sample_at_all_is_told_of() {
    for (ran, is_told) in [(1, false), (5000, true)] {
        let mut scene = Scene::new();
        scene.writer().ran(CLOCK, ran * PERIOD);
        assert_eq!(scene.finish(100).shortfalls.len(), usize::from(is_told));
    }
}

#[test]
fn a_report_with_addresses_is_as_private_as_its_recording() {
    let scene = crate::formats::mixed();
    let set = |name, mode| fs::set_permissions(scene.path(name), Permissions::from_mode(mode));
    for (recording, format, expected) in [
        (0o600, "json", 0o600),
        (0o644, "json", 0o644),
        (0o600, "pprof", 0o644),
    ] {
        fs::write(scene.path("report"), "").unwrap();
        set("report", 0o644)
            .and(set("perf.data", recording))
            .unwrap();
        scene.try_report(&["--format", format]).unwrap();
        let mode = fs::metadata(scene.path("report"))
            .unwrap()
            .permissions()
            .mode();
        assert_eq!(mode & 0o777, expected, "{format}");
    }
}
