// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Recording a command, and the samples that `sframe report --format json` finds.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use anyhow::{bail, ensure, Context, Result};
use serde::{de, Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::process::sframe;

/// Runs `sframe record FLAGS -- COMMAND`, which must succeed, and reads its `perf.data`.
///
/// The event is `cpu-clock` unless `flags` has `-e` or `--off-cpu`.
pub fn record(flags: &[&str], command: &[&str]) -> Result<Profile> {
    let has_event = flags
        .iter()
        .any(|&flag| flag == "-e" || flag == "--off-cpu");
    let event: &[&str] = if has_event { &[] } else { &["-e", "cpu-clock"] };
    sframe(&[&["record"], event, flags, &["--"], command].concat())?;
    report("perf.data")
}

/// Reads the samples of a recording.
pub fn report(file: &str) -> Result<Profile> {
    let samples = sframe(&["report", "-i", file, "--format", "json"])?
        .lines()
        .map(|line| serde_json::from_str(line).with_context(|| format!("bad sample: {line}")))
        .collect::<Result<_>>()?;
    Ok(Profile { samples })
}

/// Reads a number that is written as `0x...`.
pub fn parse_hex(text: &str) -> Result<u64> {
    text.strip_prefix("0x")
        .and_then(|digits| u64::from_str_radix(digits, 16).ok())
        .with_context(|| format!("`{text}` is not a hexadecimal number"))
}

pub(crate) fn hex<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    parse_hex(&String::deserialize(deserializer)?).map_err(de::Error::custom)
}

fn hex_or_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    let number = text.as_deref().map(parse_hex).transpose();
    number.map_err(de::Error::custom)
}

/// A machine frame.
#[derive(Clone, Debug, Deserialize)]
pub struct Frame {
    /// The sampled address, or a return address.
    #[serde(deserialize_with = "hex")]
    pub ip: u64,
    /// The function.
    pub symbol: Option<String>,
    /// The file that holds it.
    pub file: Option<String>,
    /// The kind of rule that was applied here.
    pub source: Option<String>,
    /// Every other key.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

impl Frame {
    /// Returns the function's name, or `?`.
    pub fn name(&self) -> &str {
        self.symbol.as_deref().unwrap_or("?")
    }

    /// Tells whether the rule that was applied here came from `source`.
    pub fn is_from(&self, source: &str) -> bool {
        self.source.as_deref() == Some(source)
    }
}

/// A line of `sframe report --format json`.
#[derive(Clone, Debug, Deserialize)]
pub struct Sample {
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// The thread's name.
    pub comm: String,
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    /// The CPU.
    pub cpu: u32,
    /// The period, or nanoseconds off the CPU.
    pub weight: u64,
    /// The cookie, if the walk was deferred.
    #[serde(deserialize_with = "hex_or_null")]
    pub cookie: Option<u64>,
    /// Why the walk ended.
    pub end: String,
    /// The kernel's frames, innermost first.
    pub kernel: Vec<Frame>,
    /// The user frames, innermost first.
    pub user: Vec<Frame>,
    /// Every other key.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

impl Sample {
    /// Tells whether the walk reached the outermost frame.
    pub fn is_complete(&self) -> bool {
        self.end == "complete"
    }

    /// Returns the names of the user frames, innermost first.
    pub fn names(&self) -> Vec<&str> {
        self.user.iter().map(Frame::name).collect()
    }

    /// Tells whether the innermost user frames are exactly these.
    pub fn starts_with(&self, names: &[&str]) -> bool {
        self.names().starts_with(names)
    }

    /// Tells whether some user frame is in `function`.
    pub fn has(&self, function: &str) -> bool {
        self.user.iter().any(|frame| frame.name() == function)
    }

    /// Tells whether some kernel frame has `part` in its name.
    pub fn has_kernel(&self, part: &str) -> bool {
        self.kernel.iter().any(|frame| frame.name().contains(part))
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 24;
        write!(f, "{} {}/{}, {}", self.comm, self.pid, self.tid, self.end)?;
        if let Some(frame) = self.kernel.first() {
            write!(f, ", in the kernel's {}", frame.name())?;
        }
        for frame in self.user.iter().take(SHOWN) {
            let source = frame.source.as_deref().unwrap_or("no rule");
            let file = frame.file.as_deref().unwrap_or("no file");
            write!(f, "\n  {:#x} {} ({source}) {file}", frame.ip, frame.name())?;
        }
        if self.user.len() > SHOWN {
            write!(f, "\n  and {} more", self.user.len() - SHOWN)?;
        }
        Ok(())
    }
}

/// The samples of a recording, or some of them.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The samples, in the report's order.
    pub samples: Vec<Sample>,
}

impl Profile {
    /// Returns the samples that `keep` accepts, and fails if they are fewer than `minimum`.
    pub fn select(
        &self,
        what: &str,
        minimum: usize,
        keep: impl Fn(&Sample) -> bool,
    ) -> Result<Profile> {
        let samples: Vec<_> = self.samples.iter().filter(|s| keep(s)).cloned().collect();
        ensure!(
            samples.len() >= minimum,
            "{} of {} samples are {what}; expected at least {minimum}. The commonest places are {:?}",
            samples.len(),
            self.samples.len(),
            self.commonest_places()
        );
        Ok(Profile { samples })
    }

    /// Tells a lack of samples from a lack of names.
    fn commonest_places(&self) -> Vec<((&str, &str), usize)> {
        let mut counts = BTreeMap::new();
        for sample in &self.samples {
            let function = sample.user.first().map_or("no frame", Frame::name);
            *counts.entry((&*sample.comm, function)).or_default() += 1;
        }
        let mut places = Vec::from_iter(counts);
        places.sort_by_key(|&(_, count)| Reverse(count));
        places.truncate(5);
        places
    }

    /// Returns the samples whose innermost user frame is in `function`: at least `minimum`.
    pub fn within(&self, function: &str, minimum: usize) -> Result<Profile> {
        self.select(&format!("in {function}"), minimum, |sample| {
            sample.user.first().is_some_and(|f| f.name() == function)
        })
    }

    /// Fails, showing a sample, unless there are samples and `holds` is true of each.
    pub fn all(&self, claim: &str, holds: impl Fn(&Sample) -> bool) -> Result<()> {
        ensure!(
            !self.samples.is_empty(),
            "no sample {claim}: there are none"
        );
        let failed: Vec<_> = self.samples.iter().filter(|s| !holds(s)).collect();
        if let Some(first) = failed.first() {
            let (failed, total) = (failed.len(), self.samples.len());
            bail!(
                "expected that each sample {claim}; {failed} of {total} differ, such as\n{first}"
            );
        }
        Ok(())
    }

    /// Prints the share of samples of which `holds` is true, and some of the others. Fails if it
    /// is under 99.9%.
    pub fn nearly_all(&self, claim: &str, holds: impl Fn(&Sample) -> bool) -> Result<()> {
        let failed: Vec<_> = self.samples.iter().filter(|s| !holds(s)).collect();
        let total = self.samples.len();
        let passed = total - failed.len();
        let share = 100.0 * passed as f64 / total as f64;
        crate::diag!("{passed} of {total} samples ({share:.2}%) {claim}");
        for sample in failed.iter().take(5) {
            crate::diag!("but not {sample}");
        }
        ensure!(
            total > 0 && passed * 1000 >= total * 999,
            "that is under 99.9%"
        );
        Ok(())
    }

    /// Counts the samples by end reason.
    pub fn ends(&self) -> BTreeMap<&str, u64> {
        let mut ends = BTreeMap::new();
        for sample in &self.samples {
            *ends.entry(sample.end.as_str()).or_default() += 1;
        }
        ends
    }
}
