// SPDX-License-Identifier: GPL-2.0-only

//! Registering a program and its interpreter at exec, so that its first sample finds its tables.

use crate::{
    object::Object,
    sframe::{abi, stack::Sources},
    sys::{
        mm::Mapping,
        task::{self, UserRegs},
        tracepoint::{Hook, Point},
        work::{Pool, Work, Worker},
    },
    walk_patient::Process,
    Shared,
};
use kernel::{prelude::*, sync::rcu};

const SLOT_BITS: u32 = 12;

/// Brings files into the cache, in task work of the task that maps them.
pub(crate) struct Warmer(Pool<Registrar>);

impl Warmer {
    /// Context: task, may sleep.
    pub(crate) fn new(shared: Shared) -> Result<Self> {
        Pool::new(SLOT_BITS, Registrar(shared)).map(Self)
    }

    /// Makes every exec on the machine register its files. Context: task, may sleep.
    pub(crate) fn hook_exec(self) -> Result<Hook<Self>> {
        Hook::new(&[Point::AfterExec], self, Self::after_exec)
    }

    /// Costs two lookups if both files are known. Context: task.
    fn after_exec(&self) {
        let regs = UserRegs::current();
        // The task is about to start in its interpreter, if it has one.
        let addresses = [task::program_address(), regs.pc];
        let known = |&address| self.0.worker().knows(address);
        if !regs.compat && !addresses.iter().all(known) {
            // Without a slot, the first walk registers them.
            self.0.request(|| Some(addresses));
        }
    }
}

struct Registrar(Shared);

impl Registrar {
    /// Tells whether to build a file's table before any walk needs it. While nobody is asking for
    /// stacks, only a file that brings `.sframe` is worth that. Context: any.
    fn lacks_table(&self, object: &Object) -> bool {
        let sframe = object
            .layout
            .as_ref()
            .and_then(|layout| layout.sframe_address());
        (sframe.is_some() || self.0.ledger.is_recording()) && !object.is_ready(Sources::ALL)
    }

    /// Tells whether there is nothing to do for the current task's file there. Context: any.
    fn knows(&self, address: u64) -> bool {
        let rcu = rcu::read_lock();
        let mapping = Mapping::peek(address, &rcu);
        let object = mapping.key().and_then(|key| self.0.cache.peek(key, &rcu));
        object.is_some_and(|object| !self.lacks_table(object))
    }

    /// Context: task, may sleep.
    fn register(&self, process: &Process<'_>, address: u64) -> Option<()> {
        let mut image = process.find(address).1?;
        let cache = &self.0.cache;
        let object = cache.register(&mut image, abi::Object::EXEC).ok()?;
        if self.lacks_table(&object) {
            cache.build(&object, &mut image, Sources::ALL).ok()?;
        }
        Some(())
    }
}

impl Worker for Registrar {
    fn run(&self, work: &Work) {
        if let Some(process) = Process::of(&self.0.cache, current!()) {
            for address in work.data() {
                // A walk will try again, and report what stops it.
                self.register(&process, address);
            }
        }
    }
}
