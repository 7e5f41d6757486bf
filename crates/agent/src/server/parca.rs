//! Parca's `WriteRaw`, as JSON through its gateway. It keeps the labels of a series, and none within a profile.

use base64::prelude::{Engine, BASE64_STANDARD};
use serde_json::json;
use sframe_unwind_pprof::{Measure, Profile};

use super::series;

pub const PATH: &str = "/api/profiles/writeraw";

pub fn request(profile: &Profile, measure: Measure) -> Vec<u8> {
    let series = series::as_pprof(profile, measure).map(|(labels, bytes)| {
        let labels = labels
            .iter()
            .map(|(name, value)| json!({"name": name, "value": value}));
        json!({
            "labels": {"labels": Vec::from_iter(labels)},
            "samples": [{"rawProfile": BASE64_STANDARD.encode(bytes)}],
        })
    });
    let request = json!({"series": Vec::from_iter(series), "normalized": true});
    request.to_string().into_bytes()
}
