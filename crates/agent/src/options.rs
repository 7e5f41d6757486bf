//! The command line. Each option also has a variable, which is how the service is configured.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use sframe_unwind_common::parse;

use crate::labels;
use crate::store::Bound;

pub const DEFAULT_DIR: &str = "/var/lib/sframe/profiles";

/// Sample the whole machine all the time, into a folder or to Pyroscope, Parca or an OTLP receiver
#[derive(clap::Args)]
pub struct Args {
    /// Samples a second on each busy CPU
    #[arg(short = 'F', long, env = "SFRAME_FREQ", value_name = "HZ", default_value_t = 19, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    pub(crate) freq: u64,
    /// The time that each profile covers
    #[arg(long, env = "SFRAME_INTERVAL", value_name = "TIME", default_value = "10s", value_parser = parse::duration)]
    pub(crate) interval: Duration,
    /// Also sample where threads wait
    #[arg(long, env = "SFRAME_OFF_CPU", value_parser = BoolishValueParser::new())]
    pub(crate) off_cpu: bool,
    /// Give every sample this label. May be repeated
    #[arg(long, env = "SFRAME_LABELS", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = labels::parse)]
    pub(crate) label: Vec<(String, String)>,
    /// Serve metrics for Prometheus at a port of loopback, or at ADDRESS:PORT [default: 9477]
    #[arg(long, env = "SFRAME_METRICS", value_name = "PORT", num_args = 0..=1, default_missing_value = "9477", value_parser = address)]
    pub(crate) metrics: Option<SocketAddr>,

    /// Write profiles to this folder [default without a server: /var/lib/sframe/profiles]
    #[arg(long, env = "SFRAME_DIR", help_heading = "Folder")]
    pub(crate) dir: Option<PathBuf>,
    /// Remove the oldest profiles beyond a size such as 500M, an age such as 12h, or both
    #[arg(long, env = "SFRAME_KEEP", value_name = "LIMIT", default_value = "1G,7d", value_delimiter = ',', value_parser = bound, help_heading = "Folder")]
    pub(crate) keep: Vec<Bound>,

    /// Send profiles to Pyroscope, such as http://localhost:4040
    #[arg(
        long,
        env = "SFRAME_PYROSCOPE",
        hide_env_values = true,
        value_name = "URL",
        help_heading = "Servers"
    )]
    pub(crate) pyroscope: Option<String>,
    /// Send them to Parca, such as http://localhost:7070
    #[arg(
        long,
        env = "SFRAME_PARCA",
        hide_env_values = true,
        value_name = "URL",
        help_heading = "Servers"
    )]
    pub(crate) parca: Option<String>,
    /// Experimental: send them as OTLP 1.10 over HTTP, such as to http://localhost:4318. OTEL_EXPORTER_OTLP_* apply
    #[arg(long, value_name = "URL", help_heading = "Servers")]
    pub(crate) otlp: Option<String>,
    /// A file with Pyroscope's token, or with USER:PASSWORD [default: the variable SFRAME_PYROSCOPE_TOKEN]
    #[arg(
        long,
        env = "SFRAME_PYROSCOPE_TOKEN_FILE",
        value_name = "FILE",
        requires = "pyroscope",
        help_heading = "Servers"
    )]
    pub(crate) pyroscope_token_file: Option<PathBuf>,
    /// The same for Parca [default: SFRAME_PARCA_TOKEN]
    #[arg(
        long,
        env = "SFRAME_PARCA_TOKEN_FILE",
        value_name = "FILE",
        requires = "parca",
        help_heading = "Servers"
    )]
    pub(crate) parca_token_file: Option<PathBuf>,
    /// The same for OTLP [default: SFRAME_OTLP_TOKEN]
    #[arg(
        long,
        env = "SFRAME_OTLP_TOKEN_FILE",
        value_name = "FILE",
        help_heading = "Servers"
    )]
    pub(crate) otlp_token_file: Option<PathBuf>,
    /// Pyroscope's tenant
    #[arg(
        long,
        env = "SFRAME_TENANT",
        value_name = "NAME",
        requires = "pyroscope",
        help_heading = "Servers"
    )]
    pub(crate) tenant: Option<String>,
    /// Trust the certificates in this PEM file, and not the system's
    #[arg(
        long,
        env = "SFRAME_CA_FILE",
        value_name = "FILE",
        help_heading = "Servers"
    )]
    pub(crate) ca_file: Option<PathBuf>,
    /// How long a request may take
    #[arg(long, env = "SFRAME_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = parse::duration, help_heading = "Servers")]
    pub(crate) timeout: Duration,
    /// The folder in which profiles wait for their servers
    #[arg(
        long,
        env = "SFRAME_SPOOL",
        value_name = "DIR",
        default_value = "/var/lib/sframe/spool",
        help_heading = "Servers"
    )]
    pub(crate) spool: PathBuf,
    /// How much may wait for each; the oldest is dropped first
    #[arg(long, env = "SFRAME_SPOOL_SIZE", value_name = "SIZE", default_value = "256M", value_parser = size, help_heading = "Servers")]
    pub(crate) spool_size: u64,
}

fn size(text: &str) -> Result<u64, &'static str> {
    let bytes = parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim());
    let has_unit = text.trim().ends_with(char::is_alphabetic);
    (bytes.ok().filter(|&bytes| has_unit && bytes >= 4096))
        .ok_or("give a size with a unit and of at least 4K, such as 500M or 2G")
}

/// `5m` is minutes, and `5M` megabytes.
fn bound(text: &str) -> Result<Bound, &'static str> {
    let text = text.trim();
    let age = (!text.ends_with('M')).then(|| humantime::parse_duration(text).ok());
    match age.flatten().filter(|age| !age.is_zero()) {
        Some(age) => Ok(Bound::Age(age)),
        None => (size(text).map(Bound::Bytes))
            .map_err(|_| "give a size such as 500M or 2G, or an age such as 90m, 12h or 7d"),
    }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.trim_start_matches("localhost").trim_start_matches(':');
    (port.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into()))
        .or(text.parse())
        .map_err(|_| "give a port, or an address such as 0.0.0.0:9477 or [::1]:9477")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_a_size_or_an_age() {
        let minutes = |count: u64| Ok(Bound::Age(Duration::from_secs(60 * count)));
        assert_eq!(bound("5m"), minutes(5));
        assert_eq!(bound(" 2 hours"), minutes(120));
        for text in ["5M", "5MiB", "5mb", "5 MB"] {
            assert_eq!(bound(text), Ok(Bound::Bytes(5 << 20)), "{text}");
        }
        for bad in ["", "5000", "0s", "0G", "-1G", "1B", "ever"] {
            assert!(bound(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_port_alone_is_on_loopback() {
        for text in ["80", ":80", "localhost:80"] {
            assert_eq!(address(text).unwrap().to_string(), "127.0.0.1:80");
        }
        assert_eq!(address("[::]:80").unwrap().to_string(), "[::]:80");
        assert!(address("70000").is_err());
    }
}
