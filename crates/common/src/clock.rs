//! Converts between the clock of the records and those of files and processes.
//!
//! Records have the host's `CLOCK_MONOTONIC`, which a time namespace shows with an offset.

use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::time::{clock_gettime, ClockId};

pub const MILLISECOND: u64 = 1_000_000;

/// Returns the nanoseconds of a clock, as this process sees it.
pub fn read(clock: ClockId) -> u64 {
    let time = Duration::try_from(clock_gettime(clock)).unwrap_or_default();
    time.as_nanos() as u64
}

/// Returns the time by the clock of the records.
pub fn now() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| namespace_offset().unwrap_or(0));
    read(ClockId::Monotonic).wrapping_add_signed(-*OFFSET)
}

fn namespace_offset() -> Option<i64> {
    let offsets = fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let mut words = offsets.strip_prefix("monotonic")?.split_whitespace();
    let mut number = || words.next()?.parse::<i64>().ok();
    Some(number()? * 1_000_000_000 + number()?)
}

/// Turns the time of a record into nanoseconds since 1970. A time of 0 stands for now.
pub fn wall_time(time: u64) -> u64 {
    let (now, wall) = together(now, || read(ClockId::Realtime));
    let age = match time {
        0 => 0,
        _ => now.saturating_sub(time),
    };
    wall.saturating_sub(age)
}

/// Turns a time of `clock` into that of a record. One in the future counts as now.
pub fn from(clock: ClockId, time: u64) -> u64 {
    let (now, other) = together(now, || read(clock));
    now.saturating_sub(other.saturating_sub(time))
}

/// Reads two clocks at one moment. The thread may lose its CPU between them, so the quickest of a few
/// tries counts.
fn together(steady: impl Fn() -> u64, other: impl Fn() -> u64) -> (u64, u64) {
    let tries = [(); 3].map(|()| {
        let times = (steady(), other());
        (steady() - times.0, times)
    });
    tries.into_iter().fold(tries[0], Ord::min).1
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    #[test]
    fn a_pause_between_two_readings_does_not_shift_the_clocks() {
        const AHEAD: u64 = 5000;
        for paused_reading in 0..9 {
            let readings = Cell::new(0);
            let steady = || u64::from(readings.replace(readings.get() + 1) >= paused_reading) * 700;
            let (first, second) = super::together(steady, || steady() + AHEAD);
            assert_eq!(second - first, AHEAD);
        }
    }
}
