// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The memory that the kernel takes for something, as its page allocator sees it.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{ensure, Context, Result};
use sframe_unwind::abi;
use sframe_unwind::stack::Sources;

use crate::device::Device;
use crate::{diag, machine, module, wait_until};

/// A mebibyte.
pub const MIB: i64 = 1 << 20;

/// Bytes, by the number of their node.
pub type Nodes = BTreeMap<u32, i64>;

/// Returns the result of `action`, and what the kernel holds while that lives and did not before.
pub fn of<T>(action: impl FnOnce() -> Result<T>) -> Result<(T, Nodes)> {
    let mut taken = settled()?;
    let result = action()?;
    for (node, left) in settled()? {
        *taken.entry(node).or_default() -= left;
    }
    Ok((result, taken))
}

/// Returns what a recording with rings of this size takes before it has any event.
pub fn of_rings(buffer_size: i64) -> Result<Nodes> {
    let mut config = abi::Config {
        sources: Sources::ALL.bits(),
        depth: 1024,
        buffer_size: buffer_size.try_into()?,
        flags: 0,
    };
    median(|| {
        let device = Device::open()?;
        Ok(of(|| Ok(device.request(abi::START, &mut config)?))?.1)
    })
}

/// Returns each node's median of three measurements. Now and then the kernel fills or trims pools
/// of its own, by a mebibyte or two.
pub fn median(mut measure: impl FnMut() -> Result<Nodes>) -> Result<Nodes> {
    let all = [measure()?, measure()?, measure()?];
    let middle = |&node| {
        let mut bytes = all.each_ref().map(|nodes| nodes[&node]);
        bytes.sort_unstable();
        (node, bytes[1])
    };
    Ok(all[0].keys().map(middle).collect())
}

/// Prints `bytes`, and fails unless they are what the rings of so many CPUs should take. A quarter
/// more is allowed, and a mebibyte for the recording's pending walks.
pub fn judge_rings(what: &str, bytes: i64, buffer_size: i64, cpus: usize) -> Result<()> {
    let asked = buffer_size * cpus as i64;
    judge(what, bytes, asked - MIB, asked + asked / 4 + MIB)
}

/// Prints `bytes`, and fails unless they are from `least` to `most`.
pub fn judge(what: &str, bytes: i64, least: i64, most: i64) -> Result<()> {
    // KASAN has a byte of shadow for every eight.
    let most = most + i64::from(module::is_debug_kernel()) * most / 8;
    let [shown, from, to] = [bytes, least, most].map(|it| it as f64 / MIB as f64);
    diag!("{what}: {shown:.2} MiB, where {from:.2} to {to:.2} are right");
    ensure!((least..=most).contains(&bytes), "{what}: out of bounds");
    Ok(())
}

/// Waits out what the kernel frees late, such as after a grace period.
fn settled() -> Result<Nodes> {
    empty_quarantine()?;
    let mut last = not_the_kernels()?;
    wait_until("the kernel's use of memory is steady", || {
        thread::sleep(Duration::from_millis(250));
        let before = std::mem::replace(&mut last, not_the_kernels()?);
        let mut pairs = before.values().zip(last.values());
        Ok(pairs.all(|(before, now)| (before - now).abs() <= MIB / 8))
    })?;
    Ok(last)
}

/// KASAN holds on to what is freed, until its slab cache is told to shrink.
fn empty_quarantine() -> Result<()> {
    if module::is_debug_kernel() {
        for cache in fs::read_dir("/sys/kernel/slab")? {
            fs::write(cache?.path().join("shrink"), "1")?;
        }
    }
    Ok(())
}

/// Returns the memory that is free, also on a CPU's own lists, or that processes and files have.
fn not_the_kernels() -> Result<Nodes> {
    const COUNTS: [&str; 4] = ["nr_free_pages", "count:", "nr_anon_pages", "nr_file_pages"];
    fs::write("/proc/sys/vm/stat_refresh", "1")?;
    let (mut nodes, mut node) = (Nodes::new(), 0);
    for line in fs::read_to_string("/proc/zoneinfo")?.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Node", number, ..] => node = number.trim_end_matches(',').parse()?,
            [key, pages] if COUNTS.contains(&key) => {
                let pages: i64 = pages.parse().with_context(|| format!("bad line: {line}"))?;
                *nodes.entry(node).or_default() += pages * machine::page_size() as i64;
            }
            _ => {}
        }
    }
    Ok(nodes)
}
