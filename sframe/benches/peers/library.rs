// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Shared libraries that are loaded at run time, and stay.

use std::ffi::{c_void, CStr, CString};

pub struct Library(*mut c_void);

impl Library {
    pub fn open(path: &str) -> Self {
        let name = CString::new(path).unwrap();
        // SAFETY: The name ends in NUL. The libraries are Debian's, and start like any other.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        assert!(!handle.is_null(), "cannot load {path}");
        Self(handle)
    }

    /// # Safety
    ///
    /// `F` is a function pointer with the prototype of `name`.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> F {
        let address = libc::dlsym(self.0, name.as_ptr());
        assert!(!address.is_null(), "there is no {name:?}");
        std::mem::transmute_copy(&address)
    }
}
