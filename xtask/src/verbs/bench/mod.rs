//! `cargo xtask bench`: what a sample costs, beside stock perf. See `docs/performance.md`.

use anyhow::{ensure, Context, Result};

use super::Target;
use crate::arch::Arch;
use crate::guest::image::{Image, Parts};
use crate::guest::{session, Job};
use crate::setup::root::Root;
use crate::step;

const PROGRAMS: &str = "/tests/workloads/bench";
const PERIOD_NS: u64 = 200_000;
/// The instructions in one turn of the workload's loop.
const TURN: u64 = 100;

#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    target: Target,
    /// The recorders to measure
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "sframe,fp,defer,dwarf"
    )]
    rows: Vec<Recorder>,
    /// The numbers of different functions on the stack
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "32,96",
          value_parser = clap::value_parser!(u32).range(1..=100))]
    depths: Vec<u32>,
    /// The runs that each median is taken of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Roughly the samples in each run
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(100..))]
    samples: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Recorder {
    /// sframe record
    Sframe,
    /// perf record --call-graph fp
    Fp,
    /// perf record --call-graph fp,defer (x86-64 only)
    Defer,
    /// perf record --call-graph dwarf, without the unwinding that comes later
    Dwarf,
}

impl Recorder {
    fn name(self) -> &'static str {
        match self {
            Recorder::Sframe => "sframe",
            Recorder::Fp => "fp",
            Recorder::Defer => "fp,defer",
            Recorder::Dwarf => "dwarf",
        }
    }

    fn command(self) -> String {
        let recorder = match self {
            Recorder::Sframe => "sframe record".to_owned(),
            // Build IDs would have perf read all samples a second time.
            _ => format!(
                "perf record --no-buildid --no-bpf-event --call-graph {}",
                self.name()
            ),
        };
        format!("{recorder} -e cpu-clock -c {PERIOD_NS} -o perf.data --")
    }

    fn workload(self) -> String {
        match self {
            Recorder::Fp | Recorder::Defer => format!("{PROGRAMS}/deep-fp"),
            Recorder::Sframe | Recorder::Dwarf => format!("{PROGRAMS}/deep-sframe"),
        }
    }
}

/// One run of the workload. Under `-icount` its nanoseconds are instructions.
#[derive(Clone, Copy)]
struct Measurement {
    loop_time: f64,
    cpu_time: f64,
    samples: f64,
    bytes: f64,
}

/// The cost of one sample.
struct Row {
    recorder: Recorder,
    depth: u32,
    in_loop: f64,
    in_all: f64,
    bytes: f64,
}

impl Bench {
    pub fn run(self, root: &Root) -> Result<u8> {
        let arches = self.target.arches(&Arch::ALL)?;
        let ours = self.rows.contains(&Recorder::Sframe);
        let parts = Parts {
            workloads: Some("bench"),
            ..if ours { Parts::PRODUCT } else { Parts::NONE }
        };
        let tables = step::in_parallel(&arches, |&arch| {
            self.measure(root, &self.target.image(root, arch, parts)?)
        })?;
        println!(
            "Cost of a sample: medians of {} runs of about {} samples",
            self.runs, self.samples
        );
        for (arch, rows) in arches.iter().zip(tables) {
            print_table(*arch, &rows);
        }
        Ok(0)
    }

    fn measure(&self, root: &Root, image: &Image) -> Result<Vec<Row>> {
        // Ours comes first, so that the module can be unloaded for the peers.
        let recorders = [
            Recorder::Sframe,
            Recorder::Fp,
            Recorder::Defer,
            Recorder::Dwarf,
        ];
        let cases: Vec<_> = recorders
            .into_iter()
            .filter(|recorder| self.rows.contains(recorder))
            .filter(|recorder| *recorder != Recorder::Defer || image.arch == Arch::X86_64)
            .flat_map(|recorder| self.depths.iter().map(move |&depth| (recorder, depth)))
            .collect();
        let script = self.script(image.arch, &cases);
        let job = Job {
            icount: true,
            ..Job::new(["sh", "-ec", &script])
        }
        .with_timeout(7200);
        let output = session::output(root, image, &job)?;

        let mut measurements = output.lines().map(parse);
        let mut next = || {
            measurements
                .next()
                .context("the guest printed too few measurements")?
        };
        let bare = next()?.minus(next()?);
        ensure!(
            bare.loop_time < bare.cpu_time * 1.001,
            "other work in the guest slowed the bare loop; measure again"
        );
        let mut rows = Vec::new();
        for (recorder, depth) in cases {
            let runs = (0..self.runs).map(|_| Ok(next()?.minus(next()?)));
            let runs = runs.collect::<Result<Vec<_>>>()?;
            ensure!(
                runs.iter().all(|run| run.samples > 0.0),
                "{} took no samples",
                recorder.name()
            );
            let per_sample = |total: &dyn Fn(&Measurement) -> f64| {
                median(runs.iter().map(|run| total(run) / run.samples).collect())
            };
            rows.push(Row {
                recorder,
                depth,
                in_loop: per_sample(&|run| run.loop_time - bare.loop_time),
                in_all: per_sample(&|run| run.cpu_time - bare.cpu_time),
                bytes: per_sample(&|run| run.bytes),
            });
        }
        Ok(rows)
    }

    /// Prints a pair of measurements, with the loop and without, for the bare workload and then
    /// for each run of each case.
    fn script(&self, arch: Arch, cases: &[(Recorder, u32)]) -> String {
        let turns = u64::from(self.samples) * PERIOD_NS / TURN;
        let mut script = format!(
            "{}\nPATH=$PATH:{PROGRAMS} TURNS={turns} RUNS={}\nmeasure_bare\n",
            include_str!("bench.sh"),
            self.runs
        );
        for &(recorder, depth) in cases {
            let command = format!("{} {} {depth}", recorder.command(), recorder.workload());
            let prepare = match recorder {
                Recorder::Sframe => format!("check_stacks {depth}"),
                _ => "prepare_peer".to_owned(),
            };
            script += &format!(
                "echo '{arch}: measuring {}, {depth} deep' >&2\n{prepare} {command}\nmeasure_runs {command}\n",
                recorder.name()
            );
        }
        script
    }
}

impl Measurement {
    /// What the loop adds to a run without it, and so to the recorder's start and end.
    fn minus(self, empty: Measurement) -> Measurement {
        Measurement {
            loop_time: self.loop_time,
            cpu_time: self.cpu_time - empty.cpu_time,
            samples: self.samples - empty.samples,
            bytes: self.bytes - empty.bytes,
        }
    }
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

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

fn print_table(arch: Arch, rows: &[Row]) {
    println!(
        "\n{arch:<17}{:^20}{:7}   sframe's ratio to this",
        "instructions", ""
    );
    println!("recorder  depth   in loop    in all   bytes   in loop  in all   bytes");
    let mut rows: Vec<_> = rows.iter().collect();
    rows.sort_by_key(|row| row.depth);
    for row in &rows {
        let Row {
            depth,
            in_loop,
            in_all,
            bytes,
            ..
        } = row;
        print!(
            "{:<9}{depth:>6}{in_loop:>10.0}{in_all:>10.0}{bytes:>8.0}",
            row.recorder.name()
        );
        let ours = rows
            .iter()
            .find(|ours| ours.recorder == Recorder::Sframe && ours.depth == *depth);
        if let Some(ours) = ours.filter(|_| row.recorder != Recorder::Sframe) {
            let ratios = [
                ours.in_loop / in_loop,
                ours.in_all / in_all,
                ours.bytes / bytes,
            ];
            print!("{:>10.2}{:>8.2}{:>8.2}", ratios[0], ratios[1], ratios[2]);
        }
        println!();
    }
}
