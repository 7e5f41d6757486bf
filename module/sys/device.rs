// SPDX-License-Identifier: GPL-2.0-only

//! A misc device with `poll`, a mode and state of its own, none of which `kernel::miscdevice` has.

use super::cpu::Waker;
use kernel::{
    bindings,
    error::{from_result, to_result},
    prelude::*,
    sync::Arc,
    types::Opaque,
    uaccess::{UserSlice, UserSliceWriter},
};

/// An open file of a [`Device`]. Context of all: task, may sleep.
pub(crate) trait OpenFile: Send + Sync + Sized {
    /// What all files of the device share.
    type Shared: Send + Sync;

    /// `waker` wakes those who poll this file.
    fn open(shared: &Self::Shared, waker: Arc<Waker>) -> impl PinInit<Self, Error>;
    fn ioctl(&self, request: u32, argument: UserPtr) -> Result<isize>;
    fn read(&self, out: &mut UserSliceWriter) -> Result<usize>;
    fn has_input(&self) -> bool;
}

/// The `private_data` of an open file.
struct Private<F> {
    file: Pin<KBox<F>>,
    waker: Arc<Waker>,
}

#[repr(C)]
struct Registration<F: OpenFile> {
    misc: Opaque<bindings::miscdevice>,
    operations: bindings::file_operations,
    shared: F::Shared,
}

/// A device that anyone may open. Each open file pins the module, which must own the device.
///
/// # Invariants
///
/// `misc` is registered, with `operations`.
pub(crate) struct Device<F: OpenFile>(KBox<Registration<F>>);

// SAFETY: Any task may deregister the device, and `F::Shared` is `Send`.
unsafe impl<F: OpenFile> Send for Device<F> {}
// SAFETY: A `&Device` gives access to nothing.
unsafe impl<F: OpenFile> Sync for Device<F> {}

impl<F: OpenFile> Device<F> {
    /// Context: module initialisation, as its last step that can fail: a file that is open by then
    /// would not hold back the unloading that follows a failure.
    pub(crate) fn new(
        module: &'static ThisModule,
        name: &'static CStr,
        shared: F::Shared,
    ) -> Result<Self> {
        let registration = Registration {
            misc: Opaque::zeroed(),
            operations: bindings::file_operations {
                owner: module.as_ptr(),
                open: Some(Self::open),
                release: Some(Self::release),
                read: Some(Self::read),
                poll: Some(Self::poll),
                unlocked_ioctl: Some(Self::ioctl),
                compat_ioctl: Some(Self::ioctl),
                ..pin_init::zeroed()
            },
            shared,
        };
        let registration = KBox::new(registration, GFP_KERNEL)?;
        let misc = registration.misc.get();
        // SAFETY: `misc` is ours until it is registered. It is boxed together with the operations,
        // and `drop` deregisters it before the box goes.
        to_result(unsafe {
            (*misc).minor = bindings::MISC_DYNAMIC_MINOR as c_int;
            (*misc).name = name.as_char_ptr();
            (*misc).fops = &registration.operations;
            (*misc).mode = 0o666;
            bindings::misc_register(misc)
        })?;
        Ok(Self(registration))
    }

    /// # Safety
    ///
    /// `file` was opened by `open`, and is not released during `'a`.
    unsafe fn private<'a>(file: *mut bindings::file) -> &'a Private<F> {
        // SAFETY: `open` stored a box there, which only `release` frees.
        unsafe { &*(*file).private_data.cast() }
    }

    /// # Safety
    ///
    /// Only `misc_open` calls this.
    unsafe extern "C" fn open(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `misc_open` has put the `miscdevice` there, which is the start of a registration,
        // and holds the lock that `misc_deregister` needs.
        let registration = unsafe { &*(*file).private_data.cast::<Registration<F>>() };
        from_result(|| {
            let waker = Arc::new(Waker::new()?, GFP_KERNEL_ACCOUNT)?;
            let open = F::open(&registration.shared, waker.clone());
            let private = Private {
                file: KBox::pin_init(open, GFP_KERNEL_ACCOUNT)?,
                waker,
            };
            let private = KBox::into_raw(KBox::new(private, GFP_KERNEL_ACCOUNT)?);
            // SAFETY: Nobody else has the file yet.
            unsafe { (*file).private_data = private.cast() };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only the VFS calls this, as the operation of that name. The same goes for the next three.
    unsafe extern "C" fn release(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: It is the box from `open`, and this is the file's last operation.
        drop(unsafe { KBox::<Private<F>>::from_raw((*file).private_data.cast()) });
        0
    }

    /// # Safety
    ///
    /// See `release`.
    unsafe extern "C" fn ioctl(file: *mut bindings::file, request: c_uint, arg: c_ulong) -> c_long {
        // SAFETY: The VFS holds the file during an operation.
        let private = unsafe { Self::private(file) };
        let result = private.file.ioctl(request, UserPtr::from_addr(arg));
        result.unwrap_or_else(|error| error.to_errno() as c_long)
    }

    /// # Safety
    ///
    /// See `release`.
    unsafe extern "C" fn read(
        file: *mut bindings::file,
        buffer: *mut c_char,
        length: usize,
        _: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: The VFS holds the file during an operation.
        let private = unsafe { Self::private(file) };
        let mut out = UserSlice::new(UserPtr::from_ptr(buffer.cast()), length).writer();
        match private.file.read(&mut out) {
            Ok(length) => length as isize,
            Err(error) => error.to_errno() as isize,
        }
    }

    /// # Safety
    ///
    /// See `release`.
    unsafe extern "C" fn poll(
        file: *mut bindings::file,
        table: *mut bindings::poll_table_struct,
    ) -> bindings::__poll_t {
        // SAFETY: The VFS holds the file during an operation.
        let private = unsafe { Self::private(file) };
        // SAFETY: These are the arguments of `poll`, and `private` lives until `release`.
        unsafe { private.waker.register(file, table) };
        if private.file.has_input() {
            bindings::POLLIN | bindings::POLLRDNORM
        } else {
            0
        }
    }
}

impl<F: OpenFile> Drop for Device<F> {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        // SAFETY: It is registered by the invariant.
        unsafe { bindings::misc_deregister(self.0.misc.get()) }
    }
}
