//! Tells whether the kernel has ended the events that watch a CPU.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use perf_event_open_sys::bindings as perf;
use zerocopy::IntoBytes;

use super::now;
use crate::sys;

/// What [`counts`] reads.
pub const READ_FORMAT: u64 = (perf::PERF_FORMAT_TOTAL_TIME_ENABLED | perf::PERF_FORMAT_LOST) as u64;

/// Returns the nanoseconds for which an event was enabled, and the records that it lost.
pub fn counts(mut event: &File) -> io::Result<(u64, u64)> {
    let mut words = [0_u64; 3];
    event.read_exact(words.as_mut_bytes())?;
    Ok((words[1], words[2]))
}

/// The first of the events that were put on a CPU, all of which end together.
pub struct Witness {
    pub event: Arc<File>,
    pub cpu: u16,
    pub opened: u64,
}

impl Witness {
    /// Returns when it ended, if it has: the time for which it was enabled then stands still.
    pub fn end(&self) -> Option<u64> {
        let last = last_time(|| time_enabled(&self.event), || open_clock(self.cpu))?;
        Some(now().min(self.opened + last))
    }
}

fn time_enabled(event: &File) -> u64 {
    counts(event).map_or(0, |(enabled, _)| enabled)
}

/// Returns a way to read how far a CPU's clock has moved since this call, unless the CPU is offline.
/// If no event can be opened for another reason, that clock seems never to move.
fn open_clock(cpu: u16) -> Option<impl FnMut() -> u64> {
    let attr = perf::perf_event_attr {
        type_: perf::PERF_TYPE_SOFTWARE,
        config: perf::PERF_COUNT_SW_DUMMY.into(),
        read_format: READ_FORMAT,
        ..Default::default()
    };
    match sys::perf_event_open(attr, -1, cpu.into()) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => None,
        event => Some(move || event.as_ref().map_or(0, time_enabled)),
    }
}

/// Returns an event's time if that stands still while its CPU's clock moves on. The clock itself can
/// stand still until the next tick, where the kernel does not trust the TSC.
fn last_time<C: FnMut() -> u64>(
    mut enabled: impl FnMut() -> u64,
    open_clock: impl FnOnce() -> Option<C>,
) -> Option<u64> {
    /// Many ticks. They all pass only if the clock cannot be read, or its CPU has just gone offline.
    const MOST_MILLISECONDS: usize = 200;
    let first = enabled();
    if enabled() != first {
        return None;
    }
    if let Some(mut clock) = open_clock() {
        for _ in (0..MOST_MILLISECONDS).take_while(|_| clock() == 0) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    (enabled() == first).then_some(first)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::last_time;

    #[test]
    fn a_clock_that_stands_still_between_ticks_ends_no_event() {
        let reads = Cell::new(0);
        let coarse = || reads.replace(reads.get() + 1) / 8;
        assert_eq!(last_time(|| 5 + coarse(), || Some(coarse)), None);
        reads.set(0);
        assert_eq!(last_time(|| 5, || Some(coarse)), Some(5));
        assert_eq!(last_time(|| 5, || None::<fn() -> u64>), Some(5));
    }
}
