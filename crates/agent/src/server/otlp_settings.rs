//! The variables `OTEL_EXPORTER_OTLP_*`. Of each, the one with `PROFILES_` in its name comes first.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{bail, ensure, Context, Result};
use percent_encoding::percent_decode_str;

use super::{otlp, Kind};
use crate::client::{variable, Settings};
use crate::options::Args;

const PREFIX: &str = "OTEL_EXPORTER_OTLP_";

fn own(name: &str) -> Option<String> {
    variable(&format!("{PREFIX}PROFILES_{name}"))
}

fn any(name: &str) -> Option<String> {
    own(name).or_else(|| variable(&format!("{PREFIX}{name}")))
}

fn headers() -> Result<Vec<(String, String)>> {
    let list = any("HEADERS").unwrap_or_default();
    let pairs = list.split(',').filter(|pair| !pair.trim().is_empty());
    let header = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let value = percent_decode_str(value.trim()).decode_utf8().ok()?;
        Some((name.trim().into(), value.into()))
    };
    let headers = pairs.map(header).collect::<Option<_>>();
    headers.with_context(|| format!("{PREFIX}HEADERS is not of the form NAME=VALUE,NAME=VALUE"))
}

/// Returns how to reach the receiver, if `--otlp` or a variable names one.
pub(super) fn read(args: &Args, common: Settings) -> Result<Option<(Kind, Settings)>> {
    let (url, path) = match (&args.otlp, own("ENDPOINT"), any("ENDPOINT")) {
        (Some(base), ..) => (base.clone(), otlp::PATH),
        (_, Some(whole), _) => (whole, ""),
        (_, _, Some(base)) => (base, otlp::PATH),
        _ => return Ok(None),
    };
    ensure!(
        any("PROTOCOL").is_none_or(|it| it == "http/protobuf"),
        "the agent speaks OTLP only as http/protobuf; set {PREFIX}PROFILES_PROTOCOL to that, and name the receiver's port for HTTP"
    );
    let compresses = match any("COMPRESSION").as_deref() {
        None | Some("gzip") => true,
        Some("none") => false,
        Some(_) => bail!("{PREFIX}COMPRESSION is neither gzip nor none"),
    };
    let timeout = any("TIMEOUT").map(|it| {
        let milliseconds = it.parse::<u32>().ok().filter(|&it| it > 0);
        milliseconds
            .with_context(|| format!("{PREFIX}TIMEOUT is not a number of milliseconds above 0"))
    });
    let identity = match ["CLIENT_CERTIFICATE", "CLIENT_KEY"].map(any) {
        [Some(certificate), Some(key)] => Some([certificate, key].map(PathBuf::from)),
        [None, None] => None,
        _ => bail!("set both {PREFIX}CLIENT_CERTIFICATE and {PREFIX}CLIENT_KEY, or neither"),
    };
    let own_headers = [("Content-Type", "application/x-protobuf")].into_iter();
    let own_headers = own_headers.chain(compresses.then_some(("Content-Encoding", "gzip")));
    let settings = Settings {
        url,
        path,
        headers: Vec::from_iter(own_headers.map(|(name, value)| (name.into(), value.into()))),
        secret_headers: headers()?,
        token_file: args.otlp_token_file.clone(),
        ca_file: any("CERTIFICATE").map(PathBuf::from).or(common.ca_file),
        identity,
        timeout: (timeout.transpose()?)
            .map_or(common.timeout, |it| Duration::from_millis(it.into())),
    };
    Ok(Some((Kind::Otlp { compresses }, settings)))
}
