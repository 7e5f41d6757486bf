//! `sframe record`: its options, and recording into a file, which `sframe probe` shares.
//!
//! Start at `record()`. Samples come from the module; mappings and names come from `sideband`
//! and `existing`.

mod advice;
mod census;
mod control;
mod cores;
mod course;
mod event;
mod existing;
mod family;
mod files;
mod foreseen;
mod hotplug;
mod output;
mod pmu;
mod pump;
mod recorder;
mod runtimes;
mod sideband;
mod sleepers;
mod stream;
mod summary;
mod target;
mod witness;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{ensure, Result};
use sframe_unwind::abi;
use sframe_unwind::stack::Sources;
use sframe_unwind_common::clock::now;
use sframe_unwind_common::say;
use sframe_unwind_recording::{Event, FileSink, Role};

use self::cores::Cores;
use self::course::Course;
pub(crate) use self::event::synthetic;
use self::event::Rate;
use self::output::Output;
use self::runtimes::Leftover;
use self::sideband::Sideband;
pub use self::stream::{stream, Machine};
pub(crate) use self::summary::KERNEL_IS_HIDDEN;
pub(crate) use self::target::Target;
use crate::device::Device;
use crate::options::{self, CpuList, PidList, Processes, Walk};

#[derive(clap::Args)]
pub struct Args {
    /// What to sample, by perf's names [default: cycles, or cpu-clock without a PMU]
    #[arg(short, long)]
    event: Vec<String>,
    /// Samples a second, or `max` [default: 4000]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = frequency)]
    freq: Option<u64>,
    /// Events between two samples [default: 1 for tracepoints and breakpoints, 16384 bytes for --heap]
    #[arg(short, long, value_name = "PERIOD", conflicts_with = "freq", value_parser = positive)]
    count: Option<u64>,
    /// Record where threads leave the CPU and for how long; without -e, nothing else
    #[arg(long)]
    off_cpu: bool,
    /// Also record the stack of whoever ends each wait; implies --off-cpu
    #[arg(long)]
    wakers: bool,
    /// Record time on and off the CPU, as one event
    #[arg(long, conflicts_with = "event")]
    wall: bool,
    /// Record what allocates, and what is never freed
    #[arg(long, conflicts_with_all = ["event", "freq", "off_cpu", "wakers", "wall", "all_cpus", "cpu", "cgroup", "tid"])]
    heap: bool,
    /// Record the whole machine
    #[arg(short, long, conflicts_with = "pid")]
    all_cpus: bool,
    /// Record whatever runs on these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "LIST", value_parser = options::cpu_list, conflicts_with = "pid")]
    cpu: Option<CpuList>,
    #[command(flatten)]
    pub processes: Processes,
    /// Follow these threads, and no others
    #[arg(short, long, value_parser = options::pid_list, conflicts_with_all = ["pid", "all_cpus", "cpu", "cgroup"])]
    tid: Vec<PidList>,
    /// Follow the running processes of a user, with their children
    #[arg(short, long, value_name = "USER", conflicts_with_all = ["pid", "tid", "all_cpus", "cpu", "cgroup"])]
    uid: Option<String>,
    /// Record a version 2 cgroup and those below it
    #[arg(short = 'G', long, value_name = "NAME", conflicts_with = "pid")]
    cgroup: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    /// Accepted for perf's sake: stacks are always recorded
    #[arg(short = 'g', hide = true)]
    _call_graph: bool,
    /// Likewise
    #[arg(long = "call-graph", hide = true)]
    _call_graph_mode: Option<String>,
    /// The recorder leaves a copy of itself with this, for a JVM that outlives it
    #[arg(long, hide = true, exclusive = true)]
    remove_at_exit: Option<Leftover>,
    /// The command to record; with -a, -C, -p or --cgroup, the recording lasts while it runs
    #[arg(trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Args {
    /// Counts the first words of the command that are further numbers for `-p`.
    pub fn leading_pids(&self) -> usize {
        let is_pid = |word: &&OsString| {
            word.to_str()
                .is_some_and(|it| options::pid_list(it).is_ok())
        };
        match self.processes.pid.is_empty() {
            true => 0,
            false => self.command.iter().take_while(is_pid).count(),
        }
    }
}

/// The options of every recording.
#[derive(clap::Args)]
pub(crate) struct Settings {
    /// The file to write; an existing one is kept as FILE.old, and - is the standard output
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    output: PathBuf,
    /// Stop after this time: seconds, or a number with ms, s, m or h
    #[arg(long, value_name = "TIME", value_parser = options::duration)]
    duration: Option<Duration>,
    /// Start sampling after so many milliseconds
    #[arg(short = 'D', long, value_name = "MS", default_value_t = 0)]
    delay: u32,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    walk: Walk,
    /// The room for samples on each CPU
    #[arg(long, value_name = "SIZE", default_value = "2M", value_parser = options::buffer_size)]
    buffer_size: u32,
    /// The same as perf takes it: in pages, or with a unit
    #[arg(short, long, value_name = "PAGES", value_parser = options::pages, conflicts_with = "buffer_size")]
    mmap_pages: Option<u32>,
    /// Do not add the options that name JavaScript and Java to the command's environment
    #[arg(long)]
    no_runtime_options: bool,
}

/// What to record, and of whom.
pub(crate) struct Plan {
    pub target: Target,
    pub events: Vec<Event>,
    /// Each counts in the tasks that have the event with its ID.
    pub probes: Vec<abi::Watch>,
    pub command: Vec<OsString>,
}

impl Plan {
    fn event(&self, role: Role) -> Option<&abi::Event> {
        Some(&self.events.iter().find(|it| it.role == role)?.event)
    }
}

impl Settings {
    fn is_piped(&self) -> bool {
        self.output.as_os_str() == "-"
    }

    fn buffer_size(&self) -> u32 {
        self.mmap_pages.unwrap_or(self.buffer_size)
    }
}

/// The mean number of bytes between two samples of the heap.
const HEAP_PERIOD: u64 = 16 << 10;

fn positive(text: &str) -> Result<u64, &'static str> {
    let number = text.parse::<i64>().ok().filter(|&number| number > 0);
    number
        .map(i64::unsigned_abs)
        .ok_or("give a whole number above 0")
}

fn frequency(text: &str) -> Result<u64, &'static str> {
    match text {
        "max" => Ok(event::max_frequency()),
        _ => positive(text),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(leftover) = args.remove_at_exit {
        return leftover.remove_at_exit().map(|()| ExitCode::SUCCESS);
    }
    let device = Device::open()?;
    let plan = Plan {
        target: Target::new(&args)?,
        events: events(&args)?,
        probes: Vec::new(),
        command: args.command,
    };
    record(device, &plan, &args.settings)
}

/// Makes a recording, and returns the code to exit with.
pub(crate) fn record(device: Device, plan: &Plan, settings: &Settings) -> Result<ExitCode> {
    let course = Course::new(plan, settings)?;
    let (output, file) = match settings.is_piped() {
        true => Output::spool()?,
        false => Output::create(&settings.output)?,
    };
    let spool = settings.is_piped().then(|| file.try_clone()).transpose()?;
    let open = |capture| FileSink::create(file, &plan.events, capture);
    let mut is_made = false;
    let summary = |outcome: &_| {
        is_made = true;
        summary::lines(outcome, settings).split_off(settings.quiet.into())
    };
    let code = course.run(device, open, || output.commit(), summary)?;
    if let Some(mut spool) = spool.filter(|_| is_made) {
        io::copy(&mut spool, &mut io::stdout().lock())?;
    }
    Ok(code)
}

/// Returns the name of the event that is sampled by default.
pub(crate) fn default_event() -> Result<String> {
    Ok(event::default(None)?.name)
}

/// Looks a tracepoint up, as `-e` does.
pub(crate) fn try_tracepoint() -> Result<()> {
    event::tracepoint_id("sched", "sched_switch").map(drop)
}

/// Opens the perf events that each recording needs beside the module's.
pub(crate) fn try_perf_events() -> Result<()> {
    Sideband::open(&Target::Command, false, false, abi::MIN_BUFFER).map(drop)
}

/// Has the module set up a recording of the default event, which takes no sample.
pub(crate) fn try_recording(device: &Device) -> Result<()> {
    let walk = Walk {
        sources: Sources::ALL,
        max_stack: abi::DEFAULT_DEPTH,
        frames: sframe_unwind_script::Shown::Native,
    };
    device.start(&walk, abi::MIN_BUFFER)?;
    let (counters, _) = Cores::of_machine().counters(&event::default(None)?, cores::can_sample);
    (counters.iter()).try_for_each(|counter| target::attach_command(device, &counter.event))
}

fn events(args: &Args) -> Result<Vec<Event>> {
    let rate = args
        .freq
        .map(Rate::Frequency)
        .or(args.count.map(Rate::Period));
    let mut events = Vec::new();
    for list in &args.event {
        for name in event::names(list)? {
            events.push(event::parse(&name, rate)?);
        }
    }
    if args.wall {
        let mut clock = event::parse("cpu-clock", rate)?;
        clock.event.flags |= abi::Event::EXCLUDE_IDLE;
        events.push(clock);
    }
    if args.heap {
        let mut allocated = synthetic("heap-allocated", Role::Allocated, 0);
        allocated.event.period = args.count.unwrap_or(HEAP_PERIOD);
        ensure!(
            allocated.event.period <= 1 << 30,
            "give -c at most {}",
            1 << 30
        );
        events.push(allocated);
        events.push(synthetic("heap-marks", Role::Marks, 0));
        events.push(synthetic("heap-live", Role::Live, 0));
    } else if args.off_cpu || args.wakers || args.wall {
        if events.is_empty() && rate.is_some() {
            say("--off-cpu records every switch; -F and -c apply to events named with -e");
        }
        events.push(event::off_cpu());
        events.extend(args.wakers.then(|| synthetic("wakers", Role::Wakers, 0)));
        events.extend(args.wall.then(|| synthetic("wall-clock", Role::Wall, 0)));
    } else if events.is_empty() {
        events.push(event::default(rate)?);
    }
    let limit = event::max_frequency();
    if args.freq.is_some_and(|frequency| frequency > limit) {
        let advice = match limit {
            abi::MAX_FREQUENCY => ", the most that the module takes",
            _ => "; for more, raise kernel.perf_event_max_sample_rate",
        };
        say(format_args!("sampling at {limit} Hz{advice}"));
    }
    for (event, id) in events.iter_mut().zip(1..) {
        event.event.id = id;
    }
    Ok(events)
}
