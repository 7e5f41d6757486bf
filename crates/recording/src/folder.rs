//! The agent's folder as a source of samples. Each sum is given as so many samples of equal weight.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{anyhow, bail, Result};
use rustc_hash::FxHashMap;
use sframe_unwind::abi::{self, SampleHead};
use sframe_unwind::stack::{self, End};
use sframe_unwind_common::{counted, say};
use sframe_unwind_pprof::{Entry, FileName, Kind, Measure, Profile, Spot};
use sframe_unwind_symbols::{FileId, Mapping, Objects, Place, Saved, Space};
use zerocopy::little_endian::U64;

use crate::{
    Course, Description, EventInfo, Losses, Replayed, Role, Sample, Source, Trailer, UserStack,
    Visitor,
};

type Labels = [(String, String)];

/// What to take of a folder.
pub struct Choice {
    /// In milliseconds since 1970. An interval counts if its middle is among them.
    pub times: Range<i64>,
    pub accepts: Box<dyn Fn(&Labels) -> bool>,
}

/// A spot, and where it is in the objects of a replay.
pub struct Placed {
    pub spot: Spot,
    pub place: Option<Place>,
}

pub struct Folder {
    path: PathBuf,
    name: String,
    files: Vec<FileName>,
    choice: Choice,
    /// What each event measures.
    measures: Vec<Measure>,
    host: Option<String>,
    description: Description,
    trailer: Trailer,
}

fn event(measure: Measure) -> EventInfo {
    let off_cpu = measure == Measure::OffCpu;
    EventInfo {
        name: if off_cpu { "off-cpu" } else { "cpu-clock" }.into(),
        id: measure as u64 + 1,
        off_cpu,
        clock: !off_cpu,
        arguments: Vec::new(),
        role: Role::Plain,
    }
}

fn local_time(name: &FileName) -> String {
    let time = jiff::Timestamp::from_millisecond(name.time).unwrap_or_default();
    let time = time.to_zoned(jiff::tz::TimeZone::system());
    time.strftime("%F %T").to_string()
}

impl Folder {
    /// An error is a sentence without its subject.
    pub fn open(path: &Path, choice: Choice) -> Result<Folder> {
        let mut files = FileName::list(path).map_err(|error| anyhow!("cannot be read: {error}"))?;
        files.sort_unstable();
        let Some((first, last)) = files.first().zip(files.last()) else {
            bail!("is a folder with no profile by `sframe agent`; name that agent's --dir, or a recording");
        };
        let has = format!("{} to {}", local_time(first), local_time(last));
        files.retain(|name| choice.times.contains(&name.time));
        let read = |name: &FileName| Profile::read(&path.join(name.to_string()));
        let first = files.iter().find_map(|it| read(it).ok());
        let Some((first, last)) = first.zip(files.iter().rev().find_map(|it| read(it).ok())) else {
            match files.first().map(|name| (name, read(name))) {
                Some((name, Err(error))) => bail!("has no profile to read there: {name} {error}"),
                _ => bail!("has no profile of that time; it reaches from {has}"),
            }
        };
        let is_there = |measure: &Measure| files.iter().any(|it| it.measure == *measure);
        let measures: Vec<_> = Measure::ALL.into_iter().filter(is_there).collect();
        let host = first.entries.first().and_then(|it| first.label(it, "host"));
        Ok(Folder {
            path: path.into(),
            name: path.to_string_lossy().into(),
            host: host.map(Into::into),
            description: Description {
                events: measures.iter().copied().map(event).collect(),
                boot_id: String::new(),
                wall_time: first.start,
                start_time: Some(first.start),
            },
            trailer: Trailer {
                end_time: Some(last.start.saturating_add(last.length)),
                ..Trailer::default()
            },
            files,
            choice,
            measures,
        })
    }

    /// Adds the times that it covers to its name, to tell it from another part of the same folder.
    pub fn name_by_time(&mut self) {
        let [first, last] = [0, self.files.len() - 1].map(|at| local_time(&self.files[at]));
        self.name += &format!(" from {first} to {last}");
    }
}

/// The spots of all files so far.
#[derive(Default)]
struct Spots {
    list: Vec<Placed>,
    indices: FxHashMap<Spot, U64>,
    objects: Objects,
}

impl Spots {
    fn index(&mut self, spot: &Spot) -> U64 {
        self.indices.get(spot).copied().unwrap_or_else(|| {
            let (index, place) = (U64::new(self.list.len() as u64), self.place(spot));
            self.indices.insert(spot.clone(), index);
            let spot = spot.clone();
            self.list.push(Placed { spot, place });
            index
        })
    }

    fn place(&mut self, spot: &Spot) -> Option<Place> {
        let file = spot.file.as_ref()?;
        let digits = file.build_id.as_bytes().chunks(2);
        let bytes = digits.map(|it| u8::from_str_radix(std::str::from_utf8(it).ok()?, 16).ok());
        self.objects.place(&Mapping {
            pid: 0,
            start: 0,
            size: 0,
            offset: spot.address,
            file: FileId::BuildId(bytes.collect::<Option<_>>()?),
            path: file.name.as_bytes(),
        })
    }
}

impl Source for Folder {
    fn name(&self) -> &str {
        &self.name
    }

    fn description(&self) -> &Description {
        &self.description
    }

    fn trailer(&self) -> &Trailer {
        &self.trailer
    }

    fn host(&self) -> Option<String> {
        self.host.clone()
    }

    fn is_summed(&self) -> bool {
        true
    }

    fn take_symbols(&mut self) -> Vec<Saved> {
        Vec::new()
    }

    fn replay(&self, visitor: &mut dyn Visitor) -> Result<Replayed> {
        let (mut spots, mut unread, mut refused) = (Spots::default(), Vec::new(), (0, 0));
        for (number, name) in self.files.iter().enumerate() {
            visitor.progress(number as f64 / self.files.len() as f64);
            let profile = match Profile::read(&self.path.join(name.to_string())) {
                Ok(profile) => profile,
                Err(error) => {
                    unread.push(format!("{name} {error}"));
                    continue;
                }
            };
            let indices: Vec<_> = profile.spots.iter().map(|it| spots.index(it)).collect();
            let event = self.measures.partition_point(|it| *it < name.measure);
            for entry in &profile.entries {
                let is_accepted = (self.choice.accepts)(profile.labels(entry));
                refused = (refused.0 + u64::from(!is_accepted), refused.1 + 1);
                if is_accepted {
                    give(visitor, (&profile, entry), event, &indices, &spots)?;
                }
            }
        }
        if let Some(example) = unread.first() {
            let files = counted(unread.len() as u64, "file");
            say(format_args!(
                "{}: going on without {files}; {example}",
                self.name
            ));
        }
        if refused.0 > 0 && refused.0 == refused.1 {
            bail!("has no sample of that time with the labels that --label asks for");
        }
        Ok(Replayed {
            objects: spots.objects,
            losses: Losses::default(),
            last_time: self.trailer.end_time.unwrap_or(0),
        })
    }
}

fn give(
    visitor: &mut dyn Visitor,
    (profile, entry): (&Profile, &Entry),
    event: usize,
    indices: &[U64],
    spots: &Spots,
) -> Result<()> {
    let kind = |&spot: &u32| profile.spots[spot as usize].kind;
    let stack = entry.stack.iter().filter(|it| kind(it) != Kind::Root);
    let frames = Vec::from_iter(stack.clone().map(|&spot| indices[spot as usize]));
    let in_kernel = stack.clone().take_while(|it| kind(it) == Kind::Kernel);
    let (kernel, addresses) = frames.split_at(in_kernel.count());
    let sources = Vec::from_iter(stack.skip(kernel.len()).map(|spot| match kind(spot) {
        Kind::Guessed => stack::Source::FramePointer as u8,
        _ => stack::Source::EhFrame as u8,
    }));
    let label = |key| profile.label(entry, key).unwrap_or_default();
    let [pid, tid] = ["pid", "tid"].map(|key| label(key).parse::<i32>().unwrap_or(0) as u32);
    let [comm, process] = ["comm", "process"].map(|key| Rc::from(label(key)));
    let mut head = SampleHead {
        pid,
        tid,
        time: profile.start.saturating_add(profile.length / 2),
        ..SampleHead::default()
    };
    head.header.misc = abi::MISC_OWN_WORK * u16::from(entry.is_own_work);
    let mut sample = Sample {
        event,
        role: Role::Plain,
        head: &head,
        offset: 0,
        comm: &comm,
        process: &process,
        weight: 0,
        cookie: None,
        kernel,
        user: UserStack {
            addresses,
            sources: &sources,
            end: End::from_u8(entry.end).unwrap_or(End::Unsupported),
            fields: &[],
        },
        spots: Some(&spots.list),
        space: &Space::default(),
        objects: &spots.objects,
        asked: &[],
        fields: &[],
        course: Course::Instant,
    };
    let (share, rest) = (entry.weight / entry.samples, entry.weight % entry.samples);
    (0..entry.samples).try_for_each(|number| {
        sample.weight = share + u64::from(number < rest);
        visitor.sample(&sample)
    })
}
