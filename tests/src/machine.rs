// SPDX-License-Identifier: GPL-2.0-only

//! What a real machine must have for the tests. A guest of the workbench has it all.

use std::env;

use crate::module;

const TOOLS: [&str; 5] = ["sframe", "perf", "python3", "sqlite3", "zstd"];

/// Readies the machine for the test program of this name, or says what it lacks.
pub fn prepare(program: &str) -> Result<(), String> {
    if module::guest_file().is_some() {
        return Ok(());
    }
    // kselftest's runner preloads stdbuf's library, which every workload would then map.
    env::remove_var("LD_PRELOAD");
    // SAFETY: The call has no argument, and cannot fail.
    if unsafe { libc::geteuid() } != 0 {
        return Err("the tests need root".into());
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let is_missing = |tool: &&str| !env::split_paths(&path).any(|dir| dir.join(tool).exists());
    let own_tool = (program == "bpftrace").then_some(program);
    let missing: Vec<_> = TOOLS
        .into_iter()
        .chain(own_tool)
        .filter(is_missing)
        .collect();
    if !missing.is_empty() {
        return Err(format!("not installed: {}", missing.join(", ")));
    }
    module::load().map_err(|_| "modprobe sframe_unwind fails".into())
}
