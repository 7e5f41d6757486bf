// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! `sframe doctor` must agree with what `sframe record` then does, and name the cause.

use std::os::unix::fs::chown;

use anyhow::{ensure, Result};
use sframe_unwind_tests::process::output;
use sframe_unwind_tests::{diag, module, skip, workload};

use crate::support::{has_debians_level, refused, sysctl, without_the_module, words};

/// Runs the doctor behind `launcher`. Exactly the topics in `faults` must fail, with these words.
fn examine(launcher: &str, faults: &[(&str, &str)]) -> Result<String> {
    chown(".", Some(1000), None)?;
    let doctor = output(&words(&format!("{launcher} sframe doctor")))?;
    let text = String::from_utf8(doctor.stdout)?;
    diag!("{text}");
    let failed: Vec<_> = text.lines().filter(|it| it.starts_with("FAIL")).collect();
    let is_named = |(line, (topic, cause)): (&&str, &(&str, &str))| {
        line.split_whitespace().nth(1) == Some(topic) && line.contains(cause)
    };
    ensure!(
        failed.len() == faults.len() && failed.iter().zip(faults).all(is_named),
        "expected {faults:?}"
    );
    let record = output(&words(&format!("{launcher} sframe record -- true")))?;
    let expected = Some(i32::from(!faults.is_empty()));
    ensure!(
        doctor.status.code() == expected && record.status.code() == expected,
        "doctor ended with {}, and record with {}",
        doctor.status,
        record.status
    );
    Ok(text)
}

pub fn doctor_finds_nothing_wrong() -> Result<()> {
    let text = examine("", &[])?;
    ensure!(text.contains("get complete stacks") && text.ends_with("can profile.\n"));
    module::unload()?;
    module::load_with("drop_in=N")?;
    let without_drop_in = examine("", &[]);
    module::reload()?;
    ensure!(without_drop_in?.contains("parameters/drop_in"));
    Ok(())
}

pub fn doctor_without_the_module() -> Result<()> {
    let _upstream = sysctl("perf_event_paranoid", "2")?;
    module::while_unloaded(|| {
        (without_the_module().iter())
            .try_for_each(|(launcher, cure)| examine(launcher, &[("module", cure)]).map(drop))
    })
}

pub fn doctor_without_rights() -> Result<()> {
    let _upstream = sysctl("perf_event_paranoid", "2")?;
    examine("AS_USER none", &[("rights", "CAP_PERFMON")])?;
    let text = examine("AS_USER perfmon", &[])?;
    ensure!(text.contains("CAP_SYSLOG") && text.contains("/sys/kernel/tracing"));
    Ok(())
}

pub fn doctor_at_debians_paranoid_level() -> Result<()> {
    let _debian = sysctl("perf_event_paranoid", "3")?;
    if !has_debians_level()? {
        return skip("this kernel has no such level");
    }
    examine("AS_USER perfmon", &[("paranoid", "sysctl")]).map(drop)
}

pub fn doctor_and_the_others_refuse_another_abi() -> Result<()> {
    for (step, cure) in [(-1, "load the module"), (1, "install the command")] {
        let library = workload("other-abi.so");
        let launcher = format!("env LD_PRELOAD={library} ABI_STEP={step}");
        examine(&launcher, &[("version", cure)])?;
        for command in ["record -- true", "status", "stack 1"] {
            let line = format!("{launcher} sframe {command}");
            refused(&line, 1, &["ABI version", cure])?;
        }
    }
    Ok(())
}
