//! Reads requests with none of the agent's code, and holds them to each server's rules.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use base64::prelude::{Engine, BASE64_STANDARD};
use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest;
use opentelemetry_proto::tonic::common::v1::{any_value, AnyValue};
use prost::encoding::{decode_key, decode_varint, WireType};
use prost::Message;
use serde_json::Value;

use crate::receiver::Request;

pub type Labels = BTreeMap<String, String>;

/// By the type of the profile, the labels and the folded stack, the samples. A wait of the stand-in's weighs 1.
pub type Totals = BTreeMap<(String, Labels, String), u64>;

fn unpack(bytes: &[u8]) -> Vec<u8> {
    if !bytes.starts_with(&[0x1f, 0x8b]) {
        return bytes.into();
    }
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(bytes)
        .read_to_end(&mut plain)
        .unwrap();
    plain
}

/// Returns the bytes of each field with a tag. Those of a number are its varint.
fn fields(mut message: &[u8], wanted: u32) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while !message.is_empty() {
        let (tag, wire_type) = decode_key(&mut message).unwrap();
        assert!(tag < 1000, "a server has got a field of our own");
        let (before, number) = (message, decode_varint(&mut message).unwrap());
        let mut field = &before[..before.len() - message.len()];
        if wire_type == WireType::LengthDelimited {
            (field, message) = message.split_at(number as usize);
        }
        found.extend((tag == wanted).then_some(field));
    }
    found
}

fn numbers(message: &[u8], tag: u32) -> Vec<usize> {
    let (bytes, mut numbers) = (fields(message, tag).concat(), Vec::new());
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        numbers.push(decode_varint(&mut rest).unwrap() as usize);
    }
    numbers
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.into()).unwrap()
}

type Pairs = Vec<(String, String)>;

/// Returns the labels and the pprof of each series for Pyroscope or Parca.
pub fn series(request: &Request) -> Vec<(Pairs, Vec<u8>)> {
    match (&*request.path, &*request.headers["content-type"]) {
        ("/push.v1.PusherService/Push", "application/proto") => {
            assert!(request.body.len() <= 2 << 20);
            let pair = |label| (text(fields(label, 1)[0]), text(fields(label, 2)[0]));
            let one = |series| {
                (
                    Vec::from_iter(fields(series, 1).into_iter().map(pair)),
                    fields(fields(series, 2)[0], 1)[0].into(),
                )
            };
            fields(&request.body, 1).into_iter().map(one).collect()
        }
        ("/api/profiles/writeraw", "application/json") => {
            let string = |value: &Value| value.as_str().unwrap().to_owned();
            let one = |series: &Value| {
                let labels = series["labels"]["labels"].as_array().unwrap().iter();
                let profile = BASE64_STANDARD.decode(string(&series["samples"][0]["rawProfile"]));
                (
                    labels
                        .map(|it| (string(&it["name"]), string(&it["value"])))
                        .collect(),
                    profile.unwrap(),
                )
            };
            let body: Value = serde_json::from_slice(&request.body).unwrap();
            body["series"].as_array().unwrap().iter().map(one).collect()
        }
        other => panic!("no server takes {other:?}"),
    }
}

fn pprof(pairs: Vec<(String, String)>, profile: &[u8], totals: &mut Totals) {
    let mut labels = Labels::from_iter(pairs.clone());
    assert!(
        labels.len() == pairs.len() && pairs.len() <= 30 && labels.contains_key("service_name")
    );
    for (key, value) in &labels {
        assert!(
            key.chars()
                .all(|it| it.is_ascii_alphanumeric() || it == '_')
                && !value.is_empty(),
            "{key}"
        );
    }
    let strings = Vec::from_iter(fields(profile, 6).into_iter().map(text));
    let (samples, [mappings, locations, functions]) = (
        fields(profile, 2),
        [3, 4, 5].map(|tag| fields(profile, tag)),
    );
    assert!(strings[0].is_empty() && profile.len() <= 4 << 20 && samples.len() <= 16_000);
    for table in [&mappings, &locations, &functions] {
        assert!(table
            .iter()
            .zip(1..)
            .all(|(entry, id)| numbers(entry, 1) == [id]));
    }
    assert!([9, 10, 12]
        .iter()
        .all(|&tag| numbers(profile, tag).len() == 1));
    let period_type = &strings[numbers(fields(profile, 11)[0], 1)[0]];
    let kind = format!("{}:{period_type}", labels.remove("__name__").unwrap());
    for sample in samples {
        let name = |id: usize| {
            &*strings[numbers(
                functions[numbers(fields(locations[id - 1], 4)[0], 1)[0] - 1],
                2,
            )[0]]
        };
        let stack = Vec::from_iter(numbers(sample, 1).into_iter().rev().map(name)).join(";");
        assert!(fields(sample, 3).is_empty(), "Parca would lose a label");
        *totals
            .entry((kind.clone(), labels.clone(), stack))
            .or_default() += numbers(sample, 2)[0] as u64;
    }
}

pub fn otlp_request(request: &Request) -> ExportProfilesServiceRequest {
    assert_eq!(request.headers["content-type"], "application/x-protobuf");
    let body = unpack(&request.body);
    assert_eq!(
        request.headers.contains_key("content-encoding"),
        body != request.body
    );
    let decoded = ExportProfilesServiceRequest::decode(&body[..]).unwrap();
    assert_eq!(
        decoded.encode_to_vec(),
        body,
        "the official messages have no place for something"
    );
    decoded
}

pub fn string(value: &Option<AnyValue>) -> String {
    match &value.as_ref().unwrap().value {
        Some(any_value::Value::StringValue(text)) => text.clone(),
        other => panic!("{other:?}"),
    }
}

fn otlp(request: &Request, totals: &mut Totals) {
    fn check_table<T: Default + PartialEq + std::fmt::Debug>(table: &[T]) {
        assert_eq!(table[0], T::default());
        assert_eq!(
            BTreeSet::from_iter(table.iter().map(|it| format!("{it:?}"))).len(),
            table.len()
        );
    }
    let request = otlp_request(request);
    let tables = request.dictionary.unwrap();
    check_table(&tables.mapping_table);
    check_table(&tables.location_table);
    check_table(&tables.function_table);
    check_table(&tables.link_table);
    check_table(&tables.string_table);
    check_table(&tables.attribute_table);
    check_table(&tables.stack_table);
    let text = |index: i32| &*tables.string_table[index as usize];
    let name = |&location: &i32| {
        let function = tables.location_table[location as usize].lines[0].function_index;
        text(tables.function_table[function as usize].name_strindex)
    };
    for resource in request.resource_profiles {
        let attributes = resource.resource.unwrap().attributes.into_iter();
        let labels = Labels::from_iter(attributes.map(|it| (it.key, string(&it.value))));
        for profile in resource.scope_profiles.iter().flat_map(|it| &it.profiles) {
            assert!(
                !profile.samples.is_empty()
                    && profile.time_unix_nano > 0
                    && profile.duration_nano > 0
            );
            let types = profile.sample_type.iter().chain(&profile.period_type);
            let kind =
                Vec::from_iter(types.flat_map(|it| [it.type_strindex, it.unit_strindex].map(text)))
                    .join(":");
            for sample in &profile.samples {
                let stack = tables.stack_table[sample.stack_index as usize]
                    .location_indices
                    .iter();
                let stack = Vec::from_iter(stack.rev().map(name)).join(";");
                *totals
                    .entry((kind.clone(), labels.clone(), stack))
                    .or_default() += sample.values[0] as u64;
            }
        }
    }
}

pub fn request(request: &Request, totals: &mut Totals) {
    match request.headers["content-type"].contains("x-protobuf") {
        true => otlp(request, totals),
        false => (series(request).into_iter())
            .for_each(|(labels, it)| pprof(labels, &unpack(&it), totals)),
    }
}
