//! The parts of the file that are ours, and that perf steps over.

use serde::{Deserialize, Serialize};
use sframe_unwind_symbols::Saved;

use super::{Argument, ArgumentKind, Gap, Shortfall};

/// The version of the format that this release writes, and the newest that it reads.
pub(super) const VERSION: u32 = 1;

pub(super) const PERF_MAGIC: &[u8; 8] = b"PERFILE2";
/// The size of perf's file header, which our preamble follows.
pub(super) const PERF_HEADER_SIZE: u64 = 104;
/// Where perf's header has the offset of the records, and then their size.
pub(super) const DATA_SECTION_AT: u64 = 40;
/// Where perf's header has the bitmap of its feature sections.
pub(super) const FEATURES_AT: u64 = 72;

pub(super) const MAGIC: &[u8; 8] = b"SFRAMERC";
/// Where the preamble has the offset and the size of the [`Trailer`]. Both are 0 until it exists.
pub(super) const TRAILER_SECTION_AT: u64 = PERF_HEADER_SIZE + 16;
/// Where the [`Description`] begins.
pub(super) const DESCRIPTION_AT: u64 = TRAILER_SECTION_AT + 16;

/// What is known before the first record.
#[derive(Clone, Serialize, Deserialize)]
pub struct Description {
    pub events: Vec<EventInfo>,
    /// Tells whether a reader runs on the very kernel that was recorded.
    pub boot_id: String,
    /// When the recording began, in nanoseconds since 1970.
    pub wall_time: u64,
    /// The same by the clock of the records.
    pub start_time: Option<u64>,
}

/// A sampled event.
#[derive(Clone, Serialize, Deserialize)]
pub struct EventInfo {
    pub name: String,
    /// The identifier in its samples.
    pub id: u64,
    /// A sample lasts until its thread runs again.
    pub off_cpu: bool,
    /// A sample's period is in nanoseconds.
    pub clock: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arguments: Vec<Argument>,
    #[serde(default, skip_serializing_if = "Role::is_plain")]
    pub role: Role,
}

impl EventInfo {
    /// Tells whether each sample weighs its own number of nanoseconds.
    pub fn is_timed(&self) -> bool {
        self.off_cpu || matches!(self.role, Role::Calls { .. } | Role::Wall | Role::Looks)
    }

    pub fn is_in_bytes(&self) -> bool {
        matches!(self.role, Role::Allocated | Role::Live)
    }
}

/// The part that an event has in putting samples together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Plain,
    /// Each sample belongs to the wait that it ends.
    Wakers,
    /// A sample lasts until its call returns.
    Calls {
        result: ArgumentKind,
        /// A call may jump back to a probed entry.
        loops: bool,
    },
    /// A sample weighs bytes, and counts if its call gives a block.
    Allocated,
    /// Its records end calls and blocks, and are no samples.
    Marks,
    /// Each sample is a look at a thread that waits, and has the time that it stands for as its period.
    Looks,
    /// It has no records. Its samples are the allocated ones that are never freed.
    Live,
    /// It has no records. Its samples are those of the clock and those off the CPU.
    Wall,
}

impl Role {
    fn is_plain(&self) -> bool {
        *self == Role::Plain
    }

    /// Tells whether its samples are copies of another event's.
    pub fn is_derived(self) -> bool {
        matches!(self, Role::Live | Role::Wall)
    }
}

/// What is known after the last record.
#[derive(Default, Serialize, Deserialize)]
pub struct Trailer {
    /// When sampling stopped, on the clock of the records.
    pub end_time: Option<u64>,
    pub objects: Vec<Saved>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<Gap>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shortfalls: Vec<Shortfall>,
}
