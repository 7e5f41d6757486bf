// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Far more possible CPUs than online ones, as many hypervisors declare.

use std::fs;

use anyhow::Result;
use sframe_unwind_tests::footprint::{self, MIB};
use sframe_unwind_tests::recorder::Recorder;
use sframe_unwind_tests::{cases, ktap, machine, module};

fn main() -> std::process::ExitCode {
    ktap::main(cases![
        idle_module_takes_memory_for_online_cpus,
        rings_take_the_buffer_size_for_online_cpus,
        recording_takes_memory_for_online_cpus,
    ])
}

fn online_cpus() -> Result<usize> {
    let online = machine::list("cpu/online")?.len();
    let is_sparse = machine::list("cpu/possible")?.len() >= 8 * online;
    machine::require("sparse", "8 possible CPUs for each online one", is_sparse)?;
    Ok(online)
}

fn idle_module_takes_memory_for_online_cpus() -> Result<()> {
    let online = online_cpus()? as i64;
    let taken = footprint::median(|| {
        module::unload()?;
        Ok(footprint::of(module::load)?.1)
    })?;
    let code = fs::read_to_string("/sys/module/sframe_unwind/coresize")?;
    let taken = taken.values().sum::<i64>() - code.trim().parse::<i64>()?;
    // Scratch space for the CPUs that are offline would take 16 MiB more.
    footprint::judge("beside its code", taken, -MIB, online * MIB / 2 + 4 * MIB)
}

fn rings_take_the_buffer_size_for_online_cpus() -> Result<()> {
    let online = online_cpus()?;
    let mut verdict = Ok(());
    // The kernel has one allocator for sizes up to 4 MiB, and another for those above.
    for size in [2 * MIB, 8 * MIB] {
        let taken = footprint::of_rings(size)?.values().sum();
        let what = format!("rings of {} MiB", size / MIB);
        verdict = verdict.and(footprint::judge_rings(&what, taken, size, online));
    }
    verdict
}

/// The command adds perf's rings for mappings and tasks, and the kernel's memory for a process.
fn recording_takes_memory_for_online_cpus() -> Result<()> {
    let rings = online_cpus()? as i64 * 2 * MIB;
    let tables = || Ok::<_, anyhow::Error>(module::number(&module::status()?, "/bytes")? as i64);
    let start = || Recorder::start("perf.data", "-a -e cpu-clock -F 9 --buffer-size 2M");
    // The first has tables built for all processes, which leaves the allocator's pools fuller.
    footprint::of(start)?.0.interrupt()?;
    let beside_tables = footprint::median(|| {
        let before = tables()?;
        let (recorder, taken) = footprint::of(start)?;
        let built = (tables()? - before).max(0);
        recorder.interrupt()?;
        Ok([(0, taken.values().sum::<i64>() - built)].into())
    })?;
    // Rings for the offline CPUs would take 124 MiB.
    let most = rings * 3 / 2 + 4 * MIB;
    footprint::judge("the recording", beside_tables[&0], rings - MIB, most)
}
