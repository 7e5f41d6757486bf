//! Runs measurements in a guest whose nanoseconds are instructions.

use anyhow::{ensure, Context, Result};

use super::plan::{Recorder, Workload, PERIOD_NS, PROGRAMS};
use super::Bench;
use crate::guest::image::Image;
use crate::guest::{session, Job};
use crate::setup::peers;
use crate::setup::root::Root;
use crate::setup::userland::Extra;

/// The instructions in one turn of a workload's loop.
const TURN: u64 = 100;
const SPAWNS: u32 = 200;

/// What `measure.c` and the workload print for one run.
#[derive(Clone, Copy)]
struct Measurement {
    loop_time: f64,
    cpu_time: f64,
    samples: f64,
    bytes: f64,
}

/// What a recorder costs on a workload.
#[derive(Clone, Copy)]
pub struct Cost {
    pub recorder: Recorder,
    pub workload: Workload,
    pub cpus: u32,
    /// For one sample: the instructions that the workload's loop takes longer, those of workload
    /// and recorder together, and the bytes in the file.
    pub in_loop: f64,
    pub in_all: f64,
    pub bytes: f64,
    /// Only for python3.
    pub end_to_end: Option<EndToEnd>,
}

/// The instructions of a whole recording and its report, and those of the workload among them.
#[derive(Clone, Copy)]
pub struct EndToEnd {
    pub total: f64,
    pub workload: f64,
    pub samples: f64,
}

/// Runs a script after `guest.sh`, and returns the lines that it prints.
fn run(root: &Root, image: &Image, cpus: u32, turns: u64, script: &str) -> Result<Vec<String>> {
    output(root, image, job(cpus, turns, script))
}

fn job(cpus: u32, turns: u64, script: &str) -> Job {
    let script = format!(
        "{}\nPROGRAMS={PROGRAMS} PATH=$PATH:{PROGRAMS} TURNS={turns}\nbegin\n{script}",
        include_str!("guest.sh")
    );
    Job {
        icount: true,
        cpus: Some(cpus),
        ..Job::new(["sh", "-ec", &script])
    }
}

fn output(root: &Root, image: &Image, job: Job) -> Result<Vec<String>> {
    let output = session::output(root, image, &job.with_timeout(7200))?;
    Ok(output.lines().map(str::to_owned).collect())
}

/// Measures each case in one boot.
pub fn costs(
    root: &Root,
    image: &Image,
    bench: &Bench,
    cpus: u32,
    cases: &[(Recorder, Workload)],
) -> Result<Vec<Cost>> {
    let script = |case| script(image, bench.runs, case);
    let script: String = cases.iter().copied().map(script).collect();
    let turns = u64::from(bench.samples) * PERIOD_NS / TURN;
    let lines = run(root, image, cpus, turns, &script)?;
    let mut lines = lines.iter();
    let mut next = || parse(lines.next().context("the guest printed too little")?);

    let cost = |&(recorder, workload): &(Recorder, Workload)| {
        let (bare_empty, bare) = (next()?, next()?);
        let runs = (0..bench.runs).map(|_| Ok((next()?, next()?)));
        let runs = runs.collect::<Result<Vec<_>>>()?;
        ensure!(
            runs.iter().all(|(empty, run)| run.samples > empty.samples),
            "{} took no samples",
            recorder.name()
        );
        // What the loop adds to a run without it, and so to the recorder's start and end.
        let per_sample = |figure: fn(&Measurement) -> f64, of_workload: f64| {
            median(runs.iter().map(|(empty, run)| {
                (figure(run) - figure(empty) - of_workload) / (run.samples - empty.samples)
            }))
        };
        let end_to_end = match workload {
            Workload::Python => Some((next()?, next()?)),
            _ => None,
        };
        Ok(Cost {
            recorder,
            workload,
            cpus,
            in_loop: per_sample(|run| run.loop_time, bare.loop_time - bare_empty.loop_time),
            in_all: per_sample(|run| run.cpu_time, bare.cpu_time - bare_empty.cpu_time),
            bytes: per_sample(|run| run.bytes, 0.0),
            end_to_end: end_to_end.map(|(run, report)| EndToEnd {
                total: run.cpu_time + report.cpu_time,
                workload: bare.cpu_time,
                samples: run.samples,
            }),
        })
    };
    cases.iter().map(cost).collect()
}

/// Prints a pair of measurements, without the loop and with it, for the bare workload and then for
/// each run.
fn script(image: &Image, runs: u32, (recorder, workload): (Recorder, Workload)) -> String {
    let bare = workload.command(recorder.needs_frame_pointers());
    let command = format!("{} {bare}", recorder.command());
    let module = if recorder.needs_module() {
        "with_module"
    } else {
        "without_module"
    };
    let libraries = match workload {
        Workload::Deep {
            scene: "libraries",
            count,
            ..
        } => count,
        _ => 0,
    };
    let check = match (recorder, workload) {
        (Recorder::Sframe, Workload::Deep { scene, depth, .. }) => {
            format!("check_chain {scene} {depth}")
        }
        (Recorder::Sframe, _) => "check_complete".to_owned(),
        // Two thirds of the samples of a shifting stack are taken at its full depth, or more.
        (_, Workload::Deep { depth, .. }) => format!("check_bytes {}", depth * 2 / 3),
        _ => String::new(),
    };
    let report = match workload {
        Workload::Python => format!("measure_end_to_end '{}' {command}", recorder.report()),
        _ => String::new(),
    };
    format!(
        "echo '{}: measuring {} on {}' >&2
         {module}; make_libraries {libraries}; warm_up {command}
         measure_runs 1 {bare}
         measure_runs {runs} {command}
         {check}
         {report}
        ",
        image.arch,
        recorder.name(),
        workload.name()
    )
}

/// Returns the instructions of a fork, exec and exit with the module and without it.
pub fn idle(root: &Root, image: &Image, bench: &Bench) -> Result<[f64; 2]> {
    let spawn = format!("{PROGRAMS}/spawn {SPAWNS}");
    let once = |module| format!("{module}; sleep 5; {spawn} >/dev/null; {spawn}\n");
    let script = (once("with_module") + &once("without_module")).repeat(bench.runs as usize);
    let figures = run(root, image, 1, 0, &script)?.into_iter();
    let figures = figures.map(|line| line.parse());
    let figures: Vec<f64> = figures.collect::<Result<_, _>>()?;
    ensure!(figures.len() == 2 * bench.runs as usize, "a run is missing");
    Ok([0, 1].map(|side| median(figures.iter().copied().skip(side).step_by(2))))
}

/// Returns a line of figures for each situation of `stalls.sh`.
pub fn stalls(root: &Root, image: &Image) -> Result<Vec<String>> {
    // bpftrace brings libLLVM.
    let image = image.with_extra(root, Extra::Bpftrace)?;
    let script = format!("{}\nstalls", include_str!("stalls.sh"));
    let describe = |line: String| {
        let (situation, figures) = line.split_once('\t').context("not a measurement")?;
        let millions = figures
            .split(' ')
            .map(|word| word.parse().map(|it: f64| it / 1e6));
        Ok(match millions.collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[with, without]) => format!(
                "{situation}: {with:.1} million, without the module {without:.1}: {:+.1}, {:.2} times",
                with - without,
                with / without
            ),
            _ => format!("{situation}: {figures}"),
        })
    };
    run(root, &image, 1, 0, &script)?
        .into_iter()
        .map(describe)
        .collect()
}

/// Returns a line for each recorder of `scripts.sh`, with the instructions of its sample.
pub fn scripts(root: &Root, image: &Image, bench: &Bench) -> Result<Vec<String>> {
    let turns = u64::from(bench.samples) * PERIOD_NS / TURN;
    let mut job = job(
        1,
        turns,
        &format!("{}\nscripts", include_str!("scripts.sh")),
    );
    (job.files).push((peers::py_spy(root, image.arch)?, "/usr/bin/py-spy".into()));
    let mut ours = None;
    let describe = |line: String| {
        let (name, figures) = line.split_once('\t').context("not a measurement")?;
        let (time, samples) = figures.split_once(' ').context("not a measurement")?;
        let cost = time.parse::<f64>()? / samples.parse::<f64>()?;
        let ratio = *ours.get_or_insert(cost) / cost;
        Ok(format!("Python under {name}: {cost:.0} for each of {samples} samples; the first is {ratio:.3} times that"))
    };
    output(root, image, job)?
        .into_iter()
        .map(describe)
        .collect()
}

/// Returns a line for each tool of `heap.sh`, with the instructions that it adds to an allocation.
pub fn heap(root: &Root, image: &Image, bench: &Bench) -> Result<Vec<String>> {
    let image = image.with_packages(root, &["bash", "bpftrace", "heaptrack"].map(Into::into))?;
    let script = format!("{}\nheap", include_str!("heap.sh"));
    let describe = |line: String| {
        let (name, cost) = line.split_once('\t').context("not a measurement")?;
        Ok(format!("malloc and free under {name}: {cost} more"))
    };
    let lines = run(root, &image, 1, u64::from(bench.samples) * 20, &script)?;
    lines.into_iter().map(describe).collect()
}

/// Returns the lines of `whole.sh`.
pub fn whole(root: &Root, image: &Image) -> Result<Vec<String>> {
    let image = image.with_packages(root, &["redis-server".into()])?;
    let script = format!("{}\nwhole", include_str!("whole.sh"));
    run(root, &image, 1, 0, &script)
}

/// Returns the lines of `agent.sh`.
pub fn agent(root: &Root, image: &Image) -> Result<Vec<String>> {
    const PACKAGES: &str =
        "bash binutils bpftrace coreutils git nginx nodejs php8.4-cli redis-server util-linux";
    let image = image.with_packages(root, &Vec::from_iter(PACKAGES.split(' ').map(Into::into)))?;
    run(
        root,
        &image,
        1,
        0,
        &format!("{}\nagent", include_str!("agent.sh")),
    )
}

fn parse(line: &str) -> Result<Measurement> {
    let numbers: Vec<f64> = line
        .split_whitespace()
        .map_while(|word| word.parse().ok())
        .collect();
    let [loop_time, cpu_time, samples, bytes] = <[f64; 4]>::try_from(numbers)
        .ok()
        .with_context(|| format!("not a measurement: {line}"))?;
    Ok(Measurement {
        loop_time,
        cpu_time,
        samples,
        bytes,
    })
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
