// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Requests that make no sense, and requests without the right to them.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::{io, thread};

use anyhow::{anyhow, ensure, Result};
use fastrand::Rng;
use sframe_unwind::abi::{self, Config, Event};
use sframe_unwind::stack::Sources;
use sframe_unwind_tests::device::Device;
use sframe_unwind_tests::process::{output, AS_USER};
use sframe_unwind_tests::{diag, full, wait_until};
use zerocopy::IntoBytes;

use crate::watch::{accounted, fresh_library, status, Storm};

pub const CONFIG: Config = Config {
    sources: Sources::ALL.bits(),
    depth: 64,
    buffer_size: abi::MIN_BUFFER,
    flags: Config::HOLD_FILES,
};

const PRIVILEGED: [u32; 22] = [
    abi::START,
    abi::ADD_EVENT,
    abi::STOP,
    abi::GET_COUNTERS,
    abi::GET_STATUS,
    abi::GET_OBJECT,
    abi::GET_STACK,
    abi::SAMPLE_BLOCKED,
    abi::ADD_PROBE,
    abi::SETTLE,
    abi::GET_RUNTIME,
    abi::RELEASE_MAPPED,
    abi::OPEN_MAPPED,
    abi::ADD_RECIPE,
    abi::GET_SCRIPT_STACK,
    abi::GET_SHARED,
    abi::IS_SHARED,
    abi::ADD_WATCH,
    abi::ADD_WAKERS,
    abi::GET_RETIMED,
    abi::SAMPLE_WAITING,
    abi::GET_SYMBOL,
];

pub fn start(device: &Device) -> io::Result<()> {
    device.request(abi::START, &mut { CONFIG })
}

/// A software event of a thread.
pub fn event(config: u64, period: u64, tid: i32) -> Event {
    Event {
        kind: 1,
        config,
        period,
        tid,
        cpu: -1,
        ..Event::default()
    }
}

/// Runs `action` on a thread with these user IDs. With an effective ID of 0 it keeps its rights.
pub fn as_user<T: Send>(
    real: u32,
    effective: u32,
    action: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let run = || {
        // SAFETY: It takes only numbers. Unlike the C library's call, it changes only this thread.
        ensure!(unsafe { libc::syscall(libc::SYS_setresuid, real, effective, effective) } == 0);
        action()
    };
    let result = thread::scope(|scope| scope.spawn(run).join());
    result.map_err(|_| anyhow!("the thread panicked"))?
}

/// Makes sound requests, and then replaces some of their words.
struct Fuzzer {
    rng: Rng,
    tid: i32,
    probed: File,
    /// The storm's program, which the recipes are for.
    program: File,
    /// What all pointers point to.
    memory: Vec<u64>,
}

impl Fuzzer {
    fn sound(&mut self, request: u32) -> Vec<u8> {
        let (tid, memory) = (self.tid, self.memory.as_mut_ptr() as u64);
        let bytes = |value: &[u8]| value.to_vec();
        match request {
            abi::START => bytes(CONFIG.as_bytes()),
            abi::ADD_EVENT => {
                let id = self.rng.u64(..4);
                let mut event = Event {
                    id,
                    ..event(self.rng.u64(..10), 1 << 24, tid)
                };
                event.flags = self.rng.u32(..1024) << 1;
                bytes(event.as_bytes())
            }
            abi::GET_OBJECT => {
                let address = start as fn(_) -> _ as usize as u64;
                bytes(
                    abi::Object {
                        address,
                        tid: std::process::id() as i32,
                        ..Default::default()
                    }
                    .as_bytes(),
                )
            }
            abi::GET_STACK => {
                let (sources, addresses, frame_sources) = (CONFIG.sources, memory, memory);
                bytes(
                    abi::Stack {
                        tid,
                        sources,
                        depth: 64,
                        end: 0,
                        addresses,
                        frame_sources,
                    }
                    .as_bytes(),
                )
            }
            abi::GET_SCRIPT_STACK => {
                let size = self.rng.u64(..abi::MAX_RECORD as u64);
                [self.sound(abi::GET_STACK), bytes([memory, size].as_bytes())].concat()
            }
            abi::IS_SHARED | abi::GET_RETIMED => bytes(self.program.as_raw_fd().as_bytes()),
            abi::ADD_RECIPE => {
                // The program's ELF header is taken for a frame, whose fields lead anywhere.
                let mut load = || abi::Load {
                    offset: self.rng.i32(0..64),
                    shift: self.rng.u32(..2) * 70,
                    mask: [0, 7, u64::MAX][self.rng.usize(..3)],
                };
                let mut recipe = abi::Recipe {
                    fd: self.program.as_raw_fd(),
                    loops: [[0, u64::MAX]; 2],
                    root: 8,
                    next_thread: load(),
                    next_group: load(),
                    top: load(),
                    next: load(),
                    kind: load(),
                    subject: load(),
                    check: load(),
                    ..Default::default()
                };
                (recipe.blobs[0].length, recipe.blobs[0].limit) = (load(), u32::MAX);
                bytes(recipe.as_bytes())
            }
            abi::SAMPLE_BLOCKED => bytes(
                abi::Blocked {
                    tid,
                    ..Default::default()
                }
                .as_bytes(),
            ),
            abi::SAMPLE_WAITING => [self.sound(abi::SAMPLE_BLOCKED), bytes(&[1; 8])].concat(),
            abi::ADD_PROBE => {
                let (fd, offset) = (self.probed.as_raw_fd(), self.rng.u64(..0x400) * 4);
                bytes(
                    abi::Probe {
                        fd,
                        offset,
                        fetch_count: 2,
                        ..Default::default()
                    }
                    .as_bytes(),
                )
            }
            abi::ADD_WATCH => {
                let watch = abi::Watch {
                    role: self.rng.u32(..=abi::Watch::FREE),
                    flags: self.rng.u32(..8) & self.rng.u32(..8),
                    period: 1,
                    ..Default::default()
                };
                let rest = &watch.as_bytes()[size_of::<abi::Probe>()..];
                [self.sound(abi::ADD_PROBE), bytes(rest)].concat()
            }
            abi::GET_SYMBOL => bytes([!self.rng.u64(..1 << 31), memory, 1024].as_bytes()),
            abi::ADD_WAKERS => bytes([5, self.rng.u64(..4)].as_bytes()),
            abi::GET_RUNTIME | abi::RELEASE_MAPPED => bytes([self.rng.u64(..4), 0].as_bytes()),
            abi::OPEN_MAPPED => bytes([u64::MAX, memory, tid as u64].as_bytes()),
            abi::REGISTER_CODE | abi::UNREGISTER_CODE => {
                let code = abi::Code {
                    table: memory,
                    table_size: 200,
                    text: memory,
                    text_size: 64,
                };
                bytes(code.as_bytes())
            }
            _ => Vec::new(),
        }
    }

    fn damaged(&mut self, request: u32) -> [u32; 256] {
        let mut words = [0_u32; 256];
        let sound = self.sound(request);
        words.as_mut_bytes()[..sound.len()].copy_from_slice(&sound);
        for _ in 0..self.rng.usize(..3).min(sound.len()) {
            let at = self.rng.usize(..sound.len() / 4);
            let word = match self.rng.u8(..5) {
                0 => self.rng.u32(..8),
                1 => !self.rng.u32(..4),
                2 => 1 << self.rng.u32(..20),
                3 => 1 << 31,
                _ => self.rng.u32(..),
            };
            // An emulated machine cannot keep up with a short period.
            // And the module writes a stack wherever it is told to.
            let is_harmful = match request {
                abi::ADD_EVENT => at == 6 || (at == 3 && word & Event::FREQUENCY != 0),
                abi::GET_STACK | abi::GET_SCRIPT_STACK => matches!(at, 4 | 6 | 8),
                abi::GET_SYMBOL => at == 2,
                _ => false,
            };
            if !is_harmful {
                words[at] = word;
            }
        }
        words
    }
}

pub fn random_ioctls() -> Result<()> {
    let (storm, before) = (Storm::start("threads")?, status()?.counters);
    let others = [
        abi::GET_VERSION,
        abi::REGISTER_CODE,
        abi::UNREGISTER_CODE,
        abi::START + 64,
    ];
    let requests = [&PRIVILEGED[..], &others].concat();
    let mut outcomes = BTreeMap::<_, [u32; 2]>::new();
    let mut fuzzer = Fuzzer {
        rng: Rng::new(),
        tid: storm.0.pid().try_into()?,
        probed: File::open(fresh_library("probed.so")?)?,
        program: File::open(format!("/proc/{}/exe", storm.0.pid()))?,
        memory: vec![0; abi::MAX_RECORD],
    };
    for seed in 0..if full() { 200 } else { 8 } {
        fuzzer.rng.seed(seed);
        let device = Device::open()?;
        for _ in 0..160 {
            let request = requests[fuzzer.rng.usize(..requests.len())];
            if request == abi::STOP && fuzzer.rng.u8(..) > 40 {
                let size = fuzzer.rng.usize(..2 * abi::MAX_RECORD);
                let _ = device.read(&mut fuzzer.memory.as_mut_bytes()[..size]);
                continue;
            }
            let result = device.request(request, &mut fuzzer.damaged(request));
            outcomes.entry(request & 0xff).or_default()[usize::from(result.is_err())] += 1;
        }
    }
    storm.finish()?;
    diag!("by request, how many were served and refused: {outcomes:?}");
    // No random request names a mapping that is held.
    for request in PRIVILEGED.into_iter().filter(|&it| it != abi::OPEN_MAPPED) {
        ensure!(
            outcomes[&(request & 0xff)][0] > 0,
            "{request:#x} was never served"
        );
    }
    wait_until("the recordings go", || Ok(status()?.recordings == 0))?;
    accounted(&before).map(drop)
}

/// An ordinary user may only ask for the version and register code. Neither tells an address.
pub fn ordinary_user_learns_nothing() -> Result<()> {
    let roots = Device::open()?;
    start(&roots)?;
    roots.request(abi::ADD_EVENT, &mut event(0, 1 << 22, 0))?;
    as_user(1000, 1000, || {
        let own = Device::open()?;
        // The rights are the caller's, and not those of whoever opened the file.
        for (device, request) in PRIVILEGED
            .into_iter()
            .flat_map(|it| [(&own, it), (&roots, it)])
        {
            let mut argument = [1_u32; 256];
            let error = device.request(request, &mut argument).err();
            ensure!(
                error.and_then(|e| e.raw_os_error()) == Some(libc::EPERM),
                "{request:#x}"
            );
            ensure!(argument == [1; 256], "{request:#x} wrote something");
        }
        ensure!(own.read(&mut vec![0; abi::MAX_RECORD]).is_err());
        Ok(())
    })?;
    // Root in a user namespace is an ordinary user too.
    let nested = output(&[&AS_USER, "none", "unshare", "-Ur", "sframe", "stack", "1"])?;
    let said = String::from_utf8_lossy(&nested.stderr);
    ensure!(
        said.contains("CAP_PERFMON") && nested.stdout.is_empty(),
        "{said}"
    );
    Ok(())
}
