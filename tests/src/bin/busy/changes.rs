// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Maps and files that change under a profile.

use std::fs;

use anyhow::{ensure, Result};
use sframe_unwind_tests::stock::{user_stacks, PERF_RECORD, TIMER};
use sframe_unwind_tests::{diag, record, run, workload};

pub fn other_threads_change_the_map() -> Result<()> {
    let (churn, mut verdict) = (workload("busy/churn"), Ok(()));
    for how in ["mmap", "malloc", "mprotect"] {
        run(&[&PERF_RECORD, &TIMER[..], &["-g", &churn, how, "5"]].concat())?;
        let stacks = user_stacks("ip,sym")?;
        let names = (stacks.iter()).map(|stack| stack.iter().map(|it| &*it.1).collect::<Vec<_>>());
        let stacks: Vec<_> = names.filter(|names| names[0] == "spin").collect();
        let is_whole = |names: &[&str]| {
            names.starts_with(&["spin", "middle", "outer", "worker"]) && names.len() == 6
        };
        let short = stacks.iter().filter(|names| !is_whole(names)).count();
        diag!("{how}: {short} of {} stacks are short", stacks.len());
        ensure!(stacks.len() >= 200, "too few stacks");
        if short * 200 > stacks.len() {
            verdict = Err(anyhow::anyhow!("with {how}, that is over 0.5%"));
        }
    }
    verdict
}

/// The two builds differ in the size of a frame, so the table of one leads astray in the other.
fn plugin_is_rewritten(how: &str, times: usize) -> Result<()> {
    let builds = ["a", "b"].map(|build| workload(&format!("regress/plugin_{build}.so")));
    fs::create_dir("tmpfs")?;
    run(&["mount", "-t", "tmpfs", "none", "tmpfs"])?;
    fs::copy(&builds[0], "tmpfs/plugin.so")?;
    let host = workload("busy/host");
    let mut command = vec![&*host, how, "tmpfs/plugin.so"];
    command.extend(builds.iter().map(String::as_str).cycle().take(times));
    let profile = record(&["-F", "499"], &command);
    run(&["umount", "tmpfs"])?;
    let in_plugin = profile?.select("in the plugin", times * 20, |sample| {
        let file = sample.user.first().and_then(|frame| frame.file.as_ref());
        let is_ending = sample.has(if how == "stay" { "exit" } else { "dlclose" });
        file.is_some_and(|file| file.ends_with("plugin.so")) && !is_ending
    })?;
    let caller = if how == "protect" {
        "call_by_hand"
    } else {
        "call"
    };
    in_plugin.all("has its callers", |sample| {
        sample.is_complete() && sample.has(caller) && sample.has("main")
    })
}

/// So often that the module stops believing the ctime, which any user can move.
pub fn file_is_rewritten_with_the_same_size_and_mtime() -> Result<()> {
    plugin_is_rewritten("write", 10)
}

pub fn file_is_rewritten_through_a_shared_mapping() -> Result<()> {
    plugin_is_rewritten("store", 4)
}

/// What a CPU remembers of a process's files holds for as long as its map does, and this leaves that alone.
pub fn file_is_rewritten_while_it_stays_loaded() -> Result<()> {
    plugin_is_rewritten("stay", 4)
}

/// The second mapping of the call takes the place of the first in the thread's queue of work.
pub fn file_is_rewritten_and_mapped_along_with_another() -> Result<()> {
    plugin_is_rewritten("protect", 10)
}
