//! Posts to one URL. No text that leaves this file holds a secret.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{anyhow, bail, ensure, Context, Result};
use base64::prelude::{Engine, BASE64_STANDARD};
use jiff::fmt::rfc2822::DateTimeParser;
use ureq::http::header::{AUTHORIZATION, RETRY_AFTER};
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri};
use ureq::tls::{parse_pem, Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};
use ureq::Agent;

/// So much of an answer is read, and so much of that is shown.
const MAX_ANSWER: u64 = 64 << 10;
const MAX_SHOWN: usize = 300;

#[derive(Default)]
pub struct Settings {
    pub url: String,
    /// What is added to the URL's path, unless that ends with it.
    pub path: &'static str,
    pub headers: Vec<(String, String)>,
    /// Those that are never shown.
    pub secret_headers: Vec<(String, String)>,
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// The files of a certificate and of its key.
    pub identity: Option<[PathBuf; 2]>,
    pub timeout: Duration,
}

pub struct Client {
    agent: Agent,
    url: Uri,
    headers: HeaderMap,
    /// It is read for each request, since tokens are renewed.
    token_file: Option<PathBuf>,
    token: Option<String>,
}

pub struct Answer {
    pub status: u16,
    pub body: Vec<u8>,
    pub retry_after: Option<Duration>,
    secrets: Vec<String>,
}

pub fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(value).filter(|value| !value.is_empty())
}

fn parse_url(text: &str, path: &str) -> Result<Uri> {
    let url = text.trim().parse::<Uri>().ok();
    let url =
        url.filter(|it| matches!(it.scheme_str(), Some("http" | "https")) && it.host() != Some(""));
    let url = url.context("give a URL that begins with http:// or https://")?;
    ensure!(
        !url.authority().is_some_and(|it| it.as_str().contains('@')),
        "a password in a URL is there for all users to see; put USER:PASSWORD into the token's file or variable"
    );
    let whole = match url.path().trim_end_matches('/') {
        _ if path.is_empty() => url.path().into(),
        start => format!("{}{path}", start.strip_suffix(path).unwrap_or(start)),
    };
    let query = url.query().map_or_else(String::new, |it| format!("?{it}"));
    let mut parts = url.into_parts();
    parts.path_and_query = Some((whole + &query).parse()?);
    Ok(parts.try_into()?)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    let pem = read(path)?;
    let all = Vec::from_iter(parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    }));
    ensure!(
        !all.is_empty(),
        "{} has no certificate in PEM's format",
        path.display()
    );
    Ok(all)
}

#[expect(deprecated, reason = "the other provider takes minutes to build")]
fn tls(settings: &Settings) -> Result<TlsConfig> {
    let roots = settings.ca_file.as_deref().map(certificates).transpose()?;
    let identity = settings.identity.as_ref().map(|[chain, key]| {
        let no_key = |_| anyhow!("{} has no key in PEM's format", key.display());
        let key = PrivateKey::from_pem(&read(key)?).map_err(no_key)?;
        anyhow::Ok(ClientCert::new_with_certs(&certificates(chain)?, key))
    });
    let config = TlsConfig::builder()
        .root_certs(roots.map_or(RootCerts::PlatformVerifier, RootCerts::from))
        .client_cert(identity.transpose()?)
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    Ok(config.build())
}

impl Client {
    /// `token` counts unless there is a file for it.
    pub fn new(settings: Settings, token: Option<String>) -> Result<Client> {
        let mut headers = HeaderMap::new();
        for (all, is_secret) in [(&settings.headers, false), (&settings.secret_headers, true)] {
            for (name, value) in all {
                let (Ok(name), Ok(mut value)) =
                    (name.parse::<HeaderName>(), value.parse::<HeaderValue>())
                else {
                    bail!("the name or the value of a header has a character that HTTP does not allow");
                };
                value.set_sensitive(is_secret);
                headers.insert(name, value);
            }
        }
        // A redirection could lead the headers to another host.
        let config = Agent::config_builder()
            .tls_config(tls(&settings)?)
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(settings.timeout))
            .user_agent(concat!("sframe/", env!("CARGO_PKG_VERSION")));
        let client = Client {
            agent: config.build().into(),
            url: parse_url(&settings.url, settings.path)?,
            headers,
            token_file: settings.token_file,
            token,
        };
        client.headers_now().map(|_| client)
    }

    /// Returns its URL without the query, which may be a secret.
    pub fn place(&self) -> String {
        self.url.to_string().split('?').take(1).collect()
    }

    /// Tells whether a secret would cross the network in the clear.
    pub fn is_careless(&self) -> bool {
        let has_secret = self.token.is_some()
            || self.token_file.is_some()
            || self.headers.contains_key(AUTHORIZATION);
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host
            .parse()
            .map_or(host == "localhost", |it: std::net::IpAddr| it.is_loopback());
        has_secret && !is_local && self.url.scheme_str() == Some("http")
    }

    /// Returns the headers with the token as it is now, and all that must not be shown.
    fn headers_now(&self) -> Result<(HeaderMap, Vec<String>)> {
        let from_file = self.token_file.as_deref().map(read).transpose()?;
        let from_file = from_file.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let (mut headers, mut secrets) = (self.headers.clone(), Vec::new());
        if let Some(token) = from_file.as_ref().or(self.token.as_ref()) {
            let token = token.trim_start_matches('\u{feff}').trim();
            ensure!(
                !token.is_empty() && !token.contains(char::is_control),
                "a token is one line of text that is not empty"
            );
            let mut value = HeaderValue::try_from(match token.split_once(':') {
                _ if token.starts_with("Bearer ") || token.starts_with("Basic ") => token.into(),
                Some((_, password)) => {
                    secrets.push(password.to_owned());
                    format!("Basic {}", BASE64_STANDARD.encode(token))
                }
                None => format!("Bearer {token}"),
            })?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let values = headers.values().filter(|it| it.is_sensitive());
        let words = values.filter_map(|it| it.to_str().ok()?.rsplit(' ').next());
        let query = self.url.query().into_iter().flat_map(|it| it.split('&'));
        secrets.extend(
            words
                .chain(query.filter_map(|it| it.split('=').next_back()))
                .map(Into::into),
        );
        Ok((headers, secrets))
    }

    pub fn post(&self, body: &[u8]) -> Result<Answer> {
        let (headers, secrets) = self.headers_now()?;
        let mut request = self.agent.post(&self.url);
        request
            .headers_mut()
            .into_iter()
            .for_each(|all| all.extend(headers.clone()));
        let (head, body) = request.send(body)?.into_parts();
        let wish = (head.headers.get(RETRY_AFTER)).and_then(|it| it.to_str().ok());
        let mut answer = Answer {
            status: head.status.as_u16(),
            body: Vec::new(),
            retry_after: wish.and_then(retry_after),
            secrets,
        };
        // The status has told what became of the profile.
        let _ = (body.into_reader().take(MAX_ANSWER)).read_to_end(&mut answer.body);
        Ok(answer)
    }
}

/// Reads a number of seconds, or a date.
fn retry_after(text: &str) -> Option<Duration> {
    text.trim()
        .parse()
        .map(Duration::from_secs)
        .ok()
        .or_else(|| {
            let time = DateTimeParser::new().parse_timestamp(text).ok()?;
            time.duration_since(jiff::Timestamp::now()).try_into().ok()
        })
}

impl Answer {
    /// Makes some of the server's text fit for the log. It may repeat what it was sent.
    pub fn quote(&self, text: &str) -> String {
        let secrets = self.secrets.iter().filter(|it| !it.is_empty());
        let text = secrets.fold(text.trim().to_owned(), |text, it| {
            text.replace(it, "[secret]")
        });
        text.chars().take(MAX_SHOWN).collect()
    }
}
