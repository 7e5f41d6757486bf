//! The names that a report shows, so that stacks with the same names count as one.

use std::ops::Index;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use sframe_unwind::stack::End;
use sframe_unwind_common::printable;
use sframe_unwind_recording::{Course, Role, Sample};
use sframe_unwind_symbols::base_name;

use super::frame::{Frame, Kind};
use super::frames::{FrameId, Frames};
use super::options::{Group, Options};

pub(super) type LabelId = u32;

const SEVERAL: LabelId = LabelId::MAX;

/// The root of the samples in which a thread was working for the module.
pub(super) const OWN_WORK: &str = "[sframe]";

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Label {
    /// Fit to print, and not empty.
    pub text: String,
    pub kind: Kind,
    /// `--symbol` names it.
    pub wanted: bool,
}

impl Label {
    /// Returns its text with the mark of its kind.
    pub fn marked(&self) -> String {
        let mark = match self.kind {
            Kind::Kernel if self.text == "[kernel]" => "",
            Kind::Kernel => " [kernel]",
            Kind::Guessed => " [guessed]",
            Kind::Inlined => " [inlined]",
            Kind::User | Kind::Script | Kind::CutOff | Kind::Thread | Kind::OffCpu => "",
        };
        format!("{}{mark}", self.text)
    }
}

/// How much a format tells apart.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detail {
    /// Names alone. Every label is of the kind `User`.
    Names,
    /// Their kinds and modules too, and where a stack lacks frames.
    Kinds,
    /// The files that the frames are in, and no thread.
    Files,
    /// No frames, but each process by its number.
    Processes,
    /// Likewise each thread.
    Threads,
}

pub(super) struct Labels<'a> {
    options: &'a Options,
    detail: Detail,
    pub list: Vec<Label>,
    ids: FxHashMap<Label, LabelId>,
    /// By frame, the labels of its functions, outermost first.
    of_frames: Vec<Vec<LabelId>>,
    /// The same for those that have just one, and else [`SEVERAL`].
    only_ones: Vec<LabelId>,
    of_threads: FxHashMap<Rc<str>, LabelId>,
    of_ends: FxHashMap<End, LabelId>,
}

impl<'a> Labels<'a> {
    pub fn new(options: &'a Options, detail: Detail) -> Labels<'a> {
        Labels {
            options,
            detail,
            list: Vec::new(),
            ids: FxHashMap::default(),
            of_frames: Vec::new(),
            only_ones: Vec::new(),
            of_threads: FxHashMap::default(),
            of_ends: FxHashMap::default(),
        }
    }

    /// Fills `path` with the labels of a sample: its group's, then its frames', outermost first.
    /// The module's own work has [`OWN_WORK`] before those.
    pub fn path(
        &mut self,
        sample: &Sample,
        stack: &[FrameId],
        frames: &Frames,
        path: &mut Vec<LabelId>,
    ) {
        path.clear();
        let (pid, tid) = (sample.head.pid as i32, sample.head.tid as i32);
        let task = match self.detail {
            Detail::Processes => Some(format!("{} ({pid})", sample.process)),
            Detail::Threads => Some(format!("{} ({pid}/{tid})", sample.comm)),
            _ => None,
        };
        if let Some(task) = task {
            return path.push(self.intern(&task, Kind::Thread, false));
        }
        for frame in &frames.list[self.of_frames.len()..] {
            let labels = match self.detail {
                Detail::Files => Vec::from_iter(self.of_file(frame)),
                _ => self.of_functions(frame),
            };
            self.only_ones.push(if labels.len() == 1 {
                labels[0]
            } else {
                SEVERAL
            });
            self.of_frames.push(labels);
        }

        if sample.is_own_work() {
            path.push(self.intern(OWN_WORK, Kind::Thread, false));
        }
        match self.options.root() {
            _ if self.detail == Detail::Files => {}
            Group::Thread => path.push(self.of_thread(sample.comm)),
            Group::Process => path.push(self.of_thread(sample.process)),
            Group::None => {}
        }
        if self.detail == Detail::Kinds && !sample.is_own_work() {
            path.extend(self.of_end(sample.user.end));
        }
        for &frame in stack.iter().rev() {
            match self.only_ones[frame as usize] {
                SEVERAL => path.extend(&self.of_frames[frame as usize]),
                label => path.push(label),
            }
        }
        if let (Role::Wall, Course::Wait(wait)) = (sample.role, sample.course) {
            let state = if wait.is_preempted {
                "[preempted]"
            } else {
                "[blocked]"
            };
            path.push(self.intern(state, Kind::OffCpu, false));
        }
        if path.is_empty() {
            path.push(self.intern("[unknown]", Kind::User, false));
        }
    }

    /// Is told that frames will be numbered anew.
    pub fn forget_frames(&mut self) {
        self.of_frames.clear();
        self.only_ones.clear();
    }

    fn of_functions(&mut self, frame: &Frame) -> Vec<LabelId> {
        let has_marks = self.detail == Detail::Kinds;
        let shown = (frame.functions()).filter(|it| has_marks || it.2 != Kind::CutOff);
        let labels = shown.map(|(name, scope, kind)| {
            let wanted = frame.is_chosen(&self.options.symbol, &name);
            let mut text = match &frame.module {
                Some(module) if has_marks => format!("{name} {module}"),
                _ => name,
            };
            if let (Some(file), Some(line)) = (&scope.source_file, scope.line) {
                text += &format!(" ({}:{line})", base_name(file));
            }
            self.intern(&text, kind, wanted)
        });
        labels.collect()
    }

    fn of_file(&mut self, frame: &Frame) -> Option<LabelId> {
        let (kind, unknown) = match frame.kind {
            Kind::CutOff => return None,
            Kind::Script => (Kind::Script, "[built-in]"),
            Kind::Kernel => (Kind::Kernel, "[kernel]"),
            _ => (Kind::User, "[unknown]"),
        };
        Some(self.intern(frame.file.as_deref().unwrap_or(unknown), kind, false))
    }

    fn of_thread(&mut self, comm: &Rc<str>) -> LabelId {
        self.of_threads.get(comm).copied().unwrap_or_else(|| {
            let id = self.intern(comm, Kind::Thread, false);
            self.of_threads.insert(comm.clone(), id);
            id
        })
    }

    fn of_end(&mut self, end: End) -> Option<LabelId> {
        self.of_ends.get(&end).copied().or_else(|| {
            let id = self.intern(&cut_off(end)?, Kind::CutOff, false);
            self.of_ends.insert(end, id);
            Some(id)
        })
    }

    fn intern(&mut self, text: &str, kind: Kind, wanted: bool) -> LabelId {
        let text = if text.trim().is_empty() {
            "[unnamed]".into()
        } else {
            printable(text).into_owned()
        };
        let label = match self.detail {
            Detail::Names => Label {
                text,
                kind: Kind::User,
                wanted: false,
            },
            _ => Label { text, kind, wanted },
        };
        *self.ids.entry(label).or_insert_with_key(|label| {
            self.list.push(label.clone());
            self.list.len() as LabelId - 1
        })
    }
}

/// Returns what stands for the missing part of a stack that ended for this reason, if there is any.
pub(super) fn cut_off(end: End) -> Option<String> {
    (!matches!(end, End::Complete | End::NoUserStack)).then(|| format!("[cut off: {}]", end.name()))
}

impl Index<LabelId> for Labels<'_> {
    type Output = Label;

    fn index(&self, id: LabelId) -> &Label {
        &self.list[id as usize]
    }
}
