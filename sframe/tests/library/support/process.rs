// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! A process made of arrays.

use super::elf::{Elf, TEXT, TEXT_SIZE};
use object::{Object, ObjectSegment, SegmentFlags};
use sframe_unwind::arch::Arch;
use sframe_unwind::stack::{End, Source, Sources};
use sframe_unwind::storage::Heap;
use sframe_unwind::table::Table;
use sframe_unwind::walk::{
    walk, walk_into, Code, CodeMap, Frames, Memory, Registers, Text, Version, WalkCache,
};
use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use zerocopy::FromZeros;

/// The SP of the innermost frame, unless a test sets another.
pub const STACK: u64 = 0x7000_0000;
const STACK_SIZE: usize = 0x12_0000;
/// The page of the uretprobe trampoline, right after the text of [`Elf::new`].
pub const PROBE_AREA: u64 = TEXT + TEXT_SIZE;

static SERIALS: AtomicU64 = AtomicU64::new(0);

/// Ranges of bytes, each with its address. Reading at `absent` needs a page fault.
#[derive(Default)]
pub struct Regions {
    regions: Vec<(u64, Vec<u8>)>,
    pub absent: Option<u64>,
    pub reads: usize,
    many: usize,
}

impl Memory for Regions {
    fn read(&mut self, address: u64) -> Result<u64, End> {
        self.reads += 1;
        if self.absent == Some(address) {
            return Err(End::NotResident);
        }
        let word = self.regions.iter().find_map(|(start, bytes)| {
            bytes
                .get(address.checked_sub(*start)? as usize..)?
                .first_chunk()
        });
        word.map(|word| u64::from_le_bytes(*word))
            .ok_or(End::BadStack)
    }

    fn read_many(&mut self, addresses: &[u64], words: &mut [u64]) -> Option<()> {
        let reads = self.reads;
        let found: Result<Vec<_>, _> = addresses.iter().map(|&at| self.read(at)).collect();
        (self.reads, self.many) = (reads, self.many + addresses.len());
        words.copy_from_slice(&found.ok()?);
        Some(())
    }
}

/// The text of one file, loaded where it was linked.
pub struct Mappings {
    texts: Vec<(u64, u64)>,
    table: Table<Heap>,
    serial: u64,
    /// Without one, a cache takes its shortest loop.
    has_version: bool,
    pub vdso: bool,
    /// An address whose mapping cannot be told, and why.
    pub failure: Option<(u64, End)>,
    /// The SP and the true return address of each uretprobe.
    pub probes: Vec<(u64, u64)>,
    pub finds: usize,
}

impl CodeMap for Mappings {
    fn find(&mut self, address: u64) -> Result<Code<'_>, End> {
        self.finds += 1;
        if let Some((_, end)) = self.failure.filter(|failure| failure.0 == address) {
            return Err(end);
        }
        Ok(
            match self
                .texts
                .iter()
                .find(|(start, end)| (start..end).contains(&&address))
            {
                Some(&(start, end)) => Code::Text(Text {
                    start,
                    end,
                    mapping: (start, end),
                    bias: 0,
                    table: self.table.view(),
                    vdso: self.vdso,
                }),
                None if address & !0xfff == PROBE_AREA && !self.probes.is_empty() => {
                    Code::ProbeArea
                }
                None => Code::NotExecutable,
            },
        )
    }

    /// A test may change the failure at any time.
    fn version(&mut self) -> Option<Version> {
        (self.failure.is_none() && self.has_version).then_some([self.serial, 0])
    }

    fn probed_return(&mut self, sp: u64) -> Option<u64> {
        self.probes
            .iter()
            .find(|probe| probe.0 == sp)
            .map(|probe| probe.1)
    }
}

pub struct Process {
    pub arch: Arch,
    pub sources: Sources,
    pub registers: [u64; 32],
    pub memory: Regions,
    pub code: Mappings,
    pub depth: usize,
    /// The words read in bulk and singly by the first cached walk of the last [`Self::walk`].
    pub cached_cost: (usize, usize),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Stack {
    pub addresses: Vec<u64>,
    pub sources: Vec<Source>,
    pub end: End,
}

impl Stack {
    #[track_caller]
    pub fn assert(&self, addresses: &[u64], end: End) -> &Self {
        assert!(
            self.addresses == addresses && self.end == end,
            "{self:x?} is not {addresses:x?}, {end:?}"
        );
        self
    }
}

impl Process {
    pub fn new(elf: &Elf, sources: Sources) -> Self {
        Self::load(elf.arch, &elf.bytes(), sources)
    }

    pub fn load(arch: Arch, file: &[u8], sources: Sources) -> Self {
        let mut memory = Regions::default();
        memory.regions.push((STACK, vec![0; STACK_SIZE]));
        let mut texts = Vec::new();
        for segment in object::File::parse(file).unwrap().segments() {
            if matches!(segment.flags(), SegmentFlags::Elf { p_flags } if p_flags & 1 != 0) {
                texts.push((segment.address(), segment.address() + segment.size()));
                memory
                    .regions
                    .push((segment.address(), segment.data().unwrap().to_vec()));
            }
        }
        let table = super::table(file, sources);
        let code = Mappings {
            texts,
            table,
            serial: SERIALS.fetch_add(1, Ordering::Relaxed),
            has_version: true,
            vdso: false,
            failure: None,
            probes: Vec::new(),
            finds: 0,
        };
        let mut process = Self {
            arch,
            sources,
            registers: [0; 32],
            memory,
            code,
            depth: 64,
            cached_cost: (0, 0),
        };
        process.set(arch.sp(), STACK);
        process
    }

    pub fn set(&mut self, register: u8, value: u64) -> &mut Self {
        self.registers[usize::from(register)] = value;
        self
    }

    /// Writes words to the stack, starting `offset` bytes above [`STACK`].
    pub fn put(&mut self, offset: u64, words: &[u64]) -> &mut Self {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.memory.regions[0].1[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
        self
    }

    pub fn walk(&mut self, pc: u64) -> Stack {
        let general = self.registers;
        let registers = Registers::new(self.arch, pc, &general);
        let (mut addresses, mut sources) = (vec![0; self.depth], vec![0; self.depth]);
        let (len, end) = walk(
            &registers,
            self.sources,
            &mut self.memory,
            &mut self.code,
            &mut addresses,
            &mut sources,
        );
        self.check_cached_walks(&registers, &addresses[..len], &sources[..len], end);
        addresses.truncate(len);
        let sources = sources[..len]
            .iter()
            .map(|&source| Source::from_u8(source).unwrap());
        Stack {
            addresses,
            sources: sources.collect(),
            end,
        }
    }

    /// Every walk of every test is repeated with a cache that other tables have filled too.
    fn check_cached_walks(
        &mut self,
        registers: &Registers,
        addresses: &[u64],
        sources: &[u8],
        end: End,
    ) {
        let counts = (self.memory.reads, self.code.finds);
        self.memory.many = 0;
        for round in 0..3 {
            self.code.has_version = round < 2;
            let (mut found, mut found_sources) = (vec![0; self.depth], vec![0; self.depth]);
            let cache = if round < 2 { &CACHE } else { &RULES };
            let (len, found_end) = cache.with_borrow_mut(|cache| {
                cache.walk(
                    registers,
                    self.sources,
                    &mut self.memory,
                    &mut self.code,
                    &mut found,
                    &mut found_sources,
                )
            });
            assert_eq!(
                (&found[..len], &found_sources[..len], found_end),
                (addresses, sources, end)
            );
            if round == 0 {
                self.cached_cost = (self.memory.many, self.memory.reads - counts.0);
            }
        }
        (self.memory.reads, self.code.finds) = counts;
        self.code.has_version = true;
    }

    /// Returns the stack pointer of each frame. A cache must give the same, whatever it takes over.
    pub fn stack_pointers(&mut self, pc: u64) -> Vec<u64> {
        let general = self.registers;
        let registers = Registers::new(self.arch, pc, &general);
        let [plain, cached @ ..] = [false, true, true, true].map(|is_cached| {
            let mut found = vec![0; self.depth];
            let frames = Frames {
                addresses: &mut vec![0; self.depth],
                sources: &mut vec![0; self.depth],
                stack_pointers: &mut found,
            };
            let (memory, code) = (&mut self.memory, &mut self.code);
            let (len, _) = match is_cached {
                true => CACHE.with_borrow_mut(|it| {
                    it.walk_into(&registers, self.sources, memory, code, frames)
                }),
                false => walk_into(&registers, self.sources, memory, code, frames),
            };
            found[..len].to_vec()
        });
        cached.iter().for_each(|it| assert_eq!(*it, plain));
        plain
    }
}

thread_local! {
    pub static CACHE: RefCell<Box<WalkCache>> = RefCell::new(Box::new(WalkCache::new_zeroed()));
    /// It never has a last stack.
    static RULES: RefCell<Box<WalkCache>> = RefCell::new(Box::new(WalkCache::new_zeroed()));
}

/// The bytes of aarch64 instructions.
pub fn words(instructions: &[u32]) -> Vec<u8> {
    instructions
        .iter()
        .flat_map(|instruction| instruction.to_le_bytes())
        .collect()
}
