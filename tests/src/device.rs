// SPDX-License-Identifier: GPL-2.0-only

//! Asking `/dev/sframe` directly, where a command for each question would be too slow.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use sframe_unwind::abi;
use sframe_unwind::stack::{End, Source, Sources};

const DEPTH: usize = 256;

/// The user stack of a thread, innermost frame first.
#[derive(Clone, Debug)]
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
        // SAFETY: `GET_STACK` writes to `request`, and at most `depth` elements to each of the two
        // arrays. All three are that large, and nothing else refers to them during the call.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), abi::GET_STACK.into(), &raw mut request) } < 0 {
            return Err(io::Error::last_os_error()).context(format!("no stack for thread {tid}"));
        }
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
