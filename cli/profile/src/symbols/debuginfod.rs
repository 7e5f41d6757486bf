//! Fetches debug files from the servers in `DEBUGINFOD_URLS`, into the cache that gdb and perf use.
//!
//! Plain HTTP is built in. For anything else, `curl` brings the system's TLS and proxy settings.

use std::cell::Cell;
use std::env;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{bail, ensure, Context, Result};

use super::elf::Elf;
use crate::say;

const DEFAULT_TIMEOUT: u64 = 90;

struct Server {
    url: String,
    /// It has failed, and is not asked again.
    broken: Cell<bool>,
}

pub(crate) struct Debuginfod {
    servers: Vec<Server>,
    cache: PathBuf,
    /// Seconds.
    timeout: u64,
}

impl Debuginfod {
    /// Returns a client if the environment names a server.
    pub fn from_env() -> Option<Debuginfod> {
        let server = |url: &str| Server {
            url: url.trim_end_matches('/').into(),
            broken: false.into(),
        };
        let servers: Vec<_> = env::var("DEBUGINFOD_URLS")
            .ok()?
            .split_whitespace()
            .map(server)
            .collect();
        let folder = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let cache = folder("DEBUGINFOD_CACHE_PATH").unwrap_or_else(|| {
            let base = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
            base.unwrap_or_else(env::temp_dir).join("debuginfod_client")
        });
        let timeout = env::var("DEBUGINFOD_TIMEOUT")
            .ok()
            .and_then(|value| value.parse().ok());
        let timeout = timeout
            .filter(|&seconds| seconds > 0)
            .unwrap_or(DEFAULT_TIMEOUT);
        (!servers.is_empty()).then_some(Debuginfod {
            servers,
            cache,
            timeout,
        })
    }

    pub(super) fn debug_file(&self, id: &str) -> Option<Elf> {
        // The ID comes from a recording, and goes into a path.
        if !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        let cached = Elf::open(&self.cache.join(id).join("debuginfo"));
        cached
            .filter(|elf| elf.facts.build_id.as_deref() == Some(id))
            .or_else(|| {
                self.servers
                    .iter()
                    .filter(|server| !server.broken.get())
                    .find_map(|server| {
                        self.fetch(&server.url, id).unwrap_or_else(|error| {
                            server.broken.set(true);
                            say(format_args!("going on without {}: {error:#}", server.url));
                            None
                        })
                    })
            })
    }

    fn fetch(&self, server: &str, id: &str) -> Result<Option<Elf>> {
        let unwritable = || format!("cannot write to {}", self.cache.display());
        fs::create_dir_all(&self.cache).with_context(unwritable)?;
        let download = tempfile::NamedTempFile::new_in(&self.cache).with_context(unwritable)?;
        let url = format!("{server}/buildid/{id}/debuginfo");
        if io::stderr().is_terminal() {
            let _ = writeln!(io::stderr(), "\r\x1b[Ksframe: fetching {url}");
        }
        if !self.get(&url, download.as_file())? {
            return Ok(None);
        }
        let elf =
            Elf::open(download.path()).filter(|elf| elf.facts.build_id.as_deref() == Some(id));
        ensure!(
            elf.is_some(),
            "its answer for build ID {id} is not that file"
        );
        let folder = self.cache.join(id);
        fs::create_dir_all(&folder).with_context(unwritable)?;
        download
            .persist(folder.join("debuginfo"))
            .with_context(unwritable)?;
        Ok(elf)
    }

    /// Writes the resource to `file`. Returns `false` if the server does not have it.
    fn get(&self, url: &str, mut file: &File) -> Result<bool> {
        let proxied = ["http_proxy", "all_proxy", "ALL_PROXY"]
            .iter()
            .any(|name| env::var_os(name).is_some());
        if url.starts_with("http://") && !proxied {
            let request = minreq::get(url)
                .with_timeout(self.timeout)
                .with_follow_redirects(false);
            let mut response = request.send_lazy()?;
            match response.status_code {
                200 => return Ok(io::copy(&mut response, &mut file).map(|_| true)?),
                404 => return Ok(false),
                // The redirection may well lead to HTTPS.
                300..=399 => {}
                status => bail!("it answered with status {status}"),
            }
        }

        let timeout = self.timeout.to_string();
        let output = Command::new("curl")
            .args(["--silent", "--show-error", "--fail", "--location"])
            .args([
                "--connect-timeout",
                &timeout,
                "--speed-time",
                &timeout,
                "--url",
                url,
            ])
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .output()
            .context("it needs `curl`, which could not be run")?;
        let message = String::from_utf8_lossy(&output.stderr);
        match output.status.code() {
            Some(0) => Ok(true),
            // An HTTP error, and a `file:` URL that leads nowhere.
            Some(22) if message.contains("404") => Ok(false),
            Some(37) => Ok(false),
            _ => bail!("{}", message.trim()),
        }
    }
}
