//! Takes the profiles of each interval to the folder and to the spools.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use sframe_unwind_common::{counted, say};
use sframe_unwind_pprof::{gzip, Entry, FileName, Marks, Measure, Profile};
use sframe_unwind_report::{Digest, Digester, Owner};

use crate::labels::Labels;
use crate::metrics::{self, Account, Metrics};
use crate::options::{Args, DEFAULT_DIR};
use crate::server;
use crate::spool::Spool;
use crate::store::Store;

/// A file of a spool is one request. Pyroscope takes 16,000 entries and 4 MiB in a profile, and bursts of 2 MiB.
const MAX_ENTRIES: usize = 8000;
const MAX_BYTES: usize = 1 << 20;
/// How long the servers have for the last profiles, before those are left to the next start.
const FAREWELL: Duration = Duration::from_secs(3);

pub struct Delivery {
    labels: Labels,
    folder: Option<(Store, Arc<Account>)>,
    spools: Vec<Arc<Spool>>,
    metrics: Arc<Metrics>,
    /// What to say once the recording has begun.
    first_words: Vec<String>,
}

impl Delivery {
    pub fn new(args: &Args) -> Result<Delivery> {
        let (labels, servers) = (Labels::new(&args.label)?, server::all(args)?);
        let default = servers.is_empty().then_some(Path::new(DEFAULT_DIR));
        let folder = (args.dir.as_deref().or(default)).map(|dir| Store::open(dir, &args.keep));
        let folder = folder.transpose()?.map(|it| (it, Account::new("folder")));
        let mut first_words = Vec::new();
        first_words
            .extend((folder.iter()).map(|it| format!("writing to {}", it.0.folder.display())));
        first_words.extend(servers.iter().flat_map(server::Server::describe));
        let spools = servers
            .into_iter()
            .map(|it| Spool::open(it, &args.spool, args.spool_size));
        let spools = spools.collect::<Result<Vec<_>>>()?;

        let accounts = (folder.iter().map(|it| &it.1)).chain(spools.iter().map(|it| &it.account));
        let metrics = Arc::new(Metrics {
            accounts: accounts.cloned().collect(),
            ..Metrics::default()
        });
        if let Some(address) = args.metrics {
            let address = metrics::serve(&metrics, address)?;
            first_words.push(format!("metrics are at http://{address}/metrics"));
        }
        spools.iter().try_for_each(Spool::start)?;
        Ok(Delivery {
            labels,
            folder,
            spools,
            metrics,
            first_words,
        })
    }

    /// Returns what says the first words.
    pub fn announcer(&mut self) -> impl FnOnce() + 'static {
        let words = std::mem::take(&mut self.first_words);
        || words.into_iter().for_each(say)
    }

    fn deliver(&mut self, profile: &Profile, measure: Measure) {
        let name = |part| FileName::of(profile, measure, part);
        if let Some((store, account)) = &mut self.folder {
            let bytes = gzip(&profile.encode(&profile.entries, |_| true, Marks::With));
            match store.add(name(0), &bytes) {
                Ok(()) => account.delivered.add(profile.samples()),
                Err(error) => account.drop_samples(profile.samples(), error),
            }
            while let Some(old) = store.excess(name(0).time, None) {
                store.remove(old);
            }
            account.bytes.set(store.bytes());
        }
        if !self.spools.is_empty() {
            let (merged, mut parts) = (server::merge_threads(profile), Vec::new());
            cut(&merged, &merged.entries, &mut parts);
            for ((bytes, samples), part) in parts.iter().zip(0..) {
                (self.spools.iter()).for_each(|spool| spool.add(name(part), bytes, *samples));
            }
        }
    }

    /// Gives the servers a moment for what waits, and says what has become of all samples.
    pub fn finish(self) {
        let deadline = Instant::now() + FAREWELL;
        self.spools.iter().for_each(|spool| spool.hurry());
        let waiting = Vec::from_iter(self.spools.iter().map(|spool| spool.close(deadline)));
        if !self.first_words.is_empty() {
            return;
        }
        let Metrics { samples, lost, .. } = &*self.metrics;
        let taken = counted(samples.get() + lost.get(), "sample");
        say(format_args!("{taken} taken, {} lost", lost.get()));
        let waiting = self.folder.iter().map(|_| 0).chain(waiting);
        for (account, waiting) in self.metrics.accounts.iter().zip(waiting) {
            let rest = match waiting {
                0 => String::new(),
                _ => format!(
                    "; {} left for the next start",
                    counted(waiting as u64, "file")
                ),
            };
            let (delivered, dropped) = (account.delivered.get(), account.dropped.get());
            say(format_args!(
                "{}: {delivered} delivered, {dropped} dropped{rest}",
                account.name
            ));
        }
    }
}

/// Encodes entries in parts that each fit into a request, and counts the samples of each.
fn cut(profile: &Profile, entries: &[Entry], parts: &mut Vec<(Vec<u8>, u64)>) {
    let bytes =
        (entries.len() <= MAX_ENTRIES).then(|| profile.encode(entries, |_| true, Marks::With));
    match bytes.filter(|bytes| bytes.len() <= MAX_BYTES || entries.len() == 1) {
        Some(bytes) => parts.push((gzip(&bytes), entries.iter().map(|it| it.samples).sum())),
        None => {
            (entries.chunks(entries.len().div_ceil(2))).for_each(|half| cut(profile, half, parts))
        }
    }
}

impl Digester for Delivery {
    fn cgroup(&mut self, id: u64, path: &[u8]) {
        self.labels.cgroups.learn(id, path);
    }

    fn labels(&mut self, owner: &Owner) -> Vec<(String, String)> {
        self.labels.of(owner)
    }

    fn take(&mut self, digest: Digest) {
        self.labels.end_interval();
        let (lost, lost_records) = (digest.interval.lost, digest.interval.lost_records);
        if lost > 0 {
            say(format_args!(
                "lost {}, as the agent fell behind",
                counted(lost, "sample")
            ));
        }
        if lost_records > 0 {
            let records = counted(lost_records, "record");
            say(format_args!(
                "lost {records} of tasks and mappings, so some frames may lack their names"
            ));
        }
        self.metrics.note(&digest);
        for (profile, measure) in digest.profiles.iter().zip(Measure::ALL) {
            if !profile.entries.is_empty() {
                self.deliver(profile, measure);
            }
        }
    }
}
