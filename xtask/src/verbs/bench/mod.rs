//! `cargo xtask bench`: what stacks cost, each figure beside a peer's. See `docs/performance.md`.

mod guest;
mod plan;
mod plot;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::cmd;

use self::guest::Cost;
use self::plan::{Group, Pair, Recorder, Workload};
use super::Target;
use crate::arch::Arch;
use crate::guest::image::{Image, Parts};
use crate::setup::root::Root;
use crate::{build, step};

#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    target: Target,
    /// Measure only these groups
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    only: Vec<Group>,
    /// The runs that each median is taken of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Roughly the samples in each run
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(100..))]
    samples: u32,
    /// Draw cost against depth, from the groups `frames` and `scale`, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

/// What one architecture's guests measured.
struct Results {
    arch: Arch,
    pairs: Vec<Pair>,
    costs: Vec<Cost>,
    idle: Option<[f64; 2]>,
    /// Those of the groups that have no table.
    lines: Vec<String>,
}

impl Bench {
    pub fn run(mut self, root: &Root) -> Result<u8> {
        if self.only.is_empty() {
            self.only = <Group as clap::ValueEnum>::value_variants().to_vec();
        }
        if self.only.iter().any(|&group| group != Group::Native) {
            self.run_guests(root)?;
        }
        // It takes real time, and so has the host to itself.
        if self.only.contains(&Group::Native) {
            native(root)?;
        }
        Ok(0)
    }

    fn run_guests(&self, root: &Root) -> Result<()> {
        let parts = Parts {
            workloads: Some("bench"),
            ..Parts::PRODUCT
        };
        let results = step::in_parallel(&self.target.arches(&Arch::ALL)?, |&arch| {
            self.measure(root, &self.target.image(root, arch, parts)?)
        })?;
        println!(
            "Instructions and bytes: medians of {} runs of about {} samples",
            self.runs, self.samples
        );
        results.iter().for_each(Results::print);
        if let Some(path) = &self.plot {
            let costs: Vec<_> = results.iter().map(|it| (it.arch, &it.costs[..])).collect();
            fs::write(path, plot::svg(&costs))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    fn measure(&self, root: &Root, image: &Image) -> Result<Results> {
        let pairs = |&group: &Group| plan::pairs(group, image.has("UNWIND_USER"));
        let pairs: Vec<_> = self.only.iter().flat_map(pairs).collect();
        let mut costs = Vec::new();
        for cpus in pairs.iter().map(|pair| pair.cpus).collect::<BTreeSet<_>>() {
            let mut cases: Vec<(Recorder, Workload)> = Vec::new();
            for pair in pairs.iter().filter(|pair| pair.cpus == cpus) {
                let both = pair.recorders.map(|recorder| (recorder, pair.workload));
                let new: Vec<_> = both.into_iter().filter(|it| !cases.contains(it)).collect();
                cases.extend(new);
            }
            // The module is loaded for the first ones, and then unloaded once.
            cases.sort_by_key(|&(recorder, _)| recorder as u8);
            costs.extend(guest::costs(root, image, self, cpus, &cases)?);
        }
        let mut lines = Vec::new();
        if self.only.contains(&Group::Whole) {
            lines.extend(guest::whole(root, image)?);
        }
        if self.only.contains(&Group::Stalls) {
            lines.extend(guest::stalls(root, image)?);
        }
        if self.only.contains(&Group::Scripts) {
            lines.extend(guest::scripts(root, image, self)?);
        }
        if self.only.contains(&Group::Heap) {
            lines.extend(guest::heap(root, image, self)?);
        }
        if self.only.contains(&Group::Agent) {
            lines.extend(guest::agent(root, image)?);
        }
        let idle = self.only.contains(&Group::Idle);
        Ok(Results {
            arch: image.arch,
            pairs,
            costs,
            idle: idle.then(|| guest::idle(root, image, self)).transpose()?,
            lines,
        })
    }
}

impl Results {
    fn costs_of(&self, pair: &Pair) -> Option<[&Cost; 2]> {
        let [ours, peer] = pair.recorders.map(|recorder| {
            let case = (recorder, pair.workload, pair.cpus);
            (self.costs.iter()).find(|cost| (cost.recorder, cost.workload, cost.cpus) == case)
        });
        Some([ours?, peer?])
    }

    fn print(&self) {
        println!(
            "\n{:<28}{:<19}{:>23}{:>23}{:>23}",
            self.arch.to_string(),
            "ours / peer",
            "in loop",
            "in all",
            "bytes"
        );
        for [ours, peer] in self.pairs.iter().filter_map(|pair| self.costs_of(pair)) {
            let mut name = ours.workload.name();
            if ours.cpus > 1 {
                name += &format!(", {} CPUs", ours.cpus);
            }
            let recorders = format!("{} / {}", ours.recorder.name(), peer.recorder.name());
            let column = |figure: fn(&Cost) -> f64| {
                let (ours, peer) = (figure(ours), figure(peer));
                format!(
                    "{:>23}",
                    format!("{ours:.0} / {peer:.0} = {:.2}", ours / peer)
                )
            };
            let in_all = match ours.workload {
                // What it costs to start and end them varies by more than all samples cost.
                Workload::Deep {
                    scene: "processes" | "threads",
                    ..
                } => format!("{:>23}", "-"),
                _ => column(|cost| cost.in_all),
            };
            println!(
                "{name:<28}{recorders:<19}{}{in_all}{}",
                column(|cost| cost.in_loop),
                column(|cost| cost.bytes)
            );
            if let Some((ours, peer)) = ours.end_to_end.zip(peer.end_to_end) {
                println!(
                    "  record and report, {:.0} samples: {:.0} million, perf {:.0} million, \
                     {:.1} times faster; less the program's own {:.0} million, {:.1} times",
                    ours.samples,
                    ours.total / 1e6,
                    peer.total / 1e6,
                    peer.total / ours.total,
                    ours.workload / 1e6,
                    (peer.total - peer.workload) / (ours.total - ours.workload)
                );
            }
        }
        if let Some([with, without]) = self.idle {
            let more = (with / without - 1.0) * 100.0;
            println!(
                "fork, exec and exit: {with:.0}, without the module {without:.0}: {more:+.2}%"
            );
        }
        self.lines.iter().for_each(|line| println!("{line}"));
    }
}

/// Builds the library's benchmark on the host, and runs it in the root, where its peers are.
fn native(root: &Root) -> Result<()> {
    let (sh, cargo) = (build::shell()?, build::host_cargo());
    let build = cmd!(
        sh,
        "{cargo} bench --locked --package sframe-unwind --bench peers --no-run
         --message-format json-render-diagnostics"
    );
    let messages = step::run("building the native benchmark", build)?;
    let program = messages.lines().rev().find_map(|line| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some(message["executable"].as_str()?.to_owned())
    });
    let program = program.context("cargo built no benchmark")?;
    println!();
    let entry = root
        .enter(&sh)
        .option(&[&"--ro-bind", &program, &"/run/peers"]);
    Ok(entry.command("/run/peers").quiet().run()?)
}
