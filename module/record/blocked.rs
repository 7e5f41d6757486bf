// SPDX-License-Identifier: GPL-2.0-only

//! Samples of threads that are off the CPU, taken when the recorder asks for them.

use super::{
    encode::KERNEL_DEPTH,
    recording::Recording,
    task_fields::{self, TaskFields},
};
use crate::{
    kvmalloc::zeros,
    sframe::abi,
    sys::{cpu, task},
    unwind::remote::walk_blocked,
};
use kernel::prelude::*;

/// Adds a sample of a thread that is off the CPU to a recording. Context: task, may sleep.
#[inline(never)]
pub(crate) fn sample_blocked(recording: &Recording, waiting: &abi::Waiting) -> Result {
    let blocked = &waiting.blocked;
    let kernel_depth = match blocked.flags & !task_fields::FLAGS {
        0 => KERNEL_DEPTH,
        abi::Event::EXCLUDE_KERNEL_FRAMES => 0,
        _ => return Err(EINVAL),
    };
    let task = task::find(blocked.tid)?;
    let mut kernel = zeros(KERNEL_DEPTH)?;
    let mut trace = recording.trace()?;
    // The time is taken while it is still off the CPU, so its switch back in comes later.
    let rest = || {
        let frames = task::kernel_frames(&task, &mut kernel);
        (
            frames,
            TaskFields::of(&task, blocked.flags),
            recording.head(&task, blocked.id, abi::MISC_KERNEL, cpu::now()),
        )
    };
    let (unwinder, sources) = (&recording.unwinder, recording.sources);
    let (frames, fields, mut head) = walk_blocked(
        unwinder,
        &task,
        sources,
        recording.scripts(),
        &mut trace,
        rest,
    )
    .ok_or(EAGAIN)?;
    head.period = waiting.period;
    head.ip = kernel.first().copied().unwrap_or(0);
    kernel.truncate(frames.min(kernel_depth));
    recording.add_sample(head, &kernel, &trace, fields.words());
    Ok(())
}
