// SPDX-License-Identifier: GPL-2.0-only

//! What each user's registered code may cost.

use crate::sys::{
    atomic::{Atomic, Relaxed},
    errors, rcu,
    task::User,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The bytes that one user may hold.
const USER_LIMIT: usize = 64 << 20;
/// The bytes that all may hold together, since one person can have many IDs.
const TOTAL_LIMIT: usize = 1 << 30;

struct Quota {
    user: User,
    bytes: Atomic<usize>,
}

/// Bytes that count against a user until this is dropped.
pub(super) struct Charge {
    quota: Arc<Quota>,
    bytes: usize,
}

impl Drop for Charge {
    /// Context: task or softirq.
    fn drop(&mut self) {
        self.quota.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

#[pin_data]
pub(super) struct Quotas {
    #[pin]
    users: Mutex<KVec<Arc<Quota>>>,
}

impl Quotas {
    /// Context: task, may sleep.
    pub(super) fn new() -> Result<Pin<KBox<Self>>> {
        KBox::pin_init(
            pin_init!(Self { users <- new_mutex!(KVec::new()) }),
            GFP_KERNEL,
        )
    }

    /// Charges the current task's real user. Context: task, may sleep.
    pub(super) fn charge(&self, bytes: usize) -> Result<Charge> {
        self.try_charge(bytes).or_else(|_| {
            // What the user has given up is freed only after a grace period.
            rcu::barrier();
            self.try_charge(bytes)
        })
    }

    /// Context: task, may sleep.
    fn try_charge(&self, bytes: usize) -> Result<Charge> {
        let user = User::current();
        let mut users = self.users.lock();
        users.retain(|quota| quota.bytes.load(Relaxed) != 0);
        let held = users.iter().map(|quota| quota.bytes.load(Relaxed));
        if held.fold(bytes, usize::saturating_add) > TOTAL_LIMIT {
            return Err(errors::over_quota());
        }
        let quota = match users.iter().find(|quota| quota.user == user) {
            Some(quota) => quota.clone(),
            None => {
                let bytes = Atomic::new(0);
                let quota = Arc::new(Quota { user, bytes }, GFP_KERNEL)?;
                users.push(quota.clone(), GFP_KERNEL)?;
                quota
            }
        };
        if quota.bytes.load(Relaxed).saturating_add(bytes) > USER_LIMIT {
            return Err(errors::over_quota());
        }
        quota.bytes.add(bytes, Relaxed);
        Ok(Charge { quota, bytes })
    }
}
