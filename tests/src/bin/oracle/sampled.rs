// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Has the module sample a program at each step, which takes the walk that cannot sleep and its caches.

use std::collections::HashMap;
use std::fs;

use anyhow::{ensure, Context, Result};
use sframe_unwind::abi::{self, Event, SampleHead};
use sframe_unwind::stack::{End, Source, Sources};
use sframe_unwind_tests::device::{Device, Stack, DEPTH};
use sframe_unwind_tests::run;
use zerocopy::FromBytes;

const TRACEPOINT: u32 = 2;

pub struct Sampled {
    device: Device,
    buffer: Vec<u8>,
    /// For each thread, the stack of its last sample, unless that was deferred.
    last: HashMap<u32, Option<Stack>>,
    /// The stacks that had a sample to be compared with.
    pub compared: u64,
}

impl Sampled {
    /// A thread that has made a step sends itself `SIGTRAP`.
    pub fn start(pid: i32) -> Result<Sampled> {
        fs::create_dir_all("tracing")?;
        run(&["mount", "-t", "tracefs", "none", "tracing"])?;
        let id = fs::read_to_string("tracing/events/signal/signal_generate/id");
        run(&["umount", "tracing"])?;

        let device = Device::open()?;
        let mut config = abi::Config {
            sources: Sources::ALL.bits(),
            depth: DEPTH as u32,
            buffer_size: abi::MIN_BUFFER,
            flags: 0,
        };
        device.request(abi::START, &mut config)?;
        let mut event = Event {
            kind: TRACEPOINT,
            flags: Event::INHERIT | Event::EXCLUDE_KERNEL_FRAMES,
            config: id?.trim().parse()?,
            period: 1,
            tid: pid,
            cpu: -1,
            ..Event::default()
        };
        device.request(abi::ADD_EVENT, &mut event)?;
        Ok(Sampled {
            device,
            buffer: vec![0; abi::MAX_RECORD],
            last: HashMap::new(),
            compared: 0,
        })
    }

    /// Fails if the sample of a thread's last step differs from the stack that it has stopped with.
    pub fn compare(&mut self, tid: i32, stack: &Stack) -> Result<()> {
        let length = self.device.read(&mut self.buffer)?;
        let mut records = &self.buffer[..length];
        while let Ok((header, _)) = abi::RecordHeader::read_from_prefix(records) {
            let record;
            (record, records) = records.split_at(header.size.into());
            if header.kind == abi::RECORD_SAMPLE {
                let (head, rest) = SampleHead::read_from_prefix(record).ok().context("short")?;
                self.last.insert(head.tid, user_stack(&head, rest));
            }
        }
        // The tracer moves a thread back from a breakpoint, and entering a handler sends no signal.
        let sample = self.last.remove(&tid.try_into()?).flatten();
        if let Some(sample) = sample.filter(|it| it.addresses.first() == stack.addresses.first()) {
            ensure!(sample == *stack, "a sample has {sample:x?} for {stack:x?}");
            self.compared += 1;
        }
        Ok(())
    }
}

/// Decodes what follows the head of a sample without kernel frames.
fn user_stack(head: &SampleHead, bytes: &[u8]) -> Option<Stack> {
    let (chain, notes) = bytes.split_at_checked(head.entries as usize * size_of::<u64>())?;
    let mut words = chain.chunks_exact(8).flat_map(u64::read_from_bytes);
    words.next().filter(|&it| it == abi::CONTEXT_USER)?;
    let addresses: Vec<u64> = words.collect();
    let (&end, sources) = notes.get(size_of::<u32>()..)?.split_first()?;
    let sources = sources.get(..addresses.len())?.iter();
    Some(Stack {
        sources: sources
            .map(|&it| Source::from_u8(it))
            .collect::<Option<_>>()?,
        end: End::from_u8(end).filter(|end| !end.needs_sleep())?,
        addresses,
    })
}
