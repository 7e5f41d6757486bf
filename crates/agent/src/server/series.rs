//! A server keeps a series for each set of labels, so it gets none that tell threads apart.

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;
use sframe_unwind_pprof::{gzip, Entry, Marks, Measure, Profile, THREAD_LABELS};

use crate::labels::without_dots;

/// Below this, compressing a profile costs more than it saves. Both servers take either form.
const WORTH_PACKING: usize = 16 << 10;

/// Sums up the threads and processes that have the same other labels. Entries with equal labels are then neighbours.
pub fn merge_threads(profile: &Profile) -> Profile {
    let mut label_sets = IndexSet::<Vec<_>, FxBuildHasher>::default();
    let new_set = |set: &Vec<(String, String)>| {
        let kept = set.iter().filter(|it| !THREAD_LABELS.contains(&&*it.0));
        label_sets.insert_full(kept.cloned().collect()).0 as u32
    };
    let new_sets: Vec<_> = profile.label_sets.iter().map(new_set).collect();
    let mut sums = IndexMap::<_, Entry, FxBuildHasher>::default();
    for entry in &profile.entries {
        let labels = new_sets[entry.labels as usize];
        let sum = sums.entry((labels, &entry.stack)).or_insert_with(|| Entry {
            labels,
            samples: 0,
            weight: 0,
            ..entry.clone()
        });
        (sum.samples, sum.weight) = (
            sum.samples + entry.samples,
            sum.weight.saturating_add(entry.weight),
        );
    }
    let mut entries: Vec<_> = sums.into_values().collect();
    entries.sort_by_key(|entry| entry.labels);
    Profile {
        entries,
        label_sets: label_sets.into_iter().collect(),
        spots: profile.spots.clone(),
        weight_type: profile.weight_type.clone(),
        program: None,
        ..*profile
    }
}

/// Returns the entries of each series.
pub fn split(profile: &Profile) -> impl Iterator<Item = &[Entry]> {
    profile.entries.chunk_by(|a, b| a.labels == b.labels)
}

/// Returns the labels and the pprof of each series, as Pyroscope and Parca take them.
pub fn as_pprof(
    profile: &Profile,
    measure: Measure,
) -> impl Iterator<Item = (Vec<(String, String)>, Vec<u8>)> + '_ {
    let name = match measure {
        Measure::Cpu => "process_cpu",
        Measure::OffCpu => "off_cpu",
    };
    split(profile).map(move |entries| {
        let labels = profile.labels(&entries[0]).iter();
        let mut labels =
            Vec::from_iter(labels.map(|(key, value)| (without_dots(key), value.clone())));
        labels.push(("__name__".into(), name.into()));
        labels.sort();
        match profile.encode(entries, |_| false, Marks::Without) {
            bytes if bytes.len() < WORTH_PACKING => (labels, bytes),
            bytes => (labels, gzip(&bytes)),
        }
    })
}
