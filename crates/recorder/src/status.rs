//! `sframe status`: what the module holds, in all or for one process.

use std::collections::HashSet;
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde_json::{json, Map, Value};
use sframe_unwind::abi::{self, Object, Status};
use sframe_unwind::stack::End;
use sframe_unwind_common::{decode, printable, printable_json};
use sframe_unwind_symbols as symbols;

use crate::device::Device;
use crate::proc;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// List this process's executable files
    pid: Option<i32>,
}

/// Returns the memory of the module's tables, if it is loaded and will tell.
pub fn table_bytes() -> Option<u64> {
    let device = crate::module::is_loaded().then(Device::open)?.ok()?;
    Some(device.status().ok()?.bytes)
}

pub fn run(args: Args) -> Result<()> {
    let device = Device::open()?;
    let out = &mut io::stdout().lock();
    match (args.pid, args.json) {
        (None, true) => writeln!(out, "{}", module_json(&device.status()?))?,
        (None, false) => print_module(out, &device.status()?)?,
        (Some(pid), true) => {
            let objects: Vec<_> = objects(&device, pid)?.iter().map(object_json).collect();
            writeln!(out, "{}", printable_json(&json!({ "objects": objects })))?;
        }
        (Some(pid), false) => print_objects(out, &objects(&device, pid)?)?,
    }
    Ok(())
}

fn ends(counters: &abi::Counters) -> impl Iterator<Item = (&'static str, u64)> + '_ {
    End::ALL
        .iter()
        .map(|&end| (end.name(), counters.ends[end as usize]))
}

fn drop_in(status: &Status) -> &'static str {
    match status.drop_in {
        Status::DROP_IN_ON => "on",
        Status::DROP_IN_OFF => "off",
        _ => "unavailable",
    }
}

fn module_json(status: &Status) -> Value {
    let counters = &status.counters;
    let ends: Map<_, _> = ends(counters)
        .map(|(name, count)| (name.into(), count.into()))
        .collect();
    json!({
        "files": status.files,
        "tables": status.tables,
        "rows": status.rows,
        "bytes": status.bytes,
        "byte_limit": status.byte_limit,
        "builds": status.builds,
        "evictions": status.evictions,
        "refused_files": status.refused_files,
        "failed_builds": status.failed_builds,
        "refused_requests": status.refused_requests,
        "damaged_functions": status.damaged_functions,
        "overruled_functions": status.overruled_functions,
        "recordings": status.recordings,
        "pending": status.pending,
        "code_ranges": status.code_ranges,
        "drop_in": drop_in(status),
        "drop_in_stacks": status.drop_in_stacks,
        "drop_in_misses": status.drop_in_misses,
        "counters": {
            "samples": counters.samples,
            "lost": counters.lost,
            "deferred": counters.deferred,
            "walks": counters.walks,
            "throttled": counters.throttled,
            "ends": ends,
        },
    })
}

fn print_module(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let counters = &status.counters;
    let mut line = |title: &str, figures: &[(u64, &str)]| {
        let figures = figures
            .iter()
            .map(|(count, what)| format!("{count} {what}"));
        writeln!(out, "{title:<12}{}", figures.collect::<Vec<_>>().join(", "))
    };
    line(
        "files",
        &[
            (status.files, "cached"),
            (status.refused_files, "refused"),
            (status.evictions, "evicted"),
        ],
    )?;
    line(
        "tables",
        &[
            (status.tables, "cached"),
            (status.builds, "built"),
            (status.failed_builds, "failed"),
            (status.rows, "rows"),
        ],
    )?;
    line(
        "functions",
        &[
            (status.damaged_functions, "damaged"),
            (status.overruled_functions, "overruled"),
        ],
    )?;
    line("JIT code", &[(status.code_ranges, "ranges")])?;
    line(
        "recordings",
        &[
            (status.recordings, "running"),
            (status.pending, "walks pending"),
        ],
    )?;
    line("requests", &[(status.refused_requests, "over a limit")])?;
    line(
        "samples",
        &[
            (counters.samples, "taken"),
            (counters.lost, "lost"),
            (counters.throttled, "times throttled"),
        ],
    )?;
    line(
        "deferred",
        &[(counters.deferred, "samples"), (counters.walks, "walks")],
    )?;
    for (name, count) in ends(counters).filter(|&(_, count)| count != 0) {
        line("stacks", &[(count, name)])?;
    }
    let (state, stacks, misses) = (
        drop_in(status),
        status.drop_in_stacks,
        status.drop_in_misses,
    );
    writeln!(out, "drop-in     {state}, {stacks} stacks, {misses} misses")?;
    writeln!(
        out,
        "memory      {} of {}",
        size(status.bytes),
        size(status.byte_limit)
    )
}

fn size(bytes: u64) -> String {
    match bytes {
        0..0x400 => format!("{bytes} B"),
        0x400..0x10_0000 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        _ => format!("{:.1} MiB", bytes as f64 / 1024.0 / 1024.0),
    }
}

/// Lists the executable files of a process, once for each time that one is loaded.
fn objects(device: &Device, id: i32) -> Result<Vec<(String, Object)>> {
    let pid = proc::process_of(id)?;
    let (tid, maps) = proc::maps(pid)
        .with_context(|| format!("cannot read the mappings of process {pid} without sudo"))?;
    let mut seen = HashSet::new();
    let mut objects = Vec::new();
    for mapping in symbols::mappings(pid as u32, &maps) {
        let file = decode(mapping.path);
        if file.starts_with('[') {
            continue;
        }
        let object = match device.object(tid, mapping.start) {
            Err(error) if proc::is_gone(&error) => continue,
            other => other.with_context(|| format!("cannot ask the module about {file}"))?,
        };
        if seen.insert((mapping.file, object.load_bias)) {
            objects.push((file, object));
        }
    }
    Ok(objects)
}

fn registered(object: &Object) -> Option<&'static str> {
    match object.registered {
        Object::EXEC => Some("exec"),
        Object::MMAP => Some("mmap"),
        Object::WALK => Some("walk"),
        _ => None,
    }
}

fn sframe_address(object: &Object) -> Option<String> {
    (object.sframe != 0).then(|| format!("{:#x}", object.sframe))
}

fn object_json((file, object): &(String, Object)) -> Value {
    json!({
        "file": file,
        "load_bias": format!("{:#x}", object.load_bias),
        "sframe": sframe_address(object),
        "registered": registered(object),
        "rows": object.rows,
        "bytes": object.bytes,
        "sframe_functions": object.sframe_functions,
        "eh_frame_functions": object.eh_frame_functions,
        "damaged_functions": object.damaged_functions,
        "overruled_functions": object.overruled_functions,
    })
}

fn print_objects(out: &mut impl Write, objects: &[(String, Object)]) -> io::Result<()> {
    let mut line = |[bias, sframe, registered, rows, memory, file]: [&str; 6]| {
        writeln!(
            out,
            "{bias:<15} {sframe:<15} {registered:<10} {rows:>8} {memory:>10}  {file}"
        )
    };
    line([
        "LOAD BIAS",
        ".SFRAME",
        "REGISTERED",
        "ROWS",
        "MEMORY",
        "FILE",
    ])?;
    for (file, object) in objects {
        let mut file = printable(file).into_owned();
        let Object {
            damaged_functions: damaged,
            overruled_functions: overruled,
            ..
        } = *object;
        if damaged != 0 || overruled != 0 {
            file += &format!(" ({damaged} functions damaged, {overruled} overruled)");
        }
        line([
            &format!("{:#x}", object.load_bias),
            sframe_address(object).as_deref().unwrap_or("-"),
            registered(object).unwrap_or("-"),
            &object.rows.to_string(),
            &size(object.bytes),
            &file,
        ])?;
    }
    Ok(())
}
