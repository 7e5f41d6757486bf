// SPDX-License-Identifier: GPL-2.0-only

//! The walk that cannot sleep: of the current task, with no lock, page fault or allocation.
//!
//! The library does the walking. It asks [`Stack`] for words of memory, and [`Map`] for the table at
//! an address. Where either would have to wait, it notes the address as *missed*, and the walk ends
//! with a reason that says so. The caller can then defer the walk, or have the address prefetched.
//!
//! Context of all: any.

use super::{
    classify::{classify, is_code},
    frames::{Frames, Walked},
    mapping_cache::Window,
    recipes::Scripts,
    script::{self, Files},
    trace::run,
    unwinder::{PerCpuCache, Unwinder},
};
use crate::{
    sframe::{
        stack::{End, Sources},
        walk::{Code, CodeMap, Memory, Reach, Version},
    },
    sys::{
        cpu,
        mm::{Kind, Mapping, MmId, NoFault, ThreadId, VmaCache},
        task::{self, UserRegs},
    },
    tables::{jit::spaces::Space, range::CodeRange},
};
use kernel::sync::rcu;

/// A handler takes up to 4 KiB, and a fault or an interrupt in it some more.
const STACK_NEEDED: usize = 5 << 10;

/// A process can make every read of its script's frames fault, which costs as much as a hundred reads.
const SCRIPT_FAULTS: u32 = 512;

/// The ranges that a walk keeps on its stack.
const SEEN: usize = 3;

/// What a walk does at a file whose table is not built.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnMiss {
    /// It ends, so that one which can wait may be made.
    Stop,
    /// It goes on as in code without tables.
    Guess,
}

/// The current task's memory, read with page faults off.
struct Stack<'a> {
    reader: NoFault,
    rcu: &'a rcu::Guard,
    missed: Option<u64>,
}

impl Stack<'_> {
    /// Says why a word could not be read.
    #[cold]
    fn explain(&mut self, address: u64) -> End {
        let end = match Mapping::peek(address, self.rcu).kind() {
            Kind::Unmapped => return End::BadStack,
            Kind::Busy => End::Busy,
            _ => End::NotResident,
        };
        self.missed = Some(address);
        end
    }
}

impl Memory for Stack<'_> {
    #[inline(always)]
    fn read(&mut self, address: u64) -> Result<u64, End> {
        let word = self.reader.read(address);
        word.ok_or_else(|| self.explain(address))
    }

    #[inline(never)]
    fn is_code(&mut self, address: u64) -> Result<bool, End> {
        is_code(&Mapping::peek(address, self.rcu)).inspect_err(|_| self.missed = Some(address))
    }

    #[inline(always)]
    fn peeker(&mut self, sp: u64) -> Option<impl FnMut(u64) -> u64> {
        self.reader.peeker(sp)
    }

    #[inline(always)]
    fn read_many(&mut self, addresses: &[u64], words: &mut [u64]) -> Option<()> {
        self.reader.read_many(addresses, words)
    }
}

/// The current task's code: its mappings, and their tables as far as the cache has them.
struct Map<'a> {
    unwinder: &'a Unwinder,
    registered: Option<&'a Space>,
    sources: Sources,
    on_miss: OnMiss,
    rcu: &'a rcu::Guard,
    recent: &'a mut VmaCache,
    /// A process with registered code has none, since that code comes and goes with no change of the map.
    window: Option<Window<'a>>,
    /// The last ranges that this walk had to search for. Stacks go back and forth between a few files.
    seen: [Option<CodeRange<'a>>; SEEN],
    next: usize,
    missed: Option<u64>,
}

impl Map<'_> {
    #[inline(never)]
    fn find_reach(&mut self, address: u64) -> Option<Reach> {
        let sources = self.sources;
        self.find(address).ok()?.reach(sources)
    }
}

impl CodeMap for Map<'_> {
    #[inline(never)]
    fn find(&mut self, address: u64) -> Result<Code<'_>, End> {
        let mut seen = self.seen.iter().flatten();
        if let Some(text) = seen.find(|text| (text.start..text.end).contains(&address)) {
            return Ok(text.code());
        }
        if let Some(text) = (self.window.as_mut()).and_then(|it| it.find(address, self.sources)) {
            return Ok(text.code());
        }
        let mapping = self.mapping(address);
        let of_file = || {
            let entry = self.unwinder.cache.peek_mapped(&mapping, self.rcu);
            let entry = entry.filter(|entry| entry.is_verified());
            let code_range =
                entry.and_then(|entry| entry.code_range(&mapping, address, self.sources));
            let table = code_range.and_then(|code_range| code_range.table);
            if let (Some(entry), Some((_, bias)), Some(window)) = (entry, table, &mut self.window) {
                window.keep(&mapping, entry, bias);
            }
            code_range.or_else(|| {
                self.missed.get_or_insert(address);
                let mut bare = CodeRange::bare(&mapping);
                // Other pieces of the file may be there.
                if entry.is_some_and(|entry| entry.is_divided(self.sources)) {
                    bare.narrow(address..address.saturating_add(1));
                }
                Some(bare).filter(|_| self.on_miss == OnMiss::Guess)
            })
        };
        classify(address, &mapping, self.registered, of_file, |code_range| {
            if let Some(place) = self.seen.get_mut(self.next) {
                *place = Some(code_range);
            }
            self.next = self.next.wrapping_add(1) % SEEN;
        })
    }

    #[inline]
    fn reach(&mut self, address: u64, sources: Sources) -> Option<Reach> {
        match (self.window.as_mut()).and_then(|window| window.find(address, sources)) {
            Some(text) => text.code().reach(sources),
            None => self.find_reach(address),
        }
    }

    /// While the version stays the same, the library may reuse the frames of the last stack.
    ///
    /// A file that is rewritten in place does not change the map. That does no harm:
    /// the frames that are still on the stack were made by its old code.
    #[inline]
    fn version(&mut self) -> Option<Version> {
        let map = self.window.as_ref()?.map();
        let changes = u64::from(map.changes()) << 8;
        Some([map.serial(), changes | u64::from(self.sources.bits())])
    }

    fn probed_return(&mut self, sp: u64) -> Option<u64> {
        task::probed_return(sp)
    }
}

impl Files for Map<'_> {
    #[inline(always)]
    fn mapping(&mut self, address: u64) -> Mapping {
        let mapping = Mapping::peek_with(address, Some(self.recent), self.rcu);
        if mapping.kind() == Kind::Busy {
            self.missed.get_or_insert(address);
        }
        mapping
    }

    #[inline]
    fn link_address(&mut self, mapping: &Mapping, address: u64) -> Option<u64> {
        let entry = self.unwinder.cache.peek_mapped(mapping, self.rcu);
        if entry.is_none() {
            self.missed.get_or_insert(address);
        }
        entry?.link_address(mapping, address)
    }
}

/// Adds the frames of a script, if the stack has passed through an interpreter.
#[inline(never)]
fn add_script(
    scripts: Scripts<'_>,
    stack: &mut Stack<'_>,
    map: &mut Map<'_>,
    out: &mut Frames<'_>,
    walked: &mut Walked,
) {
    stack.reader.faults_left = SCRIPT_FAULTS;
    let addresses = out.addresses.get(..walked.frames).unwrap_or_default();
    match script::find(scripts, addresses, map) {
        Some(found) => script::read(scripts, found, ThreadId::current(), stack, out, walked),
        None => walked.script_needs_sleep = map.missed.is_some(),
    }
}

/// Walks the current task's stack. The caller has made sure that `regs` belong to its memory.
#[inline(never)]
pub(crate) fn walk(
    unwinder: &Unwinder,
    sources: Sources,
    on_miss: OnMiss,
    scripts: Option<Scripts<'_>>,
    regs: &UserRegs,
    out: &mut Frames<'_>,
) -> Walked {
    if cpu::stack_left() < STACK_NEEDED {
        return Walked::empty(End::Busy);
    }
    let rcu = rcu::read_lock();
    let mut stack = Stack {
        reader: NoFault::new(),
        rcu: &rcu,
        missed: None,
    };
    let walk = |per_cpu: &mut PerCpuCache| {
        let registered = MmId::current().and_then(|mm| unwinder.spaces.peek(mm, &rcu));
        let mut map = Map {
            unwinder,
            registered: registered.map(|space| &**space),
            sources,
            on_miss,
            rcu: &rcu,
            recent: &mut per_cpu.vmas,
            window: (per_cpu.mappings.window(&unwinder.cache, &rcu))
                .filter(|_| registered.is_none()),
            seen: [None; SEEN],
            next: 0,
            missed: None,
        };
        let mut walked = run(regs, out, |registers, frames| {
            (per_cpu.cache).walk_into(registers, sources, &mut stack, &mut map, frames)
        });
        if let Some(scripts) = scripts.filter(|_| !regs.compat) {
            add_script(scripts, &mut stack, &mut map, out, &mut walked);
        }
        Walked {
            // The walker does without some of the words that it asks for.
            missed: map.missed.or(stack.missed.filter(|_| walked.needs_sleep())),
            ..walked
        }
    };
    let walked = unwinder.per_cpu.with(walk);
    walked.unwrap_or(Walked::empty(End::Busy))
}
