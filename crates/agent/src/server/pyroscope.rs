//! Pyroscope's `Push`, by the Connect protocol. Unlike `/ingest`, it takes many series at once.

use prost::Message;
use sframe_unwind_pprof::{Measure, Profile};

use super::series;

pub const PATH: &str = "/push.v1.PusherService/Push";

#[derive(Message)]
struct Request {
    #[prost(message, repeated, tag = "1")]
    series: Vec<Series>,
}

#[derive(Message)]
struct Series {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
}

#[derive(Message)]
struct Label {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct Sample {
    #[prost(bytes = "vec", tag = "1")]
    raw_profile: Vec<u8>,
}

pub fn request(profile: &Profile, measure: Measure) -> Vec<u8> {
    let series = series::as_pprof(profile, measure).map(|(labels, raw_profile)| Series {
        labels: Vec::from_iter(
            labels
                .into_iter()
                .map(|(name, value)| Label { name, value }),
        ),
        samples: vec![Sample { raw_profile }],
    });
    let series = series.collect();
    Request { series }.encode_to_vec()
}
