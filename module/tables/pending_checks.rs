// SPDX-License-Identifier: GPL-2.0-only

//! The users who have mapped a file that may have been rewritten with no change of its key, and
//! whose walks get none of its tables until its contents have been compared.
//!
//! A pending check keeps only its own user's walks from the file's tables. Anybody can cause one,
//! again and again, and could otherwise take the tables from all.
//!
//! Context of all: any.

use crate::sys::{
    atomic::{Acquire, Atomic, Full, Relaxed},
    task::User,
};

/// The users who can have a check pending at one time.
const USERS: usize = 8;

pub(crate) struct PendingChecks {
    /// How many were ever raised. For nearly all files that is none.
    raised: Atomic<u32>,
    /// Each is 0, or a user in the upper half and the number of a check, made odd, in the lower.
    slots: [Atomic<u64>; USERS],
}

/// The checks that were pending when a comparison began.
pub(crate) struct Snapshot([u64; USERS]);

fn is_of(slot: u64, user: User) -> bool {
    slot != 0 && (slot >> 32) as u32 == user.0
}

impl PendingChecks {
    pub(crate) const fn new() -> Self {
        Self {
            raised: Atomic::new(0),
            slots: [const { Atomic::new(0) }; USERS],
        }
    }

    /// Adds one in place of the user's last, and tells whether there was room.
    pub(crate) fn raise(&self, user: User) -> bool {
        let number = self.raised.fetch_add(1, Relaxed);
        let check = u64::from(user.0) << 32 | u64::from(number << 1 | 1);
        let take = |slot: &Atomic<u64>| {
            let mut old = slot.load(Relaxed);
            while old == 0 || is_of(old, user) {
                match slot.cmpxchg(old, check, Full) {
                    Ok(_) => return true,
                    Err(now) => old = now,
                }
            }
            false
        };
        self.slots.iter().any(take)
    }

    /// Tells whether a user has any, or with `None` whether anybody has.
    #[inline]
    pub(crate) fn exist(&self, user: impl FnOnce() -> Option<User>) -> bool {
        self.raised.load(Relaxed) != 0 && self.exist_for(user())
    }

    #[cold]
    fn exist_for(&self, user: Option<User>) -> bool {
        let mut slots = self.slots.iter().map(|slot| slot.load(Relaxed));
        slots.any(|slot| user.map_or(slot != 0, |user| is_of(slot, user)))
    }

    /// Begins a comparison. What it reads is no older than the mappings that caused these checks.
    pub(crate) fn snapshot(&self) -> Snapshot {
        Snapshot(self.slots.each_ref().map(|slot| slot.load(Acquire)))
    }

    /// Ends a comparison that found no change. Checks that were raised meanwhile stay.
    pub(crate) fn settle(&self, snapshot: &Snapshot) {
        for (slot, &old) in self.slots.iter().zip(&snapshot.0) {
            let _ = slot.cmpxchg(old, 0, Relaxed);
        }
    }
}
