//! The kinds of server: how each is set up, what it is sent, and what its answers mean.

mod otlp;
mod otlp_proto;
mod otlp_settings;
mod parca;
mod pyroscope;
mod series;

use std::time::Duration;

use anyhow::{Context, Result};
use sframe_unwind_pprof::{gzip, Measure, Profile};

pub use self::series::merge_threads;
use crate::client::{variable, Answer, Client, Settings};
use crate::options::Args;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Pyroscope,
    Parca,
    Otlp { compresses: bool },
}

pub struct Server {
    kind: Kind,
    client: Client,
}

/// What has become of a request.
pub enum Outcome {
    Taken,
    /// It would fare no better another time.
    Refused(String),
    Later {
        why: String,
        /// The pause that the server has asked for.
        wish: Option<Duration>,
        /// Another profile might get through.
        may_be_its_fault: bool,
    },
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Kind::Pyroscope => "pyroscope",
            Kind::Parca => "parca",
            Kind::Otlp { .. } => "otlp",
        }
    }

    /// Tells whether a request that has failed with this status is to be made again.
    fn retries(self, status: u16) -> bool {
        match self {
            // Its specification forbids any other.
            Kind::Otlp { .. } => matches!(status, 429 | 502..=504),
            // A wrong token or URL can be put right while the profiles wait.
            _ => !matches!(status, 400 | 413 | 422),
        }
    }
}

/// Returns the servers that options and variables name.
pub fn all(args: &Args) -> Result<Vec<Server>> {
    let common = || Settings {
        ca_file: args.ca_file.clone(),
        timeout: args.timeout,
        ..Settings::default()
    };
    let header = |name: &str, value: &str| (name.to_owned(), value.to_owned());
    let pyroscope = args.pyroscope.clone().map(|url| Settings {
        url,
        path: pyroscope::PATH,
        headers: (args.tenant.iter().map(|it| header("X-Scope-OrgID", it)))
            .chain([header("Content-Type", "application/proto")])
            .collect(),
        token_file: args.pyroscope_token_file.clone(),
        ..common()
    });
    let parca = args.parca.clone().map(|url| Settings {
        url,
        path: parca::PATH,
        headers: vec![header("Content-Type", "application/json")],
        token_file: args.parca_token_file.clone(),
        ..common()
    });
    let all = [
        pyroscope.map(|it| (Kind::Pyroscope, it)),
        parca.map(|it| (Kind::Parca, it)),
        otlp_settings::read(args, common())?,
    ];
    let server = |(kind, settings): (Kind, _)| {
        let token = variable(&format!("SFRAME_{}_TOKEN", kind.name().to_uppercase()));
        let client = Client::new(settings, token).context(kind.name())?;
        Ok(Server { kind, client })
    };
    all.into_iter().flatten().map(server).collect()
}

impl Server {
    pub fn name(&self) -> &'static str {
        self.kind.name()
    }

    /// Returns the lines to begin the log with.
    pub fn describe(&self) -> Vec<String> {
        let name = self.name();
        let careless = (self.client.is_careless())
            .then(|| format!("{name}: the token crosses the network in the clear; use https"));
        let place = format!("{name}: sending to {}", self.client.place());
        [place].into_iter().chain(careless).collect()
    }

    pub fn send(&self, profile: &Profile, measure: Measure) -> Outcome {
        let body = match self.kind {
            Kind::Pyroscope => pyroscope::request(profile, measure),
            Kind::Parca => parca::request(profile, measure),
            Kind::Otlp { compresses: false } => otlp::request(profile, measure),
            Kind::Otlp { compresses: true } => gzip(&otlp::request(profile, measure)),
        };
        match self.client.post(&body) {
            Ok(answer) => self.judge(&answer),
            Err(error) => Outcome::Later {
                why: format!("cannot send: {error:#}"),
                wish: None,
                may_be_its_fault: false,
            },
        }
    }

    fn judge(&self, answer: &Answer) -> Outcome {
        let (status, is_otlp) = (answer.status, matches!(self.kind, Kind::Otlp { .. }));
        if (200..300).contains(&status) {
            let rejection = is_otlp.then(|| otlp::rejection(&answer.body)).flatten();
            return rejection.map_or(Outcome::Taken, |why| Outcome::Refused(answer.quote(&why)));
        }
        let text = is_otlp.then(|| otlp::error(&answer.body)).flatten();
        let text = text.unwrap_or_else(|| String::from_utf8_lossy(&answer.body).into());
        let why = format!("the server answers {status} {}", answer.quote(&text));
        let why = why.trim_end().to_owned();
        match self.kind.retries(status) {
            true => Outcome::Later {
                why,
                wish: answer.retry_after,
                may_be_its_fault: matches!(status, 429 | 500),
            },
            false => Outcome::Refused(why),
        }
    }
}
