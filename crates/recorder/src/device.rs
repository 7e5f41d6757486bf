//! The client of `/dev/sframe`.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{anyhow, bail, Context, Result};
use sframe_unwind::abi::{self, DEVICE};
use sframe_unwind::stack::{End, Source};
use zerocopy::{FromBytes, IntoBytes};

use crate::options::Walk;
use crate::{module, sys};

pub const NO_RIGHTS: &str =
    "the module serves only callers with CAP_PERFMON; run this command with sudo";

const OLD_MODULE: &str = "the loaded module is older than this command; reload it";

/// An open device.
pub struct Device(File);

/// The user stack of a thread, innermost frame first.
pub struct Stack {
    pub frames: Vec<(u64, Source)>,
    pub end: End,
    /// Those of its script, if it has one.
    pub fields: Vec<u8>,
}

impl Device {
    /// Opens the device of a module that speaks our ABI and accepts our rights.
    pub fn open() -> Result<Device> {
        let device = Device::open_unchecked()?;
        device.check_version()?;
        device.check_rights()?;
        Ok(device)
    }

    /// Root gets an installed module loaded first.
    pub fn open_unchecked() -> Result<Device> {
        module::load_if_absent()?;
        File::open(DEVICE).map(Device).map_err(explain_open)
    }

    /// No other request may be made before this one has succeeded.
    pub fn check_version(&self) -> Result<()> {
        let version = sys::request(&self.0, abi::GET_VERSION, &mut ()).map_err(|error| {
            anyhow!(
                "{DEVICE} is not the module's device ({error}); remove it and reload the module"
            )
        })?;
        check_version(version as u32)
    }

    pub fn check_rights(&self) -> Result<()> {
        match self.status() {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => bail!(NO_RIGHTS),
            other => other
                .map(drop)
                .context("cannot ask the module for its status"),
        }
    }

    fn ask<T: FromBytes + IntoBytes>(&self, request: u32, mut argument: T) -> io::Result<T> {
        loop {
            match sys::request(&self.0, request, &mut argument) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                other => return other.map(|_| argument),
            }
        }
    }

    pub fn start(&self, walk: &Walk, buffer_size: u32) -> Result<()> {
        let config = abi::Config {
            sources: walk.sources.bits(),
            depth: walk.max_stack,
            buffer_size,
            flags: abi::Config::HOLD_FILES,
        };
        let Err(error) = self.ask(abi::START, config) else {
            return Ok(());
        };
        match error.raw_os_error() {
            Some(libc::EMFILE) => bail!("the module has no room for another recording; end one"),
            Some(libc::EINVAL) => bail!(OLD_MODULE),
            Some(libc::ENOMEM) => bail!(
                "no memory for a buffer of {} KiB on each online CPU; give a smaller \
                 --buffer-size, or raise the memory limit of this command's cgroup",
                buffer_size >> 10
            ),
            _ => Err(error).context("cannot start the recording"),
        }
    }

    pub fn add_event(&self, event: abi::Event) -> io::Result<()> {
        self.ask(abi::ADD_EVENT, event).map(drop)
    }

    pub fn add_wakers(&self, wakers: abi::Wakers) -> Result<()> {
        (self.ask(abi::ADD_WAKERS, wakers).map(drop)).context("cannot sample wakers")
    }

    pub fn add_watch(&self, watch: abi::Watch) -> Result<()> {
        /// The kernel's own `ENOTSUPP`.
        const NOT_SUPPORTED: i32 = 524;
        let Err(error) = self.ask(abi::ADD_WATCH, watch) else {
            return Ok(());
        };
        match error.raw_os_error() {
            Some(libc::EACCES) => bail!("probes need CAP_SYS_ADMIN; run this command with sudo"),
            Some(libc::EOPNOTSUPP | NOT_SUPPORTED) => {
                bail!("the kernel cannot probe that instruction; try the next one with +OFFSET")
            }
            Some(libc::EMFILE) => bail!("that takes too many probes; name fewer functions"),
            Some(libc::ENOTTY) => bail!(OLD_MODULE),
            _ => Err(error).context("cannot set the probe"),
        }
    }

    pub fn add_recipe(&self, recipe: abi::Recipe) -> io::Result<()> {
        self.ask(abi::ADD_RECIPE, recipe).map(drop)
    }

    /// Returns the files with code that were shared for writing since the last call.
    pub fn shared(&self) -> io::Result<abi::Shared> {
        self.ask(abi::GET_SHARED, Default::default())
    }

    /// Tells whether a file can now be changed through a shared mapping.
    pub fn is_shared(&self, file: &File) -> io::Result<bool> {
        Ok(sys::request(&self.0, abi::IS_SHARED, &mut file.as_raw_fd())? == 1)
    }

    /// Returns the latest time at which a file's mtime may have been set, or 0.
    pub fn retimed(&self, file: &File) -> io::Result<u64> {
        let retimed = abi::Retimed {
            fd: file.as_raw_fd(),
            ..Default::default()
        };
        Ok(self.ask(abi::GET_RETIMED, retimed)?.time)
    }

    pub fn sample_blocked(&self, thread: abi::Blocked) -> io::Result<()> {
        self.ask(abi::SAMPLE_BLOCKED, thread).map(drop)
    }

    pub fn sample_waiting(&self, thread: abi::Waiting) -> io::Result<()> {
        self.ask(abi::SAMPLE_WAITING, thread).map(drop)
    }

    /// Describes an address of the kernel's, as `NAME+OFFSET/SIZE [MODULE]`.
    pub fn symbol(&self, address: u64) -> io::Result<String> {
        sys::request_symbol(&self.0, address)
    }

    /// Has the stacks of the threads taken that have slept since the last call.
    pub fn settle(&self) -> io::Result<()> {
        self.ask(abi::SETTLE, ())
    }

    /// Returns the nanoseconds for which an event has counted.
    pub fn runtime(&self, id: u64) -> io::Result<u64> {
        let runtime = abi::Runtime { id, nanoseconds: 0 };
        Ok(self.ask(abi::GET_RUNTIME, runtime)?.nanoseconds)
    }

    /// Opens the file that the record with this time has mapped, if the module holds it.
    pub fn open_mapped(&self, pid: u32, address: u64, time: u64) -> io::Result<File> {
        let mapped = abi::Mapped {
            time,
            address,
            pid,
            reserved: 0,
        };
        sys::request_file(&self.0, &mapped)
    }

    /// Has the module let go of the files whose mappers were done before `time`.
    pub fn release_mapped(&self, time: u64) -> io::Result<()> {
        self.ask(abi::RELEASE_MAPPED, time).map(drop)
    }

    /// Reads whole records. It never blocks.
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0).read(buffer)
    }

    pub fn stop(&self) -> io::Result<()> {
        self.ask(abi::STOP, ())
    }

    pub fn counters(&self) -> io::Result<abi::Counters> {
        self.ask(abi::GET_COUNTERS, Default::default())
    }

    pub fn status(&self) -> io::Result<abi::Status> {
        self.ask(abi::GET_STATUS, Default::default())
    }

    /// Describes the executable file that the process of `tid` has mapped at `address`.
    pub fn object(&self, tid: i32, address: u64) -> io::Result<abi::Object> {
        self.ask(
            abi::GET_OBJECT,
            abi::Object {
                tid,
                address,
                ..Default::default()
            },
        )
    }

    /// Takes a thread's stack, and its script's too if there is `room` for that.
    pub fn stack(&self, tid: i32, walk: &Walk, room: &mut [u8]) -> io::Result<Stack> {
        let mut stack = abi::Stack {
            tid,
            sources: walk.sources.bits(),
            depth: walk.max_stack,
            ..Default::default()
        };
        let (frames, fields) = sys::request_stack(&self.0, &mut stack, room)?;
        let frames = frames
            .into_iter()
            .map(|(address, source)| Some((address, Source::from_u8(source)?)));
        Ok(Stack {
            frames: frames
                .collect::<Option<_>>()
                .ok_or(ErrorKind::InvalidData)?,
            fields: room[..fields].to_vec(),
            end: End::from_u8(stack.end as u8).ok_or(ErrorKind::InvalidData)?,
        })
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn explain_open(error: io::Error) -> anyhow::Error {
    let absent = matches!(
        error.raw_os_error(),
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO)
    );
    if absent && module::is_loaded() {
        anyhow!("the module is loaded but {DEVICE} is missing; in a container, pass that device in")
    } else if absent {
        anyhow!("the sframe_unwind module is not loaded; {}", module::cure())
    } else if error.kind() == ErrorKind::PermissionDenied {
        anyhow!("no permission to open {DEVICE}; run this command with sudo")
    } else {
        anyhow!("cannot open {DEVICE}: {error}")
    }
}

fn check_version(module: u32) -> Result<()> {
    let cure = match module.cmp(&abi::VERSION) {
        std::cmp::Ordering::Equal => return Ok(()),
        std::cmp::Ordering::Less => "install and load the module that came with this command",
        std::cmp::Ordering::Greater => "install the command that came with the module",
    };
    bail!(
        "the module has ABI version {module} and this command has {}; {cure}",
        abi::VERSION
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_mismatch_names_the_older_side() {
        assert!(check_version(abi::VERSION).is_ok());
        let message = |version| check_version(version).unwrap_err().to_string();
        assert!(message(abi::VERSION - 1).contains("load the module"));
        assert!(message(abi::VERSION + 1).contains("install the command"));
    }
}
