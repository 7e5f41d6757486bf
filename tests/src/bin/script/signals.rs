// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! CPython at any instruction: a timer's signal is both sampled and handled by `faulthandler`.

use std::collections::BTreeMap;
use std::{env, fs};

use anyhow::{bail, ensure, Result};
use nix::sys::signal::Signal;
use sframe_unwind_tests::process::output;
use sframe_unwind_tests::{diag, full, report, workload, Sample};

use crate::marks::{end, script, ScriptFrame};
use crate::python::python;

/// The most frames that the handler prints.
const MOST: usize = 100;

/// Parses `File "FILE", line LINE in NAME`, whose line may be unknown.
fn parse(line: &str) -> Option<ScriptFrame> {
    let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
    let (line, name) = rest.split_once(" in ")?;
    Some((name.into(), Some(file.into()), line.parse().ok()))
}

/// The handler has no qualified names. It also prints frames that a traceback leaves out: the
/// interpreter's shim around `__init__`, and a call that has not reached its first line.
fn agree(ours: &[ScriptFrame], printed: &[ScriptFrame], is_cut: bool) -> bool {
    let is_shim = |it: &&ScriptFrame| it.0 == "__init__" && it.1.as_deref() == Some("__init__");
    let printed: Vec<_> = printed.iter().filter(|it| !is_shim(it)).collect();
    let is_same = |(ours, printed): (&ScriptFrame, &&ScriptFrame)| {
        (ours.0 == printed.0 || ours.0.ends_with(&format!(".{}", printed.0)))
            && (&ours.1, ours.2.or(printed.2)) == (&printed.1, printed.2)
    };
    [&printed[..], printed.get(1..).unwrap_or_default()]
        .iter()
        .any(|printed| {
            (ours.len() == printed.len() || (is_cut && ours.len() > printed.len()))
                && ours.iter().zip(*printed).all(is_same)
        })
}

/// Runs the script for `count` signals, and returns each sample with the stack that was printed.
///
/// In some builds, such as conda-forge's 3.12, the handler dies of a frame that is being linked, also with
/// no profiler. Then there are fewer, as its unfinished stack does not count. Debian's Python must not die.
fn interrupted(count: usize) -> Result<Vec<(Sample, String)>> {
    let script = workload("script-interrupted.py");
    let record = ["sframe", "record", "-e", "signal:signal_deliver", "--"];
    let output = output(&[&record[..], &[&python(), &script, &count.to_string()]].concat())?;
    diag!("{}", String::from_utf8_lossy(&output.stderr));
    let mut samples = report("perf.data")?.samples;
    samples.sort_by_key(|sample| sample.time);
    let printed = String::from_utf8_lossy(&fs::read("stacks")?).into_owned();
    let stacks = printed.split("Stack (most recent call first):\n").skip(1);
    let mut stacks = Vec::from_iter(stacks.map(str::to_owned));

    let outermost = printed.lines().last().and_then(parse);
    let is_finished = outermost.is_some_and(|it| it.0 == "<module>" && it.1 == Some(script));
    let faults = [Signal::SIGSEGV, Signal::SIGBUS].map(|it| Some(128 + it as i32));
    if faults.contains(&output.status.code()) && !is_finished && env::var("PYTHON").is_ok() {
        diag!("the handler died after {:?}", stacks.pop());
        // The timer's last signal, and the fault's.
        samples.truncate(samples.len().saturating_sub(2));
    } else {
        ensure!(output.status.success(), "{}", output.status);
    }
    ensure!(
        samples.len() == stacks.len(),
        "{} samples for {} signals",
        samples.len(),
        stacks.len()
    );
    Ok(samples.into_iter().zip(stacks).collect())
}

pub fn python_at_any_instruction() -> Result<()> {
    let wanted = if full() { 12_000 } else { 1_000 };
    let (mut counts, mut total) = (BTreeMap::<_, usize>::new(), 0);
    let most_runs = wanted / 200;
    for _ in 0..most_runs {
        for (sample, stack) in interrupted(wanted - total)? {
            *counts.entry(compare(&sample, &stack)?).or_default() += 1;
            total += 1;
        }
        if total >= wanted {
            break;
        }
    }
    ensure!(total >= wanted, "the handler died {most_runs} times");
    diag!("of {total} stacks, none has a wrong frame: {counts:?}");
    let count = |outcome| counts.get(&outcome).copied().unwrap_or(0);
    // A short run has too few for a share of one in a thousand.
    ensure!(
        count(Outcome::Incomplete) <= (total / 1000).max(10),
        "too many are incomplete"
    );
    ensure!(
        count(Outcome::Same) >= total * 3 / 4,
        "too few could be compared as a whole"
    );
    Ok(())
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Same,
    /// They are but for the handler's innermost frame, a call that has not begun.
    SameFromTheCaller,
    /// The handler has stopped early, as the newer ones do at any frame that a traceback leaves out.
    SameAsFarAsPrinted,
    /// The handler has followed a link that was not yet set, into a circle.
    NoTruth,
    /// This tracepoint's walk cannot wait for a table, and has ended before the interpreter.
    NoTable,
    /// Frames are missing, or the line of a function with a huge table.
    Incomplete,
}

fn compare(sample: &Sample, stack: &str) -> Result<Outcome> {
    let (ours, printed) = (
        script(sample),
        Vec::from_iter(stack.lines().filter_map(parse)),
    );
    let place = |frames: &[ScriptFrame]| frames.first().map(|it| (it.1.clone(), it.2));
    let is_cut = printed.len() == MOST || stack.contains("<invalid frame>");
    let lacks_line = |frame: &&ScriptFrame| frame.2.is_none();
    let (outcome, printed) = match end(sample) {
        None if sample.end == "no_table" => return Ok(Outcome::NoTable),
        None => bail!("no script in {sample}"),
        Some("complete") if printed.len() == MOST && ours.len() < MOST / 2 => {
            ensure!(
                printed[MOST / 2..MOST - 1].contains(&printed[MOST - 1]),
                "{ours:?} for {stack}"
            );
            return Ok(Outcome::NoTruth);
        }
        Some("complete")
            if ours.iter().filter(lacks_line).count()
                > printed.iter().filter(lacks_line).count()
                && !is_cut =>
        {
            diag!("a line is missing in {:?}", ours.iter().find(lacks_line));
            (Outcome::Incomplete, &printed[..])
        }
        Some("complete") if is_cut => (Outcome::SameAsFarAsPrinted, &printed[..]),
        Some("complete") if place(&ours) == place(&printed) => (Outcome::Same, &printed[..]),
        Some("complete") => (Outcome::SameFromTheCaller, &printed[..]),
        Some(end) => {
            diag!("{end}, with {} of {} frames", ours.len(), printed.len());
            (
                Outcome::Incomplete,
                &printed[..ours.len().min(printed.len())],
            )
        }
    };
    let is_cut = is_cut || outcome == Outcome::Incomplete;
    ensure!(
        agree(&ours, printed, is_cut),
        "found {ours:?} in {sample}\nfor {stack}"
    );
    Ok(outcome)
}
