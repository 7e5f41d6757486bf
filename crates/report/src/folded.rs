//! `comm;outermost;...;innermost COUNT`, as flame graph tools read it.

use std::io::Write;
use std::iter::repeat;

use anyhow::Result;

use super::labels::Detail;
use super::samples::Samples;
use super::stacks::Stacks;

/// Sorted stacks are scattered in memory. Beginning so many at a time lets their cache misses overlap.
const BATCH: usize = 128;

pub(super) fn write(samples: &mut Samples, out: &mut impl Write) -> Result<()> {
    let (mut stacks, labels) = Stacks::collect(samples, Detail::Names)?;

    // With the labels numbered in alphabetical order, sorting compares no strings.
    let mut names: Vec<_> = labels
        .list
        .iter()
        .map(|label| field(&label.text))
        .zip(0..)
        .collect();
    names.sort_unstable();
    let mut ranks = vec![0_u32; names.len()];
    for (&(_, id), rank) in names.iter().zip(0..) {
        ranks[id as usize] = rank;
    }
    let (count, unit) = (stacks.close(), samples.unit());
    let ranked = |index: u32| stacks.path(index as usize).map(|id| ranks[id as usize]);
    // Most comparisons end within the first labels, and then need not fetch a stack from memory.
    let bits = u32::BITS - (names.len() as u32).leading_zeros().min(31);
    let start = |index| {
        let first = ranked(index).map(|rank| rank + 1).chain(repeat(0));
        (first.take((u64::BITS / bits) as usize))
            .fold(0, |key: u64, it| key << bits | u64::from(it))
    };
    let mut order = Vec::from_iter((0..count as u32).map(|index| (start(index), index)));
    order.sort_unstable_by_key(|it| it.0);
    for alike in order.chunk_by_mut(|a, b| a.0 == b.0) {
        alike.sort_unstable_by(|a, b| ranked(a.1).cmp(ranked(b.1)));
    }

    let fields = Vec::from_iter(
        ranks
            .iter()
            .map(|&rank| format!("{};", names[rank as usize].0)),
    );
    let (mut batch, mut line) = (Vec::new(), Vec::new());
    for indices in order.chunks(BATCH) {
        batch.extend(indices.iter().map(|&(_, index)| {
            let mut path = stacks.path(index as usize);
            (path.next(), path, stacks.total(index as usize).count(unit))
        }));
        for (first, path, count) in batch.drain(..).filter(|it| it.2 > 0) {
            line.clear();
            for id in first.into_iter().chain(path) {
                line.extend_from_slice(fields[id as usize].as_bytes());
            }
            line.pop();
            writeln!(line, " {count}")?;
            out.write_all(&line)?;
        }
    }
    Ok(())
}

/// Rewrites what readers of the format would take for a separator, a comment or a count.
pub(super) fn field(name: &str) -> String {
    let mut field = name.trim().replace(';', ":");
    if field.starts_with("# ") {
        field.replace_range(1..2, "_");
    }
    let is_number = |word: &str| {
        word.bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.')
    };
    if let Some(space) = field
        .rfind(' ')
        .filter(|&space| is_number(&field[space + 1..]))
    {
        field.replace_range(space..=space, "_");
    }
    field
}
