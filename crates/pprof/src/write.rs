//! From a profile to pprof's messages. IDs count up from 1, as Parca demands.

use std::io::Write;

use flate2::write::GzEncoder;
use indexmap::{IndexMap, IndexSet};
use prost::Message;
use rustc_hash::{FxBuildHasher, FxHashMap};
use sframe_unwind_common::printable;

use crate::{proto, Entry, File, Profile, Spot};

/// Whether to add what only [`Profile::decode`] reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Marks {
    With,
    Without,
}

#[derive(Default)]
struct Tables<'a> {
    strings: IndexSet<&'a str, FxBuildHasher>,
    functions: IndexSet<[u32; 2], FxBuildHasher>,
    /// By the name and the build ID of a file, its highest address and 1.
    mappings: IndexMap<[u32; 2], u64, FxBuildHasher>,
    locations: Vec<proto::Location>,
}

impl<'a> Tables<'a> {
    fn string(&mut self, text: &'a str) -> u32 {
        self.strings.insert_full(text).0 as u32
    }

    /// A mapping begins at 0, so that addresses are offsets in the file.
    fn mapping(&mut self, file: &'a File, address: u64) -> u32 {
        let key = [self.string(&file.name), self.string(&file.build_id)];
        let entry = self.mappings.entry(key);
        let id = entry.index() as u32 + 1;
        let limit = entry.or_default();
        *limit = address.saturating_add(1).max(*limit);
        id
    }

    fn location(&mut self, spot: &'a Spot, marks: Marks) -> u32 {
        let line = spot.lines.iter().map(|line| {
            let key = [self.string(&line.function), self.string(&line.source_file)];
            proto::Line {
                function_id: self.functions.insert_full(key).0 as u32 + 1,
                line: line.number,
            }
        });
        let mut location = proto::Location {
            line: line.collect(),
            id: self.locations.len() as u32 + 1,
            mapping_id: (spot.file.as_ref()).map_or(0, |file| self.mapping(file, spot.address)),
            address: spot.address,
            ..Default::default()
        };
        if marks == Marks::With {
            (location.kind, location.naming) = (spot.kind.into(), spot.naming.into());
        }
        self.locations.push(location);
        self.locations.len() as u32
    }

    fn into_message(self) -> proto::Profile {
        let function =
            |([name, filename], id): ([u32; 2], u32)| proto::Function { id, name, filename };
        let mapping =
            |(([filename, build_id], memory_limit), id): (([u32; 2], u64), u32)| proto::Mapping {
                id,
                memory_limit,
                filename,
                build_id,
                has_functions: true,
            };
        proto::Profile {
            mapping: self.mappings.into_iter().zip(1..).map(mapping).collect(),
            location: self.locations,
            function: self.functions.into_iter().zip(1..).map(function).collect(),
            string_table: self.strings.iter().map(|it| printable(it).into()).collect(),
            ..Default::default()
        }
    }
}

impl Profile {
    /// Encodes some entries with the spots that they need, and with the labels that `keeps` accepts.
    pub fn encode(&self, entries: &[Entry], keeps: impl Fn(&str) -> bool, marks: Marks) -> Vec<u8> {
        let mut tables = Tables::default();
        tables.string("");
        if let Some(program) = &self.program {
            tables.mapping(program, 0);
        }
        let (mut locations, mut label_sets) = (FxHashMap::default(), FxHashMap::default());
        let mut sample = Vec::with_capacity(entries.len());
        for entry in entries {
            let location = |&spot: &u32| {
                let new = || tables.location(&self.spots[spot as usize], marks);
                *locations.entry(spot).or_insert_with(new)
            };
            let location_id = entry.stack.iter().map(location).collect();
            let label = label_sets.entry(entry.labels).or_insert_with(|| {
                let kept = self.labels(entry).iter().filter(|label| keeps(&label.0));
                Vec::from_iter(kept.map(|(key, text)| proto::Label {
                    key: tables.string(key),
                    text: tables.string(text),
                }))
            });
            let is_marked = marks == Marks::With;
            sample.push(proto::Sample {
                location_id,
                value: vec![entry.samples, entry.weight],
                label: label.clone(),
                end: if is_marked { entry.end.into() } else { 0 },
                is_own_work: is_marked && entry.is_own_work,
            });
        }
        let [kind, unit] = &self.weight_type;
        let types = [("samples", "count"), (kind, unit)].map(|(kind, unit)| proto::ValueType {
            kind: tables.string(kind),
            unit: tables.string(unit),
        });
        let message = proto::Profile {
            period_type: types.last().cloned(),
            sample_type: types.into(),
            sample,
            time_nanos: self.start,
            duration_nanos: self.length,
            period: self.period,
            version: match marks {
                Marks::With => proto::VERSION,
                Marks::Without => 0,
            },
            ..tables.into_message()
        };
        message.encode_to_vec()
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    (gzip.write_all(bytes).and_then(|()| gzip.finish())).expect("a vector takes any bytes")
}
