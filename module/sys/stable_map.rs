// SPDX-License-Identifier: GPL-2.0-only

//! Getting back to a mapped file without its VMA, while the map stays as it was.
//!
//! Context of all: any.

use super::{
    file::FileKey,
    mm::{Kind, Mapping},
};
use core::mem::MaybeUninit;
use kernel::{prelude::*, sync::rcu::Guard};
use zerocopy_derive::FromZeros;

unsafe extern "C" {
    safe fn sf_mm_version() -> Version;
    fn sf_inode_key(inode: *mut c_void, key: *mut FileKey);
}

/// One state of one address space's map, within a few seconds. It is `struct sf_version`.
#[derive(Clone, Copy, PartialEq, Eq, FromZeros)]
#[repr(C)]
struct Version {
    /// No other address space ever has the same, and none has 0.
    serial: u64,
    /// The count of changes in the lower half. That could come round, so the upper half is the time.
    stamp: u64,
}

impl Version {
    const NONE: Self = Self {
        serial: 0,
        stamp: 0,
    };
}

/// A file that a map has had.
///
/// # Invariants
///
/// The version is [`Version::NONE`], or one in which a file with this inode was mapped.
#[derive(FromZeros)]
pub(crate) struct MappedInode {
    version: Version,
    inode: u64,
}

impl MappedInode {
    pub(crate) const NONE: Self = Self {
        version: Version::NONE,
        inode: 0,
    };
}

/// The current task's map.
///
/// # Invariants
///
/// It has had the version, which is not [`Version::NONE`], during the section of the guard.
pub(crate) struct StableMap<'a> {
    version: Version,
    rcu: &'a Guard,
}

impl<'a> StableMap<'a> {
    /// There is none while it is being changed.
    #[inline]
    pub(crate) fn current(rcu: &'a Guard) -> Option<Self> {
        let version = sf_mm_version();
        (version.serial != 0).then_some(Self { version, rcu })
    }

    pub(crate) fn rcu(&self) -> &'a Guard {
        self.rcu
    }

    /// Returns a number that no other address space ever has.
    pub(crate) fn serial(&self) -> u64 {
        self.version.serial
    }

    /// Returns a count of its changes.
    pub(crate) fn changes(&self) -> u32 {
        self.version.stamp as u32
    }

    /// Notes the file whose code is at an address, unless the map has changed by now.
    pub(crate) fn inode_at(&self, address: u64) -> Option<MappedInode> {
        let mapping = Mapping::peek(address, self.rcu);
        // The search reads the count last, after a barrier.
        let is_ours = mapping.kind() == Kind::FileText && sf_mm_version() == self.version;
        Some(MappedInode {
            version: self.version,
            inode: mapping.key().filter(|_| is_ours)?.inode,
        })
    }

    /// Tells whether `file` is from this state.
    #[inline]
    pub(crate) fn has(&self, file: &MappedInode) -> bool {
        file.version == self.version
    }

    /// Tells whether `file` is of no use to any walk from now on.
    pub(crate) fn outdates(&self, file: &MappedInode) -> bool {
        let (then, now) = (file.version, self.version);
        then.serial == 0
            || then.stamp >> 32 != now.stamp >> 32
            || (then.serial == now.serial && then != now)
    }

    /// Returns the key that the file has now, if it was found in this state.
    #[inline]
    pub(crate) fn key(&self, file: &MappedInode) -> Option<FileKey> {
        let mut key = MaybeUninit::uninit();
        // SAFETY: By the two invariants the file was mapped during this RCU section, and inodes and
        // superblocks outlast one. The call writes every field.
        self.has(file).then(|| unsafe {
            sf_inode_key(file.inode as *mut c_void, key.as_mut_ptr());
            key.assume_init()
        })
    }
}
