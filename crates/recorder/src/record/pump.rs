//! Empties the side band's rings in a thread that does nothing else.
//!
//! The rings are small, and the recorder can be busy with one file for longer than they last.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{eventfd, EventfdFlags};
use rustix::io::Errno;
use sframe_unwind_recording::side_band;

use super::witness;
use crate::sys::Ring;

/// How long further records may gather after a few have come, and how many bytes are a few.
const PAUSE: Duration = Duration::from_millis(2);
const FEW: usize = 4 << 10;
/// How long forks and exits may gather. A mapping cannot wait, since its file may go.
const PATIENCE: Duration = Duration::from_millis(20);
/// Past this, records stay in their rings, and are lost there.
const MAX_WAITING: usize = 256 << 20;

/// One perf event, and its ring.
pub struct Stream {
    pub event: Arc<File>,
    pub ring: Ring,
    pub cpu: u16,
}

#[derive(Default)]
struct State {
    streams: Vec<Stream>,
    /// Records that have left the rings.
    waiting: Vec<u8>,
    /// The records that streams which are now closed have lost.
    lost: u64,
}

impl State {
    /// Returns the number of bytes.
    fn drain(&mut self) -> usize {
        let before = self.waiting.len();
        for stream in &mut self.streams {
            stream.ring.drain(&mut self.waiting);
        }
        self.waiting.len() - before
    }
}

pub struct Pump {
    state: Arc<Mutex<State>>,
    epoll: OwnedFd,
    bell: OwnedFd,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pump {
    pub fn start() -> io::Result<Pump> {
        let pump = Pump {
            state: Arc::default(),
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        };
        let state = Arc::downgrade(&pump.state);
        let (epoll, bell) = (pump.epoll.try_clone()?, pump.bell.try_clone()?);
        thread::Builder::new().spawn(move || run(&state, &epoll, &bell))?;
        Ok(pump)
    }

    pub fn add(&self, stream: Stream) -> io::Result<()> {
        let data = EventData::new_u64(0);
        let mut state = lock(&self.state);
        epoll::add(&self.epoll, &stream.event, data, EventFlags::IN)?;
        state.streams.push(stream);
        Ok(())
    }

    /// Ends the streams of a CPU, and keeps their last records.
    pub fn close(&self, cpu: u16) -> io::Result<()> {
        let state = &mut *lock(&self.state);
        state.drain();
        for stream in state.streams.iter().filter(|stream| stream.cpu == cpu) {
            epoll::delete(&self.epoll, &stream.event)?;
            state.lost += witness::counts(&stream.event)?.1;
        }
        state.streams.retain(|stream| stream.cpu != cpu);
        Ok(())
    }

    /// Returns all records that have come since the last call.
    pub fn take(&self) -> Vec<u8> {
        // It fails if the bell has not rung.
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        let mut state = lock(&self.state);
        state.drain();
        std::mem::take(&mut state.waiting)
    }

    /// Counts the records that did not fit into the rings.
    pub fn lost(&self) -> io::Result<u64> {
        let state = lock(&self.state);
        let open = (state.streams.iter()).map(|it| Ok(witness::counts(&it.event)?.1));
        Ok(state.lost + open.sum::<io::Result<u64>>()?)
    }
}

impl AsFd for Pump {
    /// It is readable when there are records to take.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

fn run(state: &Weak<Mutex<State>>, epoll: &OwnedFd, bell: &OwnedFd) -> Option<()> {
    let mut ready = [std::mem::MaybeUninit::uninit(); 64];
    let mut due = None::<Instant>;
    loop {
        let left = due.and_then(|it| it.saturating_duration_since(Instant::now()).try_into().ok());
        match epoll::wait(epoll, &mut ready, left.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => return None,
        }
        let (bytes, can_wait) = match &mut *lock(&*state.upgrade()?) {
            state if state.waiting.len() < MAX_WAITING => {
                let (start, bytes) = (state.waiting.len(), state.drain());
                (
                    bytes,
                    side_band::are_forks_and_exits(&state.waiting[start..]),
                )
            }
            _ => (0, true),
        };
        let now = Instant::now();
        due = due.or((bytes > 0).then_some(now + PATIENCE));
        if due.take_if(|due| !can_wait || now >= *due).is_some() {
            rustix::io::write(bell, &1_u64.to_ne_bytes()).ok()?;
        }
        thread::sleep(if bytes < FEW { PAUSE } else { PAUSE / 8 });
    }
}
