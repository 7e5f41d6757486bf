// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Samples a workload by a signal, in whose handler the unwinders take turns.
//!
//! The first walk of a sample is the cold one: the CPU's caches are as the workload left them, and
//! the unwinder's as its last turn did. The warm ones repeat it at once.

use crate::library::Library;
use crate::process::{section, Process};
use crate::workloads::Workload;
use crate::LIBRARIES;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, Module, MustNotAllocateDuringUnwind, Unwinder};
use sframe_unwind::arch::Arch::X86_64;
use sframe_unwind::stack::{End, Sources};
use sframe_unwind::walk::{Memory, Registers, WalkCache};
use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::time::Instant;
use zerocopy::FromZeros;

pub const BY_TABLES: &[&str] = &["sframe", "framehop", "libunwind"];
/// For a workload that has them. The other two show that its stacks are sound.
pub const BY_POINTERS: &[&str] = &["sframe", "frame pointers", "libunwind"];
const DEPTH: usize = 1024;
const WARM_WALKS: u32 = 8;
const PERIOD_US: i64 = 250;
/// The handler must not allocate, so there is room for this many samples and frames.
const SAMPLES: usize = 30_000;
const FRAMES: usize = 1 << 20;
/// Where `ucontext_t` has the general registers, in the order of their DWARF numbers, and the PC.
const REGISTERS: [usize; 16] = [18, 17, 19, 16, 14, 13, 15, 20, 5, 6, 7, 8, 9, 10, 11, 12];
const PC: usize = 21;

static SAMPLER: AtomicPtr<Sampler<'static>> = AtomicPtr::new(null_mut());

struct Sampler<'a> {
    process: &'a Process,
    /// Ours is the first, and libunwind the last.
    names: &'a [&'a str],
    cache: Box<WalkCache>,
    framehop: UnwinderX86_64<&'a [u8], MustNotAllocateDuringUnwind>,
    framehop_cache: CacheX86_64<MustNotAllocateDuringUnwind>,
    backtrace: extern "C" fn(*mut u64, c_int) -> c_int,
    addresses: [u64; DEPTH],
    sources: [u8; DEPTH],
    /// For each sample, the nanoseconds of a cold and of a warm frame.
    times: Vec<[f64; 2]>,
    /// Our complete stacks, each followed by a 0.
    stacks: Vec<u64>,
    /// Those of them that libunwind gives otherwise.
    disputed: usize,
}

impl<'a> Sampler<'a> {
    fn new(process: &'a Process, names: &'a [&'a str]) -> Self {
        let mut framehop = UnwinderX86_64::new();
        for object in &process.objects {
            let [(eh_frame_range, eh_frame), (index_range, index)] =
                [".eh_frame", ".eh_frame_hdr"].map(|name| section(object.file, name));
            let sections = ExplicitModuleSectionInfo {
                eh_frame_svma: Some(eh_frame_range),
                eh_frame: Some(eh_frame),
                eh_frame_hdr_svma: Some(index_range),
                eh_frame_hdr: Some(index),
                ..Default::default()
            };
            let (path, text) = (object.path.clone(), object.text.clone());
            framehop.add_module(Module::new(path, text, object.bias, sections));
        }
        let libunwind = Library::open(&format!("{LIBRARIES}/libunwind.so.8"));
        Self {
            process,
            names,
            cache: Box::new(WalkCache::new_zeroed()),
            framehop,
            framehop_cache: CacheX86_64::new_in(),
            // SAFETY: This is the prototype of `libunwind.h`.
            backtrace: unsafe { libunwind.function(c"unw_backtrace") },
            addresses: [0; DEPTH],
            sources: [0; DEPTH],
            times: Vec::with_capacity(SAMPLES),
            stacks: Vec::with_capacity(FRAMES),
            disputed: 0,
        }
    }

    /// Returns the number of frames, and for ours whether they are all.
    #[inline(never)]
    fn walk(&mut self, unwinder: usize, pc: u64, general: &[u64; 16]) -> (usize, bool) {
        let (sp, fp) = (general[7], general[6]);
        let (mut stack, mut code) = (self.process.stack(sp), self.process);
        let (addresses, sources) = (&mut self.addresses, &mut self.sources);
        match self.names[unwinder] {
            "sframe" => {
                let registers = Registers::new(X86_64, pc, general);
                let all = Sources::ALL;
                let (count, end) =
                    (self.cache).walk(&registers, all, &mut stack, &mut code, addresses, sources);
                (count, end == End::Complete)
            }
            "framehop" => {
                let (registers, cache) =
                    (UnwindRegsX86_64::new(pc, sp, fp), &mut self.framehop_cache);
                let mut read = |address| stack.read(address).map_err(drop);
                let mut frames = self.framehop.iter_frames(pc, registers, cache, &mut read);
                let frames = std::iter::from_fn(|| frames.next().ok().flatten());
                let stored = frames
                    .zip(addresses)
                    .map(|(frame, to)| *to = frame.address());
                (stored.count(), false)
            }
            "frame pointers" => {
                let mut fp = fp;
                let callers = std::iter::from_fn(|| {
                    let caller = stack.read(fp.wrapping_add(8)).ok()?;
                    fp = stack.read(fp).ok()?;
                    Some(caller)
                });
                let frames = std::iter::once(pc).chain(callers).zip(addresses);
                (frames.map(|(frame, to)| *to = frame).count(), false)
            }
            // It starts here, and so gets a few frames more, which count for it.
            _ => (
                (self.backtrace)(addresses.as_mut_ptr(), DEPTH as c_int) as usize,
                false,
            ),
        }
    }

    fn sample(&mut self, pc: u64, general: &[u64; 16]) {
        if self.times.len() == SAMPLES || self.stacks.len() + DEPTH >= FRAMES {
            return;
        }
        let unwinder = self.times.len() % self.names.len();
        // The first reading brings the clock's own code into the cache.
        black_box(Instant::now());
        let start = Instant::now();
        let (frames, is_complete) = self.walk(unwinder, pc, general);
        let between = Instant::now();
        for _ in 0..WARM_WALKS {
            black_box(self.walk(unwinder, pc, general));
        }
        let times = [between - start, between.elapsed() / WARM_WALKS];
        (self.times).push(times.map(|time| time.as_nanos() as f64 / frames as f64));

        if is_complete {
            let first = self.stacks.len();
            self.stacks.extend(&self.addresses[..frames]);
            let (theirs, _) = self.walk(self.names.len() - 1, pc, general);
            self.disputed +=
                usize::from(!self.addresses[..theirs].ends_with(&self.stacks[first..]));
            self.stacks.push(0);
        }
    }
}

extern "C" fn handler(_: c_int, _: *mut c_void, context: *const [u64; PC + 1]) {
    // SAFETY: The kernel gives a `ucontext_t`. The sampler is null or alive, and is not touched by
    // the code that this interrupts.
    let (context, sampler) = unsafe { (&*context, SAMPLER.load(SeqCst).as_mut()) };
    if let Some(sampler) = sampler {
        sampler.sample(context[PC], &REGISTERS.map(|index| context[index]));
    }
}

fn set_timer(microseconds: i64) {
    let time = libc::timeval {
        tv_sec: 0,
        tv_usec: microseconds,
    };
    let timer = libc::itimerval {
        it_interval: time,
        it_value: time,
    };
    // SAFETY: Both structures are valid, and the handler has the form that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        assert_eq!(libc::sigaction(libc::SIGALRM, &action, null_mut()), 0);
        assert_eq!(libc::setitimer(libc::ITIMER_REAL, &timer, null_mut()), 0);
    }
}

/// Prints the time of a frame, and returns the stacks.
pub fn profile(process: &Process, names: &[&str], workload: Workload) -> Vec<Vec<u64>> {
    let mut sampler = Sampler::new(process, names);
    SAMPLER.store((&raw mut sampler).cast(), SeqCst);
    set_timer(PERIOD_US);
    workload();
    set_timer(0);
    SAMPLER.store(null_mut(), SeqCst);

    let stacks = sampler.stacks.split(|&word| word == 0);
    let stacks: Vec<_> = stacks
        .filter(|it| !it.is_empty())
        .map(<[_]>::to_vec)
        .collect();
    let turns = sampler.times.len().div_ceil(names.len());
    println!(
        "  {} of {turns} stacks are complete, with {} frames on average; libunwind disputes {}",
        stacks.len(),
        sampler.stacks.len() / stacks.len() - 1,
        sampler.disputed
    );
    assert!((stacks.len() - sampler.disputed) * 100 >= turns * 98);
    for (side, label) in ["cold", "warm"].into_iter().enumerate() {
        let median = |unwinder| {
            let own = sampler.times.iter().skip(unwinder).step_by(names.len());
            let mut own: Vec<f64> = own.map(|times| times[side]).collect();
            own.sort_by(f64::total_cmp);
            format!("{} {:.1} ns", names[unwinder], own[own.len() / 2])
        };
        println!("  frame, {label}: {}", [0, 1, 2].map(median).join(", "));
    }
    stacks
}
