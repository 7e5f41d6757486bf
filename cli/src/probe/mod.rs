//! `sframe probe`: a recording whose samples are the hits of a uprobe.

mod binary;
mod convention;
mod dwarf;
mod place;
mod spec;
mod variable;

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::process::ExitCode;

use anyhow::{ensure, Context, Result};
use perf_event_open_sys::bindings as perf;
use sframe_unwind::abi::{self, Fetch};
use sframe_unwind::arch::Arch;
use sframe_unwind::storage::Heap;
use sframe_unwind::table::{Table, View};
use sframe_unwind_profile::recording::{Argument, ArgumentKind as Kind, Event};

use self::binary::{Binary, Function};
use self::dwarf::{Dwarf, Entry};
use self::place::Place;
use self::spec::{Origin, Request, Site};
use self::variable::Point;
use crate::device::Device;
use crate::record::{self, Plan, Settings, Target};
use crate::say;

const ARCH: Arch = if cfg!(target_arch = "aarch64") {
    Arch::Aarch64
} else {
    Arch::X86_64
};

#[derive(clap::Args)]
pub struct Args {
    /// Probe running processes, with their future threads and children
    #[arg(short, long, value_delimiter = ',')]
    pid: Vec<i32>,
    #[command(flatten)]
    settings: Settings,
    /// Where to probe, such as ./server:handle or libc.so.6:malloc
    #[arg(value_name = "BINARY:FUNCTION[+OFFSET]")]
    site: String,
    /// A variable's name, arg0, arg1 and so on, or %REGISTER; each may end in :TYPE
    #[arg(value_name = "ARG")]
    arguments: Vec<String>,
    /// The command to probe; with -p, the recording lasts while it runs
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let site = Site::parse(&args.site)?;
    let requests = args.arguments.iter().map(|text| Request::parse(text, ARCH));
    let requests = requests.collect::<Result<Vec<_>>>()?;
    ensure!(
        requests.len() <= abi::MAX_FETCHES,
        "a probe takes at most {} values",
        abi::MAX_FETCHES
    );
    for (index, Request { name, .. }) in requests.iter().enumerate() {
        ensure!(
            requests[..index].iter().all(|other| other.name != *name),
            "{name} is named twice"
        );
    }
    let device = Device::open()?;
    let target = Target::tasks(&args.pid, &args.command)?;

    let binary = Binary::find(&site.binary, &target.processes(), &args.command)?;
    let (events, probes) = prepare(&binary, &site, &requests, &args.site)?;
    record::record(
        device,
        &Plan {
            target,
            events,
            probes,
            command: args.command,
        },
        &args.settings,
    )
}

/// Describes a probe for each function that the site names.
///
/// They share an event, unless their values differ in type or in being available.
fn prepare(
    binary: &Binary,
    site: &Site,
    requests: &[Request],
    name: &str,
) -> Result<(Vec<Event>, Vec<abi::Probe>)> {
    let functions = binary.functions(&site.function)?;
    let needs_dwarf = requests
        .iter()
        .any(|request| request.origin == Origin::Variable);
    let debug = needs_dwarf.then(|| DebugInfo::load(binary)).transpose()?;

    let (mut events, mut probes) = (Vec::new(), Vec::new());
    for function in functions {
        let offset = binary
            .file_offset(function, site.offset)
            .with_context(|| format!("cannot probe {name}"))?;
        let mut probe = abi::Probe {
            offset,
            fd: binary.file.as_raw_fd(),
            ..Default::default()
        };
        let point = debug
            .as_ref()
            .map(|debug| debug.point(function, site))
            .transpose()?;
        let mut arguments = Vec::new();
        for request in requests {
            let (kind, fetch) = locate(request, site, point.as_ref())
                .with_context(|| format!("cannot take {} at {name}", request.name))?;
            match fetch {
                Some(fetch) => {
                    probe.fetches[probe.fetch_count as usize] = fetch;
                    probe.fetch_count += 1;
                }
                None => say(format_args!(
                    "{} is not available at {name}; try another +OFFSET",
                    request.name
                )),
            }
            let kind = fetch.map_or(Kind::Unavailable, |_| kind);
            arguments.push(Argument {
                name: request.name.clone(),
                kind,
            });
        }
        probe.id = event_for(&mut events, name, arguments);
        probes.push(probe);
    }
    Ok((events, probes))
}

/// Returns the ID of the event that has such arguments, and adds one if there is none.
fn event_for(events: &mut Vec<Event>, name: &str, arguments: Vec<Argument>) -> u64 {
    let kinds = |list: &[Argument]| list.iter().map(|it| it.kind).collect::<Vec<_>>();
    if let Some(same) = events
        .iter()
        .find(|it| kinds(&it.arguments) == kinds(&arguments))
    {
        return same.event.id;
    }
    let id = events.len() as u64 + 1;
    let name = if id == 1 {
        name.into()
    } else {
        format!("{name}#{id}")
    };
    let event = abi::Event {
        id,
        kind: perf::PERF_TYPE_SOFTWARE,
        config: perf::PERF_COUNT_SW_DUMMY.into(),
        period: 1,
        ..Default::default()
    };
    events.push(Event {
        name,
        event,
        off_cpu: false,
        arguments,
    });
    id
}

/// Returns how to show a value, and how to fetch it if it is available.
fn locate(request: &Request, site: &Site, point: Option<&Point>) -> Result<(Kind, Option<Fetch>)> {
    let untyped = request.kind.unwrap_or(Kind::Signed(8));
    let (kind, place) = match request.origin {
        Origin::Register(number) => (untyped, Some(Place::register(number, 0))),
        Origin::Position(position) => {
            ensure!(
                site.offset == 0,
                "its place is known only at the entry; name a variable or a register"
            );
            (untyped, Some(convention::by_position(position)))
        }
        Origin::Variable => {
            let point = point.context("no debug information was loaded")?;
            let variable = point.variable(&request.name)?;
            let declared = variable::kind(&variable)?;
            let kind = request.kind.unwrap_or(declared);
            ensure!(
                width(kind) <= width(declared),
                "it has only {} bits",
                8 * width(declared)
            );
            (kind, point.place(&variable))
        }
    };
    Ok((kind, place.and_then(|place| place.fetch(kind))))
}

fn width(kind: Kind) -> u8 {
    match kind {
        Kind::Signed(bytes) | Kind::Unsigned(bytes) => bytes,
        Kind::Bool => 1,
        _ => 8,
    }
}

/// What finding variables takes.
struct DebugInfo {
    dwarf: Dwarf,
    table: Option<Table<Heap>>,
}

impl DebugInfo {
    fn load(binary: &Binary) -> Result<DebugInfo> {
        let path = &binary.path;
        let dwarf = binary
            .with_debug_file()
            .find_map(|elf| dwarf::load(&elf).transpose());
        let dwarf = dwarf
            .with_context(|| format!("{path:?} has no debug information; build it with -g, or use arg0 or a register"))?
            .with_context(|| format!("cannot read the debug information of {path:?}"))?;
        Ok(DebugInfo {
            dwarf,
            table: binary.unwind_table(),
        })
    }

    fn point(&self, function: Function, site: &Site) -> Result<Point<'_>> {
        let name = &site.function;
        let entry = Entry::function(&self.dwarf, function.start)
            .with_context(|| format!("{name} has no debug information; use arg0 or a register"))?;
        let inline = entry.attribute(gimli::DW_AT_inline);
        if let Some(dwarf::Value::Inline(gimli::DW_INL_inlined | gimli::DW_INL_declared_inlined)) =
            inline
        {
            say(format_args!(
                "{name} is also inlined; those calls are not seen"
            ));
        }
        let table = self.table.as_ref().map_or(View::EMPTY, Table::view);
        Ok(Point {
            function,
            entry,
            address: function.start + site.offset,
            table,
        })
    }
}
