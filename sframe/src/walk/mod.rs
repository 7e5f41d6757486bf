// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Walks a user stack, given its registers, its memory and the tables of its code.
//!
//! A wrong frame is worse than a short stack: whatever is not known ends the walk with a reason.

mod cache;
mod descent;
mod frame;
mod go;
mod last_stack;
mod narrow;
mod ordinary;
mod reading;
mod sprint;
mod step;
mod switch;

pub use self::cache::WalkCache;
pub use self::sprint::Reach;

use self::cache::{Line, Lookup};
use self::frame::{Position, Stop, Walker};
use self::last_stack::Recall;
use super::arch::Arch;
use super::stack::{End, Source, Sources};
use super::table::{Saves, View};

/// The registers of the innermost frame.
#[derive(Clone, Debug)]
pub struct Registers<'a> {
    arch: Arch,
    pc: u64,
    general: &'a [u64],
    pac_mask: u64,
    is_32_bits: bool,
}

impl<'a> Registers<'a> {
    /// Takes the general registers by DWARF number, SP included.
    #[inline]
    pub const fn new(arch: Arch, pc: u64, general: &'a [u64]) -> Self {
        let pac_mask = match arch {
            Arch::X86_64 => 0,
            Arch::Aarch64 => 0xffff << 48,
        };
        Self {
            arch,
            pc,
            general,
            pac_mask,
            is_32_bits: false,
        }
    }

    /// Sets the bits of an aarch64 return address that may hold a pointer-authentication code.
    /// By default those are the top 16.
    #[inline]
    pub const fn with_pac_mask(mut self, mask: u64) -> Self {
        self.pac_mask = mask;
        self
    }

    /// Says whether the code is that of i386 or of 32-bit Arm, which is walked by frame pointers
    /// alone. Arm's registers have their own numbers then.
    #[inline]
    pub const fn with_32_bits(mut self, is_32_bits: bool) -> Self {
        self.is_32_bits = is_32_bits;
        self
    }

    /// x30, unless the task may be a new thread that still has its parent's.
    #[inline]
    fn live_link_register(&self) -> Option<u64> {
        (!is_aarch64_clone(*self.general.get(8)?)).then_some(*self.general.get(30)?)
    }
}

/// Whether x8 holds the number of `clone` or `clone3`.
const fn is_aarch64_clone(x8: u64) -> bool {
    matches!(x8, 220 | 435)
}

/// The memory of the process: its stacks, and for code without rows its instructions.
pub trait Memory {
    /// Reads the word at `address`, which may have any alignment.
    ///
    /// The error is [`End::BadStack`] if the memory cannot be read at all.
    fn read(&mut self, address: u64) -> Result<u64, End>;

    /// Tells whether `address` is in executable memory, if that is known. The walker asks before it
    /// reads code at a word of the stack that may be anything, so that no data is paged in for it.
    fn is_code(&mut self, _address: u64) -> Result<bool, End> {
        Ok(true)
    }

    /// Returns the quickest way to read a word, if there is one now. That gives 0 where it fails.
    ///
    /// The first word will be near the stack pointer. A failure only costs time.
    #[inline]
    fn peeker(&mut self, _sp: u64) -> Option<impl FnMut(u64) -> u64> {
        Some(|address| self.read(address).unwrap_or(0))
    }

    /// Reads the word at each of `addresses` into `words`, which has the same length.
    ///
    /// A failure only costs time: the walk goes on by [`Memory::read`].
    #[inline]
    fn read_many(&mut self, addresses: &[u64], words: &mut [u64]) -> Option<()> {
        for (word, &address) in words.iter_mut().zip(addresses) {
            *word = self.read(address).ok()?;
        }
        Some(())
    }
}

/// An executable mapping, or the part of one that a table is for.
#[derive(Clone, Copy, Debug)]
pub struct Text<'a> {
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
    /// The same two for the whole mapping, in which instructions may be read.
    pub mapping: (u64, u64),
    /// What was added to the link-time addresses of the table.
    pub bias: u64,
    /// The rows of the mapped file, if there is one.
    pub table: View<'a>,
    /// The mapping is the vDSO.
    pub vdso: bool,
}

/// What is mapped at an address.
#[derive(Clone, Copy, Debug)]
pub enum Code<'a> {
    /// Ordinary code.
    Text(Text<'a>),
    /// Data, or nothing.
    NotExecutable,
    /// The kernel's page for uprobes: displaced instructions and the uretprobe trampoline.
    ProbeArea,
}

impl Code<'_> {
    /// Returns the answer of [`CodeMap::reach`] for it.
    #[inline(always)]
    pub fn reach(&self, sources: Sources) -> Option<Reach> {
        match self {
            Self::Text(text) => Some(Reach::of(text, sources)),
            _ => None,
        }
    }
}

/// Tells apart processes, and the states of one process's mappings and tables.
pub type Version = [u64; 2];

/// The executable mappings of the process.
pub trait CodeMap {
    /// Tells what is mapped at `address`. An error ends the walk.
    fn find(&mut self, address: u64) -> Result<Code<'_>, End>;

    /// Tells as much of the code at `address` as a [`WalkCache`] needs for the rules that it has.
    ///
    /// A map may have a quicker way to this than to all of a [`Text`]. `None` only costs time.
    #[inline]
    fn reach(&mut self, address: u64, sources: Sources) -> Option<Reach> {
        self.find(address).ok()?.reach(sources)
    }

    /// A value that no other process has, and that changes if [`CodeMap::find`] comes to give
    /// another rule for an address that had one. With it, a [`WalkCache`] reuses outer frames.
    fn version(&mut self) -> Option<Version> {
        None
    }

    /// The return address that a uretprobe replaced, in the frame whose caller has this SP.
    fn probed_return(&mut self, _sp: u64) -> Option<u64> {
        None
    }
}

/// Where a walk puts its frames. The shorter of the first two is the limit on depth.
pub struct Frames<'a> {
    /// Gets the PC, and then the return addresses.
    pub addresses: &'a mut [u64],
    /// Gets the [`Source`] of the rule that was applied at each.
    pub sources: &'a mut [u8],
    /// Gets the stack pointer of each 64-bit frame, as far as it is long. A walk is faster without.
    pub stack_pointers: &'a mut [u64],
}

/// The frames found so far.
struct Trace<'a> {
    addresses: &'a mut [u64],
    sources: &'a mut [u8],
    stack_pointers: &'a mut [u64],
    len: usize,
}

impl Trace<'_> {
    /// Adds a frame without a source, and returns the place for that.
    fn push(&mut self, address: u64) -> Result<&mut u8, End> {
        let (place, source) = self
            .addresses
            .get_mut(self.len)
            .zip(self.sources.get_mut(self.len))
            .ok_or(End::Depth)?;
        (*place, *source) = (address, Source::None as u8);
        self.len = self.len.wrapping_add(1);
        Ok(source)
    }

    /// Does the same for a frame whose stack pointer is known.
    #[inline]
    fn push_at(&mut self, address: u64, sp: u64) -> Result<&mut u8, End> {
        if let Some(place) = self.stack_pointers.get_mut(self.len) {
            *place = sp;
        }
        self.push(address)
    }
}

/// Walks the stack, and returns the number of frames and why there are no more.
///
/// `addresses` gets the PC and then the return addresses, and `frame_sources` the [`Source`] of
/// the rule that was applied at each. The shorter of the two is the limit on depth. The tables in
/// `code` are used as they are, so they should have been built for the same `sources`.
#[inline]
pub fn walk(
    registers: &Registers<'_>,
    sources: Sources,
    memory: &mut impl Memory,
    code: &mut impl CodeMap,
    addresses: &mut [u64],
    frame_sources: &mut [u8],
) -> (usize, End) {
    let frames = Frames {
        addresses,
        sources: frame_sources,
        stack_pointers: &mut [],
    };
    walk_into(registers, sources, memory, code, frames)
}

/// Does what [`walk`] does, and can give stack pointers too.
#[inline]
pub fn walk_into(
    registers: &Registers<'_>,
    sources: Sources,
    memory: &mut impl Memory,
    code: &mut impl CodeMap,
    frames: Frames<'_>,
) -> (usize, End) {
    let caches = (&mut Line::default(), &mut ());
    walk_with(caches, registers, sources, memory, code, frames)
}

impl WalkCache {
    /// Does what [`walk`] does, and faster where this cache has seen the addresses or the stack before.
    #[inline]
    pub fn walk(
        &mut self,
        registers: &Registers<'_>,
        sources: Sources,
        memory: &mut impl Memory,
        code: &mut impl CodeMap,
        addresses: &mut [u64],
        frame_sources: &mut [u8],
    ) -> (usize, End) {
        let frames = Frames {
            addresses,
            sources: frame_sources,
            stack_pointers: &mut [],
        };
        self.walk_into(registers, sources, memory, code, frames)
    }

    /// The same for [`walk_into`].
    #[inline]
    pub fn walk_into(
        &mut self,
        registers: &Registers<'_>,
        sources: Sources,
        memory: &mut impl Memory,
        code: &mut impl CodeMap,
        frames: Frames<'_>,
    ) -> (usize, End) {
        let caches = (&mut self.rules, &mut self.last_stack);
        walk_with(caches, registers, sources, memory, code, frames)
    }
}

#[inline]
fn walk_with<L: Lookup>(
    (rules, last_stack): (&mut L, &mut impl Recall),
    registers: &Registers<'_>,
    sources: Sources,
    memory: &mut impl Memory,
    code: &mut impl CodeMap,
    frames: Frames<'_>,
) -> (usize, End) {
    let mut trace = Trace {
        addresses: frames.addresses,
        sources: frames.sources,
        stack_pointers: frames.stack_pointers,
        len: 0,
    };
    if registers.is_32_bits {
        let Err(end) = narrow::walk(registers, sources, memory, &mut trace);
        return (trace.len, end);
    }
    let mut walker = Walker::new(registers, sources, memory);
    last_stack.begin(|| code.version());
    loop {
        if L::REMEMBERS && walker.sprint((rules, last_stack), code, &mut trace) {
            return (trace.len, End::Complete);
        }
        match walker.through_mapping(rules, code, &mut trace) {
            Ok(()) | Err(Stop::Cached) => {}
            Err(Stop::End(End::BadStack)) => match walker.repeat_by_code(code, &mut trace) {
                Ok(()) => {}
                Err(Stop::End(end)) if end.needs_sleep() => return (trace.len, end),
                Err(_) => return (trace.len, End::BadStack),
            },
            Err(Stop::End(end)) => return (trace.len, end),
            Err(Stop::NeedsRegisters) => {
                trace.len = 0;
                walker.restart_with_registers();
            }
        }
    }
}

impl<M: Memory> Walker<'_, M> {
    /// Finds the mapping of the current frame, and walks until a frame is outside it.
    #[inline]
    fn through_mapping(
        &mut self,
        rules: &mut impl Lookup,
        code: &mut impl CodeMap,
        trace: &mut Trace<'_>,
    ) -> Result<(), Stop> {
        // The uretprobe trampoline starts its page, so the byte before it tells nothing.
        if self.position == Position::Called && self.pc & 0xfff == 0 {
            match code.find(self.pc) {
                Ok(Code::ProbeArea) => self.undo_probe(code)?,
                Err(End::Busy) => return Err(End::Busy.into()),
                _ => {}
            }
        }
        let end = match code.find(self.lookup_address()) {
            Ok(Code::Text(text)) => loop {
                let (len, inside) = (trace.len, text.start..text.end.wrapping_sub(1));
                let is_stale = self.has_all_registers()
                    && match self.arch() {
                        Arch::X86_64 => self.doubts_first_row && len == 0,
                        Arch::Aarch64 => self.row_is_stale(&text)?,
                    };
                if is_stale {
                    let sp = self.sp;
                    self.step_by_code(&text, trace.push_at(self.pc, sp)?)?;
                    self.check_direction(sp, trace)?;
                } else if self.can_take_ordinary_steps() && text.table.is_within(self.sources) {
                    self.ordinary_steps(rules, &text, trace)?;
                }
                if !is_stale && (trace.len == len || inside.contains(&self.lookup_address())) {
                    let sp = self.sp;
                    self.step(&text, trace.push_at(self.pc, sp)?)?;
                    self.check_direction(sp, trace)?;
                }
                if !inside.contains(&self.lookup_address()) {
                    return Ok(());
                }
            },
            Ok(Code::ProbeArea) if self.position == Position::Called => {
                return Ok(self.undo_probe(code)?)
            }
            Ok(Code::ProbeArea) => End::Unsupported,
            Ok(Code::NotExecutable) if self.position == Position::Innermost => End::NoRule,
            Ok(Code::NotExecutable) if self.doubt_first_row(trace) => return Ok(()),
            Ok(Code::NotExecutable) => End::BadStack,
            Err(end) => end,
        };
        // A missing table at least shows that the address is in a file's code.
        if self.position == Position::Innermost || end == End::NoTable {
            trace.push_at(self.pc, self.sp)?;
        }
        Err(end.into())
    }

    /// Starts again by reading the code, if the row of the innermost x86-64 frame has led out of code.
    /// Assembly may have an FDE that says nothing of its pushes.
    #[cold]
    fn doubt_first_row(&mut self, trace: &mut Trace<'_>) -> bool {
        let is_from_row = trace.sources.first() != Some(&(Source::FramePointer as u8));
        let doubts = self.arch() == Arch::X86_64
            && trace.len == 1
            && is_from_row
            && self.may_read_code()
            && !self.doubts_first_row;
        if doubts {
            (trace.len, self.doubts_first_row) = (0, true);
            self.start();
        }
        doubts
    }

    /// After a walk that has gone bad, takes the innermost frame anew if its row hides a frame, and
    /// fails otherwise. That happens once, as the frame's source then is no row.
    #[cold]
    #[inline(never)]
    fn repeat_by_code(
        &mut self,
        code: &mut impl CodeMap,
        trace: &mut Trace<'_>,
    ) -> Result<(), Stop> {
        let is_scanned = trace.sources.first() == Some(&(Source::FramePointer as u8));
        if trace.len == 0 || is_scanned || self.doubts_first_row {
            return Err(End::BadStack.into());
        }
        let budget = self.scan_budget;
        self.restart_with_registers();
        self.scan_budget = budget;
        let Code::Text(text) = code.find(self.pc)? else {
            return Err(End::BadStack.into());
        };
        let (rule, sp) = (self.hidden_frame(&text)?.ok_or(End::BadStack)?, self.sp);
        trace.len = 0;
        *trace.push_at(self.pc, sp)? = Source::FramePointer as u8;
        self.apply(&rule, &Saves::UNKNOWN, 0)?;
        Ok(self.check_direction(sp, trace)?)
    }

    /// Judges the step that has just been taken from a frame with this SP.
    #[inline]
    fn check_direction(&mut self, sp: u64, trace: &mut Trace<'_>) -> Result<(), End> {
        match self.sp < sp {
            true => self.descents.admit((self.pc, self.sp), trace),
            false => Ok(()),
        }
    }

    #[cold]
    fn undo_probe(&mut self, code: &mut impl CodeMap) -> Result<(), End> {
        let first_time = core::mem::replace(&mut self.last_probe_sp, self.sp) != self.sp;
        let address = (self.sp_known && first_time)
            .then(|| code.probed_return(self.sp))
            .flatten();
        let address = address.map(|address| address & !self.registers.pac_mask);
        self.pc = address
            .filter(|&address| address != self.pc)
            .ok_or(End::Unsupported)?;
        Ok(())
    }
}
