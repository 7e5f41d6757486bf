//! A [`Profile`] is the sum of some samples by their named stacks. It is written in pprof's format, and
//! read back from that if the agent has written it. [`FileName`] is what it goes by in the agent's folders.

#![forbid(unsafe_code)]

mod file_name;
mod proto;
mod read;
mod write;

pub use self::file_name::{FileName, Measure};
pub use self::write::{gzip, Marks};

/// The labels that tell the threads of one program apart.
pub const THREAD_LABELS: [&str; 3] = ["comm", "pid", "tid"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// In nanoseconds since 1970.
    pub start: u64,
    pub length: u64,
    /// What the weights measure, and their unit.
    pub weight_type: [String; 2],
    /// The mean weight of a sample.
    pub period: u64,
    /// The file that pprof is to take for the program's.
    pub program: Option<File>,
    pub spots: Vec<Spot>,
    pub label_sets: Vec<Vec<(String, String)>>,
    pub entries: Vec<Entry>,
}

/// The samples that have one stack and one set of labels.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// Indices of [`Profile::spots`], innermost first.
    pub stack: Vec<u32>,
    /// An index of [`Profile::label_sets`].
    pub labels: u32,
    pub samples: u64,
    pub weight: u64,
    /// The number of the reason for which the user stack ends.
    pub end: u8,
    /// The thread was working for the module.
    pub is_own_work: bool,
}

/// A place in code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Spot {
    pub kind: Kind,
    pub naming: Naming,
    pub file: Option<File>,
    /// The offset in that.
    pub address: u64,
    /// Innermost first. There is at least one.
    pub lines: Vec<Line>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct File {
    pub name: String,
    /// In hexadecimal, or empty.
    pub build_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Line {
    pub function: String,
    /// These are empty and 0 if they are not known.
    pub source_file: String,
    pub number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, prost::Enumeration)]
pub enum Kind {
    User = 0,
    Kernel = 1,
    /// Its caller was guessed from the frame pointer.
    Guessed = 2,
    Script = 3,
    /// No frame: it stands for some that are missing.
    Gap = 4,
    /// No frame: it shows [`Entry::end`] or [`Entry::is_own_work`] to those who read only stacks.
    Root = 5,
}

/// What the name of a function is made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, prost::Enumeration)]
pub enum Naming {
    Symbol = 0,
    /// Its file and its start in that.
    Address = 1,
    /// Its file alone.
    File = 2,
}

impl Spot {
    pub fn root(name: String) -> Spot {
        Spot {
            kind: Kind::Root,
            lines: vec![Line {
                function: name,
                ..Line::default()
            }],
            ..Spot::default()
        }
    }
}

impl Profile {
    pub fn samples(&self) -> u64 {
        self.entries.iter().map(|entry| entry.samples).sum()
    }

    pub fn labels(&self, entry: &Entry) -> &[(String, String)] {
        &self.label_sets[entry.labels as usize]
    }

    pub fn label(&self, entry: &Entry, key: &str) -> Option<&str> {
        let found = self.labels(entry).iter().find(|label| label.0 == key);
        found.map(|label| &*label.1)
    }
}
