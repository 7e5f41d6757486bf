//! The labels of a sample. They keep to Pyroscope's limits, which are the strictest.

use anyhow::{ensure, Result};
use sframe_unwind_common::host_name;
use sframe_unwind_pprof::THREAD_LABELS;
use sframe_unwind_report::Owner;

use crate::cgroups::Cgroups;

/// A series may have 30, and ours take up to 7.
const MAX_LABELS: usize = 20;
const MAX_KEY: usize = 1024;
const MAX_VALUE: usize = 2048;
/// These differ among samples, so they cannot be given.
const OWN: [&str; 4] = ["process", "unit", "container", "pod"];

/// Parses `KEY=VALUE`.
pub fn parse(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE")?;
    let key = key.trim();
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "_.".contains(it);
    if !key.starts_with(|it: char| it.is_ascii_alphabetic()) || !key.chars().all(is_allowed) {
        return Err("a key begins with a letter, and has only letters, digits, _ and .");
    } else if OWN.contains(&key) || THREAD_LABELS.contains(&key) {
        return Err("the agent gives each sample that label itself");
    } else if value.is_empty() || value.contains(char::is_control) {
        return Err("a value is a line of text that is not empty");
    } else if key.len() > MAX_KEY || value.len() > MAX_VALUE {
        return Err("a key has at most 1024 bytes, and a value 2048");
    }
    let key = key.replace("service.name", "service_name");
    Ok((key, value.into()))
}

/// Returns a key as Prometheus's data model takes it.
pub fn without_dots(key: &str) -> String {
    key.replace('.', "_")
}

pub struct Labels {
    given: Vec<(String, String)>,
    pub cgroups: Cgroups,
    host: String,
}

impl Labels {
    pub fn new(given: &[(String, String)]) -> Result<Labels> {
        ensure!(
            given.len() <= MAX_LABELS,
            "give at most {MAX_LABELS} labels"
        );
        for (index, (key, _)) in given.iter().enumerate() {
            let is_same = |other: &(String, String)| without_dots(&other.0) == without_dots(key);
            ensure!(
                !given[..index].iter().any(is_same),
                "the label {key} is given twice"
            );
        }
        Ok(Labels {
            given: given.into(),
            cgroups: Cgroups::of_machine(),
            host: host_name(),
        })
    }

    pub fn of(&mut self, owner: &Owner) -> Vec<(String, String)> {
        let group = owner.cgroup.and_then(|id| self.cgroups.find(id));
        let group = group.cloned().unwrap_or_default();
        let process = Some(&*owner.process).filter(|it| !it.is_empty());
        let process = process.unwrap_or("[unnamed]");
        // A user's session or a container runs all kinds of programs.
        let unit = group.unit.as_deref().filter(|_| group.container.is_none());
        let service = match unit.and_then(|it| it.strip_suffix(".service")) {
            Some(name) if !name.is_empty() => name,
            _ if owner.is_kernels => "kernel",
            _ => process,
        };
        let own = [
            ("host", Some(&*self.host)),
            ("service_name", Some(service)),
            ("process", Some(process)),
            ("unit", group.unit.as_deref()),
            ("container", group.container.as_deref()),
            ("pod", group.pod.as_deref()),
        ];
        let is_given = |key| self.given.iter().any(|given| given.0 == key);
        let own = (own.into_iter().filter(|it| !is_given(it.0)))
            .filter_map(|(key, value)| Some((key.into(), value?.into())));
        (own.chain(self.given.iter().cloned())
            .chain(owner.thread_labels()))
        .collect()
    }

    /// Is told that an interval has been labelled.
    pub fn end_interval(&mut self) {
        self.host = host_name();
        self.cgroups.end_interval();
    }
}
