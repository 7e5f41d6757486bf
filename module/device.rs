// SPDX-License-Identifier: GPL-2.0-only

//! An open `/dev/sframe`: its ioctls, and the life of its recording.
//!
//! Context of all: task, may sleep.

use crate::{
    record::{
        blocked::sample_blocked,
        deferred,
        events::Producers,
        held_files::{self, FileHolder, FileHolders, Subscription},
        recording::Recording,
    },
    sframe::{abi, stack::Sources},
    sys::{
        atomic::{Atomic, Relaxed},
        cpu::PollQueue,
        device::OpenFile,
        errors,
        file::{self, FileKey},
        ftrace,
        mm::Kind,
        perf,
        set_once::SetOnce,
        task,
    },
    tables::{
        file::{load_bias, Headers},
        jit::Jit,
    },
    unwind::{
        frames::Room,
        prefetch::Prefetcher,
        recipes::{Purpose, Recipes},
        remote,
        sleepable::Process,
        unwinder::Unwinder,
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    uaccess::{UserSlice, UserSliceWriter},
};
use zerocopy::Immutable;

fn copy_in<T: FromBytes + IntoBytes + Default>(from: UserPtr) -> Result<T> {
    let mut value = T::default();
    copy_start(from, size_of::<T>(), &mut value)?;
    Ok(value)
}

/// Fills in the first `size` bytes. One request's argument can so be the start of another's.
fn copy_start<T: FromBytes + IntoBytes>(from: UserPtr, size: usize, value: &mut T) -> Result {
    let bytes = value.as_mut_bytes().get_mut(..size).ok_or(EINVAL)?;
    UserSlice::new(from, size).reader().read_slice(bytes)
}

fn copy_out<T: IntoBytes + Immutable + ?Sized>(to: UserPtr, value: &T) -> Result {
    let bytes = value.as_bytes();
    UserSlice::new(to, bytes.len()).writer().write_slice(bytes)
}

/// Describes the file that a thread has mapped at an address, and registers nothing.
#[inline(never)]
fn describe_file(unwinder: &Unwinder, tid: i32, address: u64) -> Result<abi::Object> {
    let task = task::find(tid)?;
    let (mapping, reader) = Process::of(unwinder, &task).ok_or(ESRCH)?.find(address);
    let mut reader = reader
        .filter(|_| mapping.kind() == Kind::FileText)
        .ok_or(ENOENT)?;
    let mut out = abi::Object {
        tid,
        address,
        ..Default::default()
    };
    let (layout, base) = match unwinder.cache.find(&mut reader) {
        Some(entry) => {
            out.registered = entry.origin;
            for stats in entry.stats() {
                out.rows = out.rows.saturating_add(stats.rows.into());
                out.bytes = out.bytes.saturating_add(stats.bytes as u64);
                out.sframe_functions = stats.sframe_functions;
                out.eh_frame_functions = stats.eh_frame_functions;
                out.damaged_functions = stats.damaged_functions;
                out.overruled_functions = stats.overruled_functions;
            }
            (entry.layout.clone(), entry.base)
        }
        None => {
            let _permit = reader.permit(true).map_err(|_| EIO)?;
            let headers = Headers::read(&mut reader, false).map_err(|_| EIO)?;
            (headers.layout, headers.base)
        }
    };
    if let Some((layout, bias)) = layout.and_then(|l| load_bias(&l, base, &mapping).map(|b| (l, b)))
    {
        out.load_bias = bias;
        out.sframe = layout.sframe_address().map_or(0, |a| a.wrapping_add(bias));
    }
    Ok(out)
}

/// What a session uses of the module.
#[derive(Clone)]
pub(crate) struct Services {
    pub(crate) unwinder: Unwinder,
    pub(crate) jit: Arc<Jit>,
    pub(crate) holders: Arc<FileHolders>,
    pub(crate) prefetcher: Arc<Prefetcher>,
    /// The drop-in's ftrace hooks are installed.
    pub(crate) has_hooks: bool,
}

#[pin_data]
pub(crate) struct Session {
    services: Services,
    pollers: Arc<PollQueue>,
    recipes: Arc<Recipes>,
    recording: SetOnce<Arc<Recording>>,
    /// `STOP` was asked for.
    stopped: Atomic<bool>,
    #[pin]
    producers: Mutex<Option<Producers>>,
    /// It is dropped after the producers, which feed it.
    holder: SetOnce<held_files::Owner>,
}

impl Session {
    fn recording(&self) -> Result<&Arc<Recording>> {
        self.recording.as_ref().ok_or(EINVAL)
    }

    fn holder(&self) -> Result<&FileHolder> {
        Ok(&self.holder.as_ref().ok_or(EINVAL)?.0)
    }

    #[inline(never)]
    fn open_mapped(&self, argument: UserPtr) -> Result<isize> {
        task::require_perfmon()?;
        match copy_in(argument)? {
            mapped @ abi::Mapped { reserved: 0, .. } => self.holder()?.open(&mapped),
            _ => Err(EINVAL),
        }
    }

    fn start(&self, config: &abi::Config) -> Result {
        let mut producers = self.producers.lock();
        if self.recording.as_ref().is_some() {
            return Err(EBUSY);
        }
        let recording = Recording::new(
            &self.services.unwinder,
            config,
            self.recipes.clone(),
            self.pollers.clone(),
        )?;
        let holds_files = config.flags & abi::Config::HOLD_FILES != 0;
        let holder = holds_files.then(FileHolder::new).transpose()?;
        let subscribe = |holder| Subscription::new(&self.services.holders, holder);
        *producers = Some(Producers::new(
            recording.clone(),
            self.services.prefetcher.clone(),
            holder.clone().map(subscribe).transpose()?,
        )?);
        if let Some(holder) = holder {
            self.holder.populate(held_files::Owner(holder));
        }
        self.recording.populate(recording);
        Ok(())
    }

    fn with_producers<T>(&self, action: impl FnOnce(&mut Producers) -> Result<T>) -> Result<T> {
        let mut producers = self.producers.lock();
        let running = Option::as_mut(&mut producers).filter(|_| !self.stopped.load(Relaxed));
        action(running.ok_or(EINVAL)?)
    }

    /// Stops the recording, or goes on doing so.
    fn stop(&self) {
        let mut producers = self.producers.lock();
        self.stopped.store(true, Relaxed);
        if Option::as_mut(&mut producers).is_some_and(Producers::stop) {
            *producers = None;
        }
    }

    fn status(&self) -> abi::Status {
        let mut status = abi::Status::default();
        let unwinder = &self.services.unwinder;
        unwinder.cache.describe(&mut status);
        unwinder.stats.describe(&mut status);
        unwinder.spaces.describe(&mut status);
        status.drop_in = match (self.services.has_hooks, ftrace::is_enabled()) {
            (false, _) => abi::Status::DROP_IN_UNAVAILABLE,
            (true, false) => abi::Status::DROP_IN_OFF,
            (true, true) => abi::Status::DROP_IN_ON,
        };
        status
    }

    /// Fills in a stack, and with room for them the fields of a script.
    fn stack(&self, request: &mut abi::ScriptStack) -> Result {
        let abi::ScriptStack {
            stack,
            fields,
            size,
        } = request;
        let sources = Sources::from_bits(stack.sources).ok_or(EINVAL)?;
        if !(1..=abi::MAX_DEPTH).contains(&stack.depth) || *size > abi::MAX_SCRIPT_BYTES as u64 {
            return Err(EINVAL);
        }
        let scripts = self
            .recipes
            .scripts(Purpose::OneStack)
            .filter(|_| *size != 0);
        let mut room = Room::plain(stack.depth as usize);
        if scripts.is_some() {
            task::require_ptrace()?;
            (room.stack_pointers, room.fields) = (room.depth, (*size / 8) as usize);
        }
        let task = task::find(stack.tid)?;
        let trace = remote::stack(&self.services.unwinder, &task, sources, scripts, room)?;
        copy_out(UserPtr::from_addr(*fields as usize), trace.fields())?;
        *size = size_of_val(trace.fields()) as u64;
        let (addresses, frame_sources) = trace.frames();
        copy_out(UserPtr::from_addr(stack.addresses as usize), addresses)?;
        copy_out(
            UserPtr::from_addr(stack.frame_sources as usize),
            frame_sources,
        )?;
        stack.depth = addresses.len() as u32;
        stack.end = trace.walked.end as u32;
        Ok(())
    }

    /// Serves `GET_STACK` and `GET_SCRIPT_STACK`.
    #[inline(never)]
    fn give_stack(&self, argument: UserPtr, size: usize) -> Result {
        let mut request = abi::ScriptStack::default();
        copy_start(argument, size, &mut request)?;
        self.stack(&mut request)?;
        copy_out(argument, request.as_bytes().get(..size).ok_or(EINVAL)?)
    }

    /// Serves `ADD_PROBE` and `ADD_WATCH`.
    #[inline(never)]
    fn add_watch(&self, argument: UserPtr, size: usize) -> Result {
        let mut watch = abi::Watch::default();
        copy_start(argument, size, &mut watch)?;
        self.with_producers(|producers| producers.add_watch(&watch))
    }

    #[inline(never)]
    fn add_recipe(&self, argument: UserPtr) -> Result {
        self.recipes.add(&copy_in(argument)?)
    }

    #[inline(never)]
    fn is_shared(argument: UserPtr) -> Result<isize> {
        task::require_perfmon()?;
        let file = FileKey::of_descriptor(copy_in(argument)?)?;
        Ok(file.is_shared_for_writing().into())
    }

    #[inline(never)]
    fn give_symbol(argument: UserPtr) -> Result<isize> {
        task::require_perfmon()?;
        let symbol: abi::Symbol = copy_in(argument)?;
        perf::symbol(symbol.address, symbol.text, symbol.size)
    }

    #[inline(never)]
    fn give_retimed(&self, argument: UserPtr) -> Result {
        let mut retimed: abi::Retimed = copy_in(argument)?;
        if retimed.reserved != 0 {
            return Err(EINVAL);
        } else if !self.services.has_hooks {
            return Err(errors::not_supported());
        }
        retimed.time = file::retimed(retimed.fd)?;
        copy_out(argument, &retimed)
    }

    /// Serves `SAMPLE_BLOCKED` and `SAMPLE_WAITING`.
    fn sample_waiting(&self, argument: UserPtr, size: usize) -> Result {
        let mut waiting = abi::Waiting {
            period: 1,
            ..Default::default()
        };
        copy_start(argument, size, &mut waiting)?;
        sample_blocked(self.recording()?, &waiting)
    }

    /// Serves the requests that need `CAP_PERFMON`.
    fn monitor(&self, request: u32, argument: UserPtr) -> Result {
        task::require_perfmon()?;
        match request {
            abi::STOP => self.recording().map(|_| self.stop()),
            abi::SETTLE => {
                // A walk may wait for long, and must not hold up the other requests.
                let pending = self.with_producers(|producers| Ok(producers.pending()))?;
                deferred::settle_sleepers(&pending)
            }
            abi::GET_STACK => self.give_stack(argument, size_of::<abi::Stack>()),
            abi::GET_SCRIPT_STACK => self.give_stack(argument, size_of::<abi::ScriptStack>()),
            abi::ADD_RECIPE => self.add_recipe(argument),
            abi::SAMPLE_BLOCKED => self.sample_waiting(argument, size_of::<abi::Blocked>()),
            abi::SAMPLE_WAITING => self.sample_waiting(argument, size_of::<abi::Waiting>()),
            abi::ADD_EVENT => {
                let event = copy_in(argument)?;
                self.with_producers(|producers| {
                    producers.prepare(&event);
                    producers.add(&event)
                })
            }
            _ => self.manage(request, argument),
        }
    }

    /// Serves those that walk no stack. Out of line, so that its large frame is not below a walk.
    #[inline(never)]
    fn manage(&self, request: u32, argument: UserPtr) -> Result {
        match request {
            abi::START => self.start(&copy_in(argument)?),
            abi::ADD_PROBE => self.add_watch(argument, size_of::<abi::Probe>()),
            abi::ADD_WATCH => self.add_watch(argument, size_of::<abi::Watch>()),
            abi::ADD_WAKERS => {
                let wakers = copy_in(argument)?;
                self.with_producers(|producers| producers.add_wakers(&wakers))
            }
            abi::GET_RUNTIME => {
                let mut runtime: abi::Runtime = copy_in(argument)?;
                self.with_producers(|producers| {
                    runtime.nanoseconds = producers.runtime(runtime.id);
                    Ok(())
                })?;
                copy_out(argument, &runtime)
            }
            abi::RELEASE_MAPPED => {
                self.holder()?.release(copy_in(argument)?);
                Ok(())
            }
            abi::GET_SHARED => copy_out(argument, &self.holder()?.take_shared()),
            abi::GET_RETIMED => self.give_retimed(argument),
            abi::GET_COUNTERS => copy_out(argument, &self.recording()?.stats.counters()),
            abi::GET_STATUS => copy_out(argument, &self.status()),
            abi::GET_OBJECT => {
                let abi::Object { tid, address, .. } = copy_in(argument)?;
                copy_out(
                    argument,
                    &describe_file(&self.services.unwinder, tid, address)?,
                )
            }
            _ => Err(ENOTTY),
        }
    }
}

impl OpenFile for Session {
    type Shared = Services;

    fn open(services: &Services, pollers: Arc<PollQueue>) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            services: services.clone(),
            pollers,
            recipes: Arc::new(Recipes::new(), GFP_KERNEL)?,
            recording: SetOnce::new(),
            stopped: Atomic::new(false),
            producers <- new_mutex!(None),
            holder: SetOnce::new(),
        })
    }

    fn ioctl(&self, request: u32, argument: UserPtr) -> Result<isize> {
        let jit = &self.services.jit;
        let result = match request {
            abi::GET_VERSION => return Ok(abi::VERSION as isize),
            abi::OPEN_MAPPED => return self.open_mapped(argument),
            abi::IS_SHARED => return Self::is_shared(argument),
            abi::GET_SYMBOL => return Self::give_symbol(argument),
            abi::REGISTER_CODE => jit.register(&copy_in(argument)?),
            abi::UNREGISTER_CODE => jit.unregister(&copy_in(argument)?),
            _ => self.monitor(request, argument),
        };
        let limits = [EMFILE, E2BIG, ENOSPC, errors::over_quota()];
        if result.is_err_and(|error| limits.contains(&error)) {
            self.services.unwinder.stats.refusals.add(1);
        }
        result.map(|()| 0)
    }

    fn read(&self, out: &mut UserSliceWriter) -> Result<usize> {
        if out.len() < abi::MAX_RECORD {
            return Err(EINVAL);
        }
        if self.stopped.load(Relaxed) {
            self.stop();
        }
        self.recording()?.rings.read(out)
    }

    fn has_input(&self) -> bool {
        let recording = self.recording.as_ref();
        recording.is_some_and(|recording| recording.rings.wants_reader())
    }
}
