// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Steps a program and its threads, and has each instruction judged.
//!
//! A workload steers the tracer by the names of its functions:
//!
//! - `unobserved_*` runs at full speed;
//! - `interrupted_*` gets `SIGUSR1` before each instruction, once;
//! - `fiber_*` is the first function on a new stack.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::rc::Rc;

use anyhow::{bail, ensure, Context, Result};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{kill, Signal};
use nix::sys::wait::{waitpid, WaitPidFlag, WaitStatus};
use nix::unistd::Pid;
use sframe_unwind::stack::{End, Sources};
use sframe_unwind_tests::device::Device;
use sframe_unwind_tests::diag;
use sframe_unwind_tests::module::is_debug_kernel;

use crate::cpu::{self, Instruction, Registers};
use crate::places::{self, Moment, Origin};
use crate::reference;
use crate::sampled::Sampled;
use crate::shadow::{Frame, Jump, Shadow};
use crate::space::{Image, Location, Space};
use crate::tally::{Observation, Tally, Transfer};

/// The first argument with which this program becomes the traced one.
pub const TRACE_ME: &str = "--trace-me";

/// Asks to be traced, and runs `command` in place of this program.
pub fn trace_me(command: &[String]) -> anyhow::Error {
    match ptrace::traceme() {
        Ok(()) => Command::new(&command[0]).args(&command[1..]).exec().into(),
        Err(error) => error.into(),
    }
}

/// Where stepping begins. At both places the stack has no frame yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    DynamicLinker,
    /// The dynamic linker's first few instructions, and then the program.
    DynamicLinkerBriefly,
    Program,
}

const BRIEF_INSTRUCTIONS: u64 = 3000;
/// No workload takes this many, unless it is in a loop that never ends while it is stepped.
const ENDLESS: u64 = 1_000_000;
/// On a debug kernel a step takes over ten times as long, so a program is left after this many.
pub const DEBUG_INSTRUCTIONS: u64 = 1000;

#[derive(Default)]
struct Task {
    origin: Origin,
    shadow: Shadow,
    /// The state before the step that is under way.
    previous: Option<(Registers, Rc<Location>)>,
    /// That step enters a signal handler.
    is_signalled: bool,
    /// How often it has been at each address since it entered the vDSO.
    vdso_visits: HashMap<u64, u32>,
    /// What was seen since the last transfer. The next may yet give it a second truth.
    unsettled: Vec<Observation>,
}

impl Task {
    /// The vDSO reads the clock again if a tick has come meanwhile. Under emulation, one always has.
    fn is_stuck_in_vdso(&mut self, location: &Location, pc: u64) -> bool {
        if location.image.path != "[vdso]" {
            self.vdso_visits.clear();
            return false;
        }
        let visits = self.vdso_visits.entry(pc).or_default();
        *visits += 1;
        *visits > 3
    }
}

struct Tracer {
    pid: Pid,
    device: Device,
    sampled: Sampled,
    space: Space,
    program: Rc<Image>,
    has_reached_program: bool,
    interrupted: HashSet<u64>,
    tally: Tally,
}

/// Runs `command` to its end, which must be a success, or on a debug kernel through its start.
pub fn trace(command: &[&str], start: Start, binds_lazily: bool) -> Result<Tally> {
    let device = Device::open()?;
    let child = Command::new("/proc/self/exe")
        .arg(TRACE_ME)
        .args(command)
        .env_clear()
        .envs((!binds_lazily).then_some(("LD_BIND_NOW", "1")))
        .spawn()?;
    let pid = Pid::from_raw(child.id().try_into()?);
    expect_stop(pid, Signal::SIGTRAP)?;
    let options = Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_TRACEVFORK;
    ptrace::setoptions(pid, options | Options::PTRACE_O_EXITKILL)?;
    let mut space = Space::new(pid.as_raw())?;
    let mut tracer = Tracer {
        pid,
        device,
        sampled: Sampled::start(pid.as_raw())?,
        program: space.program()?,
        space,
        has_reached_program: false,
        interrupted: HashSet::new(),
        tally: Tally::default(),
    };
    let mut tasks = HashMap::from([(pid, Task::default())]);
    let result = tracer.run(&mut tasks, start);
    for &tid in tasks.keys() {
        // Fails only if the task is already gone.
        let _ = kill(tid, Signal::SIGKILL);
    }
    while waitpid(None, Some(WaitPidFlag::__WALL)).is_ok() {}
    result?;
    let (compared, total) = (tracer.sampled.compared, tracer.tally.all.total());
    diag!("{compared} of {total} stacks were sampled too");
    ensure!(compared * 10 >= total * 9, "that is under 90%");
    Ok(tracer.tally)
}

pub fn expect_stop(tid: Pid, signal: Signal) -> Result<()> {
    let status = waitpid(tid, Some(WaitPidFlag::__WALL))?;
    ensure!(
        status == WaitStatus::Stopped(tid, signal),
        "unexpected {status:?}"
    );
    Ok(())
}

impl Tracer {
    fn entry(&self) -> u64 {
        self.program.entry + self.program.bias
    }

    fn run(&mut self, tasks: &mut HashMap<Pid, Task>, start: Start) -> Result<()> {
        if start == Start::DynamicLinkerBriefly {
            let mut task = Task::default();
            while self.tally.all.total() < BRIEF_INSTRUCTIONS {
                self.stopped(self.pid, &mut task, Signal::SIGTRAP)?;
                expect_stop(self.pid, Signal::SIGTRAP)?;
            }
            self.settle(&mut task, None);
        }
        if start != Start::DynamicLinker && registers(self.pid)?.pc != self.entry() {
            self.run_to(self.pid, &[self.entry()])?;
        }
        // Tasks that stopped before their parent told of them.
        let mut newborn = HashSet::new();
        let mut status = WaitStatus::Stopped(self.pid, Signal::SIGTRAP);
        let enough = is_debug_kernel().then(|| self.tally.all.total() + DEBUG_INSTRUCTIONS);
        let mut steps = 0;
        loop {
            if enough.is_some_and(|enough| self.tally.all.total() >= enough) {
                return Ok(());
            }
            steps += 1;
            ensure!(steps < ENDLESS, "it loops; the last stop was {status:?}");
            match status {
                WaitStatus::Stopped(tid, signal) => match tasks.get_mut(&tid) {
                    Some(task) => self.stopped(tid, task, signal)?,
                    None => drop(newborn.insert(tid)),
                },
                WaitStatus::PtraceEvent(parent, _, event) => {
                    let tid = Pid::from_raw(ptrace::getevent(parent)?.try_into()?);
                    let mut task = Task {
                        origin: Origin::Thread,
                        ..Task::default()
                    };
                    if event == libc::PTRACE_EVENT_VFORK {
                        task.origin = Origin::Vfork;
                        task.shadow = tasks[&parent].shadow.clone();
                    }
                    if !newborn.remove(&tid) {
                        expect_stop(tid, Signal::SIGSTOP)?;
                    }
                    self.stopped(tid, tasks.entry(tid).or_insert(task), Signal::SIGTRAP)?;
                    ptrace::step(parent, None)?;
                }
                WaitStatus::Exited(tid, 0) => {
                    let mut task = tasks.remove(&tid).context("an unknown task exited")?;
                    self.settle(&mut task, None);
                    if tasks.is_empty() {
                        return Ok(());
                    }
                }
                _ => bail!("the workload failed: {status:?}"),
            }
            status = waitpid(None, Some(WaitPidFlag::__WALL))?;
        }
    }

    /// Judges the instruction at which `tid` stands, and lets it run.
    fn stopped(&mut self, tid: Pid, task: &mut Task, signal: Signal) -> Result<()> {
        let mut now = registers(tid)?;
        loop {
            let location = self.space.locate(now.pc)?;
            // A repeated string instruction, or a signal, stops a task where it was.
            let has_moved = task.previous.as_ref().is_none_or(|(r, _)| r.pc != now.pc);
            if has_moved || task.is_signalled {
                self.follow(task, &now, &location)?;
                self.observe(tid, task, &now, &location)?;
            }
            task.previous = Some((now, location.clone()));

            let mut deliver = Some(signal).filter(|&signal| signal != Signal::SIGTRAP);
            if location.function.starts_with("interrupted_") && self.interrupted.insert(now.pc) {
                deliver = Some(Signal::SIGUSR1);
            }
            if location.is_first && location.function.starts_with("unobserved_") {
                self.settle(task, None);
                let caller = task.shadow.frames.pop().context("no caller")?;
                self.run_to(tid, &[caller.resume])?;
            } else if task.is_stuck_in_vdso(&location, now.pc) {
                self.settle(task, None);
                let caller = loop {
                    let frame = task.shadow.frames.pop().context("no caller")?;
                    if self.space.locate(frame.resume)?.image.path != "[vdso]" {
                        break frame;
                    }
                };
                self.run_to(tid, &[caller.resume])?;
            } else if deliver.is_none() && !location.atomic_sequence_exits.is_empty() {
                self.run_to(tid, &location.atomic_sequence_exits)?;
            } else {
                // The workloads have a handler for every signal that they get but SIGCHLD.
                task.is_signalled = deliver.is_some_and(|signal| signal != Signal::SIGCHLD);
                return match ptrace::step(tid, deliver) {
                    Ok(()) | Err(Errno::ESRCH) => Ok(()),
                    Err(error) => Err(error.into()),
                };
            }
            task.previous = None;
            now = registers(tid)?;
        }
    }

    /// Returns the frame of the call that has just brought a task to a function's entry.
    fn frame_at_entry(&self, now: &Registers) -> Result<Frame> {
        Ok(match cpu::LINK {
            Some(link) => Frame::call(now.general[link], now.sp()),
            None => Frame::call(self.space.word(now.sp())?, now.sp() + 8),
        })
    }

    /// Brings the shadow stack up to date with the step that has just been made.
    fn follow(&mut self, task: &mut Task, now: &Registers, location: &Location) -> Result<()> {
        let Some((before, from)) = task.previous.clone() else {
            return Ok(());
        };
        if from.instruction == Instruction::Other && !task.is_signalled {
            return Ok(());
        }
        let left = task.shadow.addresses(before.pc);
        let frames = &mut task.shadow.frames;
        let mut has_transferred = false;
        let is_setcontext = matches!(&*from.function, "setcontext" | "__setcontext");
        match from.instruction {
            _ if task.is_signalled => {
                frames.push(Frame {
                    resume: before.pc,
                    sp: before.sp(),
                    is_interrupted: true,
                });
                frames.push(self.frame_at_entry(now)?);
            }
            Instruction::Call => frames.push(self.frame_at_entry(now)?),
            Instruction::SystemCall if before.system_call() == libc::SYS_rt_sigreturn => {
                let jump = task.shadow.jump(now.pc, now.sp(), true);
                ensure!(jump == Jump::Return, "a signal handler returned elsewhere");
            }
            Instruction::SystemCall | Instruction::Other => return Ok(()),
            // On aarch64 a context goes on in a stub of glibc's, which then calls or returns.
            Instruction::IndirectJump if cpu::LINK.is_some() && is_setcontext => {
                task.shadow.enter_context(now.sp());
                has_transferred = true;
            }
            _ if location.is_first && location.function.starts_with("fiber_") => {
                task.shadow.switch_to(vec![self.frame_at_entry(now)?]);
                has_transferred = true;
            }
            Instruction::Return | Instruction::IndirectJump => {
                let is_return = from.instruction == Instruction::Return;
                has_transferred = task.shadow.jump(now.pc, now.sp(), is_return) == Jump::Transfer;
            }
        }
        if has_transferred {
            let transfer = Transfer {
                left: &left[1..],
                entered: &task.shadow.addresses(now.pc),
            };
            self.settle(task, Some(&transfer));
        }
        Ok(())
    }

    fn observe(
        &mut self,
        tid: Pid,
        task: &mut Task,
        now: &Registers,
        location: &Rc<Location>,
    ) -> Result<()> {
        self.has_reached_program |= now.pc == self.entry();
        let callers = task.shadow.frames.iter().map(|frame| {
            Ok((
                *frame,
                self.space
                    .locate(frame.resume - u64::from(!frame.is_interrupted))?,
            ))
        });
        let callers = callers.collect::<Result<Vec<_>>>()?;
        let places = places::classify(&Moment {
            now,
            location,
            previous: task.previous.as_ref().map(|(r, at)| (r, at.instruction)),
            callers: &callers,
            origin: task.origin,
            program: &self.program,
            has_reached_program: self.has_reached_program,
        });
        let stack = self.device.stack(tid.as_raw(), Sources::ALL)?;
        self.sampled.compare(tid.as_raw(), &stack)?;
        let truth = task.shadow.addresses(now.pc);
        if stack.end == End::Complete && stack.addresses == truth {
            self.tally.add_complete(&places, &stack);
        } else {
            task.unsettled.push(Observation {
                location: location.clone(),
                places,
                truth,
                stack,
                reference: reference::walk(&mut self.space, *now),
            });
        }
        Ok(())
    }

    fn settle(&mut self, task: &mut Task, transfer: Option<&Transfer<'_>>) {
        for observation in task.unsettled.drain(..) {
            self.tally.add(observation, transfer, &mut self.space);
        }
    }

    /// Runs a task at full speed until it reaches one of `addresses`.
    fn run_to(&self, tid: Pid, addresses: &[u64]) -> Result<()> {
        let mut saved = Vec::new();
        for &address in addresses {
            saved.push((address, self.space.replace(address, cpu::BREAKPOINT)?));
        }
        ptrace::cont(tid, None)?;
        expect_stop(tid, Signal::SIGTRAP)?;
        for (address, code) in saved.iter().rev() {
            self.space.replace(*address, code)?;
        }
        let mut registers = ptrace::getregs(tid)?;
        cpu::rewind(&mut registers);
        Ok(ptrace::setregs(tid, registers)?)
    }
}

pub fn registers(tid: Pid) -> Result<Registers> {
    Ok(cpu::registers(&ptrace::getregs(tid)?))
}
