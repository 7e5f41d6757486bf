//! Moves records from the module and from the side band to a sink.
//!
//! Samples pass through in bulk. Only their IDs on a hybrid CPU are looked at, and their kernel
//! frames until one lies in a module.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{anyhow, Context, Result};
use sframe_unwind::abi;
use sframe_unwind_common::say;
use sframe_unwind_recording::{side_band, Gap, Intake, Role, Sink};
use sframe_unwind_script::Shown;
use sframe_unwind_symbols::SharedCapture;

use super::census::Census;
use super::control::{Control, Stop};
use super::cores::{self, Cores, Counter};
use super::hotplug::{Arrival, Hotplug};
use super::sideband::Sideband;
use super::summary::Outcome;
use super::target::{self, Choice, Target};
use super::{existing, files, now, sleepers, Plan, Settings};
use crate::device::Device;
use crate::probe::allocator::Allocators;
use crate::proc;

/// Large enough to make system calls rare, and small enough to stay in the CPU's cache.
const READ_SIZE: usize = 4 * abi::MAX_RECORD;
/// So many blocked threads' samples fit into the least buffer, at an ordinary depth.
const BLOCKED_BATCH: usize = 64;

pub struct Recorder<'a, S> {
    plan: &'a Plan,
    /// The command as a running process, if sampling starts only after it has.
    late: Option<Target>,
    device: Arc<Device>,
    allocators: Option<Arc<Mutex<Allocators>>>,
    /// What the module is to sample. There are none before the start.
    counters: Vec<Counter>,
    sideband: Sideband,
    census: Option<Census>,
    hotplug: Hotplug,
    intake: Intake<S>,
    path: PathBuf,
    buffer: Vec<u8>,
    /// So many reads empty all buffers, unless those fill as fast as they are read.
    reads_per_round: usize,
    /// The lost samples that the file tells of.
    lost: u64,
    /// Processes whose mappings we may not read.
    unreadable: usize,
    /// The gaps that last to the end, since their CPUs could not be given events.
    open_gaps: Vec<Gap>,
    /// When the next perf map is to be looked at.
    maps_due: u64,
    /// No write to a file before this time has gone unheard.
    writes_heard: u64,
}

impl<'a, S: Sink> Recorder<'a, S> {
    /// Begins to listen, and describes what exists to the sink that `open` makes.
    pub fn new(
        device: Device,
        plan: &'a Plan,
        settings: &Settings,
        open: impl FnOnce(SharedCapture) -> io::Result<S>,
    ) -> Result<Self> {
        let Plan { target, events, .. } = plan;
        let switches = events.iter().any(|event| event.off_cpu);
        let capacity = target::cpus("present")?.len() * settings.buffer_size() as usize;
        device.start(&settings.walk, settings.buffer_size())?;
        // It listens before `/proc` is read, so that nothing falls between the two.
        let has_wakers = plan.event(Role::Wakers).is_some();
        let mut sideband = Sideband::open(target, switches, has_wakers, settings.buffer_size())?;
        sideband.has_cgroups = events[0].event.flags & abi::Event::NOTE_CGROUP != 0;
        let mut unfollowed = target::cpus("possible")?;
        unfollowed.retain(|&cpu| !sideband.follows_on(cpu));
        let mut hotplug = Hotplug::new(&unfollowed);
        for cpu in target::cpus("online")? {
            if !sideband.follows_on(cpu) {
                hotplug.watch(cpu, sideband.listen(cpu)?);
            }
        }
        let device = Arc::new(device);
        let heap = plan.event(Role::Allocated).zip(plan.event(Role::Marks));
        let allocators = heap.map(|(event, marks)| {
            let mut allocators = Allocators::new(event.id, marks.id, event.period as u32);
            if matches!(target, Target::Command) {
                allocators.foresee(&plan.command);
            }
            Arc::new(Mutex::new(allocators))
        });
        let mut module = files::Module {
            allocators: allocators.clone(),
            device: Arc::downgrade(&device),
            symbols: (proc::sees_kernel_addresses().then(Device::open_unchecked)).transpose()?,
            interpreters: (settings.walk.frames != Shown::Native).then(Default::default),
        };
        module.offer_command(&plan.command);
        let open = |capture: SharedCapture| {
            capture.lock().module = Some(Box::new(module));
            open(capture)
        };
        let intake = Intake::new(events, open)
            .with_context(|| format!("cannot write {:?}", settings.output))?;
        let mut recorder = Recorder {
            plan,
            late: None,
            device,
            allocators,
            counters: Vec::new(),
            sideband,
            census: plan.event(Role::Looks).map(|_| Census::default()),
            hotplug,
            intake,
            path: settings.output.clone(),
            buffer: vec![0; READ_SIZE],
            reads_per_round: capacity / (READ_SIZE - abi::MAX_RECORD) + 2,
            lost: 0,
            unreadable: 0,
            open_gaps: Vec::new(),
            maps_due: 0,
            writes_heard: now(),
        };
        sleepers::settle(&recorder.device).context("cannot start a thread")?;
        recorder.intake.follow_modules();
        recorder.side_band(&existing::kernel().unwrap_or_default())?;
        let processes = target.processes();
        recorder.sideband.adopt(&processes);
        for pid in if has_wakers {
            proc::processes()
        } else {
            processes
        } {
            recorder.unreadable += usize::from(!recorder.describe(pid, 0)?);
        }
        Ok(recorder)
    }

    /// Describes a process as of `time`. Tells whether we may read its mappings.
    fn describe(&mut self, pid: i32, time: u64) -> Result<bool> {
        let mappings = existing::mappings(pid, time);
        let readable = mappings.is_ok();
        let records = [
            existing::threads(pid, time),
            mappings.unwrap_or_default(),
            self.sideband.drain(),
        ];
        self.side_band(&records.concat())?;
        Ok(readable)
    }

    fn target(&self) -> &Target {
        self.late.as_ref().unwrap_or(&self.plan.target)
    }

    /// Has [`Recorder::start`] attach to a command that runs already.
    pub fn find_command(&mut self, pid: Option<u32>) {
        let pid = pid.filter(|_| matches!(self.plan.target, Target::Command));
        self.late = pid.map(|pid| Target::found(vec![pid as i32]));
    }

    /// Starts sampling. If a signal comes first, this returns the code to exit with.
    pub fn start(&mut self, control: &mut Control) -> Result<Option<ExitCode>> {
        // A CPU that came back unnoticed would get its counters both now and once it is noticed.
        self.follow_cpus(true)?;
        let cores = Cores::of_machine();
        let is_counted = |role| matches!(role, Role::Plain | Role::Calls { .. } | Role::Allocated);
        for event in self.plan.events.iter().filter(|it| is_counted(it.role)) {
            let (counters, warning) = cores.counters(event, cores::can_sample);
            self.counters.extend(counters);
            warning.into_iter().for_each(say);
        }
        match self.late.as_ref().unwrap_or(&self.plan.target) {
            Target::Command => (self.counters.iter())
                .try_for_each(|counter| target::attach_command(&self.device, &counter.event))?,
            Target::Processes {
                pids,
                children,
                choice,
            } => {
                let chosen = (pids.clone(), *children, choice.clone());
                if let Some(code) = self.attach_processes(chosen, control)? {
                    return Ok(Some(code));
                }
            }
            target @ Target::Cpus { .. } => {
                for cpu in self.hotplug.watched() {
                    let attached = target.attach_cpu(&self.device, &self.counters, cpu);
                    self.hotplug.excuse(cpu, attached)?;
                }
            }
        }
        for &probe in &self.plan.probes {
            self.device.add_watch(probe)?;
        }
        self.follow_allocators()?;
        if let Some((wakers, off_cpu)) = self.plan.event(Role::Wakers).zip(self.off_cpu()) {
            let is_everyone = matches!(self.plan.target, Target::Cpus { .. });
            let of = if is_everyone { 0 } else { off_cpu };
            self.device.add_wakers(abi::Wakers { id: wakers.id, of })?;
        }
        if let Some((census, looks)) = self.census.as_ref().zip(self.plan.event(Role::Looks)) {
            (census.start(&self.device, looks.id, looks.period))
                .context("cannot start a thread")?;
        }
        self.sample_blocked(|_| true)?;
        Ok(None)
    }

    /// Probes the allocators that are new. A process gets a probe only if it has the event by then.
    fn follow_allocators(&self) -> Result<()> {
        let Some(allocators) = self
            .allocators
            .as_ref()
            .filter(|_| !self.counters.is_empty())
        else {
            return Ok(());
        };
        (allocators.lock().unwrap_or_else(PoisonError::into_inner)).probe(&self.device)
    }

    /// The module builds a process's tables before it attaches, which may take seconds. So another
    /// thread asks for that, while this one heeds signals and keeps the buffers from overflowing.
    fn attach_processes(
        &mut self,
        (pids, children, choice): (Vec<i32>, bool, Choice),
        control: &mut Control,
    ) -> Result<Option<ExitCode>> {
        let (device, counters) = (self.device.clone(), self.counters.clone());
        let (done, closed_when_done) = UnixStream::pair()?;
        done.set_nonblocking(true)?;
        let attacher = thread::Builder::new().spawn(move || {
            let _closed_when_done = closed_when_done;
            for Counter { event, .. } in &counters {
                target::attach_processes(&device, event, &pids, children, &choice)?;
            }
            Ok(None)
        });
        let attacher = attacher.context("cannot start a thread")?;
        while (&done).read(&mut [0]).is_err() {
            let inputs = self.inputs().chain([done.as_fd()]);
            if let Some(code) = control.pause(inputs, self.patience())? {
                // Our exit ends the thread.
                return Ok(Some(code));
            }
            self.round()?;
        }
        (attacher.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Gives events to the CPUs that have come online, and makes up for what they missed.
    fn follow_cpus(&mut self, check_all: bool) -> Result<()> {
        let mut cpus = Vec::new();
        for Arrival { cpu, since } in self.hotplug.arrivals(check_all) {
            let attached = self.attach_cpu(cpu);
            let gap = Gap {
                cpu,
                start: since,
                end: now(),
                unsampled: self.plan.target.samples_whole(cpu),
            };
            match attached {
                Ok(()) => self.intake.gap(gap),
                Err(error) => {
                    say(format_args!("going on without CPU {cpu}: {error:#}"));
                    self.hotplug.forget(cpu);
                    self.open_gaps.push(gap);
                }
            }
            cpus.push(cpu);
        }
        if cpus.is_empty() {
            return Ok(());
        }

        let (records, processes) = self.sideband.catch_up();
        self.side_band(&records)?;
        // The round goes on, since these records are backdated.
        for (pid, since) in processes {
            self.describe(pid, since)?;
            if self.off_cpu().is_some() {
                self.side_band(&existing::running(pid, &cpus))?;
            }
            self.move_samples()?;
        }
        match self.plan.target {
            Target::Cpus { .. } => self.sample_blocked(|cpu| cpus.contains(&cpu)),
            // Events that follow tasks have seen them leave.
            _ => Ok(()),
        }
    }

    fn attach_cpu(&mut self, cpu: u16) -> Result<()> {
        let witness = self.sideband.listen(cpu)?;
        let attached = match witness {
            Some(_) => (self.plan.target).attach_cpu(&self.device, &self.counters, cpu),
            None => Ok(()),
        };
        self.hotplug.watch(cpu, witness);
        self.hotplug.excuse(cpu, attached)
    }

    /// Takes a rewritten file's old names from the processes that still have it mapped.
    fn follow_files(&mut self) -> Result<()> {
        let heard = std::mem::replace(&mut self.writes_heard, now());
        let inodes = self.intake.rewritten();
        if inodes.is_empty() {
            return Ok(());
        }
        let (records, processes) = self.sideband.catch_up();
        self.side_band(&records)?;
        for (pid, since) in processes {
            // The write may be from before the last round, and so may a mapping that came after it.
            let times = [heard.min(since), since];
            self.side_band(&existing::rewritten(pid, &inodes, times))?;
            self.move_samples()?;
        }
        Ok(())
    }

    /// Returns the ID of the off-CPU event, once that is sampled.
    fn off_cpu(&self) -> Option<u64> {
        let mut events = self.counters.iter().map(|counter| &counter.event);
        Some(events.find(|event| event.off_cpu)?.event.id)
    }

    /// Samples the threads that left one of some CPUs unseen, and may never come back.
    fn sample_blocked(&mut self, on: impl Fn(u16) -> bool) -> Result<()> {
        let Some(id) = self.off_cpu() else {
            return Ok(());
        };
        for batch in self.target().threads(on).chunks(BLOCKED_BATCH) {
            for &tid in batch {
                let flags = abi::Event::NOTE_FUTEX;
                match self.device.sample_blocked(abi::Blocked { id, tid, flags }) {
                    // The event itself will see a running thread leave.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(error) if proc::is_gone(&error) => {}
                    other => other.with_context(|| format!("cannot sample thread {tid}"))?,
                }
            }
            self.round()?;
        }
        Ok(())
    }

    /// Records until there is a reason to stop.
    pub fn run(&mut self, control: &mut Control) -> Result<Stop> {
        self.intake.started();
        while !self.intake.sink().has_enough() {
            let inputs = self.inputs().chain(self.hotplug.descriptor());
            let inputs = inputs.chain(self.intake.rewrites());
            // Until a write is followed up, the samples in its file get no names.
            let patience = match self.intake.has_heard_of_rewrites() {
                true => Duration::ZERO,
                false => self.patience(),
            };
            if let Some(stop) = control.wait(inputs, patience)? {
                return Ok(stop);
            }
            self.follow_cpus(false)?;
            self.follow_files()?;
            self.round()?;
            self.follow_allocators()?;
        }
        Ok(Stop::Deadline)
    }

    /// Lists the buffers to wait for.
    fn inputs(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.sideband.descriptor(), self.device.as_fd()].into_iter()
    }

    /// Returns how long to wait for those.
    fn patience(&self) -> Duration {
        Duration::from_nanos(self.maps_due.saturating_sub(now())).min(self.intake.sink().patience())
    }

    /// Empties every buffer once.
    fn round(&mut self) -> Result<()> {
        let records = self.sideband.drain();
        self.side_band(&records)?;
        self.intake.heard(self.sideband.drained());
        self.device.release_mapped(self.sideband.drained())?;
        self.maps_due = self.intake.follow_perf_maps(now());
        let emptied = self.move_samples()?;
        self.intake.follow_modules();
        let lost = self.device.counters()?.lost;
        if lost > self.lost {
            self.side_band(&side_band::lost_samples(lost - self.lost, now()))?;
            self.lost = lost;
        }
        if emptied {
            (self.intake.end_round()).map_err(|error| cannot_write(&self.path, error))?;
        }
        Ok(())
    }

    fn side_band(&mut self, records: &[u8]) -> Result<()> {
        self.census.iter().for_each(|census| census.note(records));
        (self.intake.side_band(records)).map_err(|error| cannot_write(&self.path, error))
    }

    /// Tells whether it got to empty the module's buffers.
    fn move_samples(&mut self) -> Result<bool> {
        for _ in 0..self.reads_per_round {
            if READ_SIZE - self.read()? >= abi::MAX_RECORD {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Moves what one read gives to the sink, and returns its length.
    fn read(&mut self) -> Result<usize> {
        let length = self.device.read(&mut self.buffer);
        let records = &mut self.buffer[..length.context("cannot read samples")?];
        if self.counters.iter().any(Counter::is_partial) {
            cores::merge(records);
        }
        (self.intake.samples(records)).map_err(|error| cannot_write(&self.path, error))?;
        Ok(records.len())
    }

    /// Reads until nothing comes: the module takes the last stacks only as there is room for them.
    fn last_round(&mut self) -> Result<()> {
        while self.read()? != 0 {}
        self.round()
    }

    /// Notes for how long the clocks have run that should have samples for all of that time.
    fn note_runtimes(&mut self) -> Result<()> {
        let modes = abi::Event::EXCLUDE_USER | abi::Event::EXCLUDE_KERNEL;
        let clocks =
            (self.plan.events.iter()).filter(|it| it.is_clock() && it.event.flags & modes == 0);
        for clock in clocks.filter(|_| self.plan.target.samples_all_it_counts()) {
            let id = clock.event.id;
            self.intake.ran(id, self.device.runtime(id)?);
        }
        Ok(())
    }

    /// Stops sampling, and completes the file as far as the disk allows.
    pub fn finish(mut self) -> Result<Outcome> {
        self.census = None;
        let followed = self.follow_cpus(true).and_then(|()| self.follow_files());
        let followed = followed.and(self.note_runtimes());
        self.device.stop().context("cannot stop the recording")?;
        let end = now();
        for &gap in &self.open_gaps {
            self.intake.gap(Gap { end, ..gap });
        }
        let last_round = self.last_round();
        let counters = self.device.counters()?;
        let lost_sideband = self.sideband.lost()?;
        drop((self.device, self.sideband, self.hotplug));
        let gaps = self.intake.gaps().to_vec();
        let summary = self.intake.finish(end);
        followed.and(last_round)?;
        let summary = summary
            .with_context(|| format!("cannot add symbols to the samples in {:?}", self.path))?;
        Ok(Outcome {
            summary,
            counters,
            lost_sideband,
            gaps,
            unreadable: self.unreadable,
            is_kernel_hidden: !proc::sees_kernel_addresses(),
        })
    }
}

fn cannot_write(path: &Path, error: io::Error) -> anyhow::Error {
    anyhow!("cannot write more of {path:?}: {error}; make room, or record less with -F")
}
