//! Moves records from the module and from the side band into the file.
//!
//! Samples pass through in bulk and are not looked at.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{anyhow, Context, Result};
use sframe_unwind::abi;
use sframe_unwind_profile::recording::{side_band, Writer};

use super::control::{Control, Stop};
use super::sideband::Sideband;
use super::summary::Outcome;
use super::target::{self, Target};
use super::{existing, now, Plan, Settings};
use crate::device::Device;
use crate::proc;

/// The longest that a record waits to be written, and so the most that SIGKILL loses.
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
/// How long further side-band records may gather after some have come.
const SIDEBAND_PAUSE: Duration = Duration::from_millis(2);
/// Large enough to make system calls rare, and small enough to stay in the CPU's cache.
const READ_SIZE: usize = 4 * abi::MAX_RECORD;
/// So many blocked threads' samples fit into the least buffer, at an ordinary depth.
const BLOCKED_BATCH: usize = 64;

pub struct Recorder {
    device: Device,
    sideband: Sideband,
    writer: Writer,
    path: PathBuf,
    buffer: Vec<u8>,
    /// So many reads empty all buffers, unless those fill as fast as they are read.
    reads_per_round: usize,
    /// The lost samples that the file tells of.
    lost: u64,
    /// Processes whose mappings we may not read.
    unreadable: usize,
}

impl Recorder {
    /// Describes what exists, and starts sampling.
    pub fn start(device: Device, plan: &Plan, file: File, settings: &Settings) -> Result<Recorder> {
        let Plan { target, events, .. } = plan;
        let off_cpu = events.iter().find(|event| event.off_cpu);
        let capacity = target::cpus("present")?.len() * settings.buffer_size as usize;
        device.start(&settings.walk, settings.buffer_size)?;
        let mut recorder = Recorder {
            device,
            // It listens before `/proc` is read, so that nothing falls between the two.
            sideband: Sideband::open(target, off_cpu.is_some(), settings.buffer_size)?,
            writer: Writer::create(file, events.to_vec())
                .with_context(|| format!("cannot write {:?}", settings.output))?,
            path: settings.output.clone(),
            buffer: vec![0; READ_SIZE],
            reads_per_round: capacity / (READ_SIZE - abi::MAX_RECORD) + 2,
            lost: 0,
            unreadable: 0,
        };
        recorder
            .describe(target)
            .with_context(|| format!("cannot write {:?}", settings.output))?;
        for event in events {
            target.attach(&recorder.device, event)?;
        }
        plan.probes
            .iter()
            .try_for_each(|&probe| recorder.device.add_probe(probe))?;
        if let Some(event) = off_cpu {
            recorder.sample_blocked(target, event.event.id)?;
        }
        Ok(recorder)
    }

    fn describe(&mut self, target: &Target) -> io::Result<()> {
        self.writer
            .side_band(&existing::kernel().unwrap_or_default())?;
        for pid in target.processes() {
            let mappings = existing::mappings(pid);
            self.unreadable += usize::from(mappings.is_err());
            let records = [
                existing::threads(pid),
                mappings.unwrap_or_default(),
                self.sideband.drain(),
            ];
            self.writer.side_band(&records.concat())?;
        }
        Ok(())
    }

    /// Samples the threads that left the CPU before the recording, and may never come back.
    fn sample_blocked(&mut self, target: &Target, id: u64) -> Result<()> {
        for batch in target.threads().chunks(BLOCKED_BATCH) {
            for &tid in batch {
                match self
                    .device
                    .sample_blocked(abi::Blocked { id, tid, flags: 0 })
                {
                    // The event itself will see a running thread leave.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(error) if proc::is_gone(&error) => {}
                    other => other.with_context(|| format!("cannot sample thread {tid}"))?,
                }
            }
            self.round()?;
        }
        Ok(())
    }

    /// Records until there is a reason to stop.
    pub fn run(&mut self, control: &mut Control) -> Result<Stop> {
        let mut pause = false;
        loop {
            let inputs = self
                .sideband
                .descriptors(!pause)
                .chain([self.device.as_fd()]);
            let patience = if pause {
                SIDEBAND_PAUSE
            } else {
                FLUSH_INTERVAL
            };
            if let Some(stop) = control.wait(inputs, patience)? {
                return Ok(stop);
            }
            pause = self.round()?;
        }
    }

    /// Empties every buffer once. Tells whether the side band had news of tasks or mappings.
    fn round(&mut self) -> Result<bool> {
        let path = &self.path;
        let explain = |error| cannot_write(path, error);
        let news = self.sideband.has_news();
        self.writer
            .side_band(&self.sideband.drain())
            .map_err(explain)?;
        let mut emptied = false;
        for _ in 0..self.reads_per_round {
            let length = self
                .device
                .read(&mut self.buffer)
                .context("cannot read samples")?;
            self.writer
                .samples(&self.buffer[..length])
                .map_err(explain)?;
            emptied = READ_SIZE - length >= abi::MAX_RECORD;
            if emptied {
                break;
            }
        }
        let lost = self.device.counters()?.lost;
        if lost > self.lost {
            let record = side_band::lost_samples(lost - self.lost, now());
            self.writer.side_band(&record).map_err(explain)?;
            self.lost = lost;
        }
        if emptied {
            self.writer.end_round().map_err(explain)?;
        }
        Ok(news)
    }

    /// Reads until nothing comes: the module takes the last stacks only as there is room for them.
    fn last_round(&mut self) -> Result<bool> {
        loop {
            let length = self.device.read(&mut self.buffer);
            match length.context("cannot read samples")? {
                0 => return self.round(),
                length => (self.writer.samples(&self.buffer[..length]))
                    .map_err(|error| cannot_write(&self.path, error))?,
            }
        }
    }

    /// Stops sampling, and completes the file as far as the disk allows.
    pub fn finish(mut self) -> Result<Outcome> {
        self.device.stop().context("cannot stop the recording")?;
        let end = now();
        let last_round = self.last_round();
        let counters = self.device.counters()?;
        let lost_sideband = self.sideband.lost()?;
        drop((self.device, self.sideband));
        let summary = self.writer.finish(end);
        last_round?;
        let summary = summary
            .with_context(|| format!("cannot add symbols to the samples in {:?}", self.path))?;
        Ok(Outcome {
            summary,
            counters,
            lost_sideband,
            unreadable: self.unreadable,
        })
    }
}

fn cannot_write(path: &Path, error: io::Error) -> anyhow::Error {
    anyhow!("cannot write more of {path:?}: {error}; make room, or record less with -F")
}
