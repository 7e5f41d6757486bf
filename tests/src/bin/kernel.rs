// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! What differs from kernel to kernel: the module's test of itself, the features that it can turn off,
//! and how it gets loaded.

use std::fs;
use std::path::Path;

use anyhow::{ensure, Result};
use sframe_unwind_tests::process::output;
use sframe_unwind_tests::recorder::words;
use sframe_unwind_tests::{cases, ktap, module, record, run, sframe, skip, stock, workload};

const ASLEEP: &str = "phases::asleep";
const FEATURES_OFF: &str = "/sys/module/sframe_unwind/parameters/features_off";

fn main() -> std::process::ExitCode {
    ktap::main(cases![
        self_test_turns_nothing_off,
        feature_that_is_off_is_told_of_and_the_rest_works,
        root_gets_the_module_loaded,
        any_perf_reads_every_stack_of_a_copy,
    ])
}

fn self_test_turns_nothing_off() -> Result<()> {
    let off = fs::read_to_string(FEATURES_OFF)?;
    ensure!(off == "\n", "these are off: {off}");
    let doctor = sframe(&["doctor"])?;
    ensure!(doctor.contains("every feature on"), "{doctor}");
    Ok(())
}

fn feature_that_is_off_is_told_of_and_the_rest_works() -> Result<()> {
    let check = || {
        ensure!(
            module::load_with("features_off=drop_in,typo").is_err(),
            "an unknown feature is accepted"
        );
        module::load_with("features_off=resident_pages,exit_stacks,drop_in")?;
        let doctor = sframe(&["doctor"])?;
        for feature in ["drop_in", "exit_stacks", "resident_pages"] {
            ensure!(doctor.contains(&format!("{feature} is off")), "{doctor}");
        }
        let sleep = ["-e", "syscalls:sys_enter_clock_nanosleep"];
        let profile = record(&sleep, &[&workload("report-phases")])?;
        let profile = profile.select("asleep", 1, |it| it.has(ASLEEP))?;
        profile.all("is complete", |sample| sample.is_complete())
    };
    module::unload()?;
    let result = check();
    if module::is_loaded() {
        module::unload()?;
    }
    module::load().and(result)
}

fn root_gets_the_module_loaded() -> Result<()> {
    let Some(file) = module::guest_file() else {
        return module::while_unloaded(loads_for_root_alone);
    };
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let folder = Path::new("/lib/modules").join(release.trim());
    if folder.exists() {
        return skip("this guest has modules of its own");
    }
    fs::create_dir_all(folder.join("updates"))?;
    fs::copy(file, folder.join("updates/sframe_unwind.ko"))?;
    fs::write(folder.join("modules.dep"), "updates/sframe_unwind.ko:\n")?;
    let result = module::while_unloaded(loads_for_root_alone);
    fs::remove_dir_all(folder)?;
    result
}

fn loads_for_root_alone() -> Result<()> {
    let refusal = output(&words("AS_USER perfmon sframe status"))?;
    let complaint = String::from_utf8_lossy(&refusal.stderr);
    ensure!(
        !module::is_loaded() && complaint.contains("sudo modprobe"),
        "a user gets: {complaint}"
    );
    let doctor = output(&words("AS_USER perfmon sframe doctor"))?;
    let advice = String::from_utf8_lossy(&doctor.stdout);
    let mut failures = advice.lines().filter(|line| line.starts_with("FAIL"));
    ensure!(failures.any(|it| it.contains("modprobe")), "{advice}");
    sframe(&["record", "--", "true"])?;
    module::unload()
}

/// On Debian 13's kernel this is a perf that knows no deferred stacks.
fn any_perf_reads_every_stack_of_a_copy() -> Result<()> {
    let profile = record(&["--off-cpu"], &[&workload("report-phases")])?;
    profile.select("deferred", 1, |it| it.has(ASLEEP) && it.cookie.is_some())?;

    run(&words("sframe report --format perf -o copy.data"))?;
    fs::rename("copy.data", "perf.data")?;
    let perfs: Vec<_> = stock::user_stacks("ip")?.iter().map(Vec::len).collect();
    let ours = profile.samples.iter().map(|sample| sample.user.len());
    let sorted = |mut depths: Vec<usize>| {
        depths.sort_unstable();
        depths
    };
    let (ours, perfs) = (sorted(ours.filter(|&it| it > 0).collect()), sorted(perfs));
    ensure!(
        ours == perfs,
        "our stacks are {ours:?} deep, perf's {perfs:?}"
    );
    Ok(())
}
