// SPDX-License-Identifier: GPL-2.0-only

//! Tables that a process registers for code of its own that has no file.
//!
//! This is the only state that is kept for a process, and the only thing that needs no privilege.
//! A registration follows the memory: fork copies it, and unmapping any of its text, exec or exit
//! ends it. It holds no reference to the module.

mod quota;
pub(crate) mod spaces;

use self::{
    quota::Quotas,
    spaces::{Region, Registration, Space, Spaces},
};
use crate::{
    kvmalloc::zeros,
    semaphore,
    sframe::{self, abi, table::Table},
    sys::{
        cpu,
        fork::ForkedChild,
        mm::{Kind, MmId},
        mmu_notifier::{Listener, MmuNotifier},
        task, ARCH,
    },
};
use core::ops::Range;
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
    uaccess::UserSlice,
};

/// The largest section that can be registered.
const MAX_SECTION: u64 = 8 << 20;

impl Listener for Arc<Spaces> {
    fn unmapped(&self, mm: MmId, range: Range<u64>) {
        self.unmap(mm, &range);
    }

    fn gone(&self, mm: MmId) {
        self.remove(mm);
    }
}

/// What changes the [`Spaces`].
pub(crate) struct Jit {
    notifier: MmuNotifier<Arc<Spaces>>,
    quotas: Pin<KBox<Quotas>>,
}

/// Tells whether all of a range is mapped in the current process. Context: task, may sleep.
fn is_mapped(range: &Range<u64>) -> bool {
    let Some((_, space)) = task::snapshot(current!()) else {
        return false;
    };
    let mut next = range.start;
    while next < range.end {
        let (mapping, _) = space.find(next, || Ok(()));
        if matches!(mapping.kind(), Kind::Unmapped | Kind::Busy) {
            return false;
        }
        next = mapping.range().end;
    }
    true
}

impl Jit {
    /// Context: module initialisation.
    pub(crate) fn new(module: &'static ThisModule, spaces: Arc<Spaces>) -> Result<Arc<Self>> {
        let jit = Self {
            notifier: MmuNotifier::new(module, spaces)?,
            quotas: Quotas::new()?,
        };
        Ok(Arc::new(jit, GFP_KERNEL)?)
    }

    /// Context: any.
    fn spaces(&self) -> &Spaces {
        self.notifier.listener()
    }

    /// Copies a section from the current process and compiles it. Context: task, may sleep.
    fn compile(&self, code: &abi::Code) -> Result<Region> {
        let text = code.text..code.text.checked_add(code.text_size).ok_or(EINVAL)?;
        if code.table_size > MAX_SECTION {
            return Err(E2BIG);
        }
        let size = code.table_size as usize;
        let copy = self.quotas.charge(size)?;
        let mut section = zeros(size)?;
        let from = UserSlice::new(UserPtr::from_addr(code.table as usize), size);
        from.reader().read_slice(&mut section)?;
        // Until the table is charged, only the semaphore bounds its memory.
        let _permit = semaphore::JIT.acquire(u64::MAX)?;
        let table = Table::from_sframe(ARCH, &section, code.table, text.clone());
        let table = table.map_err(|fault: sframe::Error| {
            if fault.is_transient() {
                ENOMEM
            } else {
                ENOEXEC
            }
        })?;
        drop((section, copy));
        let bytes = (table.stats().bytes as usize).saturating_add(size_of::<Region>());
        Ok(Region {
            text,
            table,
            _charge: self.quotas.charge(bytes)?,
        })
    }

    /// Serves `abi::REGISTER_CODE`. Context: task, may sleep.
    #[inline(never)]
    pub(crate) fn register(&self, code: &abi::Code) -> Result {
        let new = Registration::new(Arc::new(self.compile(code)?, GFP_KERNEL)?)?;
        let text = new.text().clone();
        if !is_mapped(&text) {
            return Err(EFAULT);
        }
        let mm = self.notifier.watch_current()?;
        self.spaces().add(mm, &[new.clone()], &self.quotas)?;
        // An unmap from now on is seen by the watch, and one since the first look by this one.
        if !is_mapped(&text) {
            new.end();
            return Err(EFAULT);
        }
        Ok(())
    }

    /// Serves `abi::UNREGISTER_CODE`. Context: task, may sleep.
    #[inline(never)]
    pub(crate) fn unregister(&self, code: &abi::Code) -> Result {
        let mm = MmId::current().ok_or(ENOENT)?;
        let text = code.text..code.text.wrapping_add(code.text_size);
        let space = self.spaces().get(mm).ok_or(ENOENT)?;
        let found = space.alive_at(cpu::now()).find(|old| *old.text() == text);
        found.ok_or(ENOENT)?.end();
        // This only frees the table early. If it fails, the next change or the exit does.
        let _ = self.spaces().add(mm, &[], &self.quotas);
        Ok(())
    }

    /// Passes the current process's registrations on to a child.
    ///
    /// Context: task, with preemption on or off.
    pub(crate) fn after_fork(this: &Arc<Self>, child: Option<&ForkedChild>) {
        // Within this section no reference of ours is the last, whose drop could sleep.
        let rcu = rcu::read_lock();
        let space = MmId::current().and_then(|mm| this.spaces().peek(mm, &rcu));
        if let Some((space, child)) = space.zip(child).filter(|(_, child)| !child.shares_memory()) {
            let (jit, space, time) = (this.clone(), space.clone(), cpu::now());
            // A child that gets no tables, for lack of memory or quota, has stacks that say so.
            let _ = child.run(move || jit.inherit(&space, time).unwrap_or_default());
        }
    }

    /// Context: task, may sleep.
    fn inherit(&self, parent: &Space, time: u64) -> Result {
        let mut copies = KVVec::new();
        // `MADV_DONTFORK` leaves text behind.
        for old in parent.alive_at(time).filter(|old| is_mapped(old.text())) {
            copies.push(old.copy()?, GFP_KERNEL)?;
        }
        if copies.is_empty() {
            return Ok(());
        }
        let mm = self.notifier.watch_current()?;
        self.spaces().add(mm, &copies, &self.quotas)
    }
}
