// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! A library on tmpfs is rewritten with its size and its mtime. Through a shared mapping, none of its times changes.

use std::fs;

use anyhow::{ensure, Result};
use sframe_unwind_tests::process::set_stopped;
use sframe_unwind_tests::{wait_until, workload, Background};

use crate::support::{settle, temporarily, Recorder};

/// Without a build ID, with one, and with one that both builds have, has the rewriter take `steps`. Each call must be named as expected.
fn check(steps: &[&str], expected: &[&str]) -> Result<()> {
    check_builds(&["none", "uuid", "sha1"], steps, expected)
}

fn check_builds(ids: &[&str], steps: &[&str], expected: &[&str]) -> Result<()> {
    fs::create_dir_all("memory")?;
    let _mount = temporarily("mount -t tmpfs none memory", "umount memory")?;
    for id in ids {
        let build = |name| workload(&format!("record-{name}-{id}.so"));
        let library = format!("memory/{id}.so");
        fs::copy(build("older"), &library)?;
        let mut rewriter =
            Background::spawn(&[&workload("record-rewriter"), &library, &build("newer")])?;
        let arguments = format!("-e syscalls:sys_enter_getppid -p {}", rewriter.pid());
        let recorder = Recorder::start("perf.data", &arguments)?;
        let mappings = || {
            let records = String::from_utf8_lossy(&fs::read("perf.data")?).into_owned();
            anyhow::Ok(records.matches(&library).count())
        };
        let mut is_stopped = false;
        for &step in steps {
            if let Some(signal) = step.strip_prefix("recorder ") {
                is_stopped = signal == "stops";
                set_stopped(recorder.pid(), is_stopped)?;
                continue;
            }
            let before = mappings()?;
            rewriter.write_line(step)?;
            rewriter.read_line()?;
            if is_stopped {
                continue;
            }
            // The recorder writes a mapping anew when its file was written to.
            wait_until("the mapping is recorded", || {
                Ok(!["load", "unshare", "write"].contains(&step) || mappings()? > before)
            })?;
            settle(recorder.pid())?;
        }
        let samples = recorder.interrupt()?.profile.samples;
        let names: Vec<_> = samples.iter().map(|it| it.user[1].name()).collect();
        ensure!(names == expected, "with build ID {id}, found {names:?}");
    }
    Ok(())
}

/// The recorder hears of the write only when the program runs again.
pub fn rewrite_of_a_program_before_its_next_run() -> Result<()> {
    let library = workload("record-older-sha1.so");
    let install_and_call = || {
        fs::copy(workload("record-rewriter"), "program")?;
        let mut program = Background::spawn(&["./program", &library, &library])?;
        for step in ["load", "call"] {
            program.write_line(step)?;
            program.read_line()?;
        }
        anyhow::Ok(program)
    };
    let recorder = Recorder::start("perf.data", "-a -e syscalls:sys_enter_getppid")?;
    let first = install_and_call()?;
    wait_until("the program is recorded", || {
        Ok(String::from_utf8_lossy(&fs::read("perf.data")?).contains("/program"))
    })?;
    drop(first);
    set_stopped(recorder.pid(), true)?;
    let _second = install_and_call()?;
    set_stopped(recorder.pid(), false)?;
    let profile = recorder.interrupt()?.profile;
    (profile.select("calls", 2, |it| it.has("older"))?).all("is under main", |it| it.has("main"))
}

pub fn rewrite_between_two_loads() -> Result<()> {
    let steps = ["load", "call", "unload", "rewrite", "load", "call"];
    check(&steps, &["older", "newer"])
}

pub fn rewrite_of_a_library_that_stays_loaded() -> Result<()> {
    check(&["load", "rewrite", "call"], &["newer"])
}

pub fn rewrite_by_a_new_file() -> Result<()> {
    let steps = ["load", "call", "unload", "replace", "load", "call"];
    check(&steps, &["older", "newer"])
}

/// Nothing tells of the stores, so the file has no names for as long as they are possible.
pub fn rewrite_through_a_mapping_that_lasts() -> Result<()> {
    check(
        &["load", "share", "rewrite", "call", "unshare", "call"],
        &["?", "newer"],
    )?;
    check(
        &["share", "load", "rewrite", "call", "unshare", "call"],
        &["?", "newer"],
    )
}

pub fn rewrite_before_the_recorder_has_looked() -> Result<()> {
    for how in ["rewrite", "write"] {
        let (stop, go) = ("recorder stops", "recorder goes on");
        check(&[stop, "load", "call", "unload", how, go], &["?"])?;
    }
    let steps = ["load", "call", "write", "delete"];
    check(
        &[&["recorder stops"], &steps[..], &["recorder goes on"]].concat(),
        &["?"],
    )?;
    Ok(())
}

/// Only the module can tell the two apart: each leaves a new ctime, the old mtime and a mapping.
pub fn rewrite_or_chown_of_a_library_that_is_new() -> Result<()> {
    let (stop, go) = ("recorder stops", "recorder goes on");
    check_builds(&["sha1"], &[stop, "load", "call", "write", go], &["?"])?;
    check_builds(&["sha1"], &[stop, "load", "call", "chown", go], &["older"])
}

pub fn rewrite_that_only_a_container_sees() -> Result<()> {
    let steps = ["load", "call", "unload", "contain", "load", "call"];
    check(&steps, &["older", "newer"])
}

pub fn rewrite_with_no_inotify_to_be_had() -> Result<()> {
    let limit = "/proc/sys/fs/inotify/max_user_instances";
    let before = fs::read_to_string(limit)?;
    let set = |value: &str| format!("sysctl -w fs.inotify.max_user_instances={}", value.trim());
    let _none = temporarily(&set("0"), &set(&before))?;
    check(&["load", "write", "call"], &["newer"])
}
