// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! What is said when the module or a right is missing, and what `CAP_PERFMON` is enough for.

use std::fs;
use std::os::unix::fs::{chown, MetadataExt};

use anyhow::{ensure, Result};
use sframe_unwind_tests::process::output;
use sframe_unwind_tests::{module, report, run, skip};

use crate::support::{
    has_debians_level, refused, service, sysctl, until_work_is_sampled, without_the_module, words,
};

const COMMANDS: [&str; 3] = ["sframe record -- true", "sframe status", "sframe stack 1"];

pub fn rights_without_the_module() -> Result<()> {
    module::while_unloaded(|| {
        for (launcher, cure) in without_the_module() {
            for command in COMMANDS {
                refused(&format!("{launcher} {command}"), 1, &["not loaded", cure])?;
            }
        }
        Ok(())
    })
}

pub fn rights_without_cap_perfmon() -> Result<()> {
    let _open = sysctl("perf_event_paranoid", "-1")?;
    COMMANDS.iter().try_for_each(|command| {
        refused(
            &format!("AS_USER none {command}"),
            1,
            &["CAP_PERFMON", "sudo"],
        )
    })
}

pub fn rights_with_cap_perfmon_alone() -> Result<()> {
    chown(".", Some(1000), None)?;
    let sframe = "AS_USER perfmon sframe";
    let _upstream = sysctl("perf_event_paranoid", "2")?;
    // Older kernels show a process's mappings only to those who may trace it.
    let sees_others = run(&words("AS_USER perfmon cat /proc/1/maps")).is_ok();
    if !sees_others {
        let recorder = output(&words(&format!("{sframe} record -a -- true")))?;
        let said = String::from_utf8_lossy(&recorder.stderr);
        ensure!(said.contains("hidden; for names, use sudo"), "{said}");
    }
    let launcher = if sees_others { "env" } else { "AS_USER none" };
    let service = service(&format!("{launcher} SUBJECT service"))?;
    let pid = service.pid();
    let record = |target: &str| {
        run(&words(&format!(
            "{sframe} record -e cpu-clock -F 499 {target}"
        )))?;
        report("perf.data")
    };
    for profile in [
        record("-- SUBJECT spin 500")?,
        until_work_is_sampled(|seconds| record(&format!("-a --duration {seconds}")))?,
        until_work_is_sampled(|seconds| record(&format!("-p {pid} --duration {seconds}")))?,
    ] {
        profile
            .within("work", 10)?
            .all("is complete", |s| s.is_complete())?;
    }
    ensure!(run(&words(&format!("{sframe} stack {pid}")))?.contains("never_wakes"));
    ensure!(run(&words(&format!("{sframe} status {pid}")))?.contains("record-subject"));

    let recorder = output(&words(&format!("{sframe} record -e cs -c 1 -- sleep 0.1")))?;
    let said = String::from_utf8_lossy(&recorder.stderr);
    ensure!(said.contains("CAP_SYSLOG"), "{said}");
    // Root may still name them.
    report("perf.data")?.select("named", 1, |it| it.has_kernel("schedule"))?;
    run(&[
        "sh",
        "-c",
        "umask 022; sframe report --format json >report.json",
    ])?;
    ensure!(
        fs::metadata("report.json")?.mode() & 0o77 == 0,
        "all may read the report"
    );
    refused(
        &format!("{sframe} record -e sched:sched_switch true"),
        1,
        &["CAP_PERFMON does not"],
    )
}

pub fn rights_at_debians_paranoid_level() -> Result<()> {
    chown(".", Some(1000), None)?;
    let _debian = sysctl("perf_event_paranoid", "3")?;
    run(&words("sframe record -F 99 -- true"))?;
    if !has_debians_level()? {
        return skip("this kernel has no such level");
    }
    let command = "AS_USER perfmon sframe record -- true";
    refused(command, 1, &["perf_event_paranoid is 3", "sysctl"])
}
