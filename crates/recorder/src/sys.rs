//! The system calls that have no safe wrapper. No other file of the command uses `unsafe`.

#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use perf_event_open_sys::bindings::{perf_event_attr, perf_event_mmap_page, PERF_FLAG_FD_CLOEXEC};
use rustix::mm::{MapFlags, ProtFlags};
use sframe_unwind::abi;
use zerocopy::{FromBytes, IntoBytes};

fn result(value: libc::c_int) -> io::Result<libc::c_int> {
    match value {
        0.. => Ok(value),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Makes a request of the module whose argument is plain data, or `()`.
pub fn request<T: FromBytes + IntoBytes>(
    device: &File,
    request: u32,
    argument: &mut T,
) -> io::Result<i32> {
    assert_eq!((request >> 16 & 0x3fff) as usize, size_of::<T>());
    let others = [
        abi::GET_STACK,
        abi::GET_SCRIPT_STACK,
        abi::GET_SYMBOL,
        abi::OPEN_MAPPED,
    ];
    assert!(!others.contains(&request));
    // SAFETY: The module touches as many bytes as the request's number says, which is the size of
    // `T`, and any bytes are a `T`. Only those others write through pointers in theirs.
    result(unsafe { libc::ioctl(device.as_raw_fd(), request as _, ptr::from_mut(argument)) })
}

/// Asks the module for a stack of at most `stack.depth` frames: their addresses and sources.
/// Also returns the bytes of `room` that a script's fields have taken.
pub fn request_stack(
    device: &File,
    stack: &mut abi::Stack,
    room: &mut [u8],
) -> io::Result<(Vec<(u64, u8)>, usize)> {
    let mut addresses = vec![0; stack.depth as usize];
    let mut sources = vec![0; stack.depth as usize];
    stack.addresses = addresses.as_mut_ptr() as u64;
    stack.frame_sources = sources.as_mut_ptr() as u64;
    let mut argument = abi::ScriptStack {
        stack: *stack,
        fields: room.as_mut_ptr() as u64,
        size: room.len() as u64,
    };
    let request = if room.is_empty() {
        abi::GET_STACK
    } else {
        abi::GET_SCRIPT_STACK
    };
    // SAFETY: The module writes at most `argument`, `room`, and `depth` elements of each array.
    result(unsafe {
        libc::ioctl(
            device.as_raw_fd(),
            request as _,
            ptr::from_mut(&mut argument),
        )
    })?;
    *stack = argument.stack;
    let frames = addresses.into_iter().zip(sources);
    Ok((
        frames.take(stack.depth as usize).collect(),
        argument.size as usize,
    ))
}

/// Asks the module what is at an address of the kernel's.
pub fn request_symbol(device: &File, address: u64) -> io::Result<String> {
    let mut text = [0_u8; 1024];
    let symbol = abi::Symbol {
        address,
        text: text.as_mut_ptr() as u64,
        size: text.len() as u64,
    };
    let (request, argument) = (abi::GET_SYMBOL as _, ptr::from_ref(&symbol));
    // SAFETY: The module only reads `symbol`, and writes at most `text`.
    let length = result(unsafe { libc::ioctl(device.as_raw_fd(), request, argument) })?;
    Ok(String::from_utf8_lossy(&text[..length as usize]).into())
}

/// Asks the module for the file of a mapping.
pub fn request_file(device: &File, mapped: &abi::Mapped) -> io::Result<File> {
    let (request, argument) = (abi::OPEN_MAPPED as _, ptr::from_ref(mapped));
    // SAFETY: The module only reads `mapped`.
    let fd = result(unsafe { libc::ioctl(device.as_raw_fd(), request, argument) })?;
    // SAFETY: The descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

/// Returns the address that the dynamic linker gives this process for a symbol.
pub fn own_symbol(name: &str) -> Option<u64> {
    let name = std::ffi::CString::new(name).ok()?;
    // SAFETY: `name` is a C string, and nothing is done with the result but to look at it.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    (!address.is_null()).then_some(address as u64)
}

/// Opens a hardware or software perf event.
pub fn perf_event_open(mut attr: perf_event_attr, tid: i32, cpu: i32) -> io::Result<File> {
    attr.size = size_of::<perf_event_attr>() as u32;
    let flags = PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: The kernel touches only the `size` bytes of `attr`.
    let fd =
        result(unsafe { perf_event_open_sys::perf_event_open(&mut attr, tid, cpu, -1, flags) })?;
    // SAFETY: The descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

/// The ring buffer of a perf event.
///
/// # Invariants
///
/// `control` begins a shared mapping of the event: one page, then `size` bytes of records.
pub struct Ring {
    control: NonNull<u8>,
    size: usize,
}

// SAFETY: The mapping belongs to the process, and not to a thread.
unsafe impl Send for Ring {}

impl Ring {
    /// Maps `size` bytes of buffer: a power of two, and at least a page.
    pub fn map(event: BorrowedFd<'_>, size: usize) -> io::Result<Ring> {
        let length = rustix::param::page_size() + size;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The kernel chooses the address, so no existing memory is replaced.
        let control = unsafe {
            rustix::mm::mmap(
                ptr::null_mut(),
                length,
                access,
                MapFlags::SHARED,
                event.as_fd(),
                0,
            )?
        };
        let control = NonNull::new(control.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Ring { control, size })
    }

    fn head_and_tail(&self) -> [&AtomicU64; 2] {
        let head = offset_of!(perf_event_mmap_page, data_head);
        let tail = offset_of!(perf_event_mmap_page, data_tail);
        // SAFETY: Both are aligned words of the first page, which the kernel accesses atomically.
        [head, tail].map(|offset| unsafe { self.control.add(offset).cast().as_ref() })
    }

    /// Moves every finished record to the end of `records`.
    pub fn drain(&mut self, records: &mut Vec<u8>) {
        let [head, tail] = self.head_and_tail();
        let (mut position, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        while position != end {
            let offset = position as usize % self.size;
            let length = (self.size - offset).min((end - position) as usize);
            // SAFETY: The range is inside the mapping, and between tail and head, where the
            // kernel writes nothing until the tail has moved.
            records.extend_from_slice(unsafe {
                let start = self.control.add(rustix::param::page_size() + offset);
                std::slice::from_raw_parts(start.as_ptr(), length)
            });
            position += length as u64;
        }
        tail.store(end, Ordering::Release);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let length = rustix::param::page_size() + self.size;
        // SAFETY: This is the mapping that `map` made, and references into it borrow `self`.
        let _ = unsafe { rustix::mm::munmap(self.control.as_ptr().cast(), length) };
    }
}
