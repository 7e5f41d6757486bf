//! Sums up samples as a profile for pprof.

use std::io::Write;
use std::rc::Rc;

use anyhow::Result;
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use sframe_unwind::stack::End;
use sframe_unwind_pprof::{self as pprof, gzip, Entry, File, Line, Marks, Naming, Profile, Spot};
use sframe_unwind_recording::{EventInfo, Role, Sample};
use sframe_unwind_symbols::{Function, ObjectId, Objects};

use super::frame::{Frame, Kind};
use super::frames::{FrameId, Frames};
use super::labels::{cut_off, OWN_WORK};
use super::samples::Samples;
use super::stacks::{Stacks, Total};

/// Whose samples some are.
#[derive(PartialEq, Eq, Hash)]
pub struct Owner {
    pub pid: u32,
    pub tid: u32,
    pub comm: Rc<str>,
    pub process: Rc<str>,
    pub cgroup: Option<u64>,
    /// It has no program, as a thread of the kernel's has none.
    pub is_kernels: bool,
}

impl Owner {
    pub fn thread_labels(&self) -> Vec<(String, String)> {
        let [pid, tid] = [self.pid, self.tid].map(|id| (id as i32).to_string());
        let keys = pprof::THREAD_LABELS.map(String::from).into_iter();
        keys.zip([self.comm.to_string(), pid, tid]).collect()
    }
}

/// A profile in the making.
#[derive(Default)]
pub(super) struct Sums {
    /// By the index of the owner, the end, whether it is the module's work, and the spots.
    stacks: Stacks,
    owners: IndexSet<Owner, FxBuildHasher>,
    spots: Vec<Spot>,
    /// By frame, its spot and 1, or else 0.
    of_frames: Vec<u32>,
    key: Vec<u32>,
}

impl Sums {
    pub fn add(&mut self, sample: &Sample, stack: &[FrameId], frames: &Frames) {
        let (owner, _) = self.owners.insert_full(Owner {
            pid: sample.head.pid,
            tid: sample.head.tid,
            comm: sample.comm.clone(),
            process: sample.process.clone(),
            cgroup: sample.cgroup(),
            is_kernels: sample.space.program.is_none() && sample.user.end == End::NoUserStack,
        });
        self.key.clear();
        let is_own_work = sample.is_own_work().into();
        (self.key).extend([owner as u32, sample.user.end as u32, is_own_work]);
        self.of_frames.resize(frames.list.len(), 0);
        for &id in stack {
            let number = &mut self.of_frames[id as usize];
            if *number == 0 {
                self.spots.push(spot(&frames[id], frames));
                *number = self.spots.len() as u32;
            }
            self.key.push(*number - 1);
        }
        self.stacks.add(&self.key, sample.weight);
    }

    /// Is told that frames will be numbered anew.
    pub fn forget_frames(&mut self) {
        self.of_frames.clear();
    }

    /// Returns the profile, which lacks its times.
    pub fn finish(
        mut self,
        event: &EventInfo,
        labels: impl FnMut(&Owner) -> Vec<(String, String)>,
    ) -> Profile {
        let mut stacks = self.stacks.into_vec();
        stacks.sort_unstable_by(|a, b| (b.1.weight, &a.0).cmp(&(a.1.weight, &b.0)));
        let total = (stacks.iter()).fold(Total::default(), |total, it| total.plus(it.1));
        let mut roots = FxHashMap::default();
        let entry = |(key, total): (Box<[u32]>, Total)| {
            let (end, is_own_work, mut stack) = (key[1] as u8, key[2] != 0, key[3..].to_vec());
            let root = (is_own_work.then(|| OWN_WORK.into()))
                .or_else(|| End::from_u8(end).and_then(cut_off))
                .or(stack.is_empty().then(|| "[unknown]".into()));
            stack.extend(root.map(|name: String| {
                *roots.entry(name).or_insert_with_key(|name| {
                    self.spots.push(Spot::root(name.clone()));
                    self.spots.len() as u32 - 1
                })
            }));
            Entry {
                stack,
                labels: key[0],
                samples: total.samples,
                weight: total.weight,
                end,
                is_own_work,
            }
        };
        Profile {
            entries: stacks.into_iter().map(entry).collect(),
            weight_type: weight_type(event).map(String::from),
            period: total.weight.checked_div(total.samples).unwrap_or(0),
            spots: self.spots,
            label_sets: self.owners.iter().map(labels).collect(),
            ..Profile::default()
        }
    }
}

fn weight_type(event: &EventInfo) -> [&str; 2] {
    match (event.off_cpu || event.role == Role::Looks, event.clock) {
        (true, _) => ["off_cpu", "nanoseconds"],
        (_, true) => ["cpu", "nanoseconds"],
        _ if event.is_timed() => [&event.name, "nanoseconds"],
        _ if event.is_in_bytes() => [&event.name, "bytes"],
        _ => [&event.name, "count"],
    }
}

fn file(object: ObjectId, name: &str, frames: &Frames) -> File {
    File {
        name: name.into(),
        build_id: frames.symbols.build_id(object).unwrap_or_default().into(),
    }
}

fn spot(frame: &Frame, frames: &Frames) -> Spot {
    let lines = frame.functions().map(|(function, scope, _)| Line {
        function,
        source_file: scope.source_file.clone().unwrap_or_default(),
        number: scope.line.unwrap_or(0),
    });
    let mut lines: Vec<_> = lines.collect();
    lines.reverse();
    // The kernel's addresses are secret, and of no use to pprof.
    let place = frame.place.filter(|place| place.object != Objects::KERNEL);
    let mapped = frame.place.zip(frame.file.as_ref());
    Spot {
        kind: match frame.kind {
            Kind::Kernel => pprof::Kind::Kernel,
            Kind::Guessed => pprof::Kind::Guessed,
            Kind::Script => pprof::Kind::Script,
            Kind::CutOff => pprof::Kind::Gap,
            _ => pprof::Kind::User,
        },
        naming: match (&frame.own.function, &frame.function) {
            (None, Function::Nameless(_)) => Naming::Address,
            (None, Function::Unknown) => Naming::File,
            _ => Naming::Symbol,
        },
        file: mapped.map(|(place, name)| file(place.object, name, frames)),
        address: place.map_or(0, |place| place.offset),
        lines,
    }
}

pub(super) fn write(samples: &mut Samples, out: &mut impl Write) -> Result<()> {
    let (mut sums, mut first_time) = (Sums::default(), u64::MAX);
    let mut programs = FxHashMap::<ObjectId, Total>::default();
    samples.for_each(|sample, stack, frames| {
        sums.add(sample, stack, frames);
        if let Some(program) = sample.space.program {
            programs.entry(program).or_default().add(sample.weight);
        }
        first_time = first_time.min(sample.head.time);
        Ok(())
    })?;

    let (description, trailer) = (samples.source.description(), samples.source.trailer());
    let start = description.start_time.unwrap_or(first_time);
    let heaviest = programs.iter().max_by_key(|&(id, it)| (it.weight, id));
    let profile = Profile {
        start: description.wall_time,
        length: trailer.end_time.unwrap_or(0).saturating_sub(start),
        program: heaviest.map(|(&id, _)| file(id, &samples.objects[id].name, &samples.frames)),
        ..sums.finish(samples.event(), Owner::thread_labels)
    };
    let encoded = profile.encode(&profile.entries, |_| true, Marks::Without);
    Ok(out.write_all(&gzip(&encoded))?)
}
