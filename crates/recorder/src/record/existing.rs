//! Records for what the side band did not see: processes, the kernel and its modules.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};

use sframe_unwind_recording::side_band;
use sframe_unwind_symbols as symbols;
use sframe_unwind_symbols::{FileId, Mapping};

use crate::proc::{self, Thread};

/// Describes the threads of a process, as of `time`.
pub fn threads(pid: i32, time: u64) -> Vec<u8> {
    let mut records = Vec::new();
    for tid in proc::threads(pid) {
        let Some((name, thread)) = Thread::read(tid).and_then(|it| Some((it.name()?, it))) else {
            continue;
        };
        let creator = if tid == pid { thread.parent } else { pid };
        records.extend(side_band::fork(
            pid as u32,
            tid as u32,
            creator as u32,
            time,
        ));
        records.extend(side_band::comm(pid as u32, tid as u32, &name, time));
    }
    records
}

/// Describes the executable mappings of a process, as of `time`.
pub fn mappings(pid: i32, time: u64) -> io::Result<Vec<u8>> {
    let (tid, maps) = proc::maps(pid)?;
    let program = symbols::Program::of(tid as u32);
    let mut mappings: Vec<_> = symbols::mappings(pid as u32, &maps).collect();
    if let Some(program) = &program {
        program.restore(&mut mappings);
    }
    Ok(mappings
        .into_iter()
        .flat_map(|mapping| side_band::mmap(&mapping, time))
        .collect())
}

/// Describes a process's mappings of `inodes`, which were written to some time after the first of `times`.
///
/// From each of those they map no known file, and from now on the new contents. The process's own program
/// is left alone: the kernel lets nobody write to it, so that write came before the exec.
pub fn rewritten(pid: i32, inodes: &[u64], times: [u64; 2]) -> Vec<u8> {
    let now = super::now();
    let (tid, maps) = proc::maps(pid).unwrap_or_default();
    let is_program = |it: &Mapping| symbols::Program::of(tid as u32).is_some_and(|own| own.has(it));
    let mut records = Vec::new();
    for mapping in symbols::mappings(pid as u32, &maps) {
        if matches!(mapping.file, FileId::Inode { inode, .. } if inodes.contains(&inode))
            && !is_program(&mapping)
        {
            let unknown = Mapping {
                file: FileId::NONE,
                ..mapping.clone()
            };
            records.extend(
                times
                    .iter()
                    .flat_map(|&time| side_band::mmap(&unknown, time)),
            );
            records.extend(side_band::mmap(&mapping, now));
        }
    }
    records
}

/// Says of each thread of a process that runs on one of `cpus` that it has got its CPU.
pub fn running(pid: i32, cpus: &[u16]) -> Vec<u8> {
    let mut records = Vec::new();
    for tid in proc::threads(pid) {
        let time = super::now();
        if Thread::read(tid).is_some_and(|it| it.is_running() && cpus.contains(&it.cpu)) {
            records.extend(side_band::switch_in(pid as u32, tid as u32, time));
        }
    }
    records
}

/// Describes the kernel's text and its modules, unless their addresses are hidden.
pub fn kernel() -> Option<Vec<u8>> {
    // Finding where the text ends would take most of kallsyms. No kernel is this large.
    const KERNEL_SIZE: u64 = 256 << 20;
    let (symbol, text) = kernel_start()?;
    let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
    let modules: Vec<_> = modules.lines().filter_map(module).collect();
    // A module's size includes its data, which lies elsewhere.
    let clip = |start: u64, size: u64| {
        let starts = modules.iter().map(|module| module.1).chain([text]);
        let gaps = starts.filter_map(|other| other.checked_sub(start));
        gaps.filter(|&gap| gap > 0).fold(size, u64::min)
    };
    let build_id = |notes: &str| symbols::build_id_in_notes(notes).unwrap_or_default();

    let name = format!("[kernel.kallsyms]{symbol}");
    let id = build_id("/sys/kernel/notes");
    let mut records = side_band::kernel_mmap(&name, &id, text, clip(text, KERNEL_SIZE), text);
    for &(name, start, size) in &modules {
        let notes = format!("/sys/module/{name}/notes/.note.gnu.build-id");
        let (name, id) = (format!("[{name}]"), build_id(&notes));
        records.extend(side_band::kernel_mmap(
            &name,
            &id,
            start,
            clip(start, size),
            0,
        ));
    }
    Some(records)
}

/// Returns the name, address and size in a line of `/proc/modules`.
fn module(line: &str) -> Option<(&str, u64, u64)> {
    let fields: Vec<&str> = line.split(' ').collect();
    let start = u64::from_str_radix(fields.get(5)?.strip_prefix("0x")?, 16).ok()?;
    Some((fields[0], start, fields[1].parse().ok()?))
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
