// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The interface of `/dev/sframe`: its ioctls, and the records that `read` returns.
//!
//! Anyone may open the device. Every ioctl but [`GET_VERSION`], [`REGISTER_CODE`] and
//! [`UNREGISTER_CODE`] fails with `EPERM` without `CAP_PERFMON`. Task IDs are those of the caller's PID namespace.
//!
//! An open file holds at most one recording: [`START`], [`ADD_EVENT`] for each event, `poll` and
//! `read` until done, [`STOP`], `read` until it returns 0, [`GET_COUNTERS`]. Closing the file stops
//! the recording too.
//!
//! `read` never waits for records. It returns whole records, from each CPU in turn, and wants a buffer of at
//! least [`MAX_RECORD`] bytes. If it leaves `MAX_RECORD` bytes or more of the buffer unused, it has
//! emptied every CPU's buffer once. `poll` reports input once some CPU's buffer is a quarter full.
//! [`SampleHead`] describes the records.

use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The device's path.
pub const DEVICE: &str = "/dev/sframe";
/// The version of this interface.
pub const VERSION: u32 = 1;

/// The number of user frames that a walk gives unless told otherwise.
pub const DEFAULT_DEPTH: u32 = 1024;
/// The most user frames that fit into one record beside the kernel's.
pub const MAX_DEPTH: u32 = 7000;
/// The most samples a second of one event. It is the default of `perf_event_max_sample_rate`, whose
/// value a module cannot read. The kernel's throttling applies all the same.
pub const MAX_FREQUENCY: u64 = 100_000;
/// The most values that a probe takes.
pub const MAX_FETCHES: usize = 8;
/// No record is larger.
pub const MAX_RECORD: usize = 1 << 16;
/// The least size of a CPU's buffer.
pub const MIN_BUFFER: u32 = 1 << 17;
/// The greatest size of a CPU's buffer.
pub const MAX_BUFFER: u32 = 1 << 28;

/// Returns [`VERSION`] as the call's result.
pub const GET_VERSION: u32 = request::<()>(0, 0);
/// Begins a recording, given a [`Config`]. `EBUSY`: this file has one. `EMFILE`: too many exist.
/// `ENOMEM`: the machine or the caller's cgroup cannot spare the buffers.
pub const START: u32 = request::<Config>(IN, 1);
/// Samples an [`Event`]. The errors are those of `perf_event_open`, and `EEXIST` if the thread has,
/// perhaps by inheritance, this recording's event of that `id` for that CPU. For a thread of
/// another process it first builds that process's tables, which can take seconds, unless the event
/// waits for an exec. A signal cuts that short.
pub const ADD_EVENT: u32 = request::<Event>(IN, 2);
/// Removes the events and resolves the pending cookies, also those of sleeping tasks. If their
/// stacks fill the buffers, `read` goes on with that, and returns 0 only when all is done.
pub const STOP: u32 = request::<()>(0, 3);
/// Gives the recording's [`Counters`].
pub const GET_COUNTERS: u32 = request::<Counters>(OUT, 4);
/// Gives the module's [`Status`].
pub const GET_STATUS: u32 = request::<Status>(OUT, 5);
/// Fills in an [`Object`]. `ENOENT`: no executable file is mapped there. It registers nothing.
pub const GET_OBJECT: u32 = request::<Object>(IN | OUT, 6);
/// Fills in a [`Stack`]. The thread is neither stopped nor woken. `ESRCH`: it is gone.
pub const GET_STACK: u32 = request::<Stack>(IN | OUT, 7);
/// Adds a sample of a [`Blocked`] thread to the recording. `EAGAIN`: it is running.
pub const SAMPLE_BLOCKED: u32 = request::<Blocked>(IN, 8);
/// Adds a [`Probe`]. `EACCES`: the caller lacks `CAP_SYS_ADMIN`.
pub const ADD_PROBE: u32 = request::<Probe>(IN, 9);
/// Registers [`Code`] of the calling process. `ENOEXEC`: the section is damaged, or describes code
/// outside the text. `EEXIST`: the text overlaps that of another. `EFAULT`: one of the two is not
/// mapped. `E2BIG`, `ENOSPC`, `EDQUOT`: the section, the process or the user is over its limit.
pub const REGISTER_CODE: u32 = request::<Code>(IN, 10);
/// Removes the [`Code`] with exactly this text. `ENOENT`: there is none.
pub const UNREGISTER_CODE: u32 = request::<Code>(IN, 11);
/// Resolves the pending cookies of the threads that have slept since the last such request. They are
/// not woken. It goes as far as the buffers have room.
pub const SETTLE: u32 = request::<()>(0, 12);
/// Fills in a [`Runtime`]. It must come before [`STOP`].
pub const GET_RUNTIME: u32 = request::<Runtime>(IN | OUT, 13);
/// Returns a descriptor, open for reading, for the file of a [`Mapped`] that is
/// [held](Config::HOLD_FILES), and lets go of that. `ENOENT`: it is not held. `EACCES`: the caller may
/// not read it, or lacks `CAP_SYS_PTRACE` where that is needed: for a memfd or shared memory, for a file
/// that was opened with other rights than the caller's, and for one whose mapper was not dumpable.
pub const OPEN_MAPPED: u32 = request::<Mapped>(IN, 14);
/// Lets go of the files that were mapped up to a time, which is a `u64`. A mapping counts from when its
/// thread is done with it, by when perf's record of it can be read; if the thread is being killed, at once.
/// `u64::MAX` means all, which is the time to give after [`STOP`].
pub const RELEASE_MAPPED: u32 = request::<u64>(IN, 15);
/// Adds a [`Recipe`] for this open device's recording, and for its [`GET_SCRIPT_STACK`]. It replaces an
/// earlier one for that file. `EACCES`: the caller lacks `CAP_SYS_PTRACE`. `EEXIST`: the file has
/// this very recipe. `EMFILE`: there are too many. Whoever may read the recording gets what it copies.
pub const ADD_RECIPE: u32 = request::<Recipe>(IN, 16);
/// Fills in a [`ScriptStack`], as [`GET_STACK`] does. With any recipe it needs `CAP_SYS_PTRACE`.
pub const GET_SCRIPT_STACK: u32 = request::<ScriptStack>(IN | OUT, 17);
/// Gives the [`Shared`] files since the last such request. It needs [`Config::HOLD_FILES`].
pub const GET_SHARED: u32 = request::<Shared>(OUT, 18);
/// Given a descriptor as an `i32`, returns 1 as the call's result if its file can now be changed
/// through a shared mapping, and else 0.
pub const IS_SHARED: u32 = request::<i32>(IN, 19);
/// Fills in a [`Retimed`]. `EOPNOTSUPP`: the module has no hooks on this kernel.
pub const GET_RETIMED: u32 = request::<Retimed>(IN | OUT, 22);
/// Does what [`SAMPLE_BLOCKED`] does, for a [`Waiting`] thread.
pub const SAMPLE_WAITING: u32 = request::<Waiting>(IN, 23);
/// Describes an address of the kernel's as `%pS` does, given a [`Symbol`]. It returns the length of the
/// text as the call's result. `EACCES`: the caller lacks `CAP_SYSLOG`. `ENOSPC`: the text is longer.
pub const GET_SYMBOL: u32 = request::<Symbol>(IN, 24);

const IN: u32 = 1 << 30;
const OUT: u32 = 1 << 31;

const fn request<T>(direction: u32, number: u32) -> u32 {
    direction | (core::mem::size_of::<T>() as u32) << 16 | 0xde << 8 | number
}

/// Declares structures that cross the boundary as plain bytes.
macro_rules! plain {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
        #[repr(C)]
        $item
    )*};
}

mod calls;
mod records;
mod script;

pub use self::calls::*;
pub use self::records::*;
pub use self::script::*;

plain! {
    /// What a recording is made with.
    pub struct Config {
        /// The bits of the [`Sources`](super::stack::Sources) that walks may use.
        pub sources: u32,
        /// The most user frames of a stack, up to [`MAX_DEPTH`].
        pub depth: u32,
        /// Bytes for each online CPU: a power of two from [`MIN_BUFFER`] to [`MAX_BUFFER`].
        pub buffer_size: u32,
        /// [`Config::HOLD_FILES`] or 0.
        pub flags: u32,
    }

    /// A perf event, with the meanings of `perf_event_open`.
    pub struct Event {
        /// Copied into its records as `PERF_SAMPLE_IDENTIFIER`.
        pub id: u64,
        /// `attr.type`: hardware, software, tracepoint, cache, raw or breakpoint.
        pub kind: u32,
        /// The constants of [`Event`].
        pub flags: u32,
        /// `attr.config`.
        pub config: u64,
        /// Events between two samples, or with [`Event::FREQUENCY`] samples a second.
        pub period: u64,
        /// The thread to follow, 0 for the caller, or -1 for all.
        pub tid: i32,
        /// The CPU to watch, or -1 for all. With [`Event::INHERIT`], too, one event serves all.
        pub cpu: i32,
        /// `attr.bp_addr`.
        pub breakpoint_address: u64,
        /// `attr.bp_len`.
        pub breakpoint_length: u32,
        /// `attr.bp_type`.
        pub breakpoint_type: u32,
        /// Only tasks in or below the version 2 cgroup with this ID (its folder's inode number)
        /// are sampled. 0 is any.
        pub cgroup: u64,
    }

    /// What became of samples: `samples` is `lost` plus all of `ends` once none is pending.
    pub struct Counters {
        /// Samples taken.
        pub samples: u64,
        /// Samples that did not fit into the buffer.
        pub lost: u64,
        /// Samples that were given a cookie.
        pub deferred: u64,
        /// Cookies that were resolved, by one walk each.
        pub walks: u64,
        /// Times that the kernel throttled an event.
        pub throttled: u64,
        /// The other samples, by the number of their stack's [`End`](super::stack::End).
        pub ends: [u64; 16],
    }

    /// The state of the module.
    pub struct Status {
        /// Files in the cache.
        pub files: u64,
        /// Tables in the cache.
        pub tables: u64,
        /// Their rows.
        pub rows: u64,
        /// The memory that the cache holds.
        pub bytes: u64,
        /// The memory that it may hold.
        pub byte_limit: u64,
        /// Tables built since the module was loaded.
        pub builds: u64,
        /// Files dropped from the cache to make room, for lack of memory, or because they changed.
        pub evictions: u64,
        /// Tables, of a file or of a piece of one, that were refused for being over a limit.
        pub refused_files: u64,
        /// Functions that lost their rows because those were damaged.
        pub damaged_functions: u64,
        /// Functions whose `.sframe` was overruled.
        pub overruled_functions: u64,
        /// Recordings that exist.
        pub recordings: u64,
        /// Walks that are pending.
        pub pending: u64,
        /// Ranges of registered [`Code`], over all processes.
        pub code_ranges: u64,
        /// Whether perf and BPF get this module's stacks: a constant of [`Status`].
        pub drop_in: u64,
        /// Stacks given to perf and BPF.
        pub drop_in_stacks: u64,
        /// Those of them that missed a table or a page, or met a changing address space.
        pub drop_in_misses: u64,
        /// Times that a file got no table for now: it changed too often, too many were being built,
        /// or memory or a read failed.
        pub failed_builds: u64,
        /// Recordings, events, probes and [`Code`] that were over a limit.
        pub refused_requests: u64,
        /// The sum over all recordings since the module was loaded.
        pub counters: Counters,
    }

    /// An executable file in a process.
    pub struct Object {
        /// In: a thread of the process.
        pub tid: i32,
        /// What first brought the file into the cache: 0 or a constant of [`Object`].
        pub registered: u32,
        /// In: any address in an executable mapping of the file.
        pub address: u64,
        /// What is added to the file's addresses in this process.
        pub load_bias: u64,
        /// The address of `PT_GNU_SFRAME` in this process, or 0.
        pub sframe: u64,
        /// The rows of the file's tables.
        pub rows: u64,
        /// Their memory.
        pub bytes: u64,
        /// Functions taken from `.sframe`.
        pub sframe_functions: u32,
        /// Functions taken from `.eh_frame`.
        pub eh_frame_functions: u32,
        /// Functions that lost their rows because those were damaged.
        pub damaged_functions: u32,
        /// Functions whose `.sframe` was overruled.
        pub overruled_functions: u32,
    }

    /// The user stack of a thread, now.
    pub struct Stack {
        /// In: the thread.
        pub tid: i32,
        /// In: the bits of the [`Sources`](super::stack::Sources) to use.
        pub sources: u32,
        /// In: room in the two arrays, up to [`MAX_DEPTH`]. Out: the number of frames.
        pub depth: u32,
        /// The number of an [`End`](super::stack::End).
        pub end: u32,
        /// In: the address of an array of `u64`, for the frames' addresses.
        pub addresses: u64,
        /// In: the address of an array of `u8`, for the frames' sources.
        pub frame_sources: u64,
    }

    /// A thread that is off the CPU, to be sampled with a period of 1 as if it had just left it.
    pub struct Blocked {
        /// The sample's `PERF_SAMPLE_IDENTIFIER`.
        pub id: u64,
        /// The thread.
        pub tid: i32,
        /// [`Event::EXCLUDE_KERNEL_FRAMES`], [`Event::NOTE_FUTEX`] and [`Event::NOTE_CGROUP`].
        pub flags: u32,
    }

    /// A thread that is off the CPU, whose sample stands for some amount.
    pub struct Waiting {
        /// Which thread it is.
        pub blocked: Blocked,
        /// The sample's period.
        pub period: u64,
    }

    /// For how long an event has been counting.
    pub struct Runtime {
        /// In: its `id`.
        pub id: u64,
        /// The sum over all its threads and CPUs.
        pub nanoseconds: u64,
    }

    /// An executable mapping, as perf's record of it has it.
    pub struct Mapped {
        /// The time of the record.
        pub time: u64,
        /// The start of the mapping.
        pub address: u64,
        /// The process.
        pub pid: u32,
        /// Must be 0.
        pub reserved: u32,
    }

    /// Files whose code the module has seen mapped, and that then got a shared mapping through which
    /// they can be changed. Such a change may show nowhere else.
    pub struct Shared {
        /// The numbers of their inodes, with zeros in any places. Further files are left out.
        pub inodes: [u64; 32],
    }

    /// When a file's mtime was last set to a time of somebody's choice, which can hide a write.
    pub struct Retimed {
        /// In: the file. One that another machine or a FUSE server can change gives `EOPNOTSUPP`.
        pub fd: i32,
        /// Must be 0.
        pub reserved: u32,
        /// Nanoseconds of `CLOCK_MONOTONIC`, or 0 for never since the module came. It may be too
        /// late, since files share places in a table, and is never too early.
        pub time: u64,
    }

    /// An address of the kernel's, and room for its name.
    pub struct Symbol {
        /// The address.
        pub address: u64,
        /// Where to put the text, which gets no terminator.
        pub text: u64,
        /// The bytes that are free there.
        pub size: u64,
    }

    /// How to get a value at a probe.
    ///
    /// Begin with the base plus `offsets[0]`. Then, `pointers` times, replace that with the word it
    /// points at plus the next offset. `size` says what to make of the result.
    pub struct Fetch {
        /// A general register's DWARF number, or [`Fetch::PC`].
        pub base: u8,
        /// Up to 2.
        pub pointers: u8,
        /// [`Fetch::VALUE`], [`Fetch::STRING`], or a number of bytes up to 16 to read there.
        pub size: u8,
        /// Must be 0.
        pub reserved: [u8; 5],
        /// What is added at each step.
        pub offsets: [i64; 3],
    }

    /// A uprobe. Each hit is a sample with a period of 1 and no cookie.
    ///
    /// It counts in the tasks that have an enabled [`Event`] of this recording with the same `id`.
    /// So add a software dummy event first, to say whom to follow.
    pub struct Probe {
        /// Copied into its records as `PERF_SAMPLE_IDENTIFIER`.
        pub id: u64,
        /// The instruction's offset in the file.
        pub offset: u64,
        /// The file, open for reading.
        pub fd: i32,
        /// How many of `fetches` count.
        pub fetch_count: u32,
        /// The values to take, before the instruction runs.
        pub fetches: [Fetch; MAX_FETCHES],
    }

    /// Text of the calling process, and an SFrame section for it. The section is copied.
    pub struct Code {
        /// The section's address, which its functions' start addresses are relative to.
        pub table: u64,
        /// Its bytes.
        pub table_size: u64,
        /// The address of the text.
        pub text: u64,
        /// Its bytes.
        pub text_size: u64,
    }
}

impl Config {
    /// Hold each local file that a recorded task maps as executable, for [`OPEN_MAPPED`], until
    /// [`RELEASE_MAPPED`]. Up to 2,048 mappings are held. They keep their locks, and their file systems
    /// busy. One that is open for writing is not held.
    ///
    /// With an event on a whole CPU, every task counts as recorded. Otherwise the tasks do that have
    /// an event with the first `id`, on no particular CPU.
    pub const HOLD_FILES: u32 = 1;
}

impl Event {
    /// `period` is a frequency.
    pub const FREQUENCY: u32 = 1;
    /// Follow the thread's future threads and children.
    pub const INHERIT: u32 = 1 << 1;
    /// Begin at the thread's next exec, not at once.
    pub const ENABLE_ON_EXEC: u32 = 1 << 2;
    /// Take no samples in user mode.
    pub const EXCLUDE_USER: u32 = 1 << 3;
    /// Take no samples in the kernel.
    pub const EXCLUDE_KERNEL: u32 = 1 << 4;
    /// Leave the kernel's frames out of the call chain.
    pub const EXCLUDE_KERNEL_FRAMES: u32 = 1 << 5;
    /// Take no samples of the idle task.
    pub const EXCLUDE_IDLE: u32 = 1 << 6;
    /// Take no samples of the process that adds the event.
    pub const EXCLUDE_RECORDER: u32 = 1 << 7;
    /// With [`Event::INHERIT`], follow future threads but no children.
    pub const EXCLUDE_CHILDREN: u32 = 1 << 8;
    /// Give the sample of a thread that waits on a futex a [`FieldHead::FUTEX`] field.
    pub const NOTE_FUTEX: u32 = 1 << 9;
    /// Give each sample a [`FieldHead::CGROUP`] field.
    pub const NOTE_CGROUP: u32 = 1 << 10;
}

impl Status {
    /// The kernel's own walks could not be redirected.
    pub const DROP_IN_UNAVAILABLE: u64 = 0;
    /// The module parameter `drop_in` is off.
    pub const DROP_IN_OFF: u64 = 1;
    /// Perf and BPF get this module's stacks.
    pub const DROP_IN_ON: u64 = 2;
}

impl Fetch {
    /// The base that is the probe's own address.
    pub const PC: u8 = 32;
    /// The result itself, as 8 bytes.
    pub const VALUE: u8 = 0;
    /// The C string that the result points at, without its terminator.
    pub const STRING: u8 = 0xff;
    /// The length at which a string is cut.
    pub const MAX_STRING: usize = 255;
    /// The [`FieldHead`], as one word, of a value whose memory could not be read.
    pub const UNREADABLE: u64 = u64::MAX;
}

impl Object {
    /// The file was a program or an interpreter in an exec.
    pub const EXEC: u32 = 1;
    /// The file was mapped as executable.
    pub const MMAP: u32 = 2;
    /// A walk met the file.
    pub const WALK: u32 = 3;
}
