//! The side band: the kernel's reports of mappings, names, forks, exits, context switches and
//! BPF programs.
//!
//! They come from ordinary perf events that count nothing. For running processes those watch whole
//! CPUs: following tasks would take a descriptor for each pair of thread and CPU.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{anyhow, Result};
use perf_event_open_sys::bindings::{self as perf, perf_event_attr};
use sframe_unwind::abi::{RecordHeader, SampleId};
use zerocopy::FromBytes;

use super::family::Family;
use super::pump::{Pump, Stream};
use super::target::{self, Target};
use super::witness::{self, Witness};
use crate::proc;
use crate::sys::{self, Ring};

/// The least size of a ring: a page, on any machine.
const MIN_RING: usize = 64 << 10;
/// The fields of [`SampleId`]. With a call chain too, the drop-in would take us for its user.
const SAMPLE_TYPE: u64 = (perf::PERF_SAMPLE_TID
    | perf::PERF_SAMPLE_TIME
    | perf::PERF_SAMPLE_CPU
    | perf::PERF_SAMPLE_IDENTIFIER) as u64;

pub struct Sideband {
    pump: Pump,
    switches: bool,
    /// New cgroups are reported.
    pub has_cgroups: bool,
    ring_size: usize,
    /// The CPUs on which events follow the command. Those outlast a time offline.
    followed: Vec<u16>,
    family: Option<Family>,
    /// Other processes' mappings and names are wanted too, as any of them may be a waker.
    has_strangers: bool,
    /// Records that have left the rings and not yet been passed on.
    waiting: Vec<u8>,
    /// All records from before this time were passed on.
    drained: u64,
}

impl Sideband {
    /// Follows the target if it is a command, with rings in proportion to the module's buffers.
    pub fn open(
        target: &Target,
        switches: bool,
        has_strangers: bool,
        buffer_size: u32,
    ) -> Result<Sideband> {
        let (followed, ancestors) = match target {
            Target::Command if has_strangers => (Vec::new(), Some(vec![std::process::id() as i32])),
            // Each fork copies these events, so a CPU that is merely possible gets none.
            Target::Command => (
                target::cpus("present")?,
                Some(vec![std::process::id() as i32]),
            ),
            Target::Processes { pids, .. } => (Vec::new(), Some(pids.clone())),
            Target::Cpus { .. } => (Vec::new(), None),
        };
        let mut sideband = Sideband {
            pump: Pump::start()?,
            switches,
            has_cgroups: false,
            ring_size: (buffer_size as usize / 8).max(MIN_RING),
            followed: followed.clone(),
            family: ancestors.as_deref().map(Family::of),
            has_strangers,
            waiting: Vec::new(),
            drained: 0,
        };
        for cpu in followed {
            sideband.listen(cpu)?;
        }
        Ok(sideband)
    }

    /// Tells whether a CPU needs no [`Sideband::listen`], now or when it comes online.
    pub fn follows_on(&self, cpu: u16) -> bool {
        self.followed.binary_search(&cpu).is_ok()
    }

    /// Starts listening on a CPU, in place of any streams that ended when it went offline.
    /// There is no witness if it is offline now.
    pub fn listen(&mut self, cpu: u16) -> Result<Option<Witness>> {
        self.pump.close(cpu)?;
        let follow = self.follows_on(cpu);
        let mut common = perf_event_attr {
            type_: perf::PERF_TYPE_SOFTWARE,
            config: perf::PERF_COUNT_SW_DUMMY.into(),
            sample_type: SAMPLE_TYPE,
            read_format: witness::READ_FORMAT,
            clockid: libc::CLOCK_MONOTONIC,
            ..Default::default()
        };
        common.set_sample_id_all(1);
        common.set_use_clockid(1);
        common.set_watermark(1);
        common.set_disabled(follow.into());
        common.set_inherit(follow.into());
        common.set_enable_on_exec(follow.into());

        // A mapped file must be opened while its process lives, so these records are urgent.
        let mut tasks = common;
        tasks.wakeup_watermark = 1;
        tasks.set_mmap(1);
        tasks.set_mmap2(1);
        tasks.set_build_id(1);
        tasks.set_comm(1);
        tasks.set_comm_exec(1);
        tasks.set_task(1);
        tasks.set_cgroup(self.has_cgroups.into());
        tasks.set_ksymbol((!follow).into());
        // Waking the recorder is itself a switch, so these wait until their ring is half full.
        let mut switch = common;
        switch.set_context_switch(1);

        let (tid, size, opened) = (if follow { 0 } else { -1 }, self.ring_size, super::now());
        let Some(first) = open_stream(tasks, tid, cpu, size)? else {
            return Ok(None);
        };
        let event = first.event.clone();
        self.pump.add(first)?;
        let mut others = Vec::new();
        if self.switches {
            others.extend(open_stream(switch, tid, cpu, 2 * size)?);
        }
        if follow {
            // Other processes load BPF programs that the command runs, and kernel threads free them.
            common.set_disabled(0);
            common.set_inherit(0);
            common.set_enable_on_exec(0);
            common.set_ksymbol(1);
            // A lack of locked memory for this ring should cost only those names.
            let stream = open_stream(common, -1, cpu, MIN_RING);
            others.extend(stream.ok().flatten());
        }
        others.into_iter().try_for_each(|it| self.pump.add(it))?;
        Ok(Some(Witness { event, cpu, opened }))
    }

    /// Passes on the records of these processes too, if it follows a family.
    pub fn adopt(&mut self, pids: &[i32]) {
        if let Some(family) = &mut self.family {
            family.0.extend(Family::of(pids).0);
        }
    }

    /// Returns a descriptor that is readable when there are urgent records, or many.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.pump.as_fd()
    }

    /// Returns the time before which all records were passed on.
    pub fn drained(&self) -> u64 {
        self.drained
    }

    /// Returns the records made up to now, in the order of time.
    pub fn drain(&mut self) -> Vec<u8> {
        let now = super::now();
        self.waiting.append(&mut self.pump.take());
        self.drained = now;
        let family = self.family.as_mut().map(|it| (it, self.has_strangers));
        select(&mut self.waiting, now, family, &self.followed)
    }

    /// Drains the rings after some records went unseen. Also returns the processes that those may
    /// have been about, each with the time from which it may have changed unseen.
    ///
    /// No time is before the last drain: readers count on that for the order of records.
    pub fn catch_up(&mut self) -> (Vec<u8>, Vec<(i32, u64)>) {
        let members = self.family.as_mut().map(Family::gather);
        let processes = (members.filter(|_| !self.has_strangers)).unwrap_or_else(proc::processes);
        let earliest = self.drained;
        let records = self.drain();
        let mut latest = HashMap::new();
        for record in Record::split(&records).filter(|record| !record.is_switch()) {
            let pid = record.fork().map_or(record.id.pid, |(child, _)| child);
            latest.insert(pid as i32, earliest.max(record.id.time + 1));
        }
        let since = |pid| (pid, latest.get(&pid).copied().unwrap_or(earliest));
        let processes = processes.into_iter().map(since).collect();
        (records, processes)
    }

    /// Counts the records that did not fit into the rings.
    pub fn lost(&self) -> io::Result<u64> {
        self.pump.lost()
    }
}

/// Takes the records from before `now` out of `waiting`, and returns those that are wanted.
///
/// Later ones stay: the fork that explains one may have reached a ring after that was read.
fn select(
    waiting: &mut Vec<u8>,
    now: u64,
    mut family: Option<(&mut Family, bool)>,
    followed: &[u16],
) -> Vec<u8> {
    let bytes = std::mem::take(waiting);
    let mut records: Vec<_> = Record::split(&bytes).collect();
    records.sort_by_key(|record| record.id.time);
    let mut selected = Vec::new();
    for record in records {
        if record.id.time >= now {
            waiting.extend_from_slice(record.bytes);
            continue;
        }
        // Tasks outside our PID namespace all have the number 0, so their mappings would mix.
        let is_known = record.id.pid != 0 || record.fork().is_some_and(|(pid, _)| pid != 0);
        let wanted = match &mut family {
            _ if record.is_about_no_task() => true,
            Some((family, has_strangers)) => {
                if followed.binary_search(&(record.id.cpu as u16)).is_ok() {
                    family.0.insert(record.id.pid);
                }
                family.admits(record.id.pid, record.fork())
                    || (*has_strangers && is_known && !record.is_switch())
            }
            None => is_known,
        };
        if wanted {
            selected.extend_from_slice(record.bytes);
        }
    }
    selected
}

struct Record<'a> {
    bytes: &'a [u8],
    kind: u32,
    id: SampleId,
}

impl Record<'_> {
    fn split(mut rest: &[u8]) -> impl Iterator<Item = Record<'_>> {
        std::iter::from_fn(move || {
            let (header, _) = RecordHeader::read_from_prefix(rest).ok()?;
            let bytes;
            (bytes, rest) = rest.split_at_checked(header.size.into())?;
            let (_, id) = SampleId::read_from_suffix(bytes).ok()?;
            Some(Record {
                bytes,
                kind: header.kind,
                id,
            })
        })
    }

    fn is_about_no_task(&self) -> bool {
        [
            perf::PERF_RECORD_LOST,
            perf::PERF_RECORD_KSYMBOL,
            perf::PERF_RECORD_CGROUP,
        ]
        .contains(&self.kind)
    }

    fn is_switch(&self) -> bool {
        [perf::PERF_RECORD_SWITCH, perf::PERF_RECORD_SWITCH_CPU_WIDE].contains(&self.kind)
    }

    /// Returns the new task's process and its creator's, if this reports a fork or a new thread.
    fn fork(&self) -> Option<(u32, u32)> {
        let ([_, _, pid, parent], _) = <[u32; 4]>::read_from_prefix(self.bytes).ok()?;
        (self.kind == perf::PERF_RECORD_FORK).then_some((pid, parent))
    }
}

/// Returns `None` if the CPU is to be watched as a whole, and is offline.
fn open_stream(
    attr: perf_event_attr,
    tid: i32,
    cpu: u16,
    mut size: usize,
) -> Result<Option<Stream>> {
    let event = match sys::perf_event_open(attr, tid, cpu.into()) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(None),
        other => Arc::new(other.map_err(explain_open)?),
    };
    let ring = loop {
        match Ring::map(event.as_fd(), size) {
            Ok(ring) => break ring,
            Err(_) if size > MIN_RING => size /= 2,
            Err(error) => {
                let cure = "raise `ulimit -l` or the sysctl kernel.perf_event_mlock_kb";
                return Err(anyhow!("cannot map a perf buffer ({error}); {cure}"));
            }
        }
    };
    Ok(Some(Stream { event, ring, cpu }))
}

fn explain_open(error: io::Error) -> anyhow::Error {
    match (error.raw_os_error(), proc::paranoid_level()) {
        (Some(libc::EACCES | libc::EPERM), Some(level @ 3..)) => anyhow!(
            "kernel.perf_event_paranoid is {level}, at which CAP_PERFMON is not enough; \
             run this command with sudo, or `sudo sysctl kernel.perf_event_paranoid=2`"
        ),
        (Some(libc::EACCES | libc::EPERM), _) => {
            anyhow!("perf_event_open is not permitted; allow it in the seccomp or security policy")
        }
        (Some(libc::EMFILE), _) => anyhow!("too many open files; raise `ulimit -n`"),
        _ => anyhow!("cannot open a perf event: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use sframe_unwind_recording::side_band;

    use super::*;

    #[test]
    fn descendants_are_followed_across_rings_and_reused_pids() {
        let fork = |pid, parent, time| side_band::fork(pid, pid, parent, time);
        let comm = |pid, time| side_band::comm(pid, pid, b"name", time);
        let first_ring = [
            fork(12, 11, 2),
            comm(12, 3),
            comm(20, 4),
            comm(11, 6),
            comm(10, 8),
        ];
        let second_ring = [fork(11, 10, 1), fork(11, 20, 5)];
        let mut waiting = [first_ring.concat(), second_ring.concat()].concat();

        let selected = select(
            &mut waiting,
            7,
            Some((&mut Family([10].into()), false)),
            &[],
        );
        let times = |bytes| {
            Record::split(bytes)
                .map(|record| record.id.time)
                .collect::<Vec<_>>()
        };
        assert_eq!(times(&selected), [1, 2, 3]);
        assert_eq!(times(&waiting), [8]);
    }
}
