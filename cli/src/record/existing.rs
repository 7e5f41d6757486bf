//! Records for what was there before the recording began: processes, the kernel and its modules.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};

use sframe_unwind_profile::recording::side_band;
use sframe_unwind_profile::symbols;

use crate::proc::{self, Thread};

/// Describes the threads of a process.
pub fn threads(pid: i32) -> Vec<u8> {
    let mut records = Vec::new();
    for tid in proc::threads(pid) {
        let Some(thread) = Thread::read(pid, tid) else {
            continue;
        };
        let creator = if tid == pid { thread.parent } else { pid };
        records.extend(side_band::fork(pid as u32, tid as u32, creator as u32, 0));
        records.extend(side_band::comm(pid as u32, tid as u32, &thread.name, 0));
    }
    records
}

/// Describes the executable mappings of a process.
pub fn mappings(pid: i32) -> io::Result<Vec<u8>> {
    let (_, maps) = proc::maps(pid)?;
    let mappings = symbols::mappings(pid as u32, &maps);
    Ok(mappings
        .flat_map(|mapping| side_band::mmap(&mapping, 0))
        .collect())
}

/// Describes the kernel's text and its modules, unless their addresses are hidden.
pub fn kernel() -> Option<Vec<u8>> {
    // Finding where the text ends would take most of kallsyms. No kernel is this large.
    const KERNEL_SIZE: u64 = 256 << 20;
    let (symbol, start) = kernel_start()?;
    let mut maps = vec![(
        format!("[kernel.kallsyms]{symbol}"),
        start,
        KERNEL_SIZE,
        start,
    )];
    let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
    maps.extend(modules.lines().filter_map(|line| {
        let fields: Vec<&str> = line.split(' ').collect();
        let start = u64::from_str_radix(fields.get(5)?.strip_prefix("0x")?, 16).ok()?;
        Some((
            format!("[{}]", fields[0]),
            start,
            fields[1].parse().ok()?,
            0,
        ))
    }));
    let records = maps.iter().flat_map(|&(ref name, start, size, offset)| {
        // A module's size includes its data, which lies elsewhere.
        let next = maps
            .iter()
            .map(|map| map.1)
            .filter(|&other| other > start)
            .min();
        side_band::kernel_mmap(
            name,
            start,
            size.min(next.unwrap_or(u64::MAX) - start),
            offset,
        )
    });
    Some(records.collect())
}

fn kernel_start() -> Option<(String, u64)> {
    let lines = BufReader::new(File::open("/proc/kallsyms").ok()?).lines();
    let (symbol, address) = lines.map_while(Result::ok).find_map(|line| {
        let mut fields = line.split(' ');
        let (address, symbol) = (fields.next()?, fields.nth(1)?);
        matches!(symbol, "_text" | "_stext").then(|| (symbol.to_owned(), address.to_owned()))
    })?;
    Some((
        symbol,
        u64::from_str_radix(&address, 16)
            .ok()
            .filter(|&address| address != 0)?,
    ))
}
