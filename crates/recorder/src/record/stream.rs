//! A recording that goes to a sink of the caller's, and to no file.

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use sframe_unwind::abi;
use sframe_unwind::stack::Sources;
use sframe_unwind_recording::{Event, Role, Sink};
use sframe_unwind_script::Shown;
use sframe_unwind_symbols::SharedCapture;

use super::event::Rate;
use super::{event, events, synthetic, target, Args, Course, Device, Plan, Settings, Target};
use crate::options::Walk;

/// The most looks a second at threads that wait, however many CPUs there are.
const MAX_LOOKS: u64 = 1000;
const BUFFER_SIZE: u32 = 1 << 20;

/// How to sample the whole machine for a long time.
pub struct Machine {
    /// Samples a second on each CPU that is busy.
    pub frequency: u64,
    /// Also look at threads that wait, as often as if all CPUs were busy.
    pub off_cpu: bool,
}

impl Machine {
    /// Records into the sink that `open` makes, until a signal ends that. Each sample has its cgroup.
    pub fn stream<S: Sink>(
        &self,
        open: impl FnOnce(&[Event], SharedCapture) -> io::Result<S>,
    ) -> Result<ExitCode> {
        let device = Device::open()?;
        let period = Rate::Period(1_000_000_000 / self.frequency);
        let mut events = vec![event::parse("cpu-clock", Some(period))?];
        events[0].event.id = 1;
        events[0].event.flags |= abi::Event::EXCLUDE_IDLE | abi::Event::NOTE_CGROUP;
        if self.off_cpu {
            let cpus = target::cpus("online")?.len() as u64;
            events.push(synthetic("off-cpu", Role::Looks, 2));
            events[1].event.period = (self.frequency * cpus).min(MAX_LOOKS);
        }
        let plan = Plan {
            target: Target::machine()?,
            events,
            probes: Vec::new(),
            command: Vec::new(),
        };
        let settings = Settings {
            output: Default::default(),
            duration: None,
            delay: 0,
            quiet: true,
            walk: Walk {
                sources: Sources::ALL,
                max_stack: abi::DEFAULT_DEPTH,
                frames: Shown::Script,
            },
            buffer_size: BUFFER_SIZE,
            mmap_pages: None,
            no_runtime_options: true,
        };
        run(device, &plan, &settings, open)
    }
}

impl Args {
    /// Acts as `-a` does.
    pub fn choose_whole_machine(&mut self) {
        self.all_cpus = true;
    }

    pub fn may_name_several_events(&self) -> bool {
        let mut names = self.event.iter().flat_map(|list| event::split(list));
        names.next().is_some_and(|name| name.contains(['*', '?'])) || names.next().is_some()
    }

    pub fn frames(&self) -> Shown {
        self.settings.walk.frames
    }
}

/// Records into the sink that `open` makes, and returns the code to exit with.
pub fn stream<S: Sink>(
    args: Args,
    open: impl FnOnce(&[Event], SharedCapture) -> io::Result<S>,
) -> Result<ExitCode> {
    let device = Device::open()?;
    let plan = &Plan {
        target: Target::new(&args)?,
        events: events(&args)?,
        probes: Vec::new(),
        command: args.command,
    };
    run(device, plan, &args.settings, open)
}

fn run<S: Sink>(
    device: Device,
    plan: &Plan,
    settings: &Settings,
    open: impl FnOnce(&[Event], SharedCapture) -> io::Result<S>,
) -> Result<ExitCode> {
    let course = Course::new(plan, settings)?;
    let open = |capture| open(&plan.events, capture);
    course.run(device, open, || Ok(()), |_| Vec::new())
}
