// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Go programs, whose stacks must be the known chains, by Go's function table and with no guess.

use std::process::ExitCode;

use anyhow::{ensure, Result};
use object::{Object, ObjectSymbol, SymbolKind};
use sframe_unwind_tests::elf::Elf;
use sframe_unwind_tests::{
    cases, diag, full, ktap, module, record, report, run, workload, Profile, Sample,
};

/// What follows the function of a scene.
const MAIN: [&str; 4] = ["main.outer", "main.main", "runtime.main", "runtime.goexit"];
/// Where the stack of a goroutine or of one of the runtime's threads begins.
const ROOTS: [&str; 6] = [
    "runtime.goexit",
    "runtime.mcall",
    "runtime.morestack",
    "runtime.mstart",
    "runtime.rt0_go",
    "runtime.clone",
];

fn main() -> ExitCode {
    ktap::main(cases![
        stripped_program_across_the_runtimes_stacks,
        cgo_and_its_callbacks,
        probe_hits_have_their_direct_caller,
        preemption_and_signal_handlers,
        without_go_among_the_sources_frame_pointers_serve,
    ])
}

/// Names the frames in `scenes-go` by the symbols of its twin, and not by the table under test.
fn named(mut profile: Profile) -> Result<Profile> {
    let twin = Elf::read(&workload("scenes-go-symbols"))?;
    let twin = object::File::parse(&*twin.bytes)?;
    let functions = twin
        .symbols()
        .filter(|it| it.kind() == SymbolKind::Text && it.size() != 0);
    let mut functions: Vec<_> = functions.collect();
    functions.sort_by_key(ObjectSymbol::address);
    for sample in &mut profile.samples {
        let mut is_exact = true;
        for frame in &mut sample.user {
            let address = frame.ip - u64::from(!is_exact && !frame.is_from("signal"));
            let started = functions.partition_point(|it| it.address() <= address);
            let function = functions[..started].last();
            let function = function.filter(|it| address < it.address() + it.size());
            frame.symbol = function.and_then(|it| it.name().ok()).map(Into::into);
            is_exact = frame.is_from("signal");
        }
    }
    Ok(profile)
}

/// The names of the frames, without the suffix that marks a calling convention.
fn chain(sample: &Sample) -> Vec<&str> {
    let names = sample.names().into_iter();
    names.map(|name| name.trim_end_matches(".abi0")).collect()
}

/// The frames from the innermost one in `function` outwards, if there is one.
fn from<'a>(sample: &'a Sample, function: &str) -> Option<Vec<&'a str>> {
    let chain = chain(sample);
    let index = chain.iter().position(|name| *name == function)?;
    Some(chain[index..].to_vec())
}

/// aarch64's vDSO has no table.
fn is_proven(sample: &Sample) -> bool {
    let mut guessed = sample.user.iter().filter(|frame| frame.is_from("fp"));
    sample.is_complete() && guessed.all(|frame| frame.file.as_deref() == Some("[vdso]"))
}

/// A walk at exec or at exit cannot wait for a table, a page or a lock.
fn could_wait(sample: &Sample) -> bool {
    !["busy", "not_resident", "no_table"].contains(&sample.end.as_str())
}

/// Records a workload for longer and longer, until each of `functions` is on enough stacks.
fn gather(
    command: &[&str],
    functions: &[&str],
    name: fn(Profile) -> Result<Profile>,
) -> Result<Profile> {
    const ENOUGH: usize = 10;
    let mut profile = Profile {
        samples: Vec::new(),
    };
    let count = |profile: &Profile, function| {
        let samples = profile.samples.iter();
        samples.filter(|it| from(it, function).is_some()).count()
    };
    for doublings in 0..6 {
        let length = format!(
            "MILLISECONDS={}",
            if full() { 4000 } else { 400 } << doublings
        );
        let command = [&["env", &length], command].concat();
        let samples = name(record(&["-F", "999"], &command)?)?.samples;
        // Amid this function, Go's signal handler has half rewritten the signal frame.
        let whole = samples
            .into_iter()
            .filter(|it| !it.has("runtime.doSigPreempt"));
        profile.samples.extend(whole);
        let has_each = functions.iter().all(|it| count(&profile, it) >= ENOUGH);
        if has_each && profile.samples.len() >= 600 {
            break;
        }
    }
    for function in functions {
        let count = count(&profile, function);
        ensure!(count >= ENOUGH, "only {count} stacks have {function}");
    }
    Ok(profile)
}

/// Demands of the stacks through `function` that they go on with `callers`, as far as they go.
fn expect(profile: &Profile, function: &str, callers: &[&[&str]]) -> Result<()> {
    let truth = [&[function], &callers.concat()[..]].concat();
    let through = profile.select(function, 1, |it| from(it, function).is_some())?;
    through.all(&format!("has {truth:?}"), |sample| {
        from(sample, function).is_some_and(|found| match could_wait(sample) {
            false => truth.starts_with(&found),
            true => found == truth && is_proven(sample),
        })
    })
}

/// The samples that have `inner`, and further out `outer`.
fn under(profile: &Profile, inner: &str, outer: &str) -> Result<Profile> {
    profile.select(&format!("in {inner} under {outer}"), 1, |sample| {
        from(sample, inner).is_some_and(|chain| chain.contains(&outer))
    })
}

fn stripped_program_across_the_runtimes_stacks() -> Result<()> {
    const CLOCK: &str = match cfg!(target_arch = "x86_64") {
        true => "time.now",
        false => "runtime.walltime",
    };
    let scenes = "SCENES=copies system grows clock yields collects";
    let places = [
        "runtime.memmove",
        "runtime.callers.func1",
        "runtime.copystack",
        CLOCK,
        "runtime.gosched_m",
        "main.copies",
        "main.system",
        "main.deep",
        "main.clock",
    ];
    let profile = gather(&[scenes, &workload("scenes-go")], &places, named)?;
    for scene in ["copies", "system", "grows", "clock", "yields", "collects"] {
        let function = format!("main.{scene}");
        if profile.samples.iter().any(|sample| sample.has(&function)) {
            expect(&profile, &function, &[&MAIN])?;
        }
    }
    // A frame pointer would skip the caller of a function without a frame.
    under(&profile, "runtime.memmove", "main.copies")?;
    profile.all("has the caller of memmove", |sample| {
        !chain(sample).starts_with(&["runtime.memmove", "main.outer"])
    })?;
    let system = ["runtime.systemstack", "runtime.callers", "main.system"];
    // The runtime also calls this when it makes a thread.
    let called = under(&profile, "runtime.callers.func1", "main.system")?;
    expect(&called, "runtime.callers.func1", &[&system, &MAIN])?;
    expect(&profile, "runtime.gosched_m", &[&["runtime.mcall"]])?;
    under(&profile, CLOCK, "main.clock")?;
    let growing = under(&profile, "runtime.copystack", "main.deep")?;
    growing.all("goes from deep to morestack", |sample| {
        let mut chain = from(sample, "runtime.morestack").unwrap_or_default();
        chain.dedup();
        chain.join(" ") == "runtime.morestack main.deep main.growing runtime.goexit"
            || !could_wait(sample)
    })?;

    // Until exec is done, a sample has the new name and the old program's registers.
    let in_go = |sample: &Sample| {
        sample.comm == "scenes-go" && sample.end != "no_user_stack" && !sample.has_kernel("execve")
    };
    let profile = profile.select("in the program", 100, in_go)?;
    diag!("{:?}", profile.ends());
    let profile = profile.select(
        "walked to their end",
        profile.samples.len() * 9 / 10,
        could_wait,
    )?;
    profile.nearly_all(
        "are complete with no guess, and begin where Go's stacks do",
        |sample| {
            let root = chain(sample).pop().unwrap_or_default();
            is_proven(sample) && (ROOTS.contains(&root) || root.starts_with("_rt0_"))
        },
    )
}

fn cgo_and_its_callbacks() -> Result<()> {
    let places = ["c_spin", "main.spin", "c_thread", "main.outer"];
    let profile = gather(&[&workload("callbacks-go")], &places, Ok)?;
    // The rest are cgo's wrappers, whose names have a hash.
    let known = [
        "c_spin",
        "c_middle",
        "c_thread",
        "calledBack",
        "crosscall2",
        "main.spin",
        "main.middle",
        "main.outer",
        "runtime.asmcgocall",
        "runtime.cgocall",
        "runtime.cgocallback",
    ];
    let to_c = "c_middle runtime.asmcgocall runtime.cgocall";
    let to_go = "main.middle runtime.cgocallback crosscall2 calledBack";
    let truths = [
        format!("c_spin {to_c} main.outer"),
        format!("main.spin {to_go} {to_c} main.outer"),
        format!("c_spin {to_c} {to_go} {to_c} main.outer"),
        format!("main.spin {to_go} {to_c} {to_go} {to_c} main.outer"),
        "c_spin c_middle c_thread".into(),
        format!("main.spin {to_go} c_middle c_thread"),
    ];
    let outline = |sample: &Sample| {
        let mut chain = chain(sample);
        chain.retain(|name| known.contains(name));
        chain.join(" ")
    };
    let spinning = profile.select("in a loop", 20, |sample| {
        ["c_spin", "main.spin"].contains(chain(sample).first().unwrap_or(&"")) && could_wait(sample)
    })?;
    spinning.all("has each call between Go and C", |sample| {
        is_proven(sample) && truths.contains(&outline(sample))
    })?;
    let nested = |sample: &Sample| truths[2..4].contains(&outline(sample));
    spinning.select("under two calls of C", 1, nested).map(drop)
}

/// Probes a function of `scenes-go` while it plays a scene on one processor.
fn hits(function: &str, scene: &str, milliseconds: u32) -> Result<Profile> {
    let program = workload("scenes-go-symbols");
    let (scenes, length) = (
        format!("SCENES={scene}"),
        format!("MILLISECONDS={milliseconds}"),
    );
    let place = format!("{program}:{function}");
    let settings = ["env", "GOMAXPROCS=1", &scenes, &length];
    run(&[&settings[..], &["sframe", "probe", &place, "--", &program]].concat())?;
    named(report("perf.data")?)
}

fn probe_hits_have_their_direct_caller() -> Result<()> {
    module::reload()?;
    let callers = ["main.recovers"];
    expect(
        &hits("main.fault", "recovers", 1)?,
        "main.fault",
        &[&callers, &MAIN],
    )?;
    // The signal handler makes it look as if the load that faulted had called this.
    let callers = ["main.fault", "main.recovers"];
    let hits = hits("runtime.sigpanic", "recovers", 1)?;
    expect(&hits, "runtime.sigpanic", &[&callers, &MAIN])
}

/// The timer that ends the scene can only run if `spin` is preempted.
fn preemption_and_signal_handlers() -> Result<()> {
    let preempted = hits("runtime.asyncPreempt2", "spin spin spin", 300)?;
    let preempted = under(&preempted, "runtime.asyncPreempt", "main.spin")?;
    expect(&preempted, "runtime.asyncPreempt", &[&["main.spin"], &MAIN])?;
    let handled = hits("runtime.sighandler", "recovers", 1)?;
    let handled = under(&handled, "runtime.sigtramp", "main.fault")?;
    let is_the_fault =
        |it: &Sample| from(it, "runtime.sigtramp").is_some_and(|chain| chain[2] == "main.fault");
    handled.select("for the fault itself", 1, is_the_fault)?;
    // A signal to preempt the goroutine may come while it panics.
    handled.all("leads through the signal frame", |sample| {
        let chain = from(sample, "runtime.sigtramp").unwrap_or_default();
        let handler_and_on = &sample.user[sample.user.len() - chain.len()..];
        let is_panic =
            |pair: &[&str]| pair[0].starts_with("runtime.sigpanic") && pair[1] == "main.fault";
        handler_and_on[1].is_from("signal")
            && (is_the_fault(sample) || chain[2..].windows(2).any(is_panic))
    })?;
    expect(&handled, "main.fault", &[&["main.recovers"], &MAIN])
}

fn without_go_among_the_sources_frame_pointers_serve() -> Result<()> {
    let flags = ["-F", "999", "--sources", "sframe,eh_frame,fp"];
    let callers = [
        "main.inner",
        "main.middle",
        "main.outer",
        "main.main",
        "runtime.main",
    ];
    let profile = record(&flags, &[&workload("chain-go")])?.within("main.inner", 30)?;
    profile.all("has the goroutine's whole stack", |sample| {
        sample.is_complete()
            && sample.starts_with(&callers)
            && sample.user.len() == callers.len() + 1
            && sample.user[..callers.len()]
                .iter()
                .all(|frame| frame.is_from("fp"))
    })
}
