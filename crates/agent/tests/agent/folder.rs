//! The folder: its bounds, and `sframe report` and `sframe diff` on it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use clap::Parser;
use sframe_unwind_pprof::{gzip, FileName, Marks, Measure, Profile};
use sframe_unwind_report::diff;

use crate::stand_in::{Home, HOSTILE_SHOWN};
use crate::support::{report, PID};

fn recorded(lines: &[&str], flags: &str) -> Home {
    let home = Home::new();
    let mut agent = home.start(&format!("--dir profiles {flags}"), &[]);
    lines.iter().for_each(|line| agent.give(line));
    agent.stop();
    home
}

/// Makes a profile one of ten seconds from so many minutes after 2026-06-01T03:00Z.
fn redate(path: &Path, minutes: u64) {
    let profile = Profile {
        start: (1_780_282_800 + 60 * minutes) * 1_000_000_000,
        length: 10_000_000_000,
        ..Profile::read(path).unwrap()
    };
    let bytes = gzip(&profile.encode(&profile.entries, |_| true, Marks::With));
    let name = FileName::of(&profile, Measure::Cpu, 0).to_string();
    fs::write(path.with_file_name(name), bytes).unwrap();
    fs::remove_file(path).unwrap();
}

#[test]
fn a_report_has_what_was_sampled() {
    let home = recorded(&["round", "round"], "--label zone=a");
    let folded = |flags: &str| {
        home.report(&format!("--format folded --group process {flags}"))
            .unwrap()
    };
    let db = format!("db;main;{HOSTILE_SHOWN} 6\ndb;parse 2\n");
    assert_eq!(folded(""), format!("app;main;parse;hash 12\n{db}"));
    assert_eq!(
        folded("--label process=d* --label zone=a --label zone=b"),
        db
    );
    assert_eq!(
        folded(&format!("--tid {}", PID + 9)),
        "app;main;parse;hash 4\n"
    );
    let text = home.report("").unwrap();
    for part in [
        "cpu-clock: 20 samples, 0.005 s on the CPU, 90.0%",
        "[cut off: no_rule]",
        "off-cpu: 2 samples",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert!(home.report("--format svg").unwrap().contains("hash"));
    for (flags, cause) in [
        ("--format json", "lacks single samples"),
        ("--cpu 0", "leave out --cpu"),
        ("--label zone=b", "with the labels"),
        ("--until 2020-01-01", "it reaches from"),
        ("--since 1h --until 2h", "must come after"),
    ] {
        let error = home.report(flags).unwrap_err().to_string();
        assert!(error.contains(cause), "{flags}: {error}");
    }
    let modes = home
        .files("profiles")
        .into_iter()
        .map(|it| it.metadata().unwrap().permissions().mode());
    assert_eq!(modes.fold(0, |all, mode| all | mode) & 0o777, 0o600);
}

#[test]
fn times_choose_intervals_for_report_and_diff() {
    #[derive(Parser)]
    struct Diff {
        #[command(flatten)]
        args: diff::Args,
    }

    let home = recorded(&["hash 1", "hash 2", "hash 4", "hash 8"], "");
    (home.files("profiles").iter().zip(0..)).for_each(|(file, minutes)| redate(file, minutes));
    fs::write(home.path("profiles/20260601T030130.000Z-cpu.pb.gz"), "\x1f").unwrap();
    let spelled = |flags: &str| flags.replace('@', "2026-06-01T03:");
    for (flags, count) in [
        ("", 15),
        ("--since @01Z", 14),
        ("--since @01Z --until @03Z", 6),
        ("--until @00:06Z", 1),
    ] {
        let folded = home.report(&spelled(&format!("--format folded {flags}")));
        assert_eq!(folded.unwrap(), format!("app;main;hash {count}\n"));
    }
    let (folder, out) = (home.path("profiles"), home.path("out.folded"));
    let compare = |flags: &str| {
        let line = spelled(&format!(
            "diff {} -o {} {flags}",
            folder.display(),
            out.display()
        ));
        diff::run(Diff::parse_from(line.split_whitespace()).args)
            .map(|()| fs::read_to_string(&out).unwrap())
    };
    assert_eq!(
        compare("--since @02Z --until @04Z").unwrap(),
        "app;main;hash 3 12\n"
    );
    assert_eq!(
        compare("--since @03Z --until @04Z --baseline @00Z").unwrap(),
        "app;main;hash 1 8\n"
    );
    assert!(compare("")
        .unwrap_err()
        .to_string()
        .contains("give --since"));
}

#[test]
fn the_oldest_go_by_size_or_by_age_and_other_files_stay() {
    let home = recorded(&["hash 1", "hash 2", "hash 4", "hash 8"], "--keep 12K");
    assert_eq!(
        home.report("--format folded").unwrap(),
        "app;main;hash 14\n"
    );

    redate(&home.files("profiles")[0], 0);
    fs::write(home.path("profiles/2020-notes.pb.gz"), "mine").unwrap();
    let mut agent = home.start("--dir profiles --keep 1h", &[]);
    agent.give("hash 16");
    agent.stop();
    assert_eq!(
        home.report("--format folded").unwrap(),
        "app;main;hash 28\n"
    );
    assert!(home.path("profiles/2020-notes.pb.gz").exists());
}

#[test]
fn no_damage_to_a_profile_makes_a_report_panic() {
    let home = recorded(&["scatter 5"], "");
    let path = &home.files("profiles")[0];
    let profile = Profile::read(path).unwrap();
    let (sound, mut random) = (
        profile.encode(&profile.entries, |_| true, Marks::With),
        fastrand::Rng::with_seed(1),
    );
    let damage = |_| {
        let mut bytes = sound.clone();
        bytes[random.usize(..sound.len())] = random.u8(..16);
        fs::write(path, gzip(&bytes)).unwrap();
        home.report("--event cpu-clock").is_ok()
    };
    let outcomes = Vec::from_iter((0..300).map(damage));
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

/// The agent has written it in a guest.
#[test]
fn a_folder_of_version_1_opens_whole() {
    let (folder, home) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/version-1"),
        Home::new(),
    );
    let text = report(&folder, &home.path("report"), &["--threshold", "0"]).unwrap();
    let text = String::from_utf8(text).unwrap();
    for part in [
        "cpu-clock: 127 samples, 6.684 s",
        "off-cpu: 33 samples, 9.474 s",
        "sqlite3VdbeExec",
        "<module>",
        "do_syscall_64 [kernel]",
        "[busybox] [guessed]",
        "[cut off: bad_stack]",
        "[sframe]: 1 sample",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
}
