// SPDX-License-Identifier: GPL-2.0-only

//! The errors that the `kernel` crate of Linux 7.2 has no name for. Context of all: any.

use kernel::{bindings, prelude::*};

/// Returns `EDQUOT`.
pub(crate) fn over_quota() -> Error {
    Error::from_errno(const { -(bindings::EDQUOT as c_int) })
}

/// Returns `EOVERFLOW`.
pub(crate) fn overflow() -> Error {
    Error::from_errno(const { -(bindings::EOVERFLOW as c_int) })
}

/// Returns `EOPNOTSUPP`.
pub(crate) fn not_supported() -> Error {
    Error::from_errno(const { -(bindings::EOPNOTSUPP as c_int) })
}
