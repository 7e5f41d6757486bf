// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The lookup of binutils 2.41 to 2.44, loaded at run time.

use crate::library::Library;
use std::ffi::{c_int, c_void};
use std::marker::PhantomData;

type Decode = unsafe extern "C" fn(*const u8, usize, *mut c_int) -> *mut c_void;
type FindRow = unsafe extern "C" fn(*mut c_void, i32, *mut [u64; 8]) -> c_int;

/// A decoded section. It and the library stay until the program ends.
pub struct Decoder<'a> {
    context: *mut c_void,
    find_row: FindRow,
    section: PhantomData<&'a [u8]>,
}

impl<'a> Decoder<'a> {
    /// Takes the path of `libsframe.so.1` and a version 2 section.
    pub fn new(path: &str, section: &'a [u8]) -> Self {
        let library = Library::open(path);
        // SAFETY: The two types are the prototypes of `sframe-api.h` for this soname, and `section`
        // outlives the context.
        let (context, find_row) = unsafe {
            let decode: Decode = library.function(c"sframe_decode");
            let context = decode(section.as_ptr(), section.len(), &mut 0);
            (context, library.function(c"sframe_find_fre"))
        };
        assert!(!context.is_null(), "libsframe refuses the section");
        Self {
            context,
            find_row,
            section: PhantomData,
        }
    }

    /// Whether there is a row at this distance from the section.
    pub fn finds(&self, offset: i32) -> bool {
        // SAFETY: The context came from `sframe_decode`, and a row is smaller than the buffer.
        unsafe { (self.find_row)(self.context, offset, &mut [0; 8]) == 0 }
    }
}
