// SPDX-License-Identifier: GPL-2.0-only

//! Stock bpftrace, unchanged, with the module loaded.

use std::collections::HashMap;
use std::fs;
use std::process::ExitCode;

use anyhow::{ensure, Context, Result};
use nix::sys::signal::Signal;
use object::Object;
use serde_json::Value;
use sframe_unwind_tests::profile::parse_hex;
use sframe_unwind_tests::stock::{programs, raise_max_stack, Share, ENTRY_CODE};
use sframe_unwind_tests::{cases, ktap, module, run, Background};

const RANDOMIZE: &str = "/proc/sys/kernel/randomize_va_space";
const LINKER: &str = if cfg!(target_arch = "x86_64") {
    "/lib64/ld-linux-x86-64.so.2"
} else {
    "/lib/ld-linux-aarch64.so.1"
};
const SCRIPT: &str = r#"
    config = { max_map_keys = 20000 }
    interval:ms:100 /!@started/ { @started = 1; print("started"); }
    profile:hz:499 /comm == "sqlite3" || comm == "python3" || comm == "zstd" || comm == "lua"/ {
        @stacks[comm, ustack(raw, 256)] = count();
    }"#;

fn main() -> ExitCode {
    ktap::main(cases![ustack_is_complete])
}

/// Returns the entry points of a program and of the dynamic linker, as the linker shows them.
fn entry_points(program: &str) -> Result<[u64; 2]> {
    let script = format!("LD_SHOW_AUXV=1 {program} --version; true");
    let shown = run(&["sh", "-c", &script])?;
    let value = |key: &str| {
        let line = shown.lines().find_map(|line| line.strip_prefix(key));
        parse_hex(line.with_context(|| format!("no {key}"))?.trim())
    };
    let linker = object::File::parse(&*fs::read(LINKER)?)?.entry();
    Ok([value("AT_ENTRY:")?, value("AT_BASE:")? + linker])
}

/// Runs all programs under one bpftrace.
fn shares(entries: &HashMap<&str, [u64; 2]>) -> Result<HashMap<String, Share>> {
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
        // A sample in exec or late in exit has no user stack.
        if let Some(last) = stack.split_whitespace().next_back() {
            let last = u64::from_str_radix(last, 16).with_context(|| format!("bad key: {key}"))?;
            let complete = entries[name]
                .iter()
                .any(|&entry| last.wrapping_sub(entry) < ENTRY_CODE);
            let share = shares.entry(name.to_owned()).or_default();
            share.add(complete, count.as_u64().context("no count")?);
        }
    }
    Ok(shares)
}

fn ustack_is_complete() -> Result<()> {
    raise_max_stack()?;
    // The programs are gone when bpftrace prints, so their addresses must be known beforehand.
    fs::write(RANDOMIZE, "0")?;
    let entries = programs().map(|(name, command)| Ok((name, entry_points(&command[0])?)));
    let entries = entries.into_iter().collect::<Result<_>>()?;
    let without = module::while_unloaded(|| shares(&entries))?;
    let with = shares(&entries)?;
    fs::write(RANDOMIZE, "2")?;
    let verdicts = programs().map(|(name, _)| {
        let share = |shares: &HashMap<String, Share>| shares.get(name).copied().unwrap_or_default();
        share(&with).judge(name, share(&without))
    });
    verdicts.into_iter().collect()
}
