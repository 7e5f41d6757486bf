// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The lookup of binutils 2.41 to 2.44, loaded at run time.

use std::ffi::{c_char, c_int, c_void, CString};
use std::marker::PhantomData;
use std::mem::transmute;

extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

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
    pub fn new(path: &str, section: &'a [u8]) -> Option<Self> {
        const RTLD_NOW: c_int = 2;
        let path = CString::new(path).ok()?;
        // SAFETY: The strings end in NUL, null results are not used, and the two types are the
        // prototypes of `sframe-api.h` for this soname. `section` outlives the context.
        unsafe {
            let library = dlopen(path.as_ptr(), RTLD_NOW).as_mut()?;
            let decode = transmute::<*mut c_void, Option<Decode>>(dlsym(
                library,
                c"sframe_decode".as_ptr(),
            ))?;
            let find_row = transmute::<*mut c_void, Option<FindRow>>(dlsym(
                library,
                c"sframe_find_fre".as_ptr(),
            ))?;
            let context = decode(section.as_ptr(), section.len(), &mut 0).as_mut()?;
            Some(Self {
                context,
                find_row,
                section: PhantomData,
            })
        }
    }

    /// Whether there is a row at this distance from the section.
    pub fn finds(&self, offset: i32) -> bool {
        // SAFETY: The context came from `sframe_decode`, and a row is smaller than the buffer.
        unsafe { (self.find_row)(self.context, offset, &mut [0; 8]) == 0 }
    }
}
