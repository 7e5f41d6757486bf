//! The code that the kernel loads and unloads during a recording.
//!
//! By the end, kallsyms may lack it, or have other code at its addresses. The kernel reports BPF
//! programs and trampolines in records. Modules have none, so their list is watched. Their symbols
//! are slow to read, so that is left to another thread, and done only for one that comes. Of the others,
//! each function is asked for when it first has a sample.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::mem;
use std::ops::Range;
use std::thread::{self, JoinHandle};

use rustc_hash::FxHashSet;
use sframe_unwind_common::clock::{self, MILLISECOND};

use super::kernel_names::Answer;
use super::modules::{self, Functions, Module};
use super::timeline::Line;

/// The least time between two looks at the modules.
const INTERVAL: u64 = 20 * MILLISECOND;
/// It cannot go while there is a recording.
const OUR_MODULE: &str = "sframe_unwind";

struct Stay {
    /// When the module came, or `0..0` if that was before the recording.
    came: Range<u64>,
    functions: Option<Functions>,
    /// Until it has all: by their starts, the ends and names of some, and when each was asked for.
    asked: BTreeMap<u64, (u64, String, u64)>,
}

impl Stay {
    fn knows(&self, address: u64) -> bool {
        (self.asked.range(..=address).next_back()).is_some_and(|(_, it)| address < it.0)
    }

    /// Returns the functions that were asked for, and nameless ones for the rest of its text.
    fn known(&self, text: Range<u64>) -> Functions {
        let (mut functions, mut done) = (Vec::new(), text.start);
        for (&start, (end, name, _)) in &self.asked {
            functions.extend([(done..start, String::new()), (start..*end, name.clone())]);
            done = *end;
        }
        functions.push((done..text.end, String::new()));
        functions.retain(|(code, _)| !code.is_empty());
        functions
    }

    /// Returns the lines that begin it. Without its names, no neighbour's must take their place.
    fn lines(&self, text: Range<u64>) -> Vec<Line> {
        let known = self.known(text);
        let line = |(code, name): &(Range<u64>, String)| {
            Line::new(code.clone(), name.as_str().into(), self.came.clone())
        };
        (self.functions.as_ref().unwrap_or(&known).iter().map(line)).collect()
    }
}

#[derive(Default)]
pub struct KernelChanges {
    lines: Vec<Line>,
    /// The addresses that records have told of.
    announced: FxHashSet<u64>,
    modules: BTreeMap<Module, Stay>,
    /// In order, the text of the modules whose names would go with them.
    at_risk: Vec<(Range<u64>, Module)>,
    needs_copy: bool,
    copier: Option<JoinHandle<Vec<(Module, Functions)>>>,
    /// When the modules were last looked at, and the kernel's count of events by then.
    looked: u64,
    events: Option<String>,
}

impl KernelChanges {
    /// Notes that the kernel has made `code` at `time`, or has freed it.
    pub fn announce(&mut self, code: Range<u64>, name: &str, is_freed: bool, time: u64) {
        // It is older than the recording.
        if self.announced.insert(code.start) && is_freed {
            self.add(&code, name, &(0..0));
        }
        self.add(&code, if is_freed { "" } else { name }, &(time..time));
    }

    /// Notes the kernel addresses of some samples. They are not asked for if they cannot matter.
    pub(super) fn sampled(
        &mut self,
        addresses: impl Iterator<Item = u64>,
        ask: impl Fn(u64) -> Option<Answer>,
    ) {
        let (Some(first), Some(last)) = (self.at_risk.first(), self.at_risk.last()) else {
            return;
        };
        let span = first.0.start..last.0.end;
        // A return address may follow the last byte of its function.
        for address in (addresses.filter(|it| span.contains(it))).flat_map(|it| [it - 1, it]) {
            let index = self.at_risk.partition_point(|it| it.0.end <= address);
            let (text, module) = &self.at_risk[index];
            let stay = text
                .contains(&address)
                .then(|| self.modules.get_mut(module));
            let Some(stay) = stay.flatten().filter(|stay| !stay.knows(address)) else {
                continue;
            };
            let Some(answer) = ask(address) else {
                self.needs_copy |= self.copier.is_none();
                return;
            };
            let suffix = format!("\t[{}]", module.name);
            let own = answer.filter(|(_, name)| name.ends_with(&suffix));
            let (code, name) = own.unwrap_or((address..address + 1, String::new()));
            (stay.asked).insert(code.start, (code.end, name, clock::now()));
        }
    }

    /// Looks whether modules have come or gone, unless that was done just now.
    pub fn follow(&mut self) {
        if clock::now() >= self.looked + INTERVAL {
            self.look();
        }
        if self.copier.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait_for_copier();
        }
        if self.copier.is_none() && mem::take(&mut self.needs_copy) {
            self.copier = thread::Builder::new().spawn(modules::copy).ok();
        }
    }

    /// Takes the last look.
    pub(super) fn finish(&mut self) {
        if self.looked > 0 {
            self.look();
        }
        self.wait_for_copier();
        if (self.modules.values()).any(|stay| stay.came.end > 0 && stay.functions.is_none()) {
            self.keep(modules::copy());
        }
    }

    /// Forgets the code that was freed before `time`.
    pub(super) fn forget_freed(&mut self, time: u64) {
        let ends = (self.lines.iter()).filter(|it| it.name.is_empty() && it.began.end < time);
        let freed: BTreeMap<_, _> = ends.map(|it| (it.code.start, it.began.end)).collect();
        (self.lines).retain(|it| {
            freed
                .get(&it.code.start)
                .is_none_or(|&at| it.began.end > at)
        });
        let starts: FxHashSet<_> = self.lines.iter().map(|it| it.code.start).collect();
        self.announced.retain(|start| starts.contains(start));
    }

    /// Returns the lines so far for `wanted` code.
    pub(super) fn lines(&self, wanted: impl Fn(&Range<u64>) -> bool) -> Vec<Line> {
        let mut lines = self.lines.clone();
        // What has been there all the time is named with the rest of the kernel.
        for (stay, text) in (self.modules.values().zip(self.texts())).filter(|it| it.0.came.end > 0)
        {
            lines.extend(stay.lines(text));
        }
        lines.retain(|line| wanted(&line.code));
        // Of what one look has found, the ends come first.
        lines.sort_by_key(|line| {
            (
                line.began.end,
                line.began.is_empty() || !line.name.is_empty(),
            )
        });
        lines
    }

    fn look(&mut self) {
        let now = clock::now();
        // Each loading and unloading is such an event, and this file is cheaper than the list.
        let events = fs::read_to_string("/sys/kernel/uevent_seqnum").ok();
        if events.is_none() || events != self.events {
            let present = modules::loaded();
            let since = match self.looked {
                0 => 0..0,
                looked => looked..clock::now(),
            };
            self.update(present, since);
        }
        (self.looked, self.events) = (now, events);
    }

    /// Takes the modules that are loaded now. Any change has happened within `since`.
    fn update(&mut self, present: BTreeSet<Module>, since: Range<u64>) {
        if self.modules.keys().any(|module| !present.contains(module)) {
            self.wait_for_copier();
        }
        self.close(&present, &since);
        for module in present {
            self.modules.entry(module).or_insert_with(|| {
                // One that has just come may not stay for long.
                self.needs_copy |= since.end > 0;
                Stay {
                    came: since.clone(),
                    functions: None,
                    asked: BTreeMap::new(),
                }
            });
        }
        self.keep(Vec::new());
    }

    /// Turns the stay of each module that is not `present` into lines. They ended within `went`.
    fn close(&mut self, present: &BTreeSet<Module>, went: &Range<u64>) {
        let texts = self.texts();
        for ((module, mut stay), text) in mem::take(&mut self.modules).into_iter().zip(texts) {
            if present.contains(&module) {
                self.modules.insert(module, stay);
                continue;
            }
            // A later answer may be that of another build, which was loaded in its place.
            stay.asked.retain(|_, (.., time)| *time < went.start);
            for line in stay.lines(text) {
                self.add(&line.code, &line.name, &line.began);
                self.add(&line.code, "", went);
            }
        }
    }

    /// Returns where the text of each module may be.
    fn texts(&self) -> Vec<Range<u64>> {
        let starts = self.modules.keys().skip(1).map(|next| next.start);
        let pairs = self.modules.keys().zip(starts.chain([u64::MAX]));
        (pairs.map(|(module, next)| module.start..module.end().min(next))).collect()
    }

    fn wait_for_copier(&mut self) {
        let copies = self.copier.take().and_then(|copier| copier.join().ok());
        self.keep(copies.unwrap_or_default());
    }

    fn keep(&mut self, copies: Vec<(Module, Functions)>) {
        for (module, functions) in copies {
            if let Some(stay) = self.modules.get_mut(&module) {
                stay.functions = Some(functions);
            }
        }
        let all = self.modules.iter().zip(self.texts());
        let at_risk =
            all.filter(|((it, stay), _)| stay.functions.is_none() && it.name != OUR_MODULE);
        self.at_risk = at_risk.map(|((it, _), text)| (text, it.clone())).collect();
    }

    fn add(&mut self, code: &Range<u64>, name: &str, began: &Range<u64>) {
        self.lines
            .push(Line::new(code.clone(), name.into(), began.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::{modules, KernelChanges};
    use crate::kernel::listing;
    use crate::timeline::Timeline;

    const STAYS: (&str, &str) = ("stays 65536 1 - Live 0x1000\n", "1000 t kept\t[stays]\n");
    const OURS: (&str, &str) = ("sframe_unwind 4096 1 - Live 0x2000 (O)\n", "");
    const UNSEEN: (&str, &str) = ("unseen 4096 2 - Live 0x8000\n", "");
    const FIRST: (&str, &str) = (
        "first 8192 0 - Live 0x4000 (O)\n",
        "4100 t two\t[first]\n4000 t one\t[first]\n4000 t $x\t[first]\n",
    );
    const SECOND: (&str, &str) = ("second 4096 1 - Live 0x4000\n", "4000 t new\t[second]\n");

    #[test]
    fn a_module_has_its_names_for_as_long_as_it_is_loaded() {
        let mut changes = KernelChanges::default();
        for (loaded, since) in [
            (&[STAYS, UNSEEN][..], 0..0),
            (&[STAYS], 10..20),
            (&[STAYS, FIRST], 30..40),
            (&[STAYS, SECOND], 50..60),
            (&[STAYS], 70..80),
        ] {
            let (list, kallsyms): (String, String) = loaded.iter().copied().unzip();
            let present = modules::parse(&list, |_| 1);
            changes.update(present.clone(), since);
            if std::mem::take(&mut changes.needs_copy) {
                changes.keep(modules::functions(&present, kallsyms.as_bytes()));
            }
        }
        let timeline = Timeline::new(changes.lines(|_| true));
        assert!(listing(&timeline, 0x1000, 5).is_none());
        for (address, time, names) in [
            (0x8010, 5, &[][..]),
            (0x4010, 25, &[]),
            (0x4010, 35, &["one\t[first]"]),
            (0x4110, 45, &["two\t[first]"]),
            (0x4010, 55, &["one\t[first]", "new\t[second]"]),
            (0x4110, 65, &["new\t[second]"]),
            (0x4110, 75, &["new\t[second]"]),
            (0x4010, 85, &[]),
        ] {
            let found = listing(&timeline, address, time).unwrap().names;
            let found: Vec<_> = found.iter().map(|(_, name)| &**name).collect();
            assert_eq!(found, names, "{address:#x} at {time}");
        }
    }

    #[test]
    fn only_a_sample_in_a_module_that_can_go_has_symbols_read() {
        let mut changes = KernelChanges::default();
        changes.update(
            modules::parse(&[STAYS.0, OURS.0, FIRST.0].concat(), |_| 1),
            0..0,
        );
        changes.sampled([0xfff, 0x2001, 0x3001, 0x6000].into_iter(), |_| None);
        assert!(!changes.needs_copy);
        changes.sampled([0x4100].into_iter(), |_| None);
        assert!(changes.needs_copy);
    }

    #[test]
    fn one_that_goes_keeps_the_names_that_were_asked_for_while_it_surely_was_there() {
        let mut changes = KernelChanges::default();
        changes.update(modules::parse(FIRST.0, |_| 1), 0..0);
        let ask = |address: u64| {
            let start = address & !0xff;
            Some(Some((
                start..start + 0x100,
                format!("at_{start:x}\t[first]"),
            )))
        };
        changes.sampled([0x4110].into_iter(), ask);
        changes.sampled([0x4120].into_iter(), |_| panic!("it is known"));
        std::thread::sleep(std::time::Duration::from_millis(1));
        let looked = super::clock::now();
        changes.sampled([0x4210].into_iter(), ask);
        assert!(!changes.needs_copy);
        changes.update(Default::default(), looked..super::clock::now() + 1);
        let timeline = Timeline::new(changes.lines(|_| true));
        for (address, names) in [
            (0x4010, &[][..]),
            (0x4110, &["at_4100\t[first]"]),
            (0x4210, &[]),
        ] {
            let found = listing(&timeline, address, 5).unwrap().names;
            assert_eq!(Vec::from_iter(found.iter().map(|it| &*it.1)), names);
        }
    }
}
