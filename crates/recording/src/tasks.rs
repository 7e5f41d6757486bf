//! The names of threads and the mappings of processes, as the records change them.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use sframe_unwind_common::decode;
use sframe_unwind_symbols::Mapping;
use sframe_unwind_symbols::Objects;
use sframe_unwind_symbols::Space;

/// A thread is sampled for a moment after its exit record, so it is kept for this many more exits.
const KEPT_EXITS: usize = 4096;
/// A recording that goes on keeps it for no longer than these nanoseconds.
const KEPT_TIME: u64 = 2_000_000_000;

struct Thread {
    pid: u32,
    comm: Rc<str>,
    exited: bool,
}

#[derive(Default)]
struct Process {
    /// Samples that wait for their stacks share it, and so keep the mappings of their time.
    space: Rc<Space>,
    /// The time of the fork or exec that made the space, or 0 if that is before the recording.
    born: u64,
    /// That of its main thread.
    name: Option<Rc<str>>,
    threads: usize,
}

/// What a sample needs to know of its thread.
#[derive(Clone)]
pub(super) struct Task {
    pub comm: Rc<str>,
    pub process: Rc<str>,
    pub space: Rc<Space>,
    pub exited: bool,
}

#[derive(Default)]
pub(super) struct Tasks {
    pub objects: Objects,
    threads: FxHashMap<u32, Thread>,
    processes: FxHashMap<u32, Process>,
    /// Each thread with the time of its exit.
    exits: VecDeque<(u32, u64)>,
    versions: u64,
    /// A mapping may have gone since [`Tasks::tidy`].
    has_changed: bool,
}

impl Tasks {
    #[inline]
    pub fn get(&mut self, pid: u32, tid: u32) -> Task {
        let (comm, exited) = match self.threads.get(&tid) {
            Some(thread) => (thread.comm.clone(), thread.exited),
            None => (self.adopt(pid, tid), false),
        };
        let process = self.processes.entry(pid).or_default();
        Task {
            process: process.name.as_ref().unwrap_or(&comm).clone(),
            comm,
            space: process.space.clone(),
            exited,
        }
    }

    /// Enters a thread that no record has introduced, under its process's name if that is known.
    #[cold]
    fn adopt(&mut self, pid: u32, tid: u32) -> Rc<str> {
        let comm = match self.threads.get(&pid) {
            Some(leader) => leader.comm.clone(),
            None if tid == 0 => "swapper".into(),
            None => format!(":{}", tid as i32).into(),
        };
        self.enter(pid, tid, comm.clone());
        comm
    }

    /// Returns the mappings of each thread that has not exited.
    pub fn live_spaces(&self) -> impl Iterator<Item = &Space> {
        let live = self.threads.values().filter(|thread| !thread.exited);
        live.filter_map(|thread| Some(&*self.processes.get(&thread.pid)?.space))
    }

    pub fn map(&mut self, mapping: &Mapping) {
        let end = mapping.start.saturating_add(mapping.size);
        // Processes outside the recorder's namespace all have the number 0.
        if end == mapping.start || mapping.pid == 0 {
            return;
        }
        let process = self.processes.entry(mapping.pid).or_default();
        let space = Rc::make_mut(&mut process.space);
        (self.versions, self.has_changed) = (self.versions + 1, true);
        space.version = self.versions;
        space.map(mapping, process.born, &mut self.objects);
    }

    pub fn rename(&mut self, pid: u32, tid: u32, name: &[u8], exec: bool, time: u64) {
        if tid == 0 {
            return;
        }
        self.enter(pid, tid, decode(name).into());
        if exec {
            let process = self.processes.entry(pid).or_default();
            (process.space, process.born) = (Rc::default(), time);
        }
    }

    pub fn fork(&mut self, pid: u32, tid: u32, parent: (u32, u32), copies: bool, time: u64) {
        if tid == 0 {
            return;
        }
        let Task {
            comm, mut space, ..
        } = self.get(parent.0, parent.1);
        self.enter(pid, tid, comm);
        if pid == parent.0 || !copies {
            return;
        }
        // From now on, the two compile their own code at the same addresses.
        if space.generated.is_some() {
            let space = Rc::make_mut(&mut space);
            self.versions += 1;
            space.version = self.versions;
            space.generated = Some(self.objects.address_space(pid, time, space.generated));
        }
        let process = self.processes.entry(pid).or_default();
        (process.space, process.born) = (space, time);
    }

    pub fn exit(&mut self, tid: u32, time: u64) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        thread.exited = true;
        self.exits.push_back((tid, time));
        if self.exits.len() > KEPT_EXITS {
            self.forget_oldest_exit();
        }
    }

    fn forget_oldest_exit(&mut self) {
        let oldest = self.exits.pop_front().map(|(tid, _)| tid);
        let has_exited = |tid: &u32| self.threads.get(tid).is_some_and(|thread| thread.exited);
        let thread = (oldest.filter(has_exited)).and_then(|tid| self.threads.remove(&tid));
        self.leave(thread);
        self.has_changed = true;
    }

    /// Forgets the threads that are long gone by `time`. Tells whether a mapping may have gone since the last call.
    pub fn tidy(&mut self, time: u64) -> bool {
        while (self.exits.front()).is_some_and(|exit| exit.1.saturating_add(KEPT_TIME) < time) {
            self.forget_oldest_exit();
        }
        std::mem::take(&mut self.has_changed)
    }

    /// Returns the mappings of each process that is remembered.
    pub fn spaces(&self) -> impl ExactSizeIterator<Item = &Space> {
        self.processes.values().map(|process| &*process.space)
    }

    fn enter(&mut self, pid: u32, tid: u32, comm: Rc<str>) {
        let process = self.processes.entry(pid).or_default();
        process.threads += 1;
        if pid == tid {
            process.name = Some(comm.clone());
        }
        let replaced = self.threads.insert(
            tid,
            Thread {
                pid,
                comm,
                exited: false,
            },
        );
        self.leave(replaced);
    }

    fn leave(&mut self, thread: Option<Thread>) {
        let Some(Thread { pid, .. }) = thread else {
            return;
        };
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        process.threads -= 1;
        if process.threads == 0 {
            self.processes.remove(&pid);
        }
    }
}
