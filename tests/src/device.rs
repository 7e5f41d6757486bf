// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Asking `/dev/sframe` directly, where a command for each question would be too slow.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use sframe_unwind::abi;
use sframe_unwind::stack::{End, Source, Sources};
use zerocopy::{FromBytes, IntoBytes};

/// The most frames of a [`Stack`].
pub const DEPTH: usize = 256;

/// The user stack of a thread, innermost frame first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    /// The program counter, then return addresses.
    pub addresses: Vec<u64>,
    /// The kind of rule that was applied at each address.
    pub sources: Vec<Source>,
    /// Why the walk ended.
    pub end: End,
}

/// The open device. The module cannot be unloaded while one exists.
pub struct Device(File);

impl Device {
    /// Opens the device.
    pub fn open() -> Result<Device> {
        let file =
            File::open(abi::DEVICE).with_context(|| format!("cannot open {}", abi::DEVICE))?;
        Ok(Device(file))
    }

    /// Makes a request. Any address in `argument` must be the caller's to have written.
    pub fn request<T: FromBytes + IntoBytes>(
        &self,
        request: u32,
        argument: &mut T,
    ) -> io::Result<()> {
        assert!((request >> 16 & 0x3fff) as usize <= size_of::<T>());
        // SAFETY: The module touches as many bytes as the request says, and any bytes are a `T`.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request.into(), &raw mut *argument) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// Reads records.
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0).read(buffer)
    }

    /// Returns the state of the module.
    pub fn status(&self) -> Result<abi::Status> {
        let mut status = abi::Status::default();
        self.request(abi::GET_STATUS, &mut status)?;
        Ok(status)
    }

    /// Returns the stack of a thread, now.
    pub fn stack(&self, tid: i32, allowed: Sources) -> Result<Stack> {
        let mut addresses = [0_u64; DEPTH];
        let mut sources = [0_u8; DEPTH];
        let mut request = abi::Stack {
            tid,
            sources: allowed.bits(),
            depth: DEPTH as u32,
            end: 0,
            addresses: addresses.as_mut_ptr() as u64,
            frame_sources: sources.as_mut_ptr() as u64,
        };
        self.request(abi::GET_STACK, &mut request)
            .with_context(|| format!("no stack for thread {tid}"))?;
        let depth = request.depth as usize;
        let sources = sources[..depth].iter().map(|&byte| Source::from_u8(byte));
        let end = u8::try_from(request.end).ok().and_then(End::from_u8);
        Ok(Stack {
            addresses: addresses[..depth].to_vec(),
            sources: sources.collect::<Option<_>>().context("unknown source")?,
            end: end.context("unknown end reason")?,
        })
    }
}
