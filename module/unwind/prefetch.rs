// SPDX-License-Identifier: GPL-2.0-only

//! Getting a file's table before an atomic walk needs it.
//!
//! The hooks on exec and `mmap` cannot sleep, and neither can a walk that has missed a table. So each
//! only queues task work, which runs on the same task before it returns to user mode.
//!
//! Every exec registers its program and interpreter, and compiles those that are small and have
//! `.sframe`. All other work is done only while somebody is asking for stacks. A thread with perf
//! events then requests the tables of what it maps from the builder, and waits a little for them,
//! since its next sample may need them. Any other thread does not wait. It builds the tiniest
//! tables itself, and leaves the rest to the builder.

use super::{
    budget::Budgets, frames::Room, process_scan::ProcessScanner, sleepable::Process, trace::Trace,
    unwinder::Unwinder,
};
use crate::{
    sframe::{abi, elf::Layout, stack::Sources},
    sys::{
        atomic::{Atomic, Relaxed},
        cpu::{self, SECOND},
        errors, ftrace,
        mm::Mapping,
        task::{self, Phase, UserRegs},
        task_work::{Pool, Request, Work, Worker},
    },
    tables::{
        progress::{Meter, LONGEST_WAIT},
        reader::FileReader,
        request::HUGE,
    },
};
use kernel::{prelude::*, sync::rcu};

const SLOT_BITS: u32 = 12;
const THREAD_MARKS: usize = 1024;

/// The instructions that a thread without perf events spends on tables: on those of its program and
/// interpreter, each, and on all that it maps in one go.
const SMALL_PROGRAM: u64 = 5_000_000;
const TINY_LIBRARIES: u64 = 1_000_000;

/// After so many misses in a huge file, its whole table is no speculation any more.
const MANY_MISSES: u32 = 8;

/// The purposes of a work, besides the constants of `abi::Object::registered`: perf or BPF has begun
/// to ask for stacks, or the task is exiting.
const NEW_STACK_USER: u32 = u32::MAX;
const EXIT: u32 = u32::MAX - 1;

/// Queues task work on the task that has the files mapped.
///
/// A work holds three words. The first says what it is for. After exec or `mmap` the others are
/// addresses in the new mappings. After a miss they are the address, and whether to wait for its
/// table. If the pool has no free slot nothing is queued, and a later walk requests the table.
pub(crate) struct Prefetcher(Pool<PrefetchWorker>);

impl Prefetcher {
    /// Context: task, may sleep.
    pub(crate) fn new(unwinder: Unwinder) -> Result<Self> {
        Pool::new(SLOT_BITS, PrefetchWorker::new(unwinder)?).map(Self)
    }

    /// Costs two lookups if both files are known. Context: task.
    pub(crate) fn after_exec(&self) {
        let (worker, regs) = (self.0.worker(), UserRegs::current());
        // The task is about to start in its interpreter, if it has one.
        let addresses = [regs.pc, task::program_address()];
        let addresses = if regs.compat { [0; 2] } else { addresses };
        let mappings = addresses.map(|address| Mapping::peek(address, &rcu::read_lock()));
        let has_work = mappings.map(|mapping| worker.note(&mapping, abi::Object::EXEC));
        if worker.unwinder.builder.jobs() != 0 || has_work.contains(&true) {
            self.replace(abi::Object::EXEC, addresses);
        }
    }

    /// It is called from the drop-in's ftrace hook, with the mmap lock held. Context: task.
    pub(crate) fn after_mmap(&self, mapping: &Mapping) {
        let has_work = self.0.worker().note(mapping, abi::Object::MMAP);
        if has_work && task::current_phase() == Phase::Running {
            self.replace(abi::Object::MMAP, [mapping.range().start, 0]);
        }
    }

    /// Queues the fetching of the table or page that a walk missed at `address`. The task
    /// waits for it if the walk `is_recorded`, as it would for a deferred one. Context: any.
    pub(crate) fn after_miss(&self, address: u64, is_recorded: bool) {
        let origin = abi::Object::WALK.into();
        let (tried, mark) = self.0.worker().tried(address);
        if task::current_phase() != Phase::Exiting
            && tried.is_some_and(|tried| tried.load(Relaxed) != mark)
        {
            self.0
                .request(Some(|| [origin, address, is_recorded.into()]));
        }
    }

    /// Counts a user of stacks, and starts a scan of all processes at the end of this system call.
    /// If the call fails, the count is taken back. Context: task.
    pub(crate) fn stack_user_added(&self) {
        if self.replace(NEW_STACK_USER, [0; 2]) {
            self.0.worker().unwinder.demand.count_stack_user(true);
        }
    }

    /// Context: task, at the exit tracepoint.
    pub(crate) fn before_exit(&self) {
        if self.0.worker().unwinder.builder.jobs() != 0 {
            self.replace(EXIT, [0; 2]);
        }
    }

    /// Requests tables for all processes. Context: task, may sleep.
    pub(crate) fn scan(&self) {
        self.0.worker().scanner.start();
    }

    /// Does now what is queued for the current task. Context: task work, may sleep.
    pub(crate) fn flush(&self) {
        self.0.settle(|work| self.0.worker().run(work));
    }

    /// Queues a work in place of any other, and tells whether it did. A walk that needs what the
    /// other would have done has that done anew. Context: task.
    fn replace(&self, purpose: u32, [first, second]: [u64; 2]) -> bool {
        let data = [purpose.into(), first, second];
        self.0.settle(|_| ());
        matches!(self.0.request(Some(|| data)), Request::Pending(queued) if queued == data)
    }
}

/// What the task work does.
struct PrefetchWorker {
    scanner: ProcessScanner,
    unwinder: Unwinder,
    budgets: Budgets,
    /// For each thread, a hash of the last miss that was handled and of the second in which it was.
    /// The same miss in the same second queues no work, since the last did not help. Without this,
    /// an event that fires on each return to user mode would keep the task in task work for ever.
    tried: KVVec<Atomic<u64>>,
}

impl PrefetchWorker {
    /// Context: task, may sleep.
    fn new(unwinder: Unwinder) -> Result<Self> {
        let mut tried = KVVec::with_capacity(THREAD_MARKS, GFP_KERNEL)?;
        for _ in 0..THREAD_MARKS {
            tried.push(Atomic::new(0), GFP_KERNEL)?;
        }
        Ok(Self {
            scanner: ProcessScanner::new(unwinder.clone())?,
            unwinder,
            budgets: Budgets::new()?,
            tried,
        })
    }

    /// Returns the current thread's place in `tried`, and the mark for a miss now. Context: any.
    fn tried(&self, address: u64) -> (Option<&Atomic<u64>>, u64) {
        let thread = current!().pid() as u64;
        let when = (cpu::now() / SECOND) << 22 ^ thread;
        let mark = address ^ when.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (self.tried.get(thread as usize % THREAD_MARKS), mark)
    }

    /// Notes a new mapping, and tells whether there is something to do for its file. Context: any.
    fn note(&self, mapping: &Mapping, origin: u32) -> bool {
        let (unwinder, rcu) = (&self.unwinder, rcu::read_lock());
        let Some(key) = mapping.key() else {
            return false;
        };
        let Some(entry) = unwinder.cache.peek_mapped(mapping, &rcu) else {
            return origin == abi::Object::EXEC || unwinder.demand.exists();
        };
        entry.note_mapping(key);
        !entry.is_verified() || unwinder.speculative_request(entry).is_some()
    }

    /// Registers the file of a new mapping, and builds or requests its table if that is wanted.
    ///
    /// Context: task, may sleep.
    #[inline(never)]
    fn handle_mapping(&self, mut reader: FileReader, origin: u32) -> Option<()> {
        let (cache, demand) = (&self.unwinder.cache, &self.unwinder.demand);
        let is_program = origin == abi::Object::EXEC;
        // An entry may have been made since the mapping, from what was read before it.
        let known = (cache.find(&mut reader)).map(|entry| entry.note_mapping(reader.key()));
        (is_program || demand.exists() || known.is_some()).then_some(())?;
        // The search for a library inside an archive can be long. A walk will finish it.
        reader.set_meter(Meter::limited(SMALL_PROGRAM));
        let entry = cache.register(&mut reader, origin).ok()?;
        let has_sframe = (entry.layout.as_ref())
            .and_then(Layout::sframe_address)
            .is_some();
        let is_wanted = self.unwinder.speculative_request(&entry).is_some();
        let request = entry.request(Sources::ALL, None)?;

        let is_watched = is_wanted && task::has_events() && !task::is_realtime();
        if is_wanted {
            self.budgets.note_start();
        }
        let most = match (is_watched, is_program) {
            (true, _) => LONGEST_WAIT,
            (false, true) => SMALL_PROGRAM,
            (false, false) => TINY_LIBRARIES,
        };
        self.budgets.with(most, |budget| {
            let fits = request.cost <= *budget;
            if fits && (reader.is_fuse() || !is_watched) && (is_wanted || has_sframe) {
                *budget = budget.saturating_sub(request.cost);
                reader.set_meter(Meter::limited(most.saturating_add(most / 4)));
                cache.build_if_free(&mut reader, &request);
            } else if is_wanted && !reader.is_fuse() {
                drop(entry);
                // A program is sure to be in the stacks. A library may never be.
                let waits = is_watched && (fits || (is_program && request.cost <= HUGE));
                let progress = self.unwinder.builder.request(&reader, request, waits);
                if let Some(progress) = progress.filter(|_| waits) {
                    progress.wait(budget);
                }
            }
        });
        Some(())
    }

    /// Requests what a walk has missed at `address`. Each miss costs a stack, so a process that is
    /// only starting waits a little to prevent the next. Context: task, may sleep.
    fn handle_miss(&self, process: &Process<'_>, address: u64, is_recorded: bool) {
        let mut budget = if is_recorded || self.budgets.is_starting() {
            LONGEST_WAIT
        } else {
            0
        };
        if let (_, Some(reader)) = process.find(address) {
            self.request_whole(reader, &mut budget);
        }
        process.wait_at_most(budget);
        // Whatever else this stack needs would be the next miss.
        if let Ok(mut trace) = Trace::new(Room::plain(abi::DEFAULT_DEPTH as usize)) {
            trace.fill(|out| process.walk(Sources::ALL, None, out));
        }
        if let (Some(tried), mark) = self.tried(address) {
            tried.store(mark, Relaxed);
        }
    }

    /// Context: task, may sleep.
    #[inline(never)]
    fn request_whole(&self, mut reader: FileReader, budget: &mut u64) -> Option<()> {
        let entry = self
            .unwinder
            .cache
            .register(&mut reader, abi::Object::WALK)
            .ok()?;
        let request = self
            .unwinder
            .speculative_request(&entry)
            .filter(|_| !reader.is_fuse())?;
        let urgent = request.cost <= HUGE || entry.count_miss() >= MANY_MISSES;
        drop(entry);
        let progress = self.unwinder.builder.request(&reader, request, urgent)?;
        (request.cost <= HUGE)
            .then(|| progress.wait(budget))
            .map(drop)
    }
}

impl Worker for PrefetchWorker {
    fn run(&self, work: &Work) {
        let [purpose, addresses @ ..] = work.data();
        let purpose = purpose as u32;
        match purpose {
            NEW_STACK_USER
                if [errors::overflow(), ENOMEM]
                    .into_iter()
                    .any(task::syscall_failed_with) =>
            {
                return self.unwinder.demand.count_stack_user(false)
            }
            NEW_STACK_USER if ftrace::is_enabled() => {
                self.unwinder.demand.note_request();
                return self.scanner.start();
            }
            NEW_STACK_USER => return,
            EXIT => return self.unwinder.builder.release_unmapped(),
            abi::Object::EXEC => {
                self.unwinder.builder.release_unmapped();
                self.budgets.renew();
            }
            _ => {}
        }
        let Some(process) = Process::of(&self.unwinder, current!()) else {
            return;
        };
        if purpose == abi::Object::WALK {
            return self.handle_miss(&process, addresses[0], addresses[1] != 0);
        }
        for address in addresses.into_iter().filter(|&address| address != 0) {
            if let (_, Some(reader)) = process.find(address) {
                // A walk will try again, and report what stops it.
                self.handle_mapping(reader, purpose);
            }
        }
    }
}
