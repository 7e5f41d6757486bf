//! Gets whole stacks and names from Node and from JVMs, which compile their code as they run.
//!
//! A command gets `options` through its environment. The side band shows which `process` is such
//! a runtime. A JVM that runs is asked for its names (`attach`). The files that all this causes are
//! removed once they are read, and `notes` tells the user.

mod attach;
mod folder;
mod launch;
mod leftover;
mod notes;
mod options;
mod process;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::time::{clock_gettime, ClockId};
use sframe_unwind_common::{decode, printable, say};
use sframe_unwind_recording::{Ending, Sink, Summary};
use sframe_unwind_symbols::{is_node, may_be_generated, Mapping};

use self::attach::Failure;
use self::folder::Folders;
use self::launch::Launch;
pub use self::leftover::Leftover;
use self::notes::Finding;
use self::options::Options;
use self::process::Process;
use super::control::Stop;
use super::{Plan, Target};

/// How long JVMs may take to write their maps, and to exit once they were told to.
const PATIENCE: Duration = Duration::from_secs(10);
const EXIT_PATIENCE: Duration = Duration::from_secs(3);
/// A recording of the whole machine may go on for months. Its summary tells of so many runtimes.
const MAX_FINDINGS: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Node,
    Jvm,
    /// It generates code, and may be Node under another name.
    Other,
}

impl Kind {
    fn of(mapping: &Mapping) -> Option<Kind> {
        let path = (mapping.path.strip_suffix(b" (deleted)")).unwrap_or(mapping.path);
        match path.ends_with(b"/libjvm.so") {
            true => Some(Kind::Jvm),
            false => is_node(mapping).then_some(Kind::Node),
        }
    }
}

/// The runtimes among the recorded processes. Dropping this removes the files that they made for us.
pub struct Runtimes {
    options: Options,
    /// The processes were chosen by the user, and do not just share the machine.
    are_chosen: bool,
    /// They all come from the command.
    are_descendants: bool,
    /// The time that a file would have had at the start.
    since: (i64, u32),
    folders: Folders,
    processes: BTreeMap<u32, Process>,
    ended: Vec<Finding>,
    /// The JVMs that run on, and will write a map for us when they exit.
    lasting: Vec<Launch>,
    /// What has ended the recording, once something has.
    pub stop: Option<Stop>,
}

impl Runtimes {
    pub fn new(plan: &Plan, passes_options: bool) -> Runtimes {
        // With -p, the command is not recorded.
        let has_command =
            !plan.command.is_empty() && !matches!(plan.target, Target::Processes { .. });
        let options = (passes_options && has_command)
            .then(|| Options::new(&plan.command, ".".as_ref(), |name| env::var_os(name)));
        let are_chosen = !matches!(plan.target, Target::Cpus { .. });
        let mut runtimes = Runtimes::with(options.unwrap_or_default(), are_chosen);
        runtimes.are_descendants = matches!(plan.target, Target::Command);
        runtimes
    }

    fn with(options: Options, are_chosen: bool) -> Runtimes {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Runtimes {
            options,
            are_chosen,
            are_descendants: false,
            since: (now.tv_sec, now.tv_nsec as u32),
            folders: Folders::default(),
            processes: BTreeMap::new(),
            ended: Vec::new(),
            lasting: Vec::new(),
            stop: None,
        }
    }

    /// Returns the variables to set for the command.
    pub fn variables(&self) -> &[(&'static str, OsString)] {
        &self.options.variables
    }

    fn threaded(&mut self, pid: u32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.note_folder(&mut self.folders);
        }
    }

    fn mapped(&mut self, mapping: &Mapping) {
        let (pid, kind) = (mapping.pid, Kind::of(mapping));
        if kind.is_some() || (may_be_generated(mapping) && !self.options.node.is_empty()) {
            self.processes.entry(pid).or_insert(Process::new(pid));
        }
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        if let Some(kind) = kind {
            if kind != process.kind {
                (process.kind, process.launch) = (kind, None);
            }
            // Where Node is a library, that comes after its program.
            let path = decode(mapping.path);
            process.file = Some(printable(path.trim_end_matches(" (deleted)")).into_owned());
        }
        process.examine(&mut self.folders);
    }

    fn exited(&mut self, pid: u32) {
        let process = self.processes.get_mut(&pid);
        if let Some(launch) = process.and_then(|it| it.launch.as_mut()) {
            launch.has_exited = true;
        }
        self.retire(pid);
    }

    fn retire(&mut self, pid: u32) {
        if let Some(mut process) = self.processes.remove(&pid) {
            if self.are_descendants {
                process.assume(&self.options, &mut self.folders);
            }
            let will_dump = process.dumps_for_us(&self.options)
                && process.launch.as_ref().is_some_and(Launch::is_running);
            process.sweep(&self.options, self.since);
            let finding = process.finding(&self.options);
            (self.ended)
                .extend(finding.filter(|_| self.are_chosen || self.ended.len() < MAX_FINDINGS));
            self.lasting.extend(process.launch.filter(|_| will_dump));
        }
    }

    /// Has the running JVMs write their maps, all at once.
    pub fn request_maps(&mut self) {
        self.request_maps_within(PATIENCE);
    }

    fn request_maps_within(&mut self, patience: Duration) {
        let jvms = self.processes.values_mut().filter(|it| {
            let is_deaf = matches!(it.answer, Some(Err(Failure::Silent | Failure::TooOld)));
            it.kind == Kind::Jvm && !is_deaf && (self.are_chosen || it.has(&self.options))
        });
        thread::scope(|scope| {
            for jvm in jvms {
                jvm.prepare_request();
                let ask = move || {
                    let launch = jvm.launch.as_ref().ok_or(Failure::Forbidden);
                    jvm.answer = Some(launch.and_then(|it| attach::request_map(it, patience)));
                };
                let _ = thread::Builder::new().spawn_scoped(scope, ask);
            }
        });
    }

    /// Has the JVMs write their maps for the last time.
    fn request_last_maps(&mut self) {
        // Ctrl-C has reached them too, and an answer on the way out could be half a map.
        if matches!(self.stop, Some(Stop::Signal(libc::SIGINT | libc::SIGHUP))) {
            self.await_exits();
        }
        self.request_maps();
    }

    /// Gives the JVMs that write a map at their exit a moment for that.
    fn await_exits(&self) {
        let deadline = Instant::now() + EXIT_PATIENCE;
        let jvms = (self.processes.values()).filter(|it| it.dumps_for_us(&self.options));
        for jvm in jvms.filter_map(|it| it.launch.as_ref()) {
            attach::await_exit(jvm, deadline);
        }
    }

    fn retire_all(&mut self) {
        for pid in Vec::from_iter(self.processes.keys().copied()) {
            self.retire(pid);
        }
    }

    /// Removes the last files. Returns the lines for the summary, and takes from that the faults
    /// which they explain.
    pub fn conclude(&mut self, summary: Option<&mut Summary>) -> Vec<String> {
        // A script that was told to end may have passed that on without waiting.
        if !matches!(self.stop, Some(Stop::Exit)) {
            self.await_exits();
        }
        self.retire_all();
        notes::lines(&self.ended, &self.options, summary)
    }

    /// Has the maps removed that JVMs will write after we have exited.
    pub fn hand_over_leftovers(&mut self) {
        for jvm in self.lasting.drain(..) {
            let (pid, map) = (jvm.pid, jvm.map());
            match Leftover::hand_over(&jvm, self.since) {
                Ok(()) => say(format_args!(
                    "the JVM of process {pid} runs on; a sleeping sframe removes its /tmp/{map} when it exits"
                )),
                Err(error) => say(format_args!(
                    "the JVM of process {pid} runs on, and will leave /tmp/{map}: {error}"
                )),
            }
        }
    }
}

impl Drop for Runtimes {
    fn drop(&mut self) {
        self.retire_all();
    }
}

/// A sink that keeps [`Runtimes`] informed, and has the last maps written before it finishes.
pub struct Watched<'a, S> {
    pub sink: S,
    pub runtimes: &'a RefCell<Runtimes>,
}

impl<S: Sink> Sink for Watched<'_, S> {
    fn append(&mut self, records: &[u8]) -> io::Result<()> {
        self.sink.append(records)
    }

    fn mapped(&mut self, mapping: &Mapping) {
        self.runtimes.borrow_mut().mapped(mapping);
    }

    fn threaded(&mut self, pid: u32) {
        self.runtimes.borrow_mut().threaded(pid);
    }

    fn exited(&mut self, pid: u32) {
        self.runtimes.borrow_mut().exited(pid);
    }

    fn started(&mut self) {
        self.sink.started();
    }

    fn heard(&mut self, time: u64) {
        self.sink.heard(time);
    }

    fn patience(&self) -> std::time::Duration {
        self.sink.patience()
    }

    fn has_enough(&self) -> bool {
        self.sink.has_enough()
    }

    fn end_round(&mut self) -> io::Result<()> {
        self.sink.end_round()
    }

    fn finish(self, ending: Ending) -> anyhow::Result<Option<Summary>> {
        self.runtimes.borrow_mut().request_last_maps();
        self.sink.finish(ending)
    }
}
