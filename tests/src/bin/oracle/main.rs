// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The single-step oracle: at each instruction of a program, the module's stack must agree with
//! the calls and returns that the program was seen to make.

mod cpu;
mod go;
mod places;
mod reference;
mod sampled;
mod shadow;
mod space;
mod tally;
mod tracer;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

use anyhow::{ensure, Result};
use nix::sched::{sched_getcpu, sched_setaffinity, CpuSet};
use nix::unistd::Pid;
use sframe_unwind::stack::Source;
use sframe_unwind_tests::ktap::{self, Case};
use sframe_unwind_tests::{diag, full, module, skip, workload};

use tally::{Tally, Verdict};
use tracer::Start;

/// A build in `workloads/oracle`, and how much of it to step through.
struct Program {
    name: &'static str,
    /// Where stepping begins. The short form skips most of the dynamic linker's start.
    start: Start,
    /// The argument of the short form. The long form gives `all`.
    short: &'static str,
}

/// Declares `PROGRAMS`, and `CASES` with a case for each and one for their sum.
macro_rules! programs {
    ($($name:ident: $start:ident, $short:literal;)*) => {
        const PROGRAMS: &[Program] = &[
            $(Program { name: stringify!($name), start: Start::$start, short: $short },)*
        ];
        const CASES: &[Case] = &[
            $((stringify!($name), || no_wrong_frame(stringify!($name))),)*
            ("go", go::no_wrong_frame),
            ("musl", musl),
            ("assembly", assembly),
            ("totals", totals),
        ];
    };
}

programs! {
    c_gcc_o2_sframe: DynamicLinker, "all";
    c_gcc_o0_sframe: Program, "calls";
    c_gcc_o2_hardened: Program, "calls";
    c_gcc_o2_static: Program, "calls";
    c_gcc_o2_mold: Program, "calls";
    c_gcc_o2_debug_frame: Program, "calls";
    c_clang_o0: Program, "calls";
    c_clang_o2_lld: Program, "calls";
    cxx_gcc_o2_sframe: Program, "all";
    cxx_gcc_o0: Program, "calls";
    cxx_clang_o0: Program, "calls";
    cxx_clang_o2: Program, "calls";
    rust_o0: Program, "calls";
    rust_o2: Program, "calls";
    openssl: Program, "all";
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.split_first() {
        Some((first, command)) if first == tracer::TRACE_ME && !command.is_empty() => {
            eprintln!("cannot run {}: {}", command[0], tracer::trace_me(command));
            ExitCode::FAILURE
        }
        _ => ktap::main(CASES),
    }
}

/// Tracer and tracee take turns, which is quickest on one CPU.
fn stay_on_this_cpu() -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(sched_getcpu()?)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?)
}

/// Steps through a program, unless an earlier case has.
fn tally(name: &'static str) -> Result<Tally> {
    static DONE: Mutex<BTreeMap<&str, Tally>> = Mutex::new(BTreeMap::new());
    let mut done = DONE.lock().unwrap_or_else(PoisonError::into_inner);
    for program in PROGRAMS {
        if program.name != name || done.contains_key(name) {
            continue;
        }
        stay_on_this_cpu()?;
        let path = workload(&format!("oracle/{name}"));
        let tally = if full() {
            tracer::trace(&[&path, "all"], program.start, true)?
        } else {
            let start = match program.start {
                Start::DynamicLinker => Start::DynamicLinkerBriefly,
                other => other,
            };
            // Only the C programs bind lazily. In the others it would be most of the steps.
            tracer::trace(&[&path, program.short], start, name.starts_with("c_"))?
        };
        done.insert(name, tally);
    }
    Ok(done[name].clone())
}

/// Prints a program's tally, and fails on a wrong frame. Returns how many stacks are complete, and of how many.
fn judge(tally: &Tally) -> Result<(u64, u64)> {
    let (total, complete) = (tally.all.total(), tally.all.get(Verdict::Complete));
    diag!("{total} instructions, {complete} with a complete stack");
    tally.print_findings(Verdict::Incomplete);
    tally.print_findings(Verdict::Wrong);
    let wrong = tally.all.get(Verdict::Wrong);
    ensure!(wrong == 0, "{wrong} stacks have a wrong frame");
    Ok((complete, total))
}

fn no_wrong_frame(name: &'static str) -> Result<()> {
    let tally = tally(name)?;
    let (complete, total) = judge(&tally)?;
    // A compiler that does not find mold in the folder it is given uses its usual linker.
    let file = fs::read(workload(&format!("oracle/{name}")))?;
    let is_molds = file.windows(5).any(|text| text == b"mold ");
    ensure!(is_molds || !name.ends_with("_mold"), "mold did not link it");
    ensure!(complete >= 500, "too few stacks are complete");
    ensure!(
        !name.ends_with("_sframe") || tally.sources.contains(&Source::SFrame),
        "SFrame was never used"
    );
    // The long form on aarch64 comes to glibc's jumps, amid which no table gives the true stack.
    let excused = match full() && cfg!(target_arch = "aarch64") {
        true => tally.lost_in_jumps,
        false => 0,
    };
    ensure!(
        !name.ends_with("_debug_frame") || complete + excused == total,
        "some stacks are not complete"
    );
    Ok(())
}

/// musl has no tables, so its frames come from reading its code. It does not count for the totals.
fn musl() -> Result<()> {
    stay_on_this_cpu()?;
    let tally = tracer::trace(&[&workload("unusual/musl-steps")], Start::Program, false)?;
    let (complete, total) = judge(&tally)?;
    // A debug kernel gets no further than the code before `main`.
    ensure!(
        module::is_debug_kernel() || complete * 10 >= total * 8,
        "under 80% are complete"
    );
    Ok(())
}

/// Functions with frames that no row tells of. They do not count for the totals either.
fn assembly() -> Result<()> {
    stay_on_this_cpu()?;
    for name in ["unusual/assembly-steps", "unusual/assembly-steps-fp"] {
        let (complete, total) = judge(&tracer::trace(&[&workload(name)], Start::Program, false)?)?;
        ensure!(complete == total, "some stacks of {name} are not whole");
    }
    Ok(())
}

fn totals() -> Result<()> {
    if module::is_debug_kernel() {
        return skip("on a debug kernel only the start of each program is stepped through");
    }
    let mut sum = Tally::default();
    for program in PROGRAMS {
        sum.merge(&tally(program.name)?);
    }
    sum.print_places();
    sum.print_findings(Verdict::TableFault);
    let complete = sum.all.get(Verdict::Complete);
    let judged = sum.all.total() - sum.all.get(Verdict::TableFault);
    diag!(
        "complete: {:.3}% of all, {:.3}% without the table faults",
        100.0 * complete as f64 / sum.all.total() as f64,
        100.0 * complete as f64 / judged as f64
    );

    ensure!(
        sum.all.get(Verdict::Wrong) == 0,
        "some stacks have a wrong frame"
    );
    for (place, _) in places::PLACES {
        let counts = sum.places.get(place).copied().unwrap_or_default();
        ensure!(
            counts.total() > 0,
            "no instruction was in the hard place `{place}`"
        );
        let judged = counts.total() - counts.get(Verdict::TableFault);
        ensure!(
            judged * 2 > counts.total() && counts.get(Verdict::Complete) * 10 >= judged * 9,
            "under 90% of the stacks in `{place}` are complete"
        );
    }
    let minimum = if full() { 200_000 } else { 30_000 };
    ensure!(judged >= minimum, "only {judged} instructions were judged");
    ensure!(complete * 1000 >= judged * 999, "under 99.9% are complete");
    Ok(())
}
