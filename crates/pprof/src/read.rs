//! From a file of the agent's to a profile in which every index holds.

use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{anyhow, ensure, Context, Result};
use flate2::read::GzDecoder;
use indexmap::IndexSet;
use prost::Message;

use crate::{proto, Entry, File, Line, Profile, Spot};

/// The most bytes of one profile, unpacked, and the most samples that it may stand for.
const MAX_BYTES: u64 = 256 << 20;
const MAX_SAMPLES: u64 = 1 << 28;

impl Profile {
    /// Reads a file that was written with [`Marks::With`](crate::Marks). An error is a sentence without its subject.
    pub fn read(path: &Path) -> Result<Profile> {
        let file = fs::File::open(path).map_err(|error| anyhow!("cannot be opened: {error}"))?;
        let mut bytes = Vec::new();
        (GzDecoder::new(file).take(MAX_BYTES + 1))
            .read_to_end(&mut bytes)
            .map_err(|error| anyhow!("is damaged: {error}"))?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "has over {} MiB when unpacked",
            MAX_BYTES >> 20
        );
        Profile::decode(&bytes)
    }

    /// Does the same for one that is unpacked.
    pub fn decode(bytes: &[u8]) -> Result<Profile> {
        let message =
            proto::Profile::decode(bytes).map_err(|error| anyhow!("is damaged: {error}"))?;
        ensure!(message.version != 0, "was not written by `sframe agent`");
        ensure!(
            message.version <= proto::VERSION,
            "is from a later release; upgrade sframe"
        );
        let profile = convert(&message).context("is damaged: its parts do not fit together")?;
        let counts = profile.entries.iter().map(|entry| entry.samples);
        ensure!(
            counts.fold(0, u64::saturating_add) <= MAX_SAMPLES,
            "has over {MAX_SAMPLES} samples"
        );
        Ok(profile)
    }
}

fn by_id<T>(table: &[T], id: u32) -> Option<&T> {
    table.get(id.checked_sub(1)? as usize)
}

fn convert(message: &proto::Profile) -> Option<Profile> {
    // Each use of a text makes a copy, and a small file could use a long one very often.
    let room = std::cell::Cell::new(MAX_BYTES);
    let text = |index: u32| {
        let text = message.string_table.get(index as usize)?;
        room.set(room.get().checked_sub(text.len() as u64)?);
        Some(text.clone())
    };
    let line = |line: &proto::Line| {
        let function = by_id(&message.function, line.function_id)?;
        Some(Line {
            function: text(function.name)?,
            source_file: text(function.filename)?,
            number: line.line,
        })
    };
    let file = |id| {
        let mapping = by_id(&message.mapping, id)?;
        Some(File {
            name: text(mapping.filename)?,
            build_id: text(mapping.build_id)?,
        })
    };
    let spot = |location: &proto::Location| {
        location.line.first()?;
        Some(Spot {
            kind: location.kind(),
            naming: location.naming(),
            file: match location.mapping_id {
                0 => None,
                id => Some(file(id)?),
            },
            address: location.address,
            lines: location.line.iter().map(line).collect::<Option<_>>()?,
        })
    };

    let mut label_sets = IndexSet::new();
    let mut entries = Vec::with_capacity(message.sample.len());
    for sample in &message.sample {
        let index = |&id: &u32| by_id(&message.location, id).map(|_| id - 1);
        let [samples @ (1..), weight] = sample.value[..] else {
            return None;
        };
        entries.push(Entry {
            stack: sample
                .location_id
                .iter()
                .map(index)
                .collect::<Option<_>>()?,
            labels: label_sets.insert_full(&sample.label).0 as u32,
            samples,
            weight,
            end: sample.end.try_into().ok()?,
            is_own_work: sample.is_own_work,
        });
    }
    let label = |label: &proto::Label| Some((text(label.key)?, text(label.text)?));
    let label_sets = label_sets.iter().map(|set| set.iter().map(label).collect());
    let weight_type = message.sample_type.get(1)?;
    Some(Profile {
        start: message.time_nanos,
        length: message.duration_nanos,
        weight_type: [text(weight_type.kind)?, text(weight_type.unit)?],
        period: message.period,
        program: None,
        spots: message.location.iter().map(spot).collect::<Option<_>>()?,
        label_sets: label_sets.collect::<Option<_>>()?,
        entries,
    })
}
