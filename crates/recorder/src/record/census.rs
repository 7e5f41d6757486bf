//! Samples waits at a fixed rate, by looking at the machine's threads in turn.
//!
//! If a round looks at `k` of `n` threads after the time `t`, one that is off the CPU stands for
//! `t * n / k`. So a context switch costs nothing, and a wait counts while it lasts.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use sframe_unwind::abi;
use sframe_unwind_common::clock::{now, MILLISECOND};
use sframe_unwind_recording::side_band;

use crate::device::Device;
use crate::proc::{self, Thread};

/// The milliseconds between two rounds. They vary, so that no periodic work is always seen at the same point.
const PAUSES: std::ops::Range<u64> = 125..375;
const SECOND: u64 = 1000 * MILLISECOND;

#[derive(Default)]
struct Threads {
    /// For each, whether it is known to be none of the kernel's.
    all: BTreeMap<u32, bool>,
    /// The last that was looked at.
    last: u32,
}

impl Threads {
    /// Returns the next threads, each at most once, and the number of all.
    fn next(&mut self, count: usize) -> (Vec<(u32, bool)>, usize) {
        let later = self.all.range(self.last.saturating_add(1)..);
        let turn = later.chain(self.all.range(..=self.last)).take(count);
        let turn: Vec<_> = turn.map(|(&tid, &is_known)| (tid, is_known)).collect();
        self.last = turn.last().map_or(self.last, |last| last.0);
        (turn, self.all.len())
    }
}

#[derive(Default)]
pub struct Census {
    threads: Arc<Mutex<Threads>>,
    /// The looks come from a thread of their own, since a walk may have to wait. It holds this for each.
    is_over: Arc<Mutex<bool>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Census {
    /// Takes so many looks a second, whose samples belong to the event `id`.
    pub fn start(&self, device: &Arc<Device>, id: u64, rate: u64) -> io::Result<()> {
        let looker = Looker {
            device: Arc::downgrade(device),
            threads: self.threads.clone(),
            is_over: self.is_over.clone(),
            id,
        };
        thread::Builder::new()
            .spawn(move || looker.run(rate))
            .map(drop)
    }

    /// Learns of threads from records of the side band.
    pub fn note(&self, records: &[u8]) {
        let all = &mut lock(&self.threads).all;
        for (pid, tid, lives) in side_band::threads(records) {
            match lives && pid != std::process::id() {
                true => all.insert(tid, false),
                false => all.remove(&tid),
            };
        }
    }
}

impl Drop for Census {
    /// No sample is taken after this.
    fn drop(&mut self) {
        *lock(&self.is_over) = true;
    }
}

struct Looker {
    device: Weak<Device>,
    threads: Arc<Mutex<Threads>>,
    is_over: Arc<Mutex<bool>>,
    id: u64,
}

impl Looker {
    fn run(&self, rate: u64) -> Option<()> {
        let (mut last, mut credit) = (now(), 0);
        loop {
            thread::sleep(Duration::from_millis(fastrand::u64(PAUSES)));
            let elapsed = now() - last;
            // The credit counts a look as a second. What a stall has left undone stays so.
            let earned = credit + rate * elapsed.min(SECOND);
            if earned < SECOND {
                continue;
            }
            (last, credit) = (last + elapsed, earned % SECOND);
            let (turn, all) = lock(&self.threads).next((earned / SECOND) as usize);
            for &(tid, is_known) in &turn {
                let weight = elapsed.saturating_mul(all as u64) / turn.len() as u64;
                self.look(tid, is_known, weight)?;
            }
            self.device.upgrade()?;
        }
    }

    /// Returns `None` once the recording is over.
    fn look(&self, tid: u32, is_known: bool, period: u64) -> Option<()> {
        let is_users = |it: Thread| !it.is_kernels && !it.has_exited();
        let mut stays = is_known || Thread::read(tid as i32).is_some_and(is_users);
        if stays {
            let _going_on = Some(lock(&self.is_over)).filter(|is_over| !**is_over)?;
            let blocked = abi::Blocked {
                id: self.id,
                tid: tid as i32,
                flags: abi::Event::NOTE_CGROUP,
            };
            // It fails for a thread that is on a CPU.
            let sampled = (self.device.upgrade()?).sample_waiting(abi::Waiting { blocked, period });
            stays = !sampled.is_err_and(|error| proc::is_gone(&error));
        }
        let all = &mut lock(&self.threads).all;
        match stays {
            true => drop(all.entry(tid).and_modify(|is_known| *is_known = true)),
            false => drop(all.remove(&tid)),
        }
        Some(())
    }
}
