// SPDX-License-Identifier: GPL-2.0-only

//! A misc device with `poll`, a mode and state of its own, none of which `kernel::miscdevice` has.

use super::cpu::PollQueue;
use kernel::{
    error::to_result,
    prelude::*,
    sync::Arc,
    uaccess::{UserSlice, UserSliceWriter},
};

unsafe extern "C" {
    fn sf_device_register(device: *const c_void, name: *const c_char) -> c_int;
    fn sf_device_deregister();
}

/// An open file of a [`Device`]. Context of all: task, may sleep.
pub(crate) trait OpenFile: Send + Sync + Sized {
    /// What all files of the device share.
    type Shared: Send + Sync;

    /// Those who poll this file wait in `pollers`.
    fn open(shared: &Self::Shared, pollers: Arc<PollQueue>) -> impl PinInit<Self, Error>;
    fn ioctl(&self, request: u32, argument: UserPtr) -> Result<isize>;
    fn read(&self, out: &mut UserSliceWriter) -> Result<usize>;
    fn has_input(&self) -> bool;
}

/// The `private_data` of an open file.
struct Private<F> {
    file: Pin<KBox<F>>,
    pollers: Arc<PollQueue>,
}

/// A `struct sf_device`, followed by what its files share.
#[repr(C)]
struct Registration<F: OpenFile> {
    open: unsafe extern "C" fn(*const c_void, *mut *mut c_void) -> c_int,
    release: unsafe extern "C" fn(*mut c_void),
    ioctl: unsafe extern "C" fn(*mut c_void, c_uint, c_ulong) -> c_long,
    read: unsafe extern "C" fn(*mut c_void, c_ulong, usize) -> c_long,
    poll: unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void) -> bool,
    shared: F::Shared,
}

/// A device that anyone may open. Each open file pins the module, which must own the device.
///
/// # Invariants
///
/// C calls this registration, and no other, until `drop`.
pub(crate) struct Device<F: OpenFile> {
    _registration: KBox<Registration<F>>,
}

impl<F: OpenFile> Device<F> {
    /// Context: module initialisation, once, as its last step that can fail: a file that is open by
    /// then would not hold back the unloading that follows a failure.
    pub(crate) fn new(
        _module: &'static ThisModule,
        name: &'static CStr,
        shared: F::Shared,
    ) -> Result<Self> {
        let registration = Registration::<F> {
            open: Self::open,
            release: Self::release,
            ioctl: Self::ioctl,
            read: Self::read,
            poll: Self::poll,
            shared,
        };
        let registration = KBox::new(registration, GFP_KERNEL)?;
        let device = core::ptr::from_ref(&*registration).cast();
        // SAFETY: It is boxed, and `drop` deregisters it before the box goes.
        to_result(unsafe { sf_device_register(device, name.as_char_ptr()) })?;
        Ok(Self {
            _registration: registration,
        })
    }

    /// # Safety
    ///
    /// `device` is registered, and `private` is the `private_data` of a file that is being opened.
    unsafe extern "C" fn open(device: *const c_void, private: *mut *mut c_void) -> c_int {
        // SAFETY: `misc_open` holds the lock that `misc_deregister` needs.
        let registration = unsafe { &*device.cast::<Registration<F>>() };
        let make = || -> Result<_> {
            let pollers = Arc::new(PollQueue::new()?, GFP_KERNEL_ACCOUNT)?;
            let open = F::open(&registration.shared, pollers.clone());
            let file = KBox::pin_init(open, GFP_KERNEL_ACCOUNT)?;
            Ok(KBox::new(Private { file, pollers }, GFP_KERNEL_ACCOUNT)?)
        };
        make().map_or_else(Error::to_errno, |made| {
            // SAFETY: Nobody else has the file yet.
            unsafe { private.write(KBox::into_raw(made).cast()) };
            0
        })
    }

    /// # Safety
    ///
    /// `private` is from `open`, and the VFS is in the operation of this name on its file. The same
    /// goes for the next three.
    unsafe extern "C" fn release(private: *mut c_void) {
        // SAFETY: It is the box from `open`, and this is the file's last operation.
        drop(unsafe { KBox::<Private<F>>::from_raw(private.cast()) });
    }

    /// # Safety
    ///
    /// See `release`.
    unsafe extern "C" fn ioctl(private: *mut c_void, request: c_uint, arg: c_ulong) -> c_long {
        // SAFETY: The VFS holds the file during an operation.
        let private = unsafe { &*private.cast::<Private<F>>() };
        let result = private.file.ioctl(request, UserPtr::from_addr(arg));
        result.unwrap_or_else(|error| error.to_errno() as c_long)
    }

    /// # Safety
    ///
    /// See `release`.
    unsafe extern "C" fn read(private: *mut c_void, buffer: c_ulong, length: usize) -> c_long {
        // SAFETY: The VFS holds the file during an operation.
        let private = unsafe { &*private.cast::<Private<F>>() };
        let mut out = UserSlice::new(UserPtr::from_addr(buffer), length).writer();
        match private.file.read(&mut out) {
            Ok(length) => length as c_long,
            Err(error) => error.to_errno() as c_long,
        }
    }

    /// Tells whether there is input.
    ///
    /// # Safety
    ///
    /// See `release`. The others are the arguments of `poll`.
    unsafe extern "C" fn poll(private: *mut c_void, file: *mut c_void, table: *mut c_void) -> bool {
        // SAFETY: The VFS holds the file during an operation.
        let private = unsafe { &*private.cast::<Private<F>>() };
        // SAFETY: These are the arguments of `poll`, and `private` lives until `release`.
        unsafe { private.pollers.register(file, table) };
        private.file.has_input()
    }
}

impl<F: OpenFile> Drop for Device<F> {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: It is registered by the invariant.
        unsafe { sf_device_deregister() }
    }
}
