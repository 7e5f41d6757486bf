// SPDX-License-Identifier: GPL-2.0-only

//! Atomics with the kernel's orderings, on those of `core`. Context of all: any.
//!
//! Each access to one of the `kernel` crate's is a call into C, and a sample makes dozens.

use core::{
    cell::UnsafeCell,
    sync::atomic::{self, Ordering},
};

pub(crate) trait Order {
    const READ: Ordering;
    const WRITE: Ordering;
    const BOTH: Ordering;

    /// What follows an exchange that has taken place.
    #[inline(always)]
    fn finish() {}
}

macro_rules! order {
    ($name:ident, $read:ident, $write:ident, $both:ident $(, $finish:item)?) => {
        pub(crate) struct $name;

        impl Order for $name {
            const READ: Ordering = Ordering::$read;
            const WRITE: Ordering = Ordering::$write;
            const BOTH: Ordering = Ordering::$both;
            $($finish)?
        }
    };
}

order!(Relaxed, Relaxed, Relaxed, Relaxed);
order!(Acquire, Acquire, Relaxed, Acquire);
order!(Release, Relaxed, Release, Release);
order!(
    Full,
    SeqCst,
    SeqCst,
    SeqCst,
    /// The kernel's `Full` orders even relaxed accesses on its two sides. A locked instruction of
    /// x86's does that by itself.
    #[inline(always)]
    fn finish() {
        match cfg!(CONFIG_X86_64) {
            true => atomic::compiler_fence(Ordering::SeqCst),
            false => atomic::fence(Ordering::SeqCst),
        }
    }
);

/// It has the layout of a `T`, so C can share an `Atomic<i32>` as an `atomic_t`.
#[repr(transparent)]
pub(crate) struct Atomic<T>(UnsafeCell<T>);

// SAFETY: Every access is atomic, and a pointer is not followed here.
unsafe impl<T: Value> Sync for Atomic<T> {}
// SAFETY: As for `Sync`.
unsafe impl<T: Value> Send for Atomic<T> {}

/// What has an atomic type in `core`.
pub(crate) trait Value: Copy {
    fn load(place: &Atomic<Self>, order: Ordering) -> Self;
    fn store(place: &Atomic<Self>, value: Self, order: Ordering);
    fn swap(place: &Atomic<Self>, value: Self, order: Ordering) -> Self;
    fn exchange<O: Order>(place: &Atomic<Self>, old: Self, new: Self) -> Result<Self, Self>;
}

pub(crate) trait Number: Value {
    fn add(place: &Atomic<Self>, amount: Self, order: Ordering) -> Self;
    fn subtract(place: &Atomic<Self>, amount: Self, order: Ordering) -> Self;
}

macro_rules! value {
    ($(<$any:ident>)? [$type:ty] in $core:ty) => {
        impl$(<$any>)? Atomic<$type> {
            #[inline(always)]
            fn core(&self) -> &$core {
                // SAFETY: On 64-bit machines the two are aligned alike, and every access is by this.
                unsafe { <$core>::from_ptr(self.0.get()) }
            }
        }

        impl$(<$any>)? Value for $type {
            #[inline(always)]
            fn load(place: &Atomic<Self>, order: Ordering) -> Self {
                place.core().load(order)
            }

            #[inline(always)]
            fn store(place: &Atomic<Self>, value: Self, order: Ordering) {
                place.core().store(value, order)
            }

            #[inline(always)]
            fn swap(place: &Atomic<Self>, value: Self, order: Ordering) -> Self {
                place.core().swap(value, order)
            }

            #[inline(always)]
            fn exchange<O: Order>(place: &Atomic<Self>, old: Self, new: Self) -> Result<Self, Self> {
                place.core().compare_exchange(old, new, O::BOTH, Ordering::Relaxed)
            }
        }
    };
}

macro_rules! numbers {
    ($($type:ty: $core:ident),*) => {$(
        value!([$type] in atomic::$core);

        impl Number for $type {
            #[inline(always)]
            fn add(place: &Atomic<Self>, amount: Self, order: Ordering) -> Self {
                place.core().fetch_add(amount, order)
            }

            #[inline(always)]
            fn subtract(place: &Atomic<Self>, amount: Self, order: Ordering) -> Self {
                place.core().fetch_sub(amount, order)
            }
        }
    )*};
}

value!([bool] in atomic::AtomicBool);
value!(<T> [*mut T] in atomic::AtomicPtr<T>);
numbers!(i32: AtomicI32, u32: AtomicU32, u64: AtomicU64, usize: AtomicUsize);

impl<T: Value> Atomic<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    #[inline(always)]
    pub(crate) fn load<O: Order>(&self, _: O) -> T {
        T::load(self, O::READ)
    }

    #[inline(always)]
    pub(crate) fn store<O: Order>(&self, value: T, _: O) {
        T::store(self, value, O::WRITE);
    }

    #[inline(always)]
    pub(crate) fn xchg<O: Order>(&self, value: T, _: O) -> T {
        finished::<O, T>(T::swap(self, value, O::BOTH))
    }

    /// A failure orders nothing.
    #[inline(always)]
    pub(crate) fn cmpxchg<O: Order>(&self, old: T, new: T, _: O) -> Result<T, T> {
        T::exchange::<O>(self, old, new).map(finished::<O, T>)
    }
}

impl<T: Number> Atomic<T> {
    #[inline(always)]
    pub(crate) fn add(&self, amount: T, order: Relaxed) {
        self.fetch_add(amount, order);
    }

    #[inline(always)]
    pub(crate) fn fetch_add<O: Order>(&self, amount: T, _: O) -> T {
        finished::<O, T>(T::add(self, amount, O::BOTH))
    }

    #[inline(always)]
    pub(crate) fn fetch_sub<O: Order>(&self, amount: T, _: O) -> T {
        finished::<O, T>(T::subtract(self, amount, O::BOTH))
    }
}

#[inline(always)]
fn finished<O: Order, T>(old: T) -> T {
    O::finish();
    old
}
