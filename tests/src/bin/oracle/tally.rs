// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Judges stacks, and counts the verdicts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::rc::Rc;

use sframe_unwind::stack::{End, Source};
use sframe_unwind_tests::device::Stack;
use sframe_unwind_tests::diag;

use crate::reference::Walk;
use crate::space::{Location, Space};

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// The stack is called complete, and is the true one.
    Complete,
    /// The stack is not called complete, and the true one begins with it.
    Incomplete,
    /// The stack is incomplete, and ends just where glibc's own table leads gimli astray.
    TableFault,
    Wrong,
}

impl Verdict {
    fn of(stack: &Stack, truth: &[u64]) -> Verdict {
        match stack.end {
            End::Complete if stack.addresses == truth => Verdict::Complete,
            End::Complete => Verdict::Wrong,
            _ if truth.starts_with(&stack.addresses) => Verdict::Incomplete,
            _ => Verdict::Wrong,
        }
    }
}

/// A jump to another stack, as by `longjmp`. Both lists are innermost first.
pub struct Transfer<'a> {
    /// The callers of the function that jumped.
    pub left: &'a [u64],
    /// The target, and its callers.
    pub entered: &'a [u64],
}

/// An instruction at which the module did not give the whole true stack.
pub struct Observation {
    pub location: Rc<Location>,
    pub places: Vec<&'static str>,
    pub truth: Vec<u64>,
    pub stack: Stack,
    pub reference: Walk,
}

impl Observation {
    /// Tells whether the tables themselves lead away from `truth` where the module left it.
    fn is_table_fault(&self, truth: &[u64]) -> bool {
        let (ours, theirs) = (&self.stack.addresses, &self.reference.addresses);
        let right = ours.iter().zip(truth).take_while(|(a, b)| a == b).count();
        let is_astray = match theirs.get(right) {
            Some(address) => truth.get(right) != Some(address),
            None => self.reference.is_unreadable && theirs.len() == right,
        };
        let is_glibc = self.location.image.name() == "libc.so.6";
        is_glibc && theirs.starts_with(&truth[..right]) && is_astray
    }

    fn show(&self, space: &mut Space) -> String {
        let mut text = String::new();
        let columns = [
            ("true", &self.truth),
            ("module", &self.stack.addresses),
            ("gimli", &self.reference.addresses),
        ];
        for (title, addresses) in columns {
            let _ = write!(text, "\n    {title}:");
            for (index, &address) in addresses.iter().enumerate().take(10) {
                let _ = write!(text, " {}", space.describe(address));
                if let ("module", Some(source)) = (title, self.stack.sources.get(index)) {
                    let _ = write!(text, " by {}", source.name().unwrap_or("no rule"));
                }
                text.push(';');
            }
        }
        text
    }
}

#[derive(Clone, Copy, Default)]
pub struct Counts([u64; 4]);

impl Counts {
    pub fn get(&self, verdict: Verdict) -> u64 {
        self.0[verdict as usize]
    }

    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    fn merge(&mut self, other: &Counts) {
        self.0.iter_mut().zip(other.0).for_each(|(a, b)| *a += b);
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [complete, incomplete, table_fault, wrong] = self.0;
        let total = self.total();
        write!(
            f,
            "{total:>12} {complete:>9} {incomplete:>10} {table_fault:>11} {wrong:>5}"
        )
    }
}

/// The instructions of one function that have the same verdict and end reason.
#[derive(Clone, Default)]
struct Finding {
    count: u64,
    addresses: BTreeSet<u64>,
    example: String,
}

#[derive(Clone, Default)]
pub struct Tally {
    pub all: Counts,
    pub places: BTreeMap<&'static str, Counts>,
    /// The kinds of rule that were applied in complete stacks.
    pub sources: BTreeSet<Source>,
    /// The stacks that are cut short within a jump of glibc's, where its table misleads gimli too.
    pub lost_in_jumps: u64,
    findings: BTreeMap<(Verdict, String, End), Finding>,
}

impl Tally {
    fn count(&mut self, verdict: Verdict, places: &[&'static str]) {
        self.all.0[verdict as usize] += 1;
        for place in places {
            self.places.entry(place).or_default().0[verdict as usize] += 1;
        }
    }

    pub fn add_complete(&mut self, places: &[&'static str], stack: &Stack) {
        self.count(Verdict::Complete, places);
        self.sources.extend(&stack.sources);
    }

    /// Judges an observation. If it was made in the function that went on to make `transfer`, or
    /// below it, then both the stack that this function left and the one that it entered are true.
    pub fn add(&mut self, seen: Observation, transfer: Option<&Transfer<'_>>, space: &mut Space) {
        let second = transfer.and_then(|transfer| {
            let inner = seen.truth.strip_suffix(transfer.left)?;
            (!inner.is_empty()).then(|| [inner, transfer.entered].concat())
        });
        let truths = || [&seen.truth].into_iter().chain(&second);
        let best = truths().map(|truth| Verdict::of(&seen.stack, truth)).min();
        let mut verdict = best.unwrap_or(Verdict::Wrong);
        if verdict == Verdict::Incomplete && truths().all(|truth| seen.is_table_fault(truth)) {
            verdict = Verdict::TableFault;
        }
        self.count(verdict, &seen.places);
        if verdict == Verdict::Complete {
            return;
        }
        let is_in_jump = second.is_some() && seen.location.image.name() == "libc.so.6";
        let theirs = &seen.reference;
        let misleads = theirs.is_unreadable || truths().all(|truth| *truth != theirs.addresses);
        self.lost_in_jumps += u64::from(is_in_jump && misleads);
        let function = format!("{}: {}", seen.location.image.name(), seen.location.function);
        let finding = self
            .findings
            .entry((verdict, function, seen.stack.end))
            .or_default();
        if finding.count == 0 {
            finding.example = seen.show(space);
        }
        finding.count += 1;
        finding.addresses.insert(seen.location.address);
    }

    pub fn merge(&mut self, other: &Tally) {
        self.all.merge(&other.all);
        for (place, counts) in &other.places {
            self.places.entry(place).or_default().merge(counts);
        }
        for (key, theirs) in &other.findings {
            let ours = self.findings.entry(key.clone()).or_default();
            ours.count += theirs.count;
            ours.addresses.extend(&theirs.addresses);
            ours.example.clone_from(&theirs.example);
        }
    }

    pub fn print_places(&self) {
        diag!(
            "{:30} instructions  complete incomplete table fault wrong",
            ""
        );
        for (place, counts) in &self.places {
            diag!("{place:30} {counts}");
        }
        diag!("{:30} {}", "all", self.all);
    }

    /// Lists the findings with this verdict, by function and end reason.
    pub fn print_findings(&self, wanted: Verdict) {
        for ((verdict, function, end), finding) in &self.findings {
            if *verdict != wanted {
                continue;
            }
            let Finding {
                count,
                addresses,
                example,
            } = finding;
            let (first, last) = (
                addresses.first().unwrap_or(&0),
                addresses.last().unwrap_or(&0),
            );
            let end = end.name();
            diag!("{verdict:?}, ending as {end}: {count} in {function}, {first:#x} to {last:#x}{example}");
        }
    }
}
