// SPDX-License-Identifier: GPL-2.0-only

//! Large per-CPU data, which exist only for the CPUs that have been online.

use super::{
    atomic::{Acquire, Atomic, Relaxed, Release},
    cpu::{Cpu, IrqsOff, PerCpu},
    memory::{NodeArray, Payer},
    set_once::SetOnce,
    Callback,
};
use core::{cell::UnsafeCell, ptr::NonNull};
use kernel::{error::to_result, prelude::*, sync::Arc};
use zerocopy::FromZeros;

unsafe extern "C" {
    fn sf_hotplug_init() -> c_int;
    fn sf_hotplug_exit();
    fn sf_greeter_add(callback: *const c_void) -> *mut c_void;
    fn sf_greeter_remove(greeter: *mut c_void);
    safe fn sf_context_level() -> u32;
}

/// The module's step in bringing up a CPU. Each [`Online`] holds a reference.
pub(crate) struct Hotplug(());

impl Hotplug {
    /// Context: module initialisation, once.
    pub(crate) fn new(_module: &'static ThisModule) -> Result<Arc<Self>> {
        // SAFETY: No greeter exists yet that would read the state's number.
        to_result(unsafe { sf_hotplug_init() })?;
        Ok(Arc::new(Self(()), GFP_KERNEL)?)
    }
}

impl Drop for Hotplug {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: The state was set up by `new`, and no `Online` is left to have an instance.
        unsafe { sf_hotplug_exit() }
    }
}

/// What is made for each CPU.
pub(super) trait ForCpu: Send + Sync + Sized {
    type Plan: Send + Sync;

    /// Context: task, may sleep.
    fn new(cpu: Cpu, plan: &Self::Plan) -> Result<Self>;
}

struct Values<T: ForCpu> {
    plan: T::Plan,
    values: PerCpu<SetOnce<T>>,
}

impl<T: ForCpu> Values<T> {
    /// Context: task, may sleep.
    fn provide(&self, cpu: Cpu) -> Result {
        let place = self.values.get(cpu).ok_or(EINVAL)?;
        if place.as_ref().is_none() {
            place.populate(T::new(cpu, &self.plan)?);
        }
        Ok(())
    }
}

/// One `T` for each CPU that has been online since this was made. That of a CPU which comes later is
/// charged as the others were, and the CPU goes without if memory is short then.
///
/// # Invariants
///
/// `greeter` is from `sf_greeter_add` with this callback, and only `drop` removes it.
pub(super) struct Online<T: ForCpu> {
    greeter: NonNull<c_void>,
    callback: KBox<Callback<Values<T>>>,
    _hotplug: Arc<Hotplug>,
}

// SAFETY: Any task may remove a greeter, and the rest is `Send`.
unsafe impl<T: ForCpu> Send for Online<T> {}
// SAFETY: A shared reference reaches only the values, which are `Sync`.
unsafe impl<T: ForCpu> Sync for Online<T> {}

impl<T: ForCpu> Online<T> {
    /// Context: task, may sleep.
    pub(super) fn new(hotplug: &Arc<Hotplug>, plan: T::Plan) -> Result<Self> {
        let values = PerCpu::new(|| Ok(SetOnce::new()))?;
        let (func, value) = (Self::call, Values { plan, values });
        let callback = KBox::new(Callback { func, value }, GFP_KERNEL)?;
        // SAFETY: `hotplug` shows that the state exists. The callback is boxed, and `drop` waits
        // for its last call.
        let greeter = NonNull::new(unsafe { sf_greeter_add(callback.as_ptr()) }).ok_or(ENOMEM)?;
        let online = Self {
            greeter,
            callback,
            _hotplug: hotplug.clone(),
        };
        Cpu::online().try_for_each(|cpu| online.callback.value.provide(cpu))?;
        Ok(online)
    }

    /// Returns this CPU's number and value. Context: any.
    #[inline]
    pub(super) fn local(&self) -> Option<(u32, &T)> {
        let (cpu, value) = self.callback.value.values.local()?;
        Some((cpu, value.as_ref()?))
    }

    /// Context: any.
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        (self.callback.value.values.iter()).filter_map(SetOnce::as_ref)
    }

    /// Context: task, may sleep.
    ///
    /// # Safety
    ///
    /// `callback` is that of a greeter, and `cpu` points at the number of a possible CPU.
    unsafe extern "C" fn call(callback: *mut c_void, cpu: *mut c_void) {
        // SAFETY: Both are valid for this call, as required, and `Cpu` is a transparent number.
        let (callback, cpu) = unsafe { (&*callback.cast::<Callback<Values<T>>>(), *cpu.cast()) };
        // Its users count what they cannot do there.
        let _ = callback.value.provide(cpu);
    }
}

impl<T: ForCpu> Drop for Online<T> {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: By the invariant it was not removed before.
        unsafe { sf_greeter_remove(self.greeter.as_ptr()) }
    }
}

/// A `T` that any context can borrow. Each CPU has a second one, for an NMI that interrupts the use
/// of the first. An exception gets none, since its frames would lie on the first user's.
pub(crate) struct Scratch<T: FromZeros + Send>(Online<Pair<T>>);

/// # Invariants
///
/// A value is touched only on its CPU, with interrupts off, by whoever changed its mark from 0.
struct Pair<T> {
    /// For each value, one more than the level of interrupt at which it is in use.
    marks: [Atomic<u32>; 2],
    values: NodeArray<UnsafeCell<T>>,
}

// SAFETY: By the invariant no two parties touch one value at a time.
unsafe impl<T: Send> Sync for Pair<T> {}

impl<T: FromZeros + Send> ForCpu for Pair<T> {
    type Plan = ();

    fn new(cpu: Cpu, (): &()) -> Result<Self> {
        Ok(Self {
            marks: [0; 2].map(Atomic::new),
            values: NodeArray::new(cpu.node(), 2, Payer::Module)?,
        })
    }
}

impl<T: FromZeros + Send> Scratch<T> {
    /// Context: task, may sleep.
    pub(crate) fn new(hotplug: &Arc<Hotplug>) -> Result<Self> {
        Online::new(hotplug, ()).map(Self)
    }

    /// Lends a value to `action`, which runs with interrupts off. Context: any.
    #[inline]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> Option<R> {
        let _irqs = IrqsOff::new();
        let (pair, level) = (self.0.local()?.1, sf_context_level().wrapping_add(1));
        let [first, second] = &pair.marks;
        let (mark, value) = match first.load(Relaxed) {
            0 => (first, pair.values.first()?),
            other if other != level => (second, pair.values.get(1)?),
            _ => return None,
        };
        mark.cmpxchg(0, level, Acquire).ok()?;
        // SAFETY: We changed its mark from 0, so by the invariant nobody else touches it.
        let result = action(unsafe { &mut *value.get() });
        mark.store(0, Release);
        Some(result)
    }
}
