// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! What a stack says of itself: where each frame came from, and why the walk ended.
//!
//! The numbers and names are stored in recordings and printed in JSON, so they never change.

/// Why a walk ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum End {
    /// The walk reached a true outermost frame.
    Complete = 1,
    /// No allowed source describes the last frame.
    NoRule = 2,
    /// A rule led to unreadable memory, down the stack, or out of executable memory.
    BadStack = 3,
    /// The stack is deeper than the limit.
    Depth = 4,
    /// The last frame's rule, or the kind of task, is one that the walker cannot follow.
    Unsupported = 5,
    /// The task has no user stack: it is a kernel thread, or is in the middle of exit or exec.
    NoUserStack = 6,
    /// The file's table was not built, and the walk could not wait for it or build it.
    NoTable = 7,
    /// A page of the stack or of code was not in memory, and the walk could not wait for it.
    NotResident = 8,
    /// The address space was being changed, and the walk could not wait for that.
    Busy = 9,
    /// Too many walks were pending to defer another.
    NoSlot = 10,
    /// The stack did not fit into the recorder's buffer, memory ran out, or the recorder went away.
    Lost = 11,
}

impl End {
    /// Every reason, in the order of their numbers.
    pub const ALL: &'static [End] = &[
        End::Complete,
        End::NoRule,
        End::BadStack,
        End::Depth,
        End::Unsupported,
        End::NoUserStack,
        End::NoTable,
        End::NotResident,
        End::Busy,
        End::NoSlot,
        End::Lost,
    ];

    /// Returns the reason with this number.
    pub fn from_u8(number: u8) -> Option<End> {
        End::ALL.get(usize::from(number.checked_sub(1)?)).copied()
    }

    /// Returns the name that reports use.
    pub const fn name(self) -> &'static str {
        match self {
            End::Complete => "complete",
            End::NoRule => "no_rule",
            End::BadStack => "bad_stack",
            End::Depth => "depth",
            End::Unsupported => "unsupported",
            End::NoUserStack => "no_user_stack",
            End::NoTable => "no_table",
            End::NotResident => "not_resident",
            End::Busy => "busy",
            End::NoSlot => "no_slot",
            End::Lost => "lost",
        }
    }

    /// Tells whether a walk that may sleep could get further.
    pub const fn needs_sleep(self) -> bool {
        matches!(self, End::NoTable | End::NotResident | End::Busy)
    }
}

/// The kind of rule that was applied at a frame's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Source {
    /// There was none.
    None = 0,
    /// A row of `.sframe`.
    SFrame = 1,
    /// A row of `.eh_frame`, or of `.debug_frame`.
    EhFrame = 2,
    /// A guess from the frame pointer, or from reading the code.
    FramePointer = 3,
    /// The kernel's signal frame, or Go's way into or out of code that a signal has stopped. The
    /// next frame's address is exact, not a return address.
    Signal = 4,
    /// Go's function table.
    Go = 5,
}

impl Source {
    /// Returns the source with this number.
    #[inline]
    pub const fn from_u8(number: u8) -> Option<Source> {
        Some(match number {
            0 => Source::None,
            1 => Source::SFrame,
            2 => Source::EhFrame,
            3 => Source::FramePointer,
            4 => Source::Signal,
            5 => Source::Go,
            _ => return None,
        })
    }

    /// Returns the name that reports use, if there was a rule.
    pub const fn name(self) -> Option<&'static str> {
        Some(match self {
            Source::None => return None,
            Source::SFrame => "sframe",
            Source::EhFrame => "eh_frame",
            Source::FramePointer => "fp",
            Source::Signal => "signal",
            Source::Go => "go",
        })
    }
}

/// The sources that a walk may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sources(u8);

impl Sources {
    /// `.sframe`.
    pub const SFRAME: Sources = Sources(1);
    /// `.eh_frame`, and `.debug_frame` for the code that it lacks.
    pub const EH_FRAME: Sources = Sources(2);
    /// Frame pointers.
    pub const FP: Sources = Sources(4);
    /// Go's function table. Every table has its rows, and a walk without this passes over them.
    pub const GO: Sources = Sources(8);
    /// All four.
    pub const ALL: Sources = Sources(15);

    /// Returns the set with these bits, unless it is empty or has an unknown member.
    pub const fn from_bits(bits: u32) -> Option<Sources> {
        if bits == 0 || bits > Sources::ALL.bits() {
            return None;
        }
        Some(Sources(bits as u8))
    }

    /// Returns the set as the module's ABI takes it.
    pub const fn bits(self) -> u32 {
        self.0 as u32
    }

    /// Tells whether every member of `other` is in this set.
    pub const fn contains(self, other: Sources) -> bool {
        self.0 & other.0 == other.0
    }
}

impl core::ops::BitOr for Sources {
    type Output = Sources;

    fn bitor(self, other: Sources) -> Sources {
        Sources(self.0 | other.0)
    }
}

/// Returns an address within the instruction that a frame is executing.
///
/// A return address lies past its call, perhaps in the next function, so the byte before it is
/// taken. `source` is the frame's own, and `callee` that of the frame before it, if there is one. A
/// signal's trampoline and the frame that it interrupted made no call.
#[inline]
pub fn lookup_address(address: u64, source: Source, callee: Option<Source>) -> u64 {
    match (source, callee) {
        (Source::Signal, _) | (_, None | Some(Source::Signal)) => address,
        _ => address.wrapping_sub(1),
    }
}
