//! What the agent counts, and the endpoint at which Prometheus reads that.

use std::fmt::{Display, Write as _};
use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::time::ClockId;
use sframe_unwind_common::{clock, counted, say, task};
use sframe_unwind_recorder::status;
use sframe_unwind_report::Digest;

/// Requests are served one at a time, and each may take so long.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_REQUEST: usize = 8 << 10;

#[derive(Default)]
pub struct Number(AtomicU64);

impl Number {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// What has become of the samples for one destination.
#[derive(Default)]
pub struct Account {
    pub name: &'static str,
    pub delivered: Number,
    pub dropped: Number,
    pub failures: Number,
    /// Those of its folder or its spool.
    pub bytes: Number,
}

impl Account {
    pub fn new(name: &'static str) -> Arc<Account> {
        Arc::new(Account {
            name,
            ..Account::default()
        })
    }

    pub fn drop_samples(&self, samples: u64, why: impl Display) {
        self.dropped.add(samples);
        let samples = counted(samples, "sample");
        say(format_args!(
            "{}: dropped a profile of {samples}: {why}",
            self.name
        ));
    }
}

#[derive(Default)]
pub struct Metrics {
    pub intervals: Number,
    pub samples: Number,
    pub lost: Number,
    pub lost_records: Number,
    pub user_stacks: Number,
    pub complete: Number,
    pub accounts: Vec<Arc<Account>>,
}

impl Metrics {
    pub fn note(&self, digest: &Digest) {
        self.samples
            .add(digest.profiles.iter().map(|it| it.samples()).sum());
        self.lost.add(digest.interval.lost);
        self.lost_records.add(digest.interval.lost_records);
        self.user_stacks.add(digest.shares.with_user_stack);
        self.complete.add(digest.shares.complete);
        self.intervals.add(1);
    }

    fn text(&self) -> String {
        let mut text = String::new();
        let mut family = |name: &str, help: &str, rows: Vec<(String, f64)>| {
            let kind = if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for (labels, value) in rows {
                let _ = writeln!(text, "{name}{labels} {value}");
            }
        };
        let one = |value: Option<f64>| Vec::from_iter(value.map(|it| (String::new(), it)));
        for (name, help, number) in [
            (
                "intervals_total",
                "Intervals that were summed up.",
                &self.intervals,
            ),
            (
                "samples_total",
                "Samples that went into profiles.",
                &self.samples,
            ),
            (
                "lost_samples_total",
                "Samples that did not fit into the module's buffers.",
                &self.lost,
            ),
            (
                "lost_records_total",
                "Records of tasks and mappings that were lost.",
                &self.lost_records,
            ),
            (
                "user_stacks_total",
                "Samples that have a user stack.",
                &self.user_stacks,
            ),
            (
                "complete_stacks_total",
                "Those whose user stack is complete.",
                &self.complete,
            ),
        ] {
            family(
                &format!("sframe_{name}"),
                help,
                one(Some(number.get() as f64)),
            );
        }
        let each = |number: fn(&Account) -> &Number| {
            let row = |it: &Arc<Account>| {
                (
                    format!("{{destination=\"{}\"}}", it.name),
                    number(it).get() as f64,
                )
            };
            self.accounts.iter().map(row).collect()
        };
        family(
            "sframe_delivered_samples_total",
            "Samples that a destination has taken.",
            each(|it| &it.delivered),
        );
        family(
            "sframe_dropped_samples_total",
            "Samples that it will never get.",
            each(|it| &it.dropped),
        );
        family(
            "sframe_failed_requests_total",
            "Requests that are to be tried again.",
            each(|it| &it.failures),
        );
        family(
            "sframe_stored_bytes",
            "The size of the folder or of a spool.",
            each(|it| &it.bytes),
        );

        let seconds = clock::read(ClockId::ProcessCPUTime) as f64 / 1e9;
        let resident = task::status("self")
            .and_then(|it| it.vmrss)
            .map(|it| it as f64 * 1024.0);
        let descriptors = fs::read_dir("/proc/self/fd")
            .ok()
            .map(|it| it.count() as f64);
        family(
            "process_cpu_seconds_total",
            "The agent's time on a CPU.",
            one(Some(seconds)),
        );
        family(
            "process_resident_memory_bytes",
            "The agent's memory.",
            one(resident),
        );
        family(
            "process_open_fds",
            "The agent's open descriptors.",
            one(descriptors),
        );
        family(
            "sframe_module_table_bytes",
            "The module's memory for unwind tables.",
            one(status::table_bytes().map(|it| it as f64)),
        );
        text
    }

    fn answer(&self, mut stream: TcpStream) -> io::Result<()> {
        let (deadline, mut bytes, mut length) = (Instant::now() + PATIENCE, [0; MAX_REQUEST], 0);
        let is_for_metrics = loop {
            stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
            let read = stream.read(&mut bytes[length..])?;
            length += read;
            let mut headers = [httparse::EMPTY_HEADER; 64];
            let mut request = httparse::Request::new(&mut headers);
            if read == 0
                || !request
                    .parse(&bytes[..length])
                    .is_ok_and(|it| it.is_partial())
            {
                let path = request.path.and_then(|it| it.split('?').next());
                break (request.method, path) == (Some("GET"), Some("/metrics"));
            }
        };
        let (status, body) = match is_for_metrics {
            true => ("200 OK", self.text()),
            false => ("404 Not Found", "See /metrics.\n".into()),
        };
        let head = "Content-Type: text/plain; version=0.0.4\r\nConnection: close";
        let length = body.len();
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.write_all(
            format!("HTTP/1.1 {status}\r\n{head}\r\nContent-Length: {length}\r\n\r\n{body}")
                .as_bytes(),
        )
    }
}

/// Starts a thread that serves them, and returns its address.
pub fn serve(metrics: &Arc<Metrics>, address: SocketAddr) -> Result<SocketAddr> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot serve metrics at {address}"))?;
    let (address, metrics) = (listener.local_addr()?, metrics.clone());
    let work = move || {
        for stream in listener.incoming() {
            match stream {
                Ok(stream) => drop(metrics.answer(stream)),
                // Descriptors may be short.
                Err(_) => thread::sleep(PATIENCE),
            }
        }
    };
    thread::Builder::new()
        .spawn(work)
        .context("cannot start a thread")?;
    Ok(address)
}
