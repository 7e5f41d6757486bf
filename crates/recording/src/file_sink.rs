//! Writes a recording, so that it can be read at whatever moment the writing stops.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use sframe_unwind::abi;
use sframe_unwind_common::clock::{self, MILLISECOND};
use sframe_unwind_symbols::SharedCapture;
use zerocopy::IntoBytes;

use crate::layout::{self, Description, Trailer};
use crate::memo::Memo;
use crate::namer::{Findings, Namer};
use crate::{perf_header, records, Ending, Event, Shortfall, Sink, Summary};

/// How often names are looked for, and how often a recording of waits notes the time.
const NAMING_INTERVAL: u64 = 1000 * MILLISECOND;
const TIME_INTERVAL: u64 = 250 * MILLISECOND;
/// The copy of the description lies past this offset, and so in another page.
const COPY_AFTER: u64 = 16 << 10;

/// A `perf.data` file that is being written.
pub struct FileSink {
    file: File,
    events: Vec<Event>,
    /// It is `None` once the file has its copy.
    description: Option<Description>,
    capture: SharedCapture,
    /// There is none for a file that cannot be read back.
    namer: Option<Namer>,
    /// When the namer was last told to read on, and when the time was last noted.
    named: u64,
    noted: u64,
    data_start: u64,
    data_end: u64,
    round_start: u64,
}

impl FileSink {
    /// Begins a recording in an empty `file`, open to read and write.
    pub fn create(file: File, events: &[Event], capture: SharedCapture) -> io::Result<FileSink> {
        let description = Description::new(events);
        let json = serde_json::to_vec(&description)?;
        // They come last, so the others keep their indices.
        let events = &events[..events.partition_point(|event| !event.role.is_derived())];
        let numbers = [layout::VERSION, json.len() as u32];
        let mut preamble = [layout::MAGIC, numbers.as_bytes(), &[0; 16], &json].concat();
        preamble.resize(preamble.len().next_multiple_of(8), 0);

        let head = perf_header::head(events, &preamble);
        file.write_all_at(&head, 0)?;
        let start = head.len() as u64;
        let spawn = || {
            Namer::spawn(
                file.try_clone()?,
                start,
                description.clone(),
                capture.clone(),
            )
        };
        let namer = file.metadata()?.is_file().then(spawn).transpose()?;
        let mut sink = FileSink {
            file,
            events: events.to_vec(),
            description: Some(description),
            capture,
            namer,
            named: clock::now(),
            noted: clock::now(),
            data_start: start,
            data_end: start,
            round_start: 0,
        };
        // perf refuses a file without any record.
        sink.end_round()?;
        Ok(sink)
    }

    /// Returns the bytes written so far.
    pub fn size(&self) -> u64 {
        self.data_end
    }

    fn shortfalls(&self, findings: &Findings, runtimes: &[(u64, u64)]) -> Vec<Shortfall> {
        let of = |(event, &(samples, weight)): (&Event, &(u64, u64))| {
            let &(_, ran) = runtimes.iter().find(|it| it.0 == event.event.id)?;
            let asked = match event.event.flags & abi::Event::FREQUENCY {
                0 => event.event.period,
                _ => (1000 * MILLISECOND).checked_div(event.event.period)?,
            };
            let period = weight.checked_div(samples).unwrap_or(asked);
            let shortfall = Shortfall {
                event: event.name.clone(),
                sampled: weight.saturating_add(period.saturating_mul(findings.lost_samples)),
                ran,
            };
            shortfall.is_notable(period).then_some(shortfall)
        };
        self.events
            .iter()
            .zip(&findings.totals)
            .filter_map(of)
            .collect()
    }

    fn write_data_size(&self) -> io::Result<()> {
        let size = self.data_end - self.data_start;
        self.file
            .write_all_at(&size.to_le_bytes(), layout::DATA_SECTION_AT + 8)
    }
}

impl Sink for FileSink {
    /// After an error the file still holds whole records, and `finish` may still be tried.
    fn append(&mut self, records: &[u8]) -> io::Result<()> {
        if let Some(description) = self.description.take_if(|_| self.data_end > COPY_AFTER) {
            self.append(&copy_of(description))?;
        }
        let result = self.file.write_all_at(records, self.data_end);
        let start = self.data_end;
        if result.is_ok() {
            self.data_end += records.len() as u64;
        } else if let Ok(metadata) = self.file.metadata() {
            let written = metadata.len().saturating_sub(self.data_end) as usize;
            let whole = records::split(&records[..written.min(records.len())]);
            self.data_end += whole.map(|record| record.len() as u64).sum::<u64>();
            let _ = self.file.set_len(self.data_end);
            let _ = self.write_data_size();
        }
        if let Some(namer) = &mut self.namer {
            namer.show(&records[..(self.data_end - start) as usize], start);
        }
        result
    }

    fn heard(&mut self, time: u64) {
        self.namer.iter_mut().for_each(|namer| namer.heard(time));
    }

    /// It also stores the names that have been found.
    fn end_round(&mut self) -> io::Result<()> {
        let (now, is_quiet) = (clock::now(), self.round_start == self.data_end);
        let mut records = Vec::new();
        if !is_quiet {
            records.extend(records::END_OF_ROUND.as_bytes());
        }
        records.extend(self.namer.iter().flat_map(Namer::memos));
        // The threads that sleep on are owed their time, even if no record comes any more.
        if now >= self.noted + TIME_INTERVAL && self.events.iter().any(|event| event.off_cpu) {
            self.noted = now;
            records.extend(Memo::Time(now).encode());
        }
        if !records.is_empty() {
            self.append(&records)?;
            self.round_start = self.data_end;
            self.write_data_size()?;
        }
        let is_due = now >= self.named + NAMING_INTERVAL || self.capture.lock().is_filling();
        if let Some(namer) = self.namer.as_mut().filter(|_| is_due) {
            self.named = now;
            namer.advance(is_quiet, None);
        }
        Ok(())
    }

    /// Stores the symbols that the samples need. Returns no summary if the file cannot be read back,
    /// as with `/dev/null`.
    fn finish(mut self, ending: Ending) -> anyhow::Result<Option<Summary>> {
        let end_time = ending.time;
        let Some(namer) = self.namer.take() else {
            return Ok(None);
        };
        self.write_data_size()?;
        let (findings, mut memos) = namer.finish(end_time)?;
        let shortfalls = self.shortfalls(&findings, &ending.runtimes);
        memos.extend(Memo::Time(end_time).encode());
        memos.extend(self.description.take().into_iter().flat_map(copy_of));
        self.append(&memos)?;
        self.write_data_size()?;

        let summary = Summary {
            shortfalls: shortfalls.clone(),
            ..findings.summary
        };
        let file = self.file;
        let (bitmap, features) = perf_header::features(&self.events, self.data_end);
        let trailer = serde_json::to_vec(&Trailer {
            end_time: Some(end_time),
            objects: findings.objects,
            gaps: ending.gaps,
            shortfalls,
        })?;
        let section = [self.data_end + features.len() as u64, trailer.len() as u64];
        if let Err(error) = file.write_all_at(&[features, trailer].concat(), self.data_end) {
            let _ = file.set_len(self.data_end);
            return Err(error.into());
        }
        file.write_all_at(&bitmap.to_le_bytes(), layout::FEATURES_AT)?;
        file.write_all_at(section.as_bytes(), layout::TRAILER_SECTION_AT)?;
        Ok(Some(summary))
    }
}

fn copy_of(description: Description) -> Vec<u8> {
    Memo::Description(description).encode()
}
