// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Times builds, lookups beside libsframe and walks beside framehop, on two x86-64 libraries of
//! the toolchain root. Addresses are drawn at random from their rows.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/library/support/sframe.rs"]
mod encoder;
mod libsframe;

use fastrand::Rng;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, Module, Unwinder};
use object::{Object, ObjectSection};
use sframe_unwind::arch::Arch::X86_64;
use sframe_unwind::eh_frame;
use sframe_unwind::elf::Layout;
use sframe_unwind::rule::{Cfa, Value};
use sframe_unwind::stack::{End, Sources};
use sframe_unwind::storage::Heap;
use sframe_unwind::table::{Action, Pieces, Table};
use sframe_unwind::walk::{walk, Code, CodeMap, Memory, Registers, RuleCache, Text};
use std::hint::black_box;
use std::ops::Range;
use std::time::Instant;
use zerocopy::FromZeros;

const DEPTH: usize = 96;
const ROUNDS: usize = 25;

/// The least nanoseconds for each of `count` operations. Other work only ever adds time.
fn time(rounds: usize, count: usize, mut run: impl FnMut()) -> f64 {
    let once = |_| {
        let start = Instant::now();
        run();
        start.elapsed()
    };
    (0..rounds).map(once).min().unwrap().as_nanos() as f64 / count as f64
}

fn section<'a>(file: &'a [u8], name: &str) -> (Range<u64>, &'a [u8]) {
    let file = object::File::parse(file).unwrap();
    let section = file.section_by_name(name).unwrap();
    (
        section.address()..section.address() + section.size(),
        section.data().unwrap(),
    )
}

/// The functions that SFrame can describe, and for each row based on SP an address and the size
/// of the frame there.
fn survey(file: &[u8]) -> (Vec<encoder::Function>, Vec<(u64, usize)>) {
    let (range, bytes) = section(file, ".eh_frame");
    let (mut functions, mut places) = (Vec::new(), Vec::new());
    for function in eh_frame::Section::new(X86_64, bytes, range.start)
        .functions()
        .flatten()
    {
        let convert = |row: eh_frame::Row| {
            let start = (row.start - function.start) as u32;
            let (
                Cfa::Register {
                    register: register @ (6 | 7),
                    offset,
                },
                Value::AtCfa(-8),
                Value::Same,
            ) = (row.rule.cfa, row.rule.ra, row.rule.sp)
            else {
                return None;
            };
            let words = match row.rule.fp {
                Value::Same => vec![offset],
                Value::AtCfa(fp) => vec![offset, fp],
                _ => return None,
            };
            // A row with room for a call is likely to have one.
            if register == 7 && row.end - row.start > 8 && (16..1024).contains(&offset) {
                places.push(((row.start + row.end) / 2, offset as usize));
            }
            Some(encoder::Row {
                start,
                from_sp: register == 7,
                signed: false,
                words,
            })
        };
        if let Some(rows) = function
            .rows()
            .flatten()
            .map(convert)
            .collect::<Option<Vec<_>>>()
        {
            functions.push(encoder::Function::new(
                function.start,
                function.size as u32,
                rows,
            ));
        }
    }
    functions.retain(|function| function.size != 0);
    functions.sort_by_key(|function| function.start);
    (functions, places)
}

fn builds(mut file: &[u8]) -> Table<Heap> {
    let layout = Layout::read(&mut file).unwrap();
    let whole = time(5, 1000, || {
        drop(black_box(Table::<Heap>::build(
            &mut file,
            &layout,
            Sources::ALL,
        )))
    });
    let piece = |piece| {
        time(5, 1000, || {
            drop(black_box(Table::<Heap>::build_piece(
                &mut file,
                &layout,
                Sources::ALL,
                piece,
            )))
        })
    };
    let slowest = (0..Pieces::new(&layout, Sources::ALL).count())
        .map(piece)
        .fold(0.0, f64::max);
    let table = Table::<Heap>::build(&mut file, &layout, Sources::ALL).unwrap();
    let (rows, bytes) = (f64::from(table.stats().rows), table.stats().bytes as f64);
    let peer = (section(file, ".eh_frame").1.len() + section(file, ".eh_frame_hdr").1.len()) as f64;
    println!(
        "  table: {rows} rows, {:.2} bytes a row, {:.2} of .eh_frame and its index",
        bytes / rows,
        bytes / peer
    );
    println!("  build: {whole:.0} us whole, {slowest:.0} us for the slowest piece");
    table
}

fn lookups(
    libraries: &str,
    table: &Table<Heap>,
    functions: &[encoder::Function],
    addresses: &[u64],
) {
    let section = encoder::encode(encoder::Version::V2, X86_64, 0, functions);
    let peer = libsframe::Decoder::new(&format!("{libraries}/libsframe.so.1"), &section)
        .expect("libsframe.so.1 loads");
    let addresses: Vec<u64> = addresses
        .iter()
        .copied()
        .filter(|&address| peer.finds(address as i32))
        .collect();
    let view = table.view();
    let ours = time(ROUNDS, addresses.len(), || {
        addresses
            .iter()
            .for_each(|&address| _ = black_box(view.lookup(address).unwrap()))
    });
    let theirs = time(ROUNDS, addresses.len(), || {
        addresses
            .iter()
            .for_each(|&address| _ = black_box(peer.finds(address as i32)))
    });
    println!(
        "  lookup of {} addresses: {ours:.1} ns, libsframe {theirs:.1} ns, {:.1} times faster",
        addresses.len(),
        theirs / ours
    );
}

/// A stack at address 0, and its PC.
struct Stack(Vec<u64>, u64);

impl Stack {
    fn random(rng: &mut Rng, places: &[(u64, usize)]) -> Self {
        let mut words = vec![0];
        for _ in 0..DEPTH {
            let &(address, size) = rng.choice(places).unwrap();
            words.pop();
            words.push(address);
            words.resize(words.len() + size / 8, 0);
        }
        let pc = words[0];
        Self(words, pc)
    }
}

impl Memory for &Stack {
    #[inline(always)]
    fn read(&mut self, address: u64) -> Result<u64, End> {
        self.0
            .get(address as usize / 8)
            .copied()
            .ok_or(End::BadStack)
    }
}

struct OneText<'a>(Text<'a>);

impl CodeMap for OneText<'_> {
    fn find(&mut self, address: u64) -> Result<Code<'_>, End> {
        Ok(if (self.0.start..self.0.end).contains(&address) {
            Code::Text(self.0)
        } else {
            Code::NotExecutable
        })
    }
}

fn walks(label: &str, file: &[u8], table: &Table<Heap>, stacks: &[&Stack]) {
    let [(eh_frame_range, eh_frame), (index_range, index)] =
        [".eh_frame", ".eh_frame_hdr"].map(|name| section(file, name));
    let text = 1..file.len() as u64;
    let sections = ExplicitModuleSectionInfo {
        eh_frame_svma: Some(eh_frame_range),
        eh_frame: Some(eh_frame),
        eh_frame_hdr_svma: Some(index_range),
        eh_frame_hdr: Some(index),
        ..Default::default()
    };
    let (mut peer, mut peer_cache) = (UnwinderX86_64::<&[u8]>::new(), CacheX86_64::new());
    peer.add_module(Module::new(String::new(), text.clone(), 0, sections));
    let mut code = OneText(Text {
        start: text.start,
        end: text.end,
        bias: 0,
        table: table.view(),
        vdso: false,
    });
    let (mut addresses, mut sources, mut cache) =
        ([0; DEPTH + 1], [0; DEPTH + 1], RuleCache::new_zeroed());
    let measure = |walk: &mut dyn FnMut(&Stack) -> usize| {
        time(ROUNDS, stacks.len() * DEPTH, || {
            stacks
                .iter()
                .for_each(|stack| assert_eq!(walk(stack), DEPTH))
        })
    };
    let registers = |stack: &Stack| Registers::new(X86_64, stack.1, [8; 32]);
    let cached = measure(&mut |mut stack| {
        cache
            .walk(
                &registers(stack),
                Sources::ALL,
                &mut stack,
                &mut code,
                &mut addresses,
                &mut sources,
            )
            .0
    });
    let plain = measure(&mut |mut stack| {
        walk(
            &registers(stack),
            Sources::ALL,
            &mut stack,
            &mut code,
            &mut addresses,
            &mut sources,
        )
        .0
    });
    let theirs = measure(&mut |mut stack| {
        let (pc, mut read) = (stack.1, |address| stack.read(address).map_err(drop));
        let mut frames = peer.iter_frames(
            pc,
            UnwindRegsX86_64::new(pc, 8, 8),
            &mut peer_cache,
            &mut read,
        );
        let frames = std::iter::from_fn(|| frames.next().ok().flatten());
        frames
            .zip(&mut addresses)
            .map(|(frame, place)| *place = frame.address())
            .count()
    });
    println!("  frame, {label}: {cached:.1} ns with the cache, {plain:.1} ns without, framehop {theirs:.1} ns");
}

fn main() {
    let Ok(root) = std::env::var("SFRAME_ROOT") else {
        return eprintln!("skipped: set SFRAME_ROOT to the folder of the toolchain root");
    };
    let libraries = format!("{root}/usr/lib/x86_64-linux-gnu");
    for name in ["libc.so.6", "libLLVM-19.so"] {
        println!("{name}");
        let file = std::fs::read(format!("{libraries}/{name}")).unwrap();
        let (table, (functions, mut places)) = (builds(&file), survey(&file));
        // Entry code would end a stack early.
        places.retain(|place| table.view().lookup(place.0).unwrap().action != Action::Outermost);
        let mut rng = Rng::with_seed(1);
        let addresses: Vec<u64> = (0..10_000)
            .map(|_| rng.choice(&places).unwrap().0)
            .collect();
        lookups(&libraries, &table, &functions, &addresses);
        let stacks: Vec<Stack> = (0..100).map(|_| Stack::random(&mut rng, &places)).collect();
        walks(
            "one stack again and again",
            &file,
            &table,
            &[&stacks[0]; 100],
        );
        walks(
            "100 unrelated stacks",
            &file,
            &table,
            &stacks.iter().collect::<Vec<_>>(),
        );
    }
}
