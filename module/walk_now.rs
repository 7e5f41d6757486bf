// SPDX-License-Identifier: GPL-2.0-only

//! The walk that cannot wait: of the current task, with no lock, fault or allocation.
//!
//! Context of all: any.

use crate::{
    cache::Cache,
    object::bare_text,
    sframe::{
        stack::{End, Source, Sources},
        walk::{self, Code, CodeMap, Memory, Registers, Text},
    },
    sys::{
        mm::{Kind, Mapping, NoFault},
        task::{self, UserRegs},
    },
    ARCH,
};
use kernel::sync::rcu;

/// Where a walk puts its frames. The two have the same length, which is the depth limit.
pub(crate) struct Frames<'a> {
    pub(crate) addresses: &'a mut [u64],
    pub(crate) sources: &'a mut [u8],
}

/// What a walk found.
#[derive(Clone, Copy)]
pub(crate) struct Walked {
    pub(crate) frames: usize,
    pub(crate) end: End,
    /// The address that it could not wait for, if the end is one that needs sleep.
    pub(crate) missed: u64,
}

impl Walked {
    /// A stack without frames.
    pub(crate) const fn empty(end: End) -> Self {
        Self {
            frames: 0,
            end,
            missed: 0,
        }
    }
}

/// Runs the library's walker. It may sleep if `memory` or `code` does.
#[inline(always)]
pub(crate) fn run(
    regs: &UserRegs,
    sources: Sources,
    memory: &mut impl Memory,
    code: &mut impl CodeMap,
    out: &mut Frames<'_>,
) -> Walked {
    let (frames, end) = if !regs.compat {
        let registers = Registers::new(ARCH, regs.pc, regs.general).with_pac_mask(regs.pac_mask);
        walk::walk(
            &registers,
            sources,
            memory,
            code,
            out.addresses,
            out.sources,
        )
    } else if let ([address, ..], [source, ..]) = (&mut *out.addresses, &mut *out.sources) {
        (*address, *source) = (regs.pc, Source::None as u8);
        (1, End::Unsupported)
    } else {
        (0, End::Depth)
    };
    Walked {
        frames,
        end,
        missed: 0,
    }
}

/// Says what kind of code a mapping holds, given how to describe one that has a file or an image.
#[inline(always)]
pub(crate) fn classify<'a>(
    mapping: &Mapping,
    with_table: impl FnOnce() -> Option<Text<'a>>,
) -> Result<Code<'a>, End> {
    match mapping.kind() {
        Kind::Busy => Err(End::Busy),
        Kind::Unmapped | Kind::Data => Ok(Code::NotExecutable),
        Kind::ProbeArea => Ok(Code::ProbeArea),
        _ if mapping.key().is_none() => Ok(Code::Text(bare_text(mapping))),
        _ => with_table().map(Code::Text).ok_or(End::NoTable),
    }
}

struct Stack<'a> {
    reader: NoFault,
    rcu: &'a rcu::Guard,
    missed: Option<u64>,
}

impl Stack<'_> {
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
}

struct Map<'a> {
    cache: &'a Cache,
    sources: Sources,
    rcu: &'a rcu::Guard,
    /// Stacks go back and forth between a few files.
    seen: [Option<Text<'a>>; 3],
    next: usize,
    last: u64,
}

impl CodeMap for Map<'_> {
    fn find(&mut self, address: u64) -> Result<Code<'_>, End> {
        let mut seen = self.seen.iter().flatten();
        if let Some(text) = seen.find(|text| (text.start..text.end).contains(&address)) {
            return Ok(Code::Text(*text));
        }
        self.last = address;
        let mapping = Mapping::peek(address, self.rcu);
        let code = classify(&mapping, || {
            let object = self.cache.peek(mapping.key()?, self.rcu)?;
            object.text(&mapping, self.sources)
        })?;
        if let (Code::Text(text), Some(place)) = (&code, self.seen.get_mut(self.next)) {
            *place = Some(*text);
            self.next = self.next.wrapping_add(1) % 3;
        }
        Ok(code)
    }

    fn probed_return(&mut self, sp: u64) -> Option<u64> {
        task::probed_return(sp)
    }
}

/// Walks the current task's stack. The caller has made sure that `regs` belong to its memory.
#[inline(never)]
pub(crate) fn walk(
    cache: &Cache,
    sources: Sources,
    regs: &UserRegs,
    out: &mut Frames<'_>,
) -> Walked {
    let rcu = rcu::read_lock();
    let mut stack = Stack {
        reader: NoFault::new(),
        rcu: &rcu,
        missed: None,
    };
    let mut map = Map {
        cache,
        sources,
        rcu: &rcu,
        seen: [None; 3],
        next: 0,
        last: 0,
    };
    let walked = run(regs, sources, &mut stack, &mut map, out);
    Walked {
        missed: stack.missed.unwrap_or(map.last),
        ..walked
    }
}
