// SPDX-License-Identifier: GPL-2.0-only

//! Stock bpftrace, unchanged, with the module loaded.

use std::collections::HashMap;
use std::process::ExitCode;

use anyhow::{ensure, Context, Result};
use nix::sys::signal::Signal;
use serde_json::Value;
use sframe_unwind_tests::stock::{for_comparison, programs, with_settings, Entries, Share};
use sframe_unwind_tests::{cases, ktap, run, Background};

const SCRIPT: &str = r#"
    config = { max_map_keys = 20000 }
    interval:ms:100 /!@started/ { @started = 1; print("started"); }
    profile:hz:499 /comm == "sqlite3" || comm == "python3" || comm == "zstd" || comm == "lua"/ {
        @stacks[comm, ustack(raw, 127)] = count();
    }"#;

fn main() -> ExitCode {
    ktap::main(cases![ustack_is_complete])
}

/// Runs all programs under one bpftrace.
fn shares(entries: &HashMap<&str, Entries>) -> Result<HashMap<String, Share>> {
    let mut bpftrace = Background::spawn(&["bpftrace", "-f", "json", "-B", "line", "-e", SCRIPT])?;
    while !bpftrace.read_line()?.contains("started") {}
    for (_, command) in programs() {
        run(&command.iter().map(String::as_str).collect::<Vec<_>>())?;
    }
    bpftrace.signal(Signal::SIGINT)?;
    let map: Value = loop {
        let line = bpftrace.read_line()?;
        if line.contains("@stacks") {
            break serde_json::from_str(&line)?;
        }
    };
    while bpftrace.read_line().is_ok() {}
    ensure!(bpftrace.wait()?.success(), "bpftrace failed");

    let mut shares = HashMap::<String, Share>::new();
    for (key, count) in map["data"]["@stacks"].as_object().context("no stacks")? {
        let (name, stack) = key.split_once(',').context("no stack in the key")?;
        // Its line breaks are escaped twice.
        let stack = stack.replace("\\n", " ");
        // A sample in exec or late in exit has no user stack.
        if let Some(last) = stack.split_whitespace().next_back() {
            let last = u64::from_str_radix(last, 16).with_context(|| format!("bad key: {key}"))?;
            let complete = entries[name].contain(last);
            let share = shares.entry(name.to_owned()).or_default();
            share.add(complete, count.as_u64().context("no count")?);
        }
    }
    Ok(shares)
}

fn ustack_is_complete() -> Result<()> {
    with_settings(compare)
}

fn compare() -> Result<()> {
    let entries = programs().map(|(name, command)| Ok((name, Entries::of(&command[0])?)));
    let entries = entries.into_iter().collect::<Result<_>>()?;
    let without = for_comparison(|| shares(&entries))?;
    let with = shares(&entries)?;
    let verdicts = programs().map(|(name, _)| {
        let share = |shares: &HashMap<String, Share>| shares.get(name).copied().unwrap_or_default();
        share(&with).judge(name, without.as_ref().map(share))
    });
    verdicts.into_iter().collect()
}
