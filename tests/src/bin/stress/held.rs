// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! For how long the module holds files for a recording, and who may open them.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::{io, process, ptr};

use anyhow::{bail, ensure, Context, Result};
use nix::sys::prctl::set_dumpable;
use sframe_unwind::abi::{self, Event, Mapped};
use sframe_unwind_tests::device::Device;
use sframe_unwind_tests::recorder::words;
use sframe_unwind_tests::{run, workload};

use crate::ioctls::{as_user, event, start};

const CAP_SYS_PTRACE: u32 = 19;

/// Takes the capability from this thread.
fn give_up_ptrace() -> Result<()> {
    // Version 3 for this thread; then effective, permitted and inheritable, for 32 capabilities each.
    let (mut header, mut sets) = ([0x2008_0522_u32, 0], [0_u32; 6]);
    // SAFETY: The two arrays have the sizes that this version asks for.
    ensure!(unsafe { libc::syscall(libc::SYS_capget, &raw mut header, &raw mut sets) } == 0);
    sets[..3]
        .iter_mut()
        .for_each(|set| *set &= !(1 << CAP_SYS_PTRACE));
    // SAFETY: As above.
    ensure!(unsafe { libc::syscall(libc::SYS_capset, &raw mut header, &raw mut sets) } == 0);
    Ok(())
}

/// Maps a file, asks the module for it, and returns the error's number. The process soon ends, so
/// the mapping and the descriptor are left to that.
fn refusal(device: &Device, file: &File) -> Option<i32> {
    let (protection, fd) = (libc::PROT_READ | libc::PROT_EXEC, file.as_raw_fd());
    // SAFETY: The kernel picks an address that is free, and nothing touches it.
    let address = unsafe { libc::mmap(ptr::null_mut(), 1, protection, libc::MAP_PRIVATE, fd, 0) };
    let mut mapped = Mapped {
        time: u64::MAX,
        address: address as u64,
        pid: process::id(),
        reserved: 0,
    };
    let result = device.request(abi::OPEN_MAPPED, &mut mapped);
    result.err().as_ref().and_then(io::Error::raw_os_error)
}

/// Returns the refusals for a program, for the same in a process that is not dumpable, and for a memfd.
fn refusals() -> Result<[Option<i32>; 3]> {
    let device = Device::open()?;
    start(&device)?;
    device.request(abi::ADD_EVENT, &mut event(0, 1 << 30, 0))?;
    let program = File::open(workload("record-subject"))?;
    // SAFETY: The name ends with a zero.
    let memfd = unsafe { libc::memfd_create(c"code".as_ptr(), 0) };
    ensure!(memfd >= 0);
    // SAFETY: The descriptor is new, and nothing else owns it.
    let memfd = unsafe { File::from_raw_fd(memfd) };
    set_dumpable(false)?;
    let hidden = refusal(&device, &program);
    set_dumpable(true)?;
    Ok([refusal(&device, &program), hidden, refusal(&device, &memfd)])
}

pub fn private_files_take_the_right_to_trace() -> Result<()> {
    let with = as_user(0, 0, refusals)?;
    ensure!(with == [None; 3], "{with:?}");
    let without = as_user(0, 0, || give_up_ptrace().and_then(|()| refusals()))?;
    ensure!(
        without == [None, Some(libc::EACCES), Some(libc::EACCES)],
        "{without:?}"
    );
    Ok(())
}

/// Reads a line of perf's, such as `7 1.000000002: PERF_RECORD_MMAP2 7/7: [0x1000(0x2000) @ ...`.
fn mapping_in(line: &str) -> Option<Mapped> {
    let mut words = line.split_whitespace();
    let pid = words.next()?.parse().ok()?;
    let time = words.next()?.replace(['.', ':'], "").parse().ok()?;
    let (address, _) = line.split_once("[0x")?.1.split_once('(')?;
    Some(Mapped {
        time,
        address: u64::from_str_radix(address, 16).ok()?,
        pid,
        reserved: 0,
    })
}

/// A recorder lets go of files by the time up to which it has read perf's records.
pub fn mapped_file_is_held_until_perf_has_its_record() -> Result<()> {
    let device = Device::open()?;
    start(&device)?;
    let mut event = Event {
        flags: Event::INHERIT,
        ..event(0, 1 << 30, 0)
    };
    device.request(abi::ADD_EVENT, &mut event)?;
    run(&words(
        "perf record -qBN --no-bpf-event -k mono -e dummy:u -o perf.data -- SUBJECT spin 1",
    ))?;
    let records = run(&words(
        "perf script -i perf.data --show-mmap-events --ns -F pid,time",
    ))?;
    let files = records.lines().filter(|line| line.contains(" r-xp /"));
    let files: Option<Vec<_>> = files.map(mapping_in).collect();
    let Some([earlier @ .., last]) = files.as_deref().filter(|it| it.len() >= 3) else {
        bail!("the program, its loader and libc are not in {records}");
    };
    for &mapped in earlier {
        device.request(abi::RELEASE_MAPPED, &mut { mapped.time })?;
        (device.request(abi::OPEN_MAPPED, &mut { mapped }))
            .with_context(|| format!("{mapped:x?} went too soon"))?;
    }
    device.request(abi::RELEASE_MAPPED, &mut (last.time + 1_000_000_000_000))?;
    let error = device.request(abi::OPEN_MAPPED, &mut { *last }).err();
    let error = error.as_ref().and_then(io::Error::raw_os_error);
    ensure!(error == Some(libc::ENOENT), "it is still held: {error:?}");
    Ok(())
}
