// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The size of a file's table, the time to build it, and lookups beside libsframe.

use crate::process::{section, Object};
use crate::{encoder, libsframe, LIBRARIES};
use sframe_unwind::arch::Arch::X86_64;
use sframe_unwind::eh_frame;
use sframe_unwind::elf::Layout;
use sframe_unwind::rule::{Cfa, Value};
use sframe_unwind::stack::Sources;
use sframe_unwind::storage::Heap;
use sframe_unwind::table::{Pieces, Table};
use std::collections::BTreeSet;
use std::hint::black_box;
use std::time::Instant;

/// The least nanoseconds of some runs. Other work only ever adds time.
fn time<T>(rounds: usize, mut run: impl FnMut() -> T) -> f64 {
    let once = |_| {
        let start = Instant::now();
        black_box(run());
        start.elapsed()
    };
    (0..rounds).map(once).min().unwrap().as_nanos() as f64
}

pub fn size(object: &Object) {
    let stats = object.table.stats();
    // The module also keeps the table's own fields, and the file's layout.
    let bytes = (stats.bytes + size_of::<Table<Heap>>() + size_of::<Layout>()) as f64;
    let peer = [".eh_frame", ".eh_frame_hdr"].map(|name| section(object.file, name).1.len());
    println!(
        "  table: {} rows, {:.2} bytes a row, {:.2} of .eh_frame and its index",
        stats.rows,
        bytes / f64::from(stats.rows),
        bytes / (peer[0] + peer[1]) as f64
    );
}

/// Takes each stack as the first one, with its link-time addresses in this file.
pub fn first_stacks(object: &Object, stacks: &[Vec<u64>]) {
    let mut file = object.file;
    let layout = Layout::read(&mut file).unwrap();
    let whole = time(5, || Table::<Heap>::build(&mut file, &layout, Sources::ALL)) / 1e6;
    let pieces = Pieces::new(&layout, Sources::ALL);
    if pieces.count() == 1 {
        return println!("  build: {whole:.1} ms");
    }
    let piece = |piece| {
        time(3, || {
            Table::<Heap>::build_piece(&mut file, &layout, Sources::ALL, piece)
        }) / 1e6
    };
    let times: Vec<f64> = (0..pieces.count()).map(piece).collect();
    let first = |stack: &Vec<u64>| {
        let needed: BTreeSet<_> = stack.iter().map(|&address| pieces.find(address)).collect();
        needed.into_iter().map(|piece| times[piece]).sum()
    };
    let mut firsts: Vec<f64> = stacks.iter().map(first).collect();
    firsts.sort_by(f64::total_cmp);
    let (median, worst) = (firsts[firsts.len() / 2], firsts[firsts.len() - 1]);
    println!(
        "  build: {whole:.1} ms whole, {:.1} ms for the slowest of {} pieces\n  \
         first stack: {median:.1} ms at the median and {worst:.1} ms at worst, \
         {:.3} and {:.3} of the whole",
        times.iter().copied().fold(0.0, f64::max),
        times.len(),
        median / whole,
        worst / whole
    );
}

/// The functions that SFrame can describe.
fn survey(file: &[u8]) -> Vec<encoder::Function> {
    let (range, bytes) = section(file, ".eh_frame");
    let mut functions = Vec::new();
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
    functions
}

/// libsframe gets an SFrame section with the rows of the file's `.eh_frame`.
pub fn lookups(object: &Object, mut addresses: Vec<u64>) {
    let section = encoder::encode(encoder::Version::V2, X86_64, 0, &survey(object.file));
    let peer = libsframe::Decoder::new(&format!("{LIBRARIES}/libsframe.so.1"), &section);
    addresses.retain(|&address| peer.finds(address as i32));
    let view = object.table.view();
    let each = |look_up: &dyn Fn(u64) -> bool| {
        let all = || assert!(addresses.iter().all(|&address| look_up(address)));
        time(15, all) / addresses.len() as f64
    };
    let ours = each(&|address| black_box(view.lookup(address)).is_some());
    let theirs = each(&|address| peer.finds(address as i32));
    println!(
        "  lookup, {} addresses of which {} differ: {ours:.1} ns, libsframe {theirs:.1} ns, \
         {:.1} times faster",
        addresses.len(),
        BTreeSet::from_iter(&addresses).len(),
        theirs / ours
    );
}
