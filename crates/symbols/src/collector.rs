//! Looks up what a recording's samples need, while the recording goes on.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::calls::Calls;
use super::capture::{Capture, SharedCapture, Unread};
use super::code::Code;
use super::elf::{Elf, Facts};
use super::kernel_names::KernelNames;
use super::names::Names;
use super::object::{ObjectId, Objects, Origin, Place};
use super::perf_map::lineage;
use super::saved::{Item, Saved};
use super::search::Search;
use super::timeline::Line;

/// Going through all lines of the perf maps may take one part in so many of the time.
const LINES_RATIO: u32 = 50;

/// The places that something must be known of.
#[derive(Default)]
pub struct Wanted {
    /// Their functions.
    pub names: FxHashSet<Place>,
    /// Where the calls that end with them can lead.
    pub calls: FxHashSet<Place>,
    /// Their kind of code.
    pub kinds: Vec<Place>,
    /// No more will follow.
    pub is_last: bool,
}

/// The same within one object.
#[derive(Default)]
struct Offsets {
    names: BTreeSet<u64>,
    calls: Vec<u64>,
    kinds: Vec<u64>,
}

/// What is known of one object that was hit.
#[derive(Default)]
struct Found {
    /// The offsets whose functions, and whose calls, were looked for.
    hits: BTreeSet<u64>,
    followed: FxHashSet<u64>,
    /// They are `None` once nothing has the file mapped and its room is needed.
    names: Option<Names>,
    facts: Facts,
    items: BTreeSet<Item>,
    /// The lines that a part has had.
    told: FxHashSet<Line>,
}

pub struct Collector {
    capture: SharedCapture,
    began: u64,
    found: BTreeMap<ObjectId, Found>,
    pub kinds: FxHashMap<Place, Code>,
    kernel: KernelNames,
    lines_due: Instant,
}

impl Collector {
    /// `began` is the start of the recording, in nanoseconds since 1970.
    pub fn new(capture: SharedCapture, began: u64) -> Collector {
        Collector {
            capture,
            began,
            found: BTreeMap::new(),
            kinds: FxHashMap::default(),
            kernel: KernelNames::default(),
            lines_due: Instant::now(),
        }
    }

    /// Returns the files whose symbols could not be secured, since the last call.
    pub fn newly_unread(&self) -> Vec<Origin> {
        std::mem::take(&mut self.capture.lock().newly_unread)
    }

    /// Says why an object has no names, if none of its files was found after all.
    pub fn why_nameless(&self, objects: &Objects, object: ObjectId) -> Option<Unread> {
        let is_unseen = self.found.get(&object)?.facts.segments.is_empty();
        let cause = (self.capture.lock().unread.get(&objects[object].origin)).copied();
        cause.filter(|_| is_unseen)
    }

    /// Returns the processes whose generated code was hit, and whether any of that has a name. A
    /// forked child counts as its parent.
    pub fn generated(&self, objects: &Objects) -> BTreeMap<u32, bool> {
        let mut processes = BTreeMap::<_, bool>::new();
        for (&object, found) in self.found.iter().filter(|it| !it.1.hits.is_empty()) {
            if let (&Origin::Anonymous { pid, .. }, None) =
                (&objects[object].origin, objects[object].parent)
            {
                *processes.entry(pid).or_default() |=
                    found.told.iter().any(|it| !it.name.is_empty());
            }
        }
        processes
    }

    /// Looks places up, and returns what is new, in parts that each fit into a record.
    pub fn add(&mut self, wanted: Wanted, objects: &Objects) -> Vec<Saved> {
        let (mut parts, is_last) = (Vec::new(), wanted.is_last);
        for (object, offsets) in by_object(wanted, objects) {
            let items = self.look_up(objects, object, offsets, is_last);
            let (origin, facts) = (&objects[object].origin, &self.found[&object].facts);
            Saved::parts(&items, &|it| Saved::of(origin, facts, it), &mut parts);
        }
        if is_last {
            self.capture.lock().end();
        }
        let (are_maps_due, mut spent) =
            (is_last || Instant::now() >= self.lines_due, Duration::ZERO);
        for (&object, found) in &mut self.found {
            if are_maps_due || objects[object].origin == Origin::Kernel {
                let mut capture = self.capture.lock();
                let start = Instant::now();
                let lines = found.lines(&mut capture, objects, object);
                drop(capture);
                let part = |lines: &[Line]| Saved::new(&objects[object].origin).with_lines(lines);
                Saved::parts(&found.untold(lines), &part, &mut parts);
                spent += start.elapsed();
            }
        }
        if are_maps_due {
            self.lines_due = Instant::now() + spent * LINES_RATIO;
        }
        parts
    }

    fn look_up(
        &mut self,
        objects: &Objects,
        object: ObjectId,
        mut offsets: Offsets,
        is_last: bool,
    ) -> Vec<Item> {
        let (origin, search) = (&objects[object].origin, Search::here(self.began));
        let found = self.found.entry(object).or_default();
        let mut asked = Vec::new();
        if *origin == Origin::Kernel {
            offsets.names.retain(|&address| {
                let Some(answer) = self.kernel.find(&self.capture, address) else {
                    return true;
                };
                found.hits.insert(address);
                let item = answer
                    .map(|(code, name)| Item::Symbol(code.start, code.end - code.start, name));
                asked.extend(item.filter(|item| found.items.insert(item.clone())));
                false
            });
            if offsets.names.is_empty() {
                return asked;
            }
        }
        let (captured, root, file_kind) = {
            let mut capture = self.capture.lock();
            let kind = capture.kinds.get(origin).copied();
            (capture.take(origin), capture.root(origin), kind)
        };
        // A file that was out of reach may have been secured at a later mapping.
        if captured.is_some() && found.facts.segments.is_empty() {
            offsets.names.append(&mut found.hits);
        }
        if captured.is_some() {
            found.names = Some(Names::from_captured(origin, captured));
        }
        let names = found.names.get_or_insert_with(|| match origin {
            Origin::Kernel if is_last => {
                Names::of_kernel(offsets.names.first(), offsets.names.last())
            }
            Origin::Kernel => Names::of_kernel(None, Some(&u64::MAX)),
            _ => Names::unknown(origin),
        });

        // The file may be a container's.
        let rooted = Search {
            folders: root.into_iter().collect(),
            ..Search::here(self.began)
        };
        offsets.calls.retain(|&it| found.followed.insert(it));
        let elf = (offsets.calls.first()).and_then(|&at| names.open(origin, &rooted, at));
        let mut items = elf.map_or_else(Vec::new, |elf| {
            follow_calls(&elf, names, origin, &search, &mut offsets)
        });
        let new: BTreeSet<u64> = offsets.names.difference(&found.hits).copied().collect();
        for &offset in &new {
            if let Some((code, name)) = names.symbol(origin, &search, offset) {
                items.push(Item::Symbol(code.start, code.end - code.start, name));
            } else if let Some(code) = names.bounds(origin, &search, offset) {
                items.push(Item::Nameless(code.start, code.end - code.start));
            }
        }
        merge(&mut found.hits, new);
        for offset in offsets.kinds {
            let (_, name) = names.symbol(origin, &search, offset).unwrap_or_default();
            let code = Code::of(origin, &names.facts, file_kind, &name);
            self.kinds.insert(Place { object, offset }, code);
        }
        if found.facts.segments.is_empty() {
            found.facts = names.facts.clone();
        }
        items.retain(|item| found.items.insert(item.clone()));
        [asked, items].concat()
    }

    /// Gives up the deleted files that no sample can need any more, and others if room is short.
    ///
    /// All records up to `time` have been seen. `in_use` gives the objects that are still mapped.
    pub fn let_go(
        &mut self,
        objects: &Objects,
        time: u64,
        in_use: impl FnOnce() -> FxHashSet<ObjectId>,
    ) {
        let has_deleted = |origin: &Origin| {
            let found = objects.find(origin).and_then(|it| self.found.get(&it));
            (found.and_then(|it| it.names.as_ref())).is_some_and(Names::holds_deleted_file)
        };
        let spare = self.capture.lock().spare(has_deleted);
        if spare.is_empty() {
            return;
        }
        let in_use = in_use();
        for origin in spare {
            let object = objects.find(&origin).filter(|it| !in_use.contains(it));
            let is_gone = object.is_some() && self.capture.lock().forget(&origin, time);
            if let Some(found) = (object.filter(|_| is_gone)).and_then(|it| self.found.get_mut(&it))
            {
                found.names = None;
            }
        }
    }

    /// Returns all that is to be known of some places, and keeps no note of them.
    pub fn answer(&mut self, wanted: Wanted, objects: &Objects) -> Vec<Saved> {
        let is_last = wanted.is_last;
        if is_last {
            self.capture.lock().end();
        }
        let mut all = Vec::new();
        for (object, offsets) in by_object(wanted, objects) {
            self.look_up(objects, object, offsets, is_last);
            let found = self.found.entry(object).or_default();
            let lines = found.lines(&mut self.capture.lock(), objects, object);
            let mut saved = Saved::of(&objects[object].origin, &found.facts, &found.items);
            saved.is_final = true;
            all.push(saved.with_lines(&lines));
            (found.hits, found.items) = Default::default();
        }
        all
    }

    /// Removes the objects that are not `in_use` by `time`, and all that is known of them.
    pub fn keep_only(&mut self, objects: &mut Objects, in_use: FxHashSet<ObjectId>, time: u64) {
        let mut capture = self.capture.lock();
        for object in objects.keep_only(in_use, |origin| capture.was_mapped_since(origin, time)) {
            self.found.remove(&object);
        }
        capture.keep_only(objects, time);
    }

    /// Returns what a recording must hold to be reported anywhere.
    pub fn finish(self, objects: &Objects) -> Vec<Saved> {
        let whole = |(&object, found): (&ObjectId, &Found)| {
            let (origin, life) = (&objects[object].origin, &objects[object].life);
            let lines = found.lines(&mut self.capture.lock(), objects, object);
            let mut saved = Saved::of(origin, &found.facts, &found.items).with_lines(&lines);
            if let Origin::Anonymous { pid, .. } = *origin {
                let bookmark = self.capture.lock().perf_maps.bookmark(pid);
                saved.read = bookmark.filter(|_| life.end == u64::MAX);
            }
            saved
        };
        self.found.iter().map(whole).collect()
    }
}

impl Found {
    /// Returns the names that change with time, for the code that was hit.
    fn lines(&self, capture: &mut Capture, objects: &Objects, object: ObjectId) -> Vec<Line> {
        let is_hit = |code: &Range<u64>| {
            (self.hits.range(code.start..).next()).is_some_and(|&hit| hit < code.end)
        };
        match objects[object].origin {
            Origin::Anonymous { pid, .. } => {
                capture
                    .perf_maps
                    .lines(pid, objects[object].life.clone(), is_hit)
            }
            Origin::Kernel => capture.kernel.lines(is_hit),
            _ => Vec::new(),
        }
    }

    /// Keeps the lines that no part has had. Only their order tells which of two lines of one time
    /// replaces the other, so one that replaces a new one is told again.
    fn untold(&mut self, lines: Vec<Line>) -> Vec<Line> {
        let mut untold = Vec::<Line>::new();
        for line in lines {
            let mut same_time =
                (untold.iter().rev()).take_while(|it| it.began.end == line.began.end);
            let overlaps =
                |it: &Line| it.code.start < line.code.end && line.code.start < it.code.end;
            if self.told.insert(line.clone()) || same_time.any(overlaps) {
                untold.push(line);
            }
        }
        untold
    }
}

/// Takes no longer than inserting the smaller set into the larger one.
fn merge(set: &mut BTreeSet<u64>, mut more: BTreeSet<u64>) {
    if set.len() < more.len() {
        std::mem::swap(set, &mut more);
    }
    set.extend(more);
}

fn by_object(wanted: Wanted, objects: &Objects) -> BTreeMap<ObjectId, Offsets> {
    let mut all = BTreeMap::<_, Offsets>::new();
    // Sets are far quicker to make from offsets that are in order.
    let mut names: Vec<_> = wanted
        .names
        .iter()
        .map(|it| (it.object, it.offset))
        .collect();
    names.sort_unstable();
    for places in names.chunk_by(|a, b| a.0 == b.0) {
        for object in lineage(objects, places[0].0) {
            let offsets = places.iter().map(|it| it.1).collect();
            merge(&mut all.entry(object).or_default().names, offsets);
        }
    }
    for Place { object, offset } in wanted.calls {
        all.entry(object).or_default().calls.push(offset);
    }
    for Place { object, offset } in wanted.kinds {
        all.entry(object).or_default().kinds.push(offset);
    }
    all
}

/// Returns where the calls lead, and asks for the names of the functions that are called.
fn follow_calls(
    elf: &Elf,
    names: &mut Names,
    origin: &Origin,
    search: &Search,
    offsets: &mut Offsets,
) -> Vec<Item> {
    let Some(mut calls) = Calls::new(elf) else {
        return Vec::new();
    };
    let offset_of = |address| Some(elf.facts.rest_of_segment(address)?.offset);
    let follow = |&offset: &u64| {
        let return_address = names.address(origin, offset)?.checked_add(1)?;
        let reach = calls.reach(return_address, |address| {
            let offset = offset_of(address)?;
            let symbol = names.symbol(origin, search, offset).map(|(code, _)| code);
            symbol.or_else(|| names.bounds(origin, search, offset))
        })?;
        let in_file = |code: &Range<u64>| Some((offset_of(code.start)?, code.end - code.start));
        let reach = reach.iter().map(in_file).collect::<Option<Vec<_>>>()?;
        offsets.names.insert(reach.first()?.0);
        Some(Item::Call(offset, reach))
    };
    offsets.calls.iter().filter_map(follow).collect()
}
