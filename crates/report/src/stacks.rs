//! Sums up the samples that have the same stack.

use std::hash::BuildHasher;

use anyhow::Result;
use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use super::labels::{Detail, Labels};
use super::samples::Samples;

/// What a format with one number for each stack counts in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Samples,
    /// The sum of the samples' periods.
    Events,
    Bytes,
    /// The time of waits or of calls.
    Microseconds,
}

#[derive(Clone, Copy, Default)]
pub struct Total {
    pub samples: u64,
    pub weight: u64,
}

impl Total {
    pub(super) fn count(self, unit: Unit) -> u64 {
        match unit {
            Unit::Samples => self.samples,
            Unit::Events | Unit::Bytes => self.weight,
            Unit::Microseconds => self.weight.saturating_add(500) / 1000,
        }
    }

    pub(super) fn add(&mut self, weight: u64) {
        *self = self.plus(Total { samples: 1, weight });
    }

    pub(super) fn plus(self, other: Total) -> Total {
        Total {
            samples: self.samples + other.samples,
            weight: self.weight.saturating_add(other.weight),
        }
    }
}

/// Totals by a sequence of numbers, such as the labels of a stack.
///
/// There may be millions. So they lie end to end in one vector, in which a small number takes one half-word.
#[derive(Default)]
pub(super) struct Stacks {
    packed: Vec<u16>,
    /// Where each ends in that, and its total.
    entries: Vec<(usize, Total)>,
    /// The index of each, with the part of its hash that the table goes by.
    table: HashTable<(u32, u32)>,
}

/// It stands before the two halves of a number that is no less.
const ESCAPE: u16 = u16::MAX;

fn spread(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Stacks {
    /// Sums up all samples by their labels.
    pub fn collect<'a>(samples: &mut Samples<'a>, detail: Detail) -> Result<(Stacks, Labels<'a>)> {
        let mut stacks = Stacks::default();
        let mut labels = Labels::new(samples.options, detail);
        let (mut path, inverts) = (Vec::new(), samples.options.invert);
        samples.for_each(|sample, stack, frames| {
            labels.path(sample, stack, frames, &mut path);
            if inverts {
                path.reverse();
            }
            stacks.add(&path, sample.weight);
            Ok(())
        })?;
        Ok((stacks, labels))
    }

    pub fn add(&mut self, path: &[u32], weight: u64) {
        let start = self.packed.len();
        if path.iter().fold(0, |most, &number| number.max(most)) < u32::from(ESCAPE) {
            self.packed.extend(path.iter().map(|&number| number as u16));
        } else {
            for &number in path {
                match u16::try_from(number) {
                    Ok(small) if small != ESCAPE => self.packed.push(small),
                    _ => self
                        .packed
                        .extend([ESCAPE, (number >> 16) as u16, number as u16]),
                }
            }
        }
        let new = &self.packed[start..];
        let hash = FxBuildHasher.hash_one(new) as u32;
        let is_same =
            |&(index, other): &(u32, u32)| other == hash && self.words(index as usize) == new;
        match self.table.find(spread(hash), is_same) {
            Some(&(index, _)) => {
                self.entries[index as usize].1.add(weight);
                self.packed.truncate(start);
            }
            None => {
                let entry = (self.entries.len() as u32, hash);
                self.table
                    .insert_unique(spread(hash), entry, |it| spread(it.1));
                self.entries
                    .push((self.packed.len(), Total { samples: 1, weight }));
            }
        }
    }

    fn words(&self, index: usize) -> &[u16] {
        let start = index
            .checked_sub(1)
            .map_or(0, |before| self.entries[before].0);
        &self.packed[start..self.entries[index].0]
    }

    /// Frees what only [`Stacks::add`] needs, and returns their number.
    pub fn close(&mut self) -> usize {
        self.table = HashTable::new();
        self.entries.len()
    }

    pub fn path(&self, index: usize) -> impl Iterator<Item = u32> + '_ {
        let mut words = self.words(index).iter().map(|&word| u32::from(word));
        std::iter::from_fn(move || match words.next()? {
            small if small != u32::from(ESCAPE) => Some(small),
            _ => Some(words.next()? << 16 | words.next()?),
        })
    }

    pub fn total(&self, index: usize) -> Total {
        self.entries[index].1
    }

    pub fn into_vec(mut self) -> Vec<(Box<[u32]>, Total)> {
        let stack = |index, stacks: &Stacks| {
            let mut path = Vec::with_capacity(stacks.words(index).len());
            path.extend(stacks.path(index));
            (path.into(), stacks.total(index))
        };
        (0..self.close()).map(|index| stack(index, &self)).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_of_any_size_come_back() {
        let paths = [
            &[0xffff, 0, 1][..],
            &[1],
            &[],
            &[0xfffe, 0x1_0000, u32::MAX],
            &[1],
        ];
        let mut stacks = super::Stacks::default();
        paths.iter().for_each(|path| stacks.add(path, 2));
        let found = stacks.into_vec();
        assert!(found.iter().map(|it| &*it.0).eq(paths[..4].iter().copied()));
        assert!(found.iter().map(|it| it.1.weight).eq([2, 4, 2, 2]));
    }
}
