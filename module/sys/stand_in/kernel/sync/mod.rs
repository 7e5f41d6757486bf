// SPDX-License-Identifier: GPL-2.0-only

//! What tasks share.

pub mod aref;
pub mod lock;
pub mod rcu;

mod arc;

pub use arc::Arc;
pub use lock::{Mutex, SpinLock};
