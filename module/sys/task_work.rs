// SPDX-License-Identifier: GPL-2.0-only

//! Task work that can be queued from any context, and taken back.
//!
//! A module has no field in `task_struct` and an NMI cannot allocate, so works come from a fixed
//! pool, in which the hash of a task's address gives a short window of slots. A slot goes from free
//! to *open* when it is queued, to *closed* when somebody takes on its job, and back to free when
//! it has run or was cancelled. While it is open, its task can join it.

use super::{
    atomic::{Acquire, Atomic, Full, Relaxed, Release},
    file::ModulePin,
    memory::Payer,
};
use core::{
    mem::ManuallyDrop,
    ptr::{null_mut, NonNull},
};
use kernel::{
    bindings,
    prelude::*,
    sync::{aref::ARef, rcu},
    task::Task,
    time::{delay::fsleep, Delta},
    types::Opaque,
    workqueue,
};

unsafe extern "C" {
    fn sf_work_add(work: *mut c_void) -> bool;
    fn sf_work_cancel(task: *mut c_void, work: *mut c_void) -> bool;
    fn sf_work_init();
    safe fn sf_work_exit();
}

/// The slots that one task can use.
const WINDOW: usize = 16;

/// An event that one work causes can queue another, whose events can queue the first again, and the
/// task could not even be killed. So a chain of works ends at this length.
const MAX_CHAIN: u32 = 2;

/// For each task that is running a work of any pool, by its hash: its address plus the work's place
/// in its chain. A task that finds its entry taken goes without, which only delays the chain's end.
static RUNNING: [Atomic<usize>; 1 << RUNNING_BITS] = [const { Atomic::new(0) }; 1 << RUNNING_BITS];
const RUNNING_BITS: u32 = 12;

/// Returns the current task's address and its entry in [`RUNNING`]. Context: any.
fn running_entry() -> Option<(usize, &'static Atomic<usize>)> {
    let task = Task::current_raw() as usize;
    let index = super::hash(task as u64, u64::BITS - RUNNING_BITS);
    Some((task, RUNNING.get(index)?))
}

/// Returns the place in its chain, from 1, of the work that this task is in, or 0. Context: any.
fn chain_length() -> u32 {
    let place = running_entry().map(|(task, entry)| entry.load(Relaxed).wrapping_sub(task));
    place
        .filter(|&place| place <= MAX_CHAIN as usize)
        .unwrap_or(0) as u32
}

/// Tells whether this task is doing the module's work, and not its own. Context: any.
pub(crate) fn is_own_work() -> bool {
    chain_length() != 0
}

/// Runs `action` as if it were a task work. Context: task, may sleep if `action` does.
pub(crate) fn as_own_work(action: impl FnOnce()) {
    run_in_chain(1, action);
}

/// Runs `action` as the work at `place` in a chain. Context: task, may sleep if `action` does.
fn run_in_chain(place: u32, action: impl FnOnce()) {
    let ours = running_entry().filter(|(task, entry)| {
        let mark = task.wrapping_add(place as usize);
        entry.cmpxchg(0, mark, Relaxed).is_ok()
    });
    action();
    if let Some((_, entry)) = ours {
        entry.store(0, Relaxed);
    }
}

/// What task work needs of the module as a whole. It must outlive every [`Pool`].
pub(crate) struct Runtime(());

impl Runtime {
    /// Context: module initialisation, where no pool exists yet.
    pub(crate) fn new(_module: &'static ThisModule) -> Self {
        // SAFETY: Without a pool, the `irq_work`s that it initialises are idle.
        unsafe { sf_work_init() };
        Self(())
    }
}

impl Drop for Runtime {
    /// Waits until no task is left in the module's text. Context: task, may sleep.
    fn drop(&mut self) {
        sf_work_exit();
    }
}

/// The owner of a pool's works.
pub(crate) trait Worker: Send + Sync + 'static {
    /// Does the job of a work of the current task, unless that is closed already.
    ///
    /// Context: task, may sleep. The task may have lost its memory and its files.
    fn run(&self, work: &Work);
}

/// The bits of a slot's state that say how often its work was asked for, or are zero if it is not open.
const REQUESTS: u64 = 0xffff_ffff;
/// Where the two bits of its place begin, and then the count of uses.
const PLACE_SHIFT: u32 = 32;
const USES_SHIFT: u32 = 34;

/// One slot.
///
/// # Invariants
///
/// While `task` is not null the slot is that task's, and `head` is about to be queued there, is
/// queued, or is running; so the task has not passed `exit_task_work`. Only the callback, or
/// whoever cancels it, sets `task` back to null, and then leaves the slot and its pool alone.
#[repr(C, align(64))]
pub(crate) struct Work {
    head: Opaque<bindings::callback_head>,
    /// The [`Slots`] that this is one of.
    owner: Atomic<*mut c_void>,
    task: Atomic<*mut bindings::task_struct>,
    /// [`REQUESTS`], the work's place in a chain, and a count of the slot's uses.
    state: Atomic<u64>,
    data: [Atomic<u64>; 3],
}

// SAFETY: `head` is written only by the slot's task before it is queued, and by the kernel's list
// protocol afterwards. The rest is atomic.
unsafe impl Sync for Work {}
// SAFETY: A free slot refers to no task.
unsafe impl Send for Work {}

impl Work {
    /// Returns what it was queued with. Context: any.
    pub(crate) fn data(&self) -> [u64; 3] {
        self.data.each_ref().map(|word| word.load(Relaxed))
    }

    /// Returns the present use of the slot, if it is open. Context: any.
    #[inline]
    pub(crate) fn open(&self) -> Option<Open<'_>> {
        let state = self.state.load(Acquire);
        (state & REQUESTS != 0).then_some(Open {
            work: self,
            mark: state & !REQUESTS,
        })
    }

    /// Adds a request, unless it is closed. Context: any.
    fn join(&self) -> bool {
        let mut seen = self.state.load(Acquire);
        while seen & REQUESTS != 0 {
            let next = seen.wrapping_add((seen & REQUESTS != REQUESTS).into());
            match self.state.cmpxchg(seen, next, Acquire) {
                Ok(_) => return true,
                Err(now) => seen = now,
            }
        }
        false
    }

    /// Closes it without counting its requests. Context: any, for whoever may free the slot.
    fn abandon(&self) {
        let state = self.state.load(Relaxed);
        self.state.store(state & !REQUESTS, Relaxed);
    }

    /// Context: any.
    fn free(&self) {
        self.abandon();
        self.task.store(null_mut(), Release);
    }

    /// Frees the slot if the work is still in the task's list. Context: task.
    fn cancel(&self, task: &Task) {
        // SAFETY: `task` is borrowed, and `head` is touched only if it is found in its list.
        if unsafe { sf_work_cancel(task.as_ptr().cast(), self.head.get().cast()) } {
            self.free();
        }
    }

    /// Returns the task that has the slot. Context: task.
    fn task(&self) -> Option<ARef<Task>> {
        let _rcu = rcu::read_lock();
        let task = NonNull::new(self.task.load(Acquire))?;
        // SAFETY: By the invariant it had not finished exiting in this RCU section, and the
        // reference that a task holds to itself goes only a grace period after that.
        Some(ARef::from(unsafe { task.cast::<Task>().as_ref() }))
    }
}

/// One use of a slot, which was open when this was made.
#[derive(Clone, Copy)]
pub(crate) struct Open<'a> {
    work: &'a Work,
    /// The state of that use, without its requests.
    mark: u64,
}

/// Context: any.
impl Open<'_> {
    /// Returns what it was queued with, provided that it can still be closed afterwards.
    pub(crate) fn data(&self) -> [u64; 3] {
        self.work.data()
    }

    /// Replaces the last word of the data, and returns it. The slot's next use may be hit instead.
    pub(crate) fn swap_note(&self, note: u64) -> u64 {
        let [.., last] = &self.work.data;
        last.xchg(note, Relaxed)
    }

    /// Closes the work. Only the first caller gets the number of requests. If that is another task,
    /// it knows that the work's task has not been in user mode since.
    pub(crate) fn close(&self) -> Option<u64> {
        let mut seen = self.work.state.load(Relaxed);
        while seen & !REQUESTS == self.mark && seen != self.mark {
            match self.work.state.cmpxchg(seen, self.mark, Full) {
                Ok(_) => return Some(seen & REQUESTS),
                Err(now) => seen = now,
            }
        }
        None
    }
}

/// What came of a request.
pub(crate) enum Request {
    /// A work with this data is open, and has counted the request.
    Pending([u64; 3]),
    /// No work may be queued now: the task is finishing one or a chain of them, or of its exit.
    Refused,
    /// The task's window is full.
    Full,
}

struct Slots<W> {
    /// A power of two of them. One more would double their memory.
    works: KVVec<Work>,
    shift: u32,
    worker: W,
}

impl<W> Slots<W> {
    /// Cancels what it can, and tells whether every slot is free. Context: task.
    fn cancel_all(&self) -> bool {
        let mut idle = true;
        for work in self.works.iter() {
            if let Some(task) = work.task() {
                work.cancel(&task);
                idle &= work.task.load(Acquire).is_null();
            }
        }
        idle
    }
}

/// Owns the slots, and keeps them until no task has one.
struct Owned<W>(KBox<Slots<W>>);

impl<W> Drop for Owned<W> {
    /// Context: task, may sleep for as long as a work runs.
    fn drop(&mut self) {
        let mut pause = 1_i64;
        while !self.0.cancel_all() {
            fsleep(Delta::from_millis(pause));
            pause = pause.saturating_mul(2).min(1000);
        }
    }
}

/// A pool of task works. Dropping it cancels those that have not begun.
pub(crate) struct Pool<W: Worker>(ManuallyDrop<Owned<W>>);

impl<W: Worker> Pool<W> {
    /// Makes a pool of `1 << bits` slots. Context: task, may sleep.
    pub(crate) fn new(bits: u32, worker: W) -> Result<Self> {
        let count = 1_usize.checked_shl(bits).ok_or(EINVAL)?;
        let slots = Slots {
            works: KVVec::with_capacity(count, Payer::Caller.flags())?,
            shift: u64::BITS.saturating_sub(bits),
            worker,
        };
        let mut slots = KBox::new(slots, GFP_KERNEL)?;
        let owner = core::ptr::from_mut(&mut *slots).cast();
        for _ in 0..count {
            let head = bindings::callback_head {
                next: null_mut(),
                func: Some(Self::call),
            };
            let work = Work {
                head: Opaque::new(head),
                owner: Atomic::new(owner),
                task: Atomic::new(null_mut()),
                state: Atomic::new(0),
                data: [0; 3].map(Atomic::new),
            };
            slots.works.push(work, GFP_KERNEL)?;
        }
        Ok(Self(ManuallyDrop::new(Owned(slots))))
    }

    /// Context: any.
    fn slots(&self) -> &Slots<W> {
        &self.0 .0
    }

    /// Context: any.
    pub(crate) fn worker(&self) -> &W {
        &self.slots().worker
    }

    /// Returns the slots that the current task can use. Context: any.
    fn window(&self) -> &[Work] {
        let first = super::hash(Task::current_raw() as u64, self.slots().shift);
        let first = first.min(self.slots().works.len().saturating_sub(WINDOW));
        let rest = self.slots().works.get(first..).unwrap_or_default();
        rest.get(..WINDOW).unwrap_or_default()
    }

    /// Returns the current task's works. An NMI inside `request` can give it two. Context: any.
    fn mine(&self) -> impl Iterator<Item = &Work> {
        let works = self.window().iter();
        works.filter(|work| work.task.load(Relaxed) == Task::current_raw())
    }

    /// Joins the current task's open work. Failing that, queues one, unless `data` is `None`.
    /// `data` is called only once the work is queued.
    ///
    /// Context: any.
    pub(crate) fn request(&self, data: Option<impl FnOnce() -> [u64; 3]>) -> Request {
        let mut finishing = false;
        for work in self.mine() {
            if work.join() {
                return Request::Pending(work.data());
            }
            finishing = true;
        }
        // An event that a work itself causes would otherwise queue the next one, without end.
        let place = chain_length().saturating_add(1);
        if finishing || place > MAX_CHAIN {
            return Request::Refused;
        }
        let claim = |work: &&Work| {
            let claimed = work.task.cmpxchg(null_mut(), Task::current_raw(), Acquire);
            claimed.is_ok()
        };
        let Some(work) = self.window().iter().find(claim) else {
            return Request::Full;
        };
        // SAFETY: The slot is ours, so `head` is in no list. It stays valid until the slot is free
        // again, because `Owned` waits for that.
        let data = data.filter(|_| unsafe { sf_work_add(work.head.get().cast()) });
        let Some(data) = data else {
            work.free();
            return Request::Refused;
        };
        let data = data();
        for (word, value) in work.data.iter().zip(data) {
            word.store(value, Relaxed);
        }
        let uses = (work.state.load(Relaxed) >> USES_SHIFT).wrapping_add(1);
        let state = uses << USES_SHIFT | u64::from(place) << PLACE_SHIFT | 1;
        work.state.store(state, Release);
        Request::Pending(data)
    }

    /// Hands each work of the current task to `finish`, and then cancels it.
    ///
    /// Context: task, may sleep if `finish` does.
    pub(crate) fn settle(&self, finish: impl Fn(&Work)) {
        for work in self.mine() {
            finish(work);
            work.cancel(current!());
        }
    }

    /// Returns the open works with their tasks. A pair is right if its work can then be closed.
    ///
    /// Context: task.
    pub(crate) fn open_works(&self) -> impl Iterator<Item = (Open<'_>, ARef<Task>)> {
        let works = self.slots().works.iter();
        works.filter_map(|work| Some((work.open()?, work.task()?)))
    }

    /// Context: task work.
    ///
    /// # Safety
    ///
    /// `head` was queued by `request`, on the current task.
    unsafe extern "C" fn call(head: *mut bindings::callback_head) {
        let work = head.cast::<Work>();
        // SAFETY: A work begins with its head, and it and its pool live until it is freed.
        let task = unsafe {
            let slots = &*(*work).owner.load(Relaxed).cast::<Slots<W>>();
            let place = ((*work).state.load(Relaxed) >> PLACE_SHIFT) as u32 & 3;
            run_in_chain(place, || slots.worker.run(&*work));
            (*work).abandon();
            &(*work).task
        };
        // From here on the pool may be gone, and only `Runtime` keeps this text.
        task.store(null_mut(), Release);
    }
}

impl<W: Worker> Drop for Pool<W> {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        let owned = unsafe { ManuallyDrop::take(&mut self.0) };
        for _ in 0..100 {
            if owned.0.cancel_all() {
                return;
            }
            fsleep(Delta::from_millis(10));
        }
        // A work is stuck, on a file system that does not answer or in a frozen task. Let a kernel
        // thread do the waiting, with the module pinned. If that cannot be, `owned` waits here.
        if let Some(pin) = ModulePin::new() {
            let _ = workqueue::system_long().try_spawn(GFP_KERNEL, move || {
                drop(owned);
                drop(pin);
            });
        }
    }
}
