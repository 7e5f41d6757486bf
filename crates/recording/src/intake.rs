//! Takes a recorder's records, secures the names that they will need, and passes them to a sink.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use sframe_unwind_common::decode;
use sframe_unwind_symbols::{is_jitdump, may_be_generated, Capture, Mapping, SharedCapture};

use crate::records::{self, Record};
use crate::{Event, Gap, Summary};

/// The longest that a record usually waits for its sink, and so the most of a file that SIGKILL loses.
pub(super) const ROUND: Duration = Duration::from_millis(250);

/// Where the records of a recording go.
pub trait Sink {
    /// Takes whole records, in the order in which buffers were emptied.
    fn append(&mut self, records: &[u8]) -> io::Result<()>;

    /// Is told of a mapping as early as can be, while its process most likely lives.
    fn mapped(&mut self, _mapping: &Mapping) {}

    /// Is told that a process has started a thread.
    fn threaded(&mut self, _pid: u32) {}

    /// Is told that a process's main thread has exited, and that its perf map has been read.
    fn exited(&mut self, _pid: u32) {}

    /// Is told that sampling has begun for all that is to be recorded.
    fn started(&mut self) {}

    /// Is told that it has had all records of tasks and mappings from before `time`.
    fn heard(&mut self, _time: u64) {}

    /// Returns how long it can wait for the next round.
    fn patience(&self) -> Duration {
        ROUND
    }

    /// Tells whether the recording is to end.
    fn has_enough(&self) -> bool {
        false
    }

    /// Is told that every buffer was emptied once since the last call, even if all were empty.
    fn end_round(&mut self) -> io::Result<()>;

    /// Is told that no record follows. Returns how the stacks ended, if it can tell.
    fn finish(self, ending: Ending) -> anyhow::Result<Option<Summary>>;
}

/// What is known of a recording only when it ends.
#[derive(Default)]
pub struct Ending {
    /// When sampling stopped, by the clock of the records.
    pub time: u64,
    pub gaps: Vec<Gap>,
    /// The identifier of a clock event, and the nanoseconds for which it ran.
    pub runtimes: Vec<(u64, u64)>,
}

/// A recording that is being made.
pub struct Intake<S> {
    sink: S,
    /// The identifier of the first event.
    id: u64,
    capture: SharedCapture,
    rewrites: Option<Arc<OwnedFd>>,
    ending: Ending,
}

impl<S: Sink> Intake<S> {
    /// Begins a recording of at least one event. `open` makes the sink, which can take names from
    /// the capture that it is given.
    pub fn new(
        events: &[Event],
        open: impl FnOnce(SharedCapture) -> io::Result<S>,
    ) -> io::Result<Self> {
        let none = || io::Error::new(io::ErrorKind::InvalidInput, "a recording needs an event");
        let id = events.first().ok_or_else(none)?.event.id;
        let capture = SharedCapture::watching();
        let rewrites = (capture.lock().writes.as_ref()).and_then(|it| it.inotify.clone());
        Ok(Intake {
            sink: open(capture.clone())?,
            id,
            capture,
            rewrites,
            ending: Ending::default(),
        })
    }

    pub fn sink(&self) -> &S {
        &self.sink
    }

    /// Notes that sampling has begun for all that is to be recorded.
    pub fn started(&mut self) {
        self.sink.started();
    }

    /// Notes that [`Intake::side_band`] has had all records from before `time`.
    pub fn heard(&mut self, time: u64) {
        self.sink.heard(time);
    }

    /// Appends whole records from the module.
    pub fn samples(&mut self, records: &[u8]) -> io::Result<()> {
        let frames = records::split(records).flat_map(records::kernel_frames);
        (self.capture.lock()).sampled_kernel(frames.map(|address| address.get()));
        self.sink.append(records)
    }

    /// Appends whole records of a perf event that ends each with a `SampleId`, or from
    /// [`side_band`](crate::side_band).
    ///
    /// The symbols of each newly mapped file are secured here, so call it soon after the mapping.
    pub fn side_band(&mut self, records: &[u8]) -> io::Result<()> {
        // perf must know each record's event. Giving them all to the first one spares the file a
        // dummy event, and an identifier for each CPU and thread that it was opened on.
        let id = self.id.to_le_bytes();
        let mut bytes = Vec::with_capacity(records.len());
        let mut capture = self.capture.lock();
        for record in records::split(records) {
            let Some(parsed) = records::parse(record) else {
                continue;
            };
            let start = bytes.len();
            bytes.extend_from_slice(&record[..record.len() - id.len()]);
            bytes.extend_from_slice(&id);
            let time = records::time(records::MMAP2, record).unwrap_or(0);
            secure(
                &mut capture,
                &mut self.sink,
                parsed,
                time,
                &mut bytes[start..],
            );
        }
        drop(capture);
        self.sink.append(&bytes)
    }

    /// Reads what is new in the perf maps whose turn has come by `time`, and returns when the next
    /// one's comes. The sooner a line is seen, the better its time is known.
    pub fn follow_perf_maps(&mut self, time: u64) -> u64 {
        self.capture.lock().perf_maps.follow(time)
    }

    /// Notes which kernel modules have come or gone. Call it first before any sample is taken.
    pub fn follow_modules(&mut self) {
        self.capture.lock().kernel.follow();
    }

    /// Marks that every buffer, the side band's too, was emptied once since the last call. Call it
    /// even if nothing has happened.
    pub fn end_round(&mut self) -> io::Result<()> {
        self.sink.end_round()
    }

    /// Returns the numbers of the inodes of mapped files that were written to since the last call.
    pub fn rewritten(&mut self) -> Vec<u64> {
        let mut capture = self.capture.lock();
        capture.listen();
        (capture.writes.as_mut()).map_or_else(Vec::new, |writes| writes.take())
    }

    /// Tells whether [`Intake::rewritten`] has news that was heard while a mapping was secured.
    pub fn has_heard_of_rewrites(&self) -> bool {
        (self.capture.lock().writes.as_ref()).is_some_and(|writes| writes.has_news())
    }

    /// Returns a descriptor that is readable when [`Intake::rewritten`] has other news.
    pub fn rewrites(&self) -> Option<BorrowedFd<'_>> {
        self.rewrites.as_ref().map(AsFd::as_fd)
    }

    /// Notes a time in which a CPU was missed.
    pub fn gap(&mut self, gap: Gap) {
        self.ending.gaps.push(gap);
    }

    /// Notes for how long a clock event ran, all of which its samples should stand for.
    pub fn ran(&mut self, id: u64, nanoseconds: u64) {
        self.ending.runtimes.push((id, nanoseconds));
    }

    /// Returns the gaps so far.
    pub fn gaps(&self) -> &[Gap] {
        &self.ending.gaps
    }

    /// Ends the recording, whose sampling stopped at `time`, and returns how its stacks ended.
    pub fn finish(self, time: u64) -> anyhow::Result<Option<Summary>> {
        self.sink.finish(Ending {
            time,
            ..self.ending
        })
    }
}

/// Secures the names that a record tells of. `bytes` are what the sink gets for it.
fn secure(
    capture: &mut Capture,
    sink: &mut impl Sink,
    record: Record,
    time: u64,
    bytes: &mut [u8],
) {
    match record {
        Record::Mapping(mut mapping) => {
            sink.mapped(&mapping);
            if is_jitdump(&mapping) {
                let held = (capture.module.as_ref()).and_then(|it| it.open(&mapping, time));
                capture.perf_maps.announced(&mapping, held, time);
            }
            capture.mapped(&mut mapping, Some(time));
            records::set_inode(bytes, &mapping.file);
            if may_be_generated(&mapping) {
                capture.perf_maps.mapped(mapping.pid, time);
            }
        }
        Record::Fork {
            pid,
            parent_pid,
            copies_mappings,
            ..
        } if pid != parent_pid => {
            capture.forked(pid, parent_pid);
            if copies_mappings {
                capture.perf_maps.began(pid, Some(parent_pid));
            }
        }
        Record::Fork { pid, .. } => sink.threaded(pid),
        Record::Comm { pid, exec, .. } if exec => capture.perf_maps.began(pid, None),
        Record::Exit { pid, tid } if pid == tid => {
            capture.perf_maps.exited(pid);
            sink.exited(pid);
        }
        Record::KernelCode {
            code,
            name,
            is_bpf,
            is_freed,
        } => {
            let name = decode(name) + if is_bpf { "\t[bpf]" } else { "" };
            capture.kernel.announce(code, &name, is_freed, time);
        }
        _ => {}
    }
}
