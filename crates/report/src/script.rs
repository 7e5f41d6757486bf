//! Puts a script's frames among the machine's.

use rustc_hash::FxHashMap;
use sframe_unwind::stack::End;
use sframe_unwind_recording::Sample;
use sframe_unwind_script::{Decoder, FunctionId, Shown, Stack, Step};
use sframe_unwind_symbols::{Function, Scope};

use super::frame::{Frame, Kind};
use super::frames::{FrameId, Frames};
use super::options::Options;

/// What tells one of a script's frames from others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Identity {
    /// It has its line only with `--lines`.
    Frame(FunctionId, Option<u32>),
    CutOff(End),
}

#[derive(Default)]
pub(super) struct Scripts {
    pub decoder: Decoder,
    ids: FxHashMap<Identity, FrameId>,
    /// That of the latest sample, and its machine frames.
    pub stack: Option<Stack>,
    machine: Vec<FrameId>,
}

impl Scripts {
    /// Given the machine frames of a sample in `stack`, replaces those of the user by what is to be shown.
    pub fn merge(
        &mut self,
        sample: &Sample,
        options: &Options,
        frames: &mut Frames,
        stack: &mut Vec<FrameId>,
    ) {
        let user = &sample.user;
        self.stack = (options.frames != Shown::Native)
            .then(|| self.decoder.stack(user.fields, user.len(), user.end))
            .flatten();
        let Some(script) = &self.stack else {
            return;
        };
        self.machine.clear();
        self.machine.extend(stack.drain(sample.kernel.len()..));
        let objects = self
            .machine
            .iter()
            .map(|&id| Some(frames[id].place?.object));
        let objects: Vec<_> = objects.collect();
        script.merge(
            options.frames,
            user.len(),
            |index| objects[index],
            |step| {
                let identity = match step {
                    Step::Machine(index) => return stack.push(self.machine[index]),
                    Step::Script(frame) => {
                        Identity::Frame(frame.function, frame.line.filter(|_| options.lines))
                    }
                    Step::CutOff(end) => Identity::CutOff(end),
                };
                let new = || frames.push(frame(&self.decoder, identity, options));
                stack.push(*self.ids.entry(identity).or_insert_with(new));
            },
        );
    }

    /// Is told that frames will be numbered anew.
    pub fn forget_frames(&mut self) {
        self.ids.clear();
        self.stack = None;
        self.decoder.shrink();
    }

    /// Returns the user's machine frames of the latest sample, if it has a script.
    pub fn machine_frames(&self) -> Option<&[FrameId]> {
        self.stack.as_ref().map(|_| &self.machine[..])
    }
}

fn frame(decoder: &Decoder, identity: Identity, options: &Options) -> Frame {
    let (mut own, mut file) = (Scope::default(), None);
    let kind = match identity {
        Identity::Frame(function, line) => {
            let function = decoder.function(function);
            (own.function, file) = (Some(function.name.clone()), function.file.clone());
            if options.lines {
                (own.source_file, own.line) = (function.file.clone(), line);
            }
            Kind::Script
        }
        Identity::CutOff(end) => {
            own.function = Some(format!("[script cut off: {}]", end.name()));
            Kind::CutOff
        }
    };
    Frame {
        place: None,
        kind,
        file,
        module: None,
        function: Function::Unknown,
        own,
        inlined: Vec::new(),
        skipped: None,
        wanted: false,
        unwanted: false,
    }
}
