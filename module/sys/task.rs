// SPDX-License-Identifier: GPL-2.0-only

//! A task's user registers, identity and place in the scheduler.

use super::{mm::AddressSpace, Callback};
use core::{cell::Cell, mem::MaybeUninit, ptr::NonNull};
use kernel::{
    error::from_err_ptr, pid_namespace::PidNamespace, prelude::*, sync::aref::ARef, task::Task,
};

unsafe extern "C" {
    fn sf_task_phase(task: *mut c_void) -> Phase;
    fn sf_task_regs(regs: *mut c_void, out: *mut UserRegs);
    fn sf_task_snapshot(task: *mut c_void, out: *mut UserRegs) -> *mut c_void;
    fn sf_task_switches(task: *mut c_void, count: &mut u64) -> bool;
    fn sf_task_sleeps(task: *mut c_void) -> bool;
    fn sf_task_interrupt(task: *mut c_void, callback: *const c_void);
    safe fn sf_task_find(tid: c_int) -> *mut c_void;
    fn sf_task_ids(task: *mut c_void, namespace: *mut c_void, ids: &mut Ids);
    fn sf_task_kernel_frames(task: *mut c_void, frames: *mut u64, room: usize) -> usize;
    fn sf_task_tgid(task: *mut c_void) -> c_int;
    fn sf_task_futex(task: *mut c_void) -> u64;
    safe fn sf_task_program_address() -> u64;
    safe fn sf_task_probed_return(sp: u64) -> u64;
    safe fn sf_task_probed_return_above(address: u64) -> u64;
    safe fn sf_task_link_register(x30: u64) -> u64;
    safe fn sf_task_has_events() -> bool;
    safe fn sf_task_is_realtime() -> bool;
    safe fn sf_task_syscall_error() -> c_long;
    safe fn sf_task_next_process(number: &mut c_int) -> *mut c_void;
    fn sf_task_mm(task: *mut c_void) -> *mut c_void;
    safe fn sf_perfmon_capable() -> bool;
    safe fn sf_ptrace_capable() -> bool;
    safe fn sf_cgroup_get(id: u64) -> *mut c_void;
    fn sf_cgroup_put(cgroup: *mut c_void);
    fn sf_cgroup_has_current(cgroup: *mut c_void) -> bool;
    fn sf_task_cgroup_id(task: *mut c_void) -> u64;
}

/// Whether a task's user registers and its memory belong together. It is `enum sf_phase`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
#[expect(dead_code, reason = "only C makes some of the values")]
pub(crate) enum Phase {
    /// A thread of the kernel's, or one whose memory is gone.
    NoUserStack,
    /// They do until the exit tracepoint.
    Exiting,
    /// They do until the tracepoint before exec.
    InExec,
    /// They do.
    Running,
}

/// Context: any.
pub(crate) fn current_phase() -> Phase {
    // SAFETY: The current task and its kernel stack are alive.
    unsafe { sf_task_phase(Task::current_raw().cast()) }
}

/// Returns a task's process ID in the first PID namespace. Context: any.
pub(crate) fn tgid(task: &Task) -> i32 {
    // SAFETY: The reference keeps the task alive.
    unsafe { sf_task_tgid(task.as_ptr().cast()) }
}

/// Returns this task's. Context: any.
pub(crate) fn current_tgid() -> i32 {
    tgid(current!())
}

/// Returns the futex of a task that is in that system call. Another task's means something only if
/// it stays in the kernel. Context: any for this task, and else task.
pub(crate) fn futex(task: &Task) -> Option<u64> {
    // SAFETY: The reference keeps the task alive.
    Some(unsafe { sf_task_futex(task.as_ptr().cast()) }).filter(|&address| address != 0)
}

/// Whom a use of the module's shared resources counts against: a real user ID, which is never all
/// ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct User(pub(crate) u32);

impl User {
    pub(crate) const ROOT: Self = Self(0);

    /// Context: any.
    pub(crate) fn current() -> Self {
        Self::of(current!())
    }

    /// Context: any, as it takes only an RCU section.
    pub(crate) fn of(task: &Task) -> Self {
        Self(task.uid().into_raw().val)
    }
}

pub(crate) const GENERAL_REGISTERS: usize = if cfg!(CONFIG_X86_64) { 16 } else { 32 };

/// A task's registers in user mode. It is `struct sf_user_regs`.
#[repr(C)]
pub(crate) struct UserRegs {
    pub(crate) pc: u64,
    /// By DWARF number.
    pub(crate) general: [u64; GENERAL_REGISTERS],
    /// The bits of a return address that pointer authentication uses.
    pub(crate) pac_mask: u64,
    /// The task runs 32-bit code.
    pub(crate) compat: bool,
}

impl UserRegs {
    /// Returns those with which this task last entered the kernel. Context: any.
    pub(crate) fn current() -> Self {
        // SAFETY: Null stands for the current task's.
        unsafe { Self::from_raw(core::ptr::null_mut()) }
    }

    /// Context: any.
    ///
    /// # Safety
    ///
    /// `regs` is null or a valid `struct pt_regs`.
    #[inline]
    pub(super) unsafe fn from_raw(regs: *mut c_void) -> Self {
        let mut out = MaybeUninit::uninit();
        // SAFETY: `regs` is as required, and the function writes every field.
        unsafe {
            sf_task_regs(regs, out.as_mut_ptr());
            out.assume_init()
        }
    }
}

/// Returns a task's registers and memory, if it is [`Phase::Running`]. The registers of another
/// task mean something only if it stays in the kernel. Context: task.
pub(crate) fn snapshot(task: &Task) -> Option<(UserRegs, AddressSpace)> {
    let mut regs = MaybeUninit::uninit();
    // SAFETY: The reference keeps the task alive.
    let mm = NonNull::new(unsafe { sf_task_snapshot(task.as_ptr().cast(), regs.as_mut_ptr()) })?;
    // SAFETY: With an mm it gives one count of `mm_users`, and has written every register.
    Some(unsafe { (regs.assume_init(), AddressSpace::from_raw(mm)) })
}

/// Context: any.
pub(crate) fn is_current(task: &Task) -> bool {
    task.as_ptr() == Task::current_raw()
}

/// Returns how often a task has left a CPU, or `None` while it is on one. Two equal answers show
/// that it did not run in between. Context: any.
pub(crate) fn switches(task: &Task) -> Option<u64> {
    let mut count = 0;
    // SAFETY: The reference keeps the task alive.
    unsafe { sf_task_switches(task.as_ptr().cast(), &mut count) }.then_some(count)
}

/// Tells whether a task waits for something other than a CPU. Context: any.
pub(crate) fn sleeps(task: &Task) -> bool {
    // SAFETY: The reference keeps the task alive.
    unsafe { sf_task_sleeps(task.as_ptr().cast()) }
}

/// Interrupts the task's CPU, and runs `action` in that interrupt if the task is running there.
///
/// Context: task. `action` must not sleep.
pub(crate) fn interrupt<F: FnOnce() + Send>(task: &Task, action: F) {
    /// # Safety
    ///
    /// `callback` is the one below, whose owner is waiting.
    unsafe extern "C" fn call<F: FnOnce()>(callback: *mut c_void, _: *mut c_void) {
        // SAFETY: Its owner does not touch it until this returns.
        let callback = unsafe { &*callback.cast::<Callback<Cell<Option<F>>>>() };
        if let Some(action) = callback.value.take() {
            action();
        }
    }

    let callback = Callback {
        func: call::<F>,
        value: Cell::new(Some(action)),
    };
    // SAFETY: Both are alive for the call, which waits for the other CPU; `F` may go there.
    unsafe { sf_task_interrupt(task.as_ptr().cast(), callback.as_ptr()) }
}

/// Finds a thread by its ID in the caller's namespace. Context: task.
pub(crate) fn find(tid: i32) -> Result<ARef<Task>> {
    let task = NonNull::new(sf_task_find(tid)).ok_or(ESRCH)?;
    // SAFETY: It comes with a reference, and `Task` is a transparent `task_struct`.
    Ok(unsafe { ARef::from_raw(task.cast()) })
}

/// A thread's IDs in some namespace, zero if it is outside.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Ids {
    pub(crate) pid: u32,
    pub(crate) tid: u32,
}

/// Context: any.
pub(crate) fn ids(task: &Task, namespace: &PidNamespace) -> Ids {
    let mut ids = Ids::default();
    // SAFETY: The references keep both alive.
    unsafe { sf_task_ids(task.as_ptr().cast(), namespace.as_ptr().cast(), &mut ids) };
    ids
}

/// Stores the kernel frames of a task that is off the CPU, and returns their number. Context: task.
pub(crate) fn kernel_frames(task: &Task, frames: &mut [u64]) -> usize {
    // SAFETY: The task is alive, the kernel pins its stack, and the room is that of `frames`.
    unsafe { sf_task_kernel_frames(task.as_ptr().cast(), frames.as_mut_ptr(), frames.len()) }
}

/// Returns an address in the text of this task's program, or 0 while exec is loading one.
/// Context: any.
pub(crate) fn program_address() -> u64 {
    sf_task_program_address()
}

/// Returns the return address that a uretprobe of this task replaced, given the SP that the caller
/// will have. Context: any.
pub(crate) fn probed_return(sp: u64) -> Option<u64> {
    Some(sf_task_probed_return(sp)).filter(|&address| address != 0)
}

/// Does the same for the innermost probed call that was made from above an address of the stack.
///
/// Context: any.
pub(crate) fn probed_return_above(address: u64) -> Option<u64> {
    Some(sf_task_probed_return_above(address)).filter(|&address| address != 0)
}

/// Returns what this task's x30 would be without uretprobes. Context: any.
pub(crate) fn link_register(x30: u64) -> u64 {
    sf_task_link_register(x30)
}

/// Tells whether any perf event is attached to this task. Context: any.
pub(crate) fn has_events() -> bool {
    sf_task_has_events()
}

/// Tells whether this task has a real-time or deadline policy. Context: any.
pub(crate) fn is_realtime() -> bool {
    sf_task_is_realtime()
}

/// Tells whether the system call that this task is leaving has failed so. Context: task work.
pub(crate) fn syscall_failed_with(error: Error) -> bool {
    sf_task_syscall_error() == error.to_errno() as c_long
}

/// Returns a task's memory, unless it has none of its own. Context: task.
pub(crate) fn memory(task: &Task) -> Option<AddressSpace> {
    // SAFETY: The reference keeps the task alive.
    let mm = NonNull::new(unsafe { sf_task_mm(task.as_ptr().cast()) })?;
    // SAFETY: It comes with one count of `mm_users`.
    Some(unsafe { AddressSpace::from_raw(mm) })
}

/// Returns a thread of each process, in all namespaces. Context: task.
pub(crate) fn processes() -> impl Iterator<Item = ARef<Task>> {
    let mut number = 1;
    core::iter::from_fn(move || {
        let task = NonNull::new(sf_task_next_process(&mut number))?;
        // SAFETY: It comes with a reference, and `Task` is a transparent `task_struct`.
        Some(unsafe { ARef::from_raw(task.cast()) })
    })
}

/// Fails unless this task may monitor the machine. Context: task.
pub(crate) fn require_perfmon() -> Result {
    sf_perfmon_capable().then_some(()).ok_or(EPERM)
}

/// Fails unless this task may trace any other. Context: task, may sleep.
pub(crate) fn require_ptrace() -> Result {
    sf_ptrace_capable().then_some(()).ok_or(EACCES)
}

/// Returns the ID of a task's version 2 cgroup, or 0 on a kernel without cgroups. Context: any.
pub(crate) fn cgroup_id(task: &Task) -> u64 {
    // SAFETY: The reference keeps the task alive.
    unsafe { sf_task_cgroup_id(task.as_ptr().cast()) }
}

/// A version 2 cgroup.
///
/// # Invariants
///
/// The pointer holds a reference.
pub(crate) struct Cgroup(*mut c_void);

// SAFETY: Any task may test against a cgroup, or drop a reference to it.
unsafe impl Send for Cgroup {}
// SAFETY: As for `Send`.
unsafe impl Sync for Cgroup {}

impl Cgroup {
    /// Context: task, may sleep.
    pub(crate) fn find(id: u64) -> Result<Self> {
        from_err_ptr(sf_cgroup_get(id)).map(Self)
    }

    /// Tells whether this task is in the cgroup or below it. Context: any.
    pub(crate) fn has_current(&self) -> bool {
        // SAFETY: It is alive by the invariant.
        unsafe { sf_cgroup_has_current(self.0) }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // SAFETY: This is the reference of the invariant.
        unsafe { sf_cgroup_put(self.0) }
    }
}
