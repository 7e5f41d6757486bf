//! OTLP's profiles. Each series is a resource with one profile, and all share a dictionary.

use std::hash::Hash;

use indexmap::IndexSet;
use prost::Message;
use rustc_hash::FxBuildHasher;
use sframe_unwind_pprof::{Entry, File, Kind, Measure, Profile, Spot};

use super::otlp_proto as proto;
use super::series;

pub const PATH: &str = "/v1development/profiles";

/// Our labels, by the names that OpenTelemetry's conventions have for them.
const ATTRIBUTES: [(&str, &str); 6] = [
    ("host", "host.name"),
    ("service_name", "service.name"),
    ("process", "process.executable.name"),
    ("unit", "systemd.unit"),
    ("container", "container.id"),
    ("pod", "k8s.pod.uid"),
];

/// A table of the dictionary. It has each value once, and the zero value first.
struct Table<T>(IndexSet<T, FxBuildHasher>);

impl<T: Default + Eq + Hash> Default for Table<T> {
    fn default() -> Self {
        Table([T::default()].into_iter().collect())
    }
}

impl<T: Eq + Hash> Table<T> {
    fn index(&mut self, value: T) -> u32 {
        self.0.insert_full(value).0 as u32
    }

    fn list(self) -> Vec<T> {
        self.0.into_iter().collect()
    }
}

#[derive(Default)]
struct Tables<'a> {
    strings: Table<&'a str>,
    mappings: Table<proto::Mapping>,
    locations: Table<proto::Location>,
    functions: Table<proto::Function>,
    attributes: Table<proto::Attribute>,
    stacks: Table<proto::Stack>,
}

fn value(text: &str) -> Option<proto::AnyValue> {
    Some(proto::AnyValue {
        string_value: text.into(),
    })
}

/// A script's frame does not say what language it is in, but its file mostly does.
fn frame_type(spot: &Spot) -> Option<&'static str> {
    let file = &spot.lines[0].source_file;
    match spot.kind {
        Kind::User | Kind::Guessed => Some("native"),
        Kind::Kernel => Some("kernel"),
        Kind::Script if file.ends_with(".py") || file.starts_with("<frozen ") => Some("cpython"),
        Kind::Script if file.ends_with(".php") => Some("php"),
        Kind::Script | Kind::Gap | Kind::Root => None,
    }
}

impl<'a> Tables<'a> {
    fn attribute(&mut self, key: &'a str, text: Option<&str>) -> Vec<u32> {
        Vec::from_iter(text.map(|text| {
            self.attributes.index(proto::Attribute {
                key_strindex: self.strings.index(key),
                value: value(text),
            })
        }))
    }

    fn mapping(&mut self, file: &'a File) -> u32 {
        let build_id = Some(&*file.build_id).filter(|id| !id.is_empty());
        let mapping = proto::Mapping {
            filename_strindex: self.strings.index(&file.name),
            attribute_indices: self.attribute("process.executable.build_id.gnu", build_id),
        };
        self.mappings.index(mapping)
    }

    fn location(&mut self, spot: &'a Spot) -> u32 {
        let lines = spot.lines.iter().map(|line| proto::Line {
            function_index: self.functions.index(proto::Function {
                name_strindex: self.strings.index(&line.function),
                filename_strindex: self.strings.index(&line.source_file),
            }),
            line: line.number,
        });
        let location = proto::Location {
            lines: lines.collect(),
            mapping_index: spot.file.as_ref().map_or(0, |file| self.mapping(file)),
            address: spot.address,
            attribute_indices: self.attribute("profile.frame.type", frame_type(spot)),
        };
        self.locations.index(location)
    }

    fn value_type(&mut self, kind: &'a str, unit: &'a str) -> Option<proto::ValueType> {
        Some(proto::ValueType {
            type_strindex: self.strings.index(kind),
            unit_strindex: self.strings.index(unit),
        })
    }
}

fn resource(labels: &[(String, String)]) -> proto::Resource {
    let is_given = |name| labels.iter().any(|label| label.0 == name);
    let attribute = |(key, text): &(String, String)| {
        let known = ATTRIBUTES.iter().find(|it| it.0 == key && !is_given(it.1));
        proto::KeyValue {
            key: known.map_or(&**key, |it| it.1).into(),
            value: value(text),
        }
    };
    proto::Resource {
        attributes: labels.iter().map(attribute).collect(),
    }
}

pub fn request(profile: &Profile, measure: Measure) -> Vec<u8> {
    let mut tables = Tables::default();
    let locations: Vec<_> = profile.spots.iter().map(|it| tables.location(it)).collect();
    // Pyroscope knows profiles by exactly these types.
    let (sample_type, period_type, period) = match measure {
        Measure::Cpu => (
            tables.value_type("samples", "count"),
            tables.value_type("cpu", "nanoseconds"),
            profile.period,
        ),
        Measure::OffCpu => (tables.value_type("off_cpu", "nanoseconds"), None, 0),
    };
    let mut sample = |entry: &Entry| proto::Sample {
        stack_index: tables.stacks.index(proto::Stack {
            location_indices: Vec::from_iter(entry.stack.iter().map(|&it| locations[it as usize])),
        }),
        values: vec![match measure {
            Measure::Cpu => entry.samples,
            Measure::OffCpu => entry.weight,
        }],
    };
    let resources = series::split(profile).map(|entries| proto::ResourceProfiles {
        resource: Some(resource(profile.labels(&entries[0]))),
        scope_profiles: vec![proto::ScopeProfiles {
            scope: Some(proto::Scope {
                name: "sframe".into(),
                version: env!("CARGO_PKG_VERSION").into(),
            }),
            profiles: vec![proto::Profile {
                sample_type: sample_type.clone(),
                samples: entries.iter().map(&mut sample).collect(),
                time_unix_nano: profile.start,
                duration_nano: profile.length,
                period_type: period_type.clone(),
                period,
            }],
        }],
    });
    let request = proto::Request {
        resource_profiles: resources.collect(),
        dictionary: Some(proto::Dictionary {
            mapping_table: tables.mappings.list(),
            location_table: tables.locations.list(),
            function_table: tables.functions.list(),
            link_table: vec![proto::Link {}],
            string_table: tables.strings.0.into_iter().map(Into::into).collect(),
            attribute_table: tables.attributes.list(),
            stack_table: tables.stacks.list(),
        }),
    };
    request.encode_to_vec()
}

/// Says what a receiver has rejected of a request that it took, if anything. It does not tell which profiles.
pub fn rejection(body: &[u8]) -> Option<String> {
    let partial = proto::Response::decode(body).ok()?.partial_success?;
    (partial.rejected_profiles > 0).then(|| {
        format!(
            "the server has rejected {} of its series: {}",
            partial.rejected_profiles, partial.error_message
        )
    })
}

/// Returns the message in the answer to a request that has failed.
pub fn error(body: &[u8]) -> Option<String> {
    Some(proto::Status::decode(body).ok()?.message).filter(|message| !message.is_empty())
}
