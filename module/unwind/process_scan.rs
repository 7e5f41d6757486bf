// SPDX-License-Identifier: GPL-2.0-only

//! Tables for the processes that are already running when a profiler attaches.
//!
//! Context of all: task, may sleep.

use super::unwinder::Unwinder;
use crate::{
    sframe::{abi, stack::Sources},
    sys::{
        atomic::{Atomic, Full, Relaxed},
        cpu::{self, WaitQueue, SECOND},
        mm::Kind,
        task::{self, User},
        workqueue::{Next, Steps, Workqueue},
    },
    tables::{
        reader::{FileReader, Role},
        request::BuildRequest,
    },
};
use kernel::{prelude::*, sync::Arc, task::Task};

/// Any user can ask for a scan, so there is this much time between two.
const PAUSE: u64 = SECOND;

/// A scan lets others have the CPU after this time.
const YIELD_INTERVAL: u64 = SECOND / 4000;

/// How often to come back to a process whose map is locked. Waiting could take for ever.
const MAX_RETRIES: u32 = 8;

/// Calls `visit` for each file but those of FUSE that a task has mapped as executable, while that
/// returns `true`.
fn for_each_file(task: &Task, mut visit: impl FnMut(FileReader) -> bool) {
    let (mut address, mut retries) = (0, 0..MAX_RETRIES);
    loop {
        // The memory is not held during a visit, so that the process can free it when it ends.
        let next = task::memory(task).map(|space| {
            let next = space.next_text(address, || Err::<(), _>(EBUSY));
            space.drop_without_waiting();
            next
        });
        let Some((mapping, file)) = next else {
            return;
        };
        if mapping.kind() == Kind::Busy && retries.next().is_some() && cpu::nap_killable().is_ok() {
            continue;
        }
        address = mapping.range().end;
        let reader = FileReader::new(&mapping, file, Role::Observer, User::of(task));
        if address == 0
            || reader.is_some_and(|reader| !visit(reader))
            || cpu::yield_killable().is_err()
        {
            return;
        }
    }
}

/// Builds the whole tables of one process in the current task, so that the process never has to
/// wait for one. A signal ends it early.
#[inline(never)]
pub(crate) fn prepare(unwinder: &Unwinder, task: &Task, sources: Sources) {
    for_each_file(task, |mut reader| {
        // A walk will try again, and report what stops it.
        if let Ok(entry) = unwinder.cache.register(&mut reader, abi::Object::WALK) {
            let _ = unwinder.cache.build(entry, &mut reader, sources, None);
        }
        !current!().signal_pending()
    });
}

const IDLE: u32 = 0;
const RUNNING: u32 = 1;
/// Running, and asked for again since it began.
const AGAIN: u32 = 2;

struct Scan {
    unwinder: Unwinder,
    state: Atomic<u32>,
    closed: Atomic<bool>,
    waiters: WaitQueue,
}

impl Steps for Scan {
    /// Makes one scan.
    fn step(&self) -> Next {
        self.state.xchg(RUNNING, Full);
        let is_open = || !self.closed.load(Relaxed);
        let mut last_yield = cpu::now();
        for process in task::processes().take_while(|_| is_open()) {
            for_each_file(&process, |mut reader| {
                self.visit(&mut reader);
                if cpu::now().saturating_sub(last_yield) > YIELD_INTERVAL && cpu::give_way().is_ok()
                {
                    last_yield = cpu::now();
                }
                is_open()
            });
        }
        let closed = || (!is_open()).then_some(());
        let pause = self.waiters.wait(cpu::now().saturating_add(PAUSE), closed);
        match pause.is_err() && self.state.cmpxchg(RUNNING, IDLE, Full).is_err() {
            true => Next::Step,
            false => Next::Nothing,
        }
    }
}

impl Scan {
    /// It reads nothing, since one file that does not answer would hold up all.
    fn visit(&self, reader: &mut FileReader) {
        let unwinder = &self.unwinder;
        let request = match unwinder.cache.find(reader) {
            Some(entry) => unwinder.speculative_request(&entry),
            None => Some(BuildRequest {
                origin: abi::Object::WALK,
                sources: Sources::ALL,
                piece: None,
                cost: 0,
                even_if_divided: unwinder.demand.exists_for_drop_in(),
            }),
        };
        if let Some(request) = request {
            unwinder.builder.request(reader, request, false);
        }
    }
}

/// Requests tables for the files of all processes, in the background.
pub(crate) struct ProcessScanner {
    /// It goes first, so that its thread does not have the last reference to the scan.
    workqueue: Workqueue,
    scan: Arc<Scan>,
}

impl ProcessScanner {
    pub(crate) fn new(unwinder: Unwinder) -> Result<Self> {
        let scan = Scan {
            unwinder,
            state: Atomic::new(IDLE),
            closed: Atomic::new(false),
            waiters: WaitQueue::new(),
        };
        Ok(Self {
            workqueue: Workqueue::new()?,
            scan: Arc::new(scan, GFP_KERNEL)?,
        })
    }

    /// Has a scan begin after this call.
    pub(crate) fn start(&self) {
        let is_idle = self.scan.state.xchg(AGAIN, Full) == IDLE;
        if is_idle && self.workqueue.spawn(self.scan.clone()).is_err() {
            self.scan.state.store(IDLE, Relaxed);
        }
    }
}

impl Drop for ProcessScanner {
    fn drop(&mut self) {
        self.scan.closed.store(true, Relaxed);
        self.scan.waiters.wake_all();
    }
}
