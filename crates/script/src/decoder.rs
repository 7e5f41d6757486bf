//! Turns the fields of records into functions and frames.

use rustc_hash::FxHashMap;
use serde::Serialize;
use sframe_unwind::abi::{self, BlobHead, FieldHead, ScriptEntry, ScriptHead, SubjectHead};
use sframe_unwind::stack::End;
use zerocopy::FromBytes;

use crate::stack::{Frame, Stack};
use crate::{fields, php, python, Dialect, Language};

/// Counts up from 0 in the order of first sight. Equal functions of different processes have one.
pub type FunctionId = u32;

pub struct Function {
    /// With its class, and whatever else the language puts before it.
    pub name: String,
    /// One that is built into the interpreter has none.
    pub file: Option<String>,
    pub language: Language,
    pub(crate) code: Code,
}

/// What leads from a position in a function to a line.
pub(crate) enum Code {
    Python(python::Code),
    Php(php::Code),
}

/// The parts of a subject's description.
pub(crate) struct Description<'a> {
    pub facts: [u64; 4],
    pub blobs: [(BlobHead, &'a [u8]); 3],
}

impl Description<'_> {
    fn parse(field: &[u8]) -> Option<Description<'_>> {
        let (SubjectHead { facts, .. }, mut rest) = SubjectHead::read_from_prefix(field).ok()?;
        let mut blob = || {
            let (head, bytes) = BlobHead::read_from_prefix(rest).ok()?;
            rest = bytes.get(usize::from(head.length).next_multiple_of(8)..)?;
            Some((head, &bytes[..head.length.into()]))
        };
        let blobs = [blob()?, blob()?, blob()?];
        Some(Description { facts, blobs })
    }
}

/// A script's stack as the module has read it.
pub(crate) struct Raw<'a> {
    entries: &'a [u8],
    /// The number of machine frames, and whether there are no more.
    pub machine_frames: usize,
    pub is_machine_whole: bool,
}

impl Raw<'_> {
    pub fn entries(&self) -> impl Iterator<Item = ScriptEntry> + '_ {
        let entries = self.entries.chunks_exact(size_of::<ScriptEntry>());
        entries.filter_map(|bytes| ScriptEntry::read_from_bytes(bytes).ok())
    }

    /// Returns the machine frames that are in the interpreter's loop, innermost first.
    pub fn loops(&self) -> impl Iterator<Item = usize> + '_ {
        let loops = self.entries().filter(|it| it.role == ScriptEntry::LOOP);
        // Those of a damaged record may be in any order.
        let mut inner = None;
        (loops.map(|it| it.holder.into()))
            .take_while(move |&it| it < self.machine_frames && inner.replace(it) < Some(it))
    }
}

/// The functions that the records so far have described.
#[derive(Default)]
pub struct Decoder {
    functions: Vec<Function>,
    /// Each with the number of its description. `None` stands for what is no function, though a frame led to it.
    by_key: FxHashMap<u64, (Option<FunctionId>, u32)>,
    described: u32,
    by_description: FxHashMap<(u32, Box<[u8]>), FunctionId>,
}

impl Decoder {
    /// Takes the descriptions among the fields of a record. It needs all records, in the order of time.
    pub fn learn(&mut self, raw: &[u8]) {
        let mut dialect = 0;
        for (tag, bytes) in fields::split(raw) {
            match (tag, bytes.split_first_chunk()) {
                (FieldHead::SCRIPT, Some((head, _))) => dialect = u64::from_le_bytes(*head) as u32,
                (FieldHead::SUBJECT, Some((key, rest))) => {
                    let id = self.intern((dialect, rest.into()), bytes);
                    self.described = self.described.wrapping_add(1);
                    (self.by_key).insert(u64::from_le_bytes(*key), (id, self.described));
                }
                _ => {}
            }
        }
    }

    /// Forgets the descriptions that the module no longer relies on, if there are many. That changes the IDs.
    pub fn shrink(&mut self) {
        /// One more than the module has, since records of two CPUs may come in either order.
        const KEPT: usize = 3;
        if self.by_key.len() < (KEPT + 1) * abi::KEY_SETS {
            return;
        }
        let mut keys = Vec::from_iter(self.by_key.drain());
        keys.sort_unstable_by_key(|&(key, (_, number))| {
            (abi::key_set(key), self.described.wrapping_sub(number))
        });
        let mut old = Vec::from_iter(self.functions.drain(..).map(Some));
        let mut new_ids = vec![None; old.len()];
        let sets = keys.chunk_by(|a, b| abi::key_set(a.0) == abi::key_set(b.0));
        for &(key, (id, number)) in sets.flat_map(|set| set.iter().take(KEPT)) {
            let id = id.and_then(|id| {
                if let Some(function) = old[id as usize].take() {
                    new_ids[id as usize] = Some(self.functions.len() as FunctionId);
                    self.functions.push(function);
                }
                new_ids[id as usize]
            });
            self.by_key.insert(key, (id, number));
        }
        (self.by_description).retain(|_, id| new_ids[*id as usize].map(|new| *id = new).is_some());
    }

    fn intern(&mut self, identity: (u32, Box<[u8]>), field: &[u8]) -> Option<FunctionId> {
        if let Some(&id) = self.by_description.get(&identity) {
            return Some(id);
        }
        let (dialect, description) = (
            Dialect::from_number(identity.0)?,
            Description::parse(field)?,
        );
        let id = self.functions.len() as FunctionId;
        self.functions.push(match dialect.language {
            Language::Python => python::function(dialect, &description)?,
            Language::Php => php::function(&description)?,
        });
        self.by_description.insert(identity, id);
        Some(id)
    }

    pub fn function(&self, id: FunctionId) -> &Function {
        &self.functions[id as usize]
    }

    /// Returns frames as JSON has them.
    pub fn describe(&self, frames: &[Frame]) -> impl Serialize + '_ {
        #[derive(Serialize)]
        struct Described<'a> {
            function: &'a str,
            file: Option<&'a str>,
            line: Option<u32>,
            language: &'static str,
        }
        let describe = |frame: &Frame| {
            let function = self.function(frame.function);
            Described {
                function: &function.name,
                file: function.file.as_deref(),
                line: frame.line,
                language: function.language.name(),
            }
        };
        Vec::from_iter(frames.iter().map(describe))
    }

    /// Returns the function of a frame, or why the stack ends before that frame.
    pub(crate) fn function_of(&self, entry: &ScriptEntry) -> Result<(FunctionId, &Code), End> {
        let id = self.by_key.get(&entry.key).ok_or(End::Lost)?;
        let id = id.0.ok_or(End::BadStack)?;
        Ok((id, &self.function(id).code))
    }

    /// Returns the script's stack among the fields of a record, if there is one. The machine's stack has so many frames, and that end.
    pub fn stack(&self, raw: &[u8], machine_frames: usize, machine_end: End) -> Option<Stack> {
        let (_, field) = fields::split(raw).find(|&(tag, _)| tag == FieldHead::SCRIPT)?;
        let (head, entries) = ScriptHead::read_from_prefix(field).ok()?;
        let raw = Raw {
            entries,
            machine_frames,
            is_machine_whole: machine_end == End::Complete,
        };
        let mut stack = Stack {
            frames: Vec::with_capacity(entries.len() / size_of::<ScriptEntry>()),
            end: End::from_u8(head.end as u8).unwrap_or(End::Unsupported),
        };
        let read = match Dialect::from_number(head.dialect).map(|it| it.language) {
            Some(Language::Python) => python::frames(self, &raw, &mut stack),
            Some(Language::Php) => php::frames(self, &raw, &mut stack),
            None => Err(End::Unsupported),
        };
        match read {
            _ if stack.end == End::BadStack => {}
            Err(End::Lost) => stack.end = End::from_u8(head.unnamed as u8).unwrap_or(End::Lost),
            Err(end) => stack.end = end,
            Ok(()) => {}
        }
        // Frames that do not hold together may be stale, the first as well as the last.
        if stack.end == End::BadStack {
            stack.frames.clear();
        }
        Some(stack)
    }
}
