//! Looks at the maps of the recorded processes again and again.
//!
//! A compiler may write thousands of lines a second, so being woken for each would cost more than
//! looking. The longer a map has been quiet, the less often it is looked at.

use std::fs::File;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use sframe_unwind_common::clock::{self, MILLISECOND};
use sframe_unwind_common::file::Identity;
use sframe_unwind_common::{say, task};

use super::location::Location;
use super::log::{Log, Look, MAX_BYTES};
use super::Bookmark;
use crate::jitdump::{self, Dump};
use crate::mapping::Mapping;
use crate::open::Silent;
use crate::timeline::Line;

/// The least and the most time between two looks.
const SHORTEST: u64 = 4 * MILLISECOND;
const LONGEST: u64 = 250 * MILLISECOND;
/// Between those, it is this part of the time for which nothing has happened.
const BACK_OFF: u64 = 32;
/// So many processes have their map and their `/tmp` held open.
const MAX_HOLDING: usize = 128;
/// So many jitdump files are read at a time.
const MAX_DUMPS: usize = 128;

/// A process that may write a map.
struct Watch {
    location: Location,
    /// It may have changed its root or its namespaces since `location` was found.
    may_have_moved: bool,
    /// An open map can be read to its end after the process has deleted it.
    file: Option<(Identity, File)>,
    holds: bool,
    started: u64,
    /// Its main thread has exited.
    is_exiting: bool,
    /// Its `/tmp` gave no answer, and is not asked again.
    is_silent: bool,
    /// When it last made code or wrote a line.
    active: u64,
    due: u64,
}

pub struct Follower {
    watches: FxHashMap<u32, Watch>,
    logs: FxHashMap<u32, Log>,
    dumps: FxHashMap<u32, Vec<Dump>>,
    /// By process, how much of `room` its lines have taken, and when it was last looked at.
    accounts: FxHashMap<u32, (usize, u64)>,
    /// No watch is due before this time.
    due: u64,
    holding: usize,
    room: usize,
}

impl Default for Follower {
    fn default() -> Follower {
        Follower {
            watches: FxHashMap::default(),
            logs: FxHashMap::default(),
            dumps: FxHashMap::default(),
            accounts: FxHashMap::default(),
            due: u64::MAX,
            holding: 0,
            room: MAX_BYTES,
        }
    }
}

impl Follower {
    /// Notes a mapping that may hold generated code. A `time` of 0 lies before all samples.
    pub fn mapped(&mut self, pid: u32, time: u64) {
        let Some(watch) = self.watches.get_mut(&pid) else {
            return self.watch(pid, time == 0);
        };
        watch.may_have_moved |= watch.file.is_none();
        watch.active = clock::now();
        watch.due = watch.due.min(watch.active + SHORTEST);
        self.due = self.due.min(watch.due);
    }

    /// Notes the mapping of a jitdump file, which the caller may have open.
    pub fn announced(&mut self, mapping: &Mapping, file: Option<File>, time: u64) {
        let (pid, file) = (mapping.pid, file.or_else(|| jitdump::open(mapping)));
        let Some(dump) = file.and_then(|file| Dump::new(file, pid, time)) else {
            return;
        };
        let watched = self.watches.keys().filter_map(|pid| self.dumps.get(pid));
        if watched.flatten().filter(|it| it.is_open()).count() >= MAX_DUMPS {
            return say(format_args!(
                "too many jitdump files are open; going on without that of process {pid}"
            ));
        }
        let dumps = self.dumps.entry(pid).or_default();
        if !dumps.iter().any(|it| it.reads_file_of(&dump)) {
            dumps.push(dump);
        }
        self.mapped(pid, time);
    }

    /// Notes a new address space: a child of `parent`, or else a program that `pid` has executed.
    pub fn began(&mut self, pid: u32, parent: Option<u32>) {
        let has_code = self.watches.contains_key(&parent.unwrap_or(pid));
        self.retire(pid);
        if let Some(log) = self.logs.get_mut(&pid) {
            log.inherit();
        }
        // What a file holds already must be told from what this process adds to it.
        if has_code || Location::ours(pid).find().is_some() {
            self.watch(pid, false);
        }
    }

    /// Notes the exit of a process's main thread.
    pub fn exited(&mut self, pid: u32) {
        if let Some(watch) = self.watches.get_mut(&pid) {
            watch.is_exiting = true;
            self.look(pid, false);
        }
    }

    /// Looks at the maps that are due by `time`, and returns when the next one is.
    pub fn follow(&mut self, time: u64) -> u64 {
        if self.due <= time {
            // Those that are nearly due share this waking.
            let is_due = |watch: &Watch| watch.due <= time.saturating_add(SHORTEST / 2);
            let due = self.watches.iter().filter(|(_, watch)| is_due(watch));
            for pid in due.map(|(&pid, _)| pid).collect::<Vec<_>>() {
                self.look(pid, false);
            }
            let times = self.watches.values().map(|watch| watch.due);
            self.due = times.min().unwrap_or(u64::MAX);
        }
        self.due
    }

    /// Forgets the lines of the processes that had gone by `time`, but for those of `pids`.
    pub(crate) fn keep_only(&mut self, pids: &FxHashSet<u32>, time: u64) {
        self.accounts.retain(|pid, &mut (bytes, looked)| {
            let stays = looked >= time || pids.contains(pid) || self.watches.contains_key(pid);
            if !stays {
                self.room += bytes;
                self.logs.remove(pid);
                self.dumps.remove(pid);
            }
            stays
        });
    }

    /// Bills a process for the room that has gone since there was `before`.
    fn account(&mut self, pid: u32, before: usize) {
        let (bytes, looked) = self.accounts.entry(pid).or_default();
        (*bytes, *looked) = ((*bytes + before).saturating_sub(self.room), clock::now());
    }

    /// Takes the last look.
    pub(crate) fn finish(&mut self) {
        self.follow(u64::MAX);
        self.logs.values_mut().for_each(Log::end_line);
        for dump in self.dumps.values_mut().flatten() {
            dump.finish(&mut self.room);
        }
    }

    /// Returns the lines of the address space that had the number within `life`, for `wanted` code.
    pub(crate) fn lines(
        &self,
        pid: u32,
        life: Range<u64>,
        wanted: impl Fn(&Range<u64>) -> bool,
    ) -> Vec<Line> {
        let log = self.logs.get(&pid);
        let mut listed = log.map_or_else(Vec::new, |log| log.lines(life.clone(), &wanted));
        let dumps = self.dumps.get(&pid).into_iter().flatten();
        let dumps: Vec<_> = dumps.filter(|it| life.contains(&it.mapped)).collect();
        if dumps.is_empty() {
            return listed;
        }
        let mut lines: Vec<_> = dumps.iter().flat_map(|it| it.lines(&wanted)).collect();
        // A process may write both kinds of file. The map then adds what the dump lacks.
        if listed.is_empty() {
            lines.extend(dumps.iter().filter_map(|it| it.doubt()));
        }
        let mut dumped = FxHashMap::<_, usize>::default();
        for line in &lines {
            *dumped
                .entry((line.code.start, line.name.clone()))
                .or_default() += 1;
        }
        listed.retain(|line| {
            let twins = dumped.get_mut(&(line.code.start, line.name.clone()));
            twins.filter(|it| **it > 0).map(|it| *it -= 1).is_none()
        });
        lines.append(&mut listed);
        lines.sort_by_key(|line| line.began.end);
        lines
    }

    /// Returns from where a report may read on, unless the process has left a finished map.
    pub(crate) fn bookmark(&self, pid: u32) -> Option<Bookmark> {
        let is_alive = (self.watches.get(&pid)).is_some_and(|watch| !watch.is_exiting);
        match self.logs.get(&pid).filter(|log| log.has_seen_a_file()) {
            Some(log) => is_alive.then(|| log.bookmark()),
            None => Some(Bookmark::default()),
        }
    }

    fn watch(&mut self, pid: u32, before_samples: bool) {
        let holds = self.holding < MAX_HOLDING;
        self.holding += usize::from(holds);
        let watch = Watch {
            location: Location::ours(pid),
            may_have_moved: true,
            file: None,
            holds,
            started: task::started(pid).unwrap_or(0),
            is_exiting: false,
            is_silent: false,
            active: clock::now(),
            due: 0,
        };
        self.watches.insert(pid, watch);
        self.look(pid, before_samples);
    }

    fn look(&mut self, pid: u32, before_samples: bool) {
        let Some(watch) = self.watches.get_mut(&pid) else {
            return;
        };
        let room = self.room;
        let is_same = |started: u64| started.abs_diff(watch.started) < LONGEST;
        let is_gone = watch.is_exiting && !task::started(pid).is_some_and(is_same);
        watch.look(
            pid,
            self.logs.entry(pid).or_default(),
            &mut Look {
                started: watch.started,
                before_samples,
                room: &mut self.room,
            },
        );
        for dump in self.dumps.get_mut(&pid).into_iter().flatten() {
            dump.read(&mut self.room);
        }
        self.due = self.due.min(watch.due);
        self.account(pid, room);
        if is_gone {
            self.retire(pid);
        }
    }

    fn retire(&mut self, pid: u32) {
        let room = self.room;
        for dump in self.dumps.get_mut(&pid).into_iter().flatten() {
            dump.finish(&mut self.room);
        }
        let (Some(watch), Some(log)) = (self.watches.remove(&pid), self.logs.get_mut(&pid)) else {
            return;
        };
        self.holding -= usize::from(watch.holds);
        if let Some((_, file)) = &watch.file {
            let look = &mut Look {
                started: watch.started,
                before_samples: false,
                room: &mut self.room,
            };
            log.read(file, look);
        }
        log.end_line();
        if !log.has_seen_a_file() {
            self.logs.remove(&pid);
        }
        self.account(pid, room);
    }
}

impl Watch {
    fn look(&mut self, pid: u32, log: &mut Log, look: &mut Look) {
        let now = clock::now();
        if std::mem::take(&mut self.may_have_moved) && !self.is_silent {
            if let Some(location) = Location::of(pid) {
                self.location = location;
            }
        }
        let mut has_news = (self.file.as_ref()).is_some_and(|(_, file)| log.read(file, look));
        let held = self.file.as_ref().map(|&(identity, _)| identity);
        let found = (!self.is_silent).then(|| self.location.find()).flatten();
        if let Some(found) = found.filter(|&found| Some(found) != held) {
            match self.location.open(found) {
                Ok(Some(file)) => {
                    has_news |= log.read(&file, look);
                    self.file = Some((found, file));
                }
                Ok(None) => {}
                Err(Silent) => self.is_silent = true,
            }
        }
        log.looked(now);

        if !self.holds {
            (self.location, self.file) = (Location::ours(pid), None);
            self.may_have_moved = true;
        }
        if has_news {
            self.active = now;
        }
        self.due = now + (now.saturating_sub(self.active) / BACK_OFF).clamp(SHORTEST, LONGEST);
    }
}
