// SPDX-License-Identifier: GPL-2.0-only

//! Bringing files into the cache before a walk that cannot wait needs them.
//!
//! Every exec registers its program and interpreter, and compiles those that have `.sframe`. All
//! other work is done only while somebody is asking for stacks. A large file is left to the walks,
//! which compile the pieces that they need, except for perf and BPF: those cannot try again.

use crate::{
    object::Object,
    sframe::{abi, elf::Layout, stack::Sources},
    sys::{
        cpu::{self, SECOND},
        mm::Mapping,
        task::{self, Phase, UserRegs},
        work::{Pool, Work, Worker},
    },
    walk_patient::{Process, Trace},
    Shared,
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        rcu,
    },
};

const SLOT_BITS: u32 = 12;
const THREAD_MARKS: usize = 1024;

/// Queues task work on the task that has the files mapped. A work's data are the origin, as in
/// `abi::Object::registered`, and up to two addresses. Without a slot, a later walk sees to them.
pub(crate) struct Warmer(Pool<Registrar>);

impl Warmer {
    /// Context: task, may sleep.
    pub(crate) fn new(shared: Shared) -> Result<Self> {
        Pool::new(SLOT_BITS, Registrar::new(shared)?).map(Self)
    }

    /// Costs two lookups if both files are known. Context: task.
    pub(crate) fn after_exec(&self) {
        let regs = UserRegs::current();
        // The task is about to start in its interpreter, if it has one.
        let addresses = [regs.pc, task::program_address()];
        let known = |&address: &u64| {
            let mapping = Mapping::peek(address, &rcu::read_lock());
            self.0.worker().knows(&mapping)
        };
        if !regs.compat && !addresses.iter().all(known) {
            self.replace(abi::Object::EXEC, addresses);
        }
    }

    /// Queues a new mapping's file, if stacks are in demand. It is called from the drop-in's ftrace
    /// hook, with the mmap lock held. Context: task.
    pub(crate) fn after_mmap(&self, mapping: &Mapping) {
        let registrar = self.0.worker();
        if registrar.shared.ledger.is_in_demand()
            && task::current_phase() == Phase::Running
            && !registrar.knows(mapping)
        {
            self.replace(abi::Object::MMAP, [mapping.range().start, 0]);
        }
    }

    /// Queues the fetching of the table or page that a walk missed at `address`. Context: any.
    pub(crate) fn after_miss(&self, address: u64) {
        let origin = abi::Object::WALK.into();
        let (tried, mark) = self.0.worker().tried(address);
        if tried.is_some_and(|tried| tried.load(Relaxed) != mark) {
            self.0.request(Some(|| [origin, address, 0]));
        }
    }

    /// Does now what is queued for the current task. Context: task work, may sleep.
    pub(crate) fn flush(&self) {
        self.0.settle(|work| self.0.worker().run(work));
    }

    /// Queues a work in place of any for a miss, which would only recur. Context: task.
    fn replace(&self, origin: u32, [first, second]: [u64; 2]) {
        self.0.settle(|_| ());
        self.0.request(Some(|| [origin.into(), first, second]));
    }
}

struct Registrar {
    shared: Shared,
    /// By thread, a mark for the last miss that was seen to. If that recurs within the second, the
    /// work was in vain; and under an event on the way to user mode, more of it would never end.
    tried: KVVec<Atomic<u64>>,
}

impl Registrar {
    /// Context: task, may sleep.
    fn new(shared: Shared) -> Result<Self> {
        let mut tried = KVVec::with_capacity(THREAD_MARKS, GFP_KERNEL)?;
        for _ in 0..THREAD_MARKS {
            tried.push(Atomic::new(0), GFP_KERNEL)?;
        }
        Ok(Self { shared, tried })
    }

    /// Returns the current thread's place in `tried`, and the mark for a miss now. Context: any.
    fn tried(&self, address: u64) -> (Option<&Atomic<u64>>, u64) {
        let thread = current!().pid() as u64;
        let when = (cpu::now() / SECOND) << 22 ^ thread;
        let mark = address ^ when.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (self.tried.get(thread as usize % THREAD_MARKS), mark)
    }

    /// Tells whether to build a file's table before any walk needs it. Context: any.
    fn lacks_table(&self, object: &Object) -> bool {
        let (ledger, layout) = (&self.shared.ledger, object.layout.as_ref());
        !object.is_ready(Sources::ALL, None)
            && match object.is_divided(Sources::ALL) {
                true => ledger.drop_in_is_in_demand(),
                false => layout.and_then(Layout::sframe_address).is_some() || ledger.is_in_demand(),
            }
    }

    /// Tells whether there is nothing to do for a mapping's file. Context: any.
    fn knows(&self, mapping: &Mapping) -> bool {
        let rcu = rcu::read_lock();
        let object = mapping
            .key()
            .and_then(|key| self.shared.cache.peek(key, &rcu));
        object.is_some_and(|object| !self.lacks_table(object))
    }

    /// Context: task, may sleep.
    fn register(&self, process: &Process<'_>, address: u64, origin: u32) -> Option<()> {
        let (cache, (mapping, image)) = (&self.shared.cache, process.find(address));
        let mut image = image?;
        let object = cache.register(&mut image, origin).ok()?;
        let place = match self.lacks_table(&object) {
            true => None,
            false if origin == abi::Object::WALK => Some(object.link_address(&mapping, address)?),
            false => return Some(()),
        };
        let built = cache.build(object, &mut image, Sources::ALL, place);
        built.ok().map(drop)
    }
}

impl Worker for Registrar {
    fn run(&self, work: &Work) {
        let Some(process) = Process::of(&self.shared, current!()) else {
            return;
        };
        let [origin, addresses @ ..] = work.data();
        for address in addresses.into_iter().filter(|&address| address != 0) {
            // A walk will try again, and report what stops it.
            self.register(&process, address, origin as u32);
        }
        // Whatever else this stack needs would be the next miss.
        if origin == abi::Object::WALK.into() {
            if let Ok(mut trace) = Trace::new(abi::DEFAULT_DEPTH as usize) {
                trace.fill(|out| process.walk(Sources::ALL, out));
            }
            if let (Some(tried), mark) = self.tried(addresses[0]) {
                tried.store(mark, Relaxed);
            }
        }
    }
}
