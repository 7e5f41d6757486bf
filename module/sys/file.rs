// SPDX-License-Identifier: GPL-2.0-only

//! The identity and the bytes of a mapped file.

use super::atomic::{Atomic, Full};
use core::{
    mem::ManuallyDrop,
    ptr::{null_mut, NonNull},
};
use kernel::{error::to_result, prelude::*};

unsafe extern "C" {
    fn sf_file_key(file: *mut c_void, key: &mut FileKey);
    safe fn sf_descriptor_key(descriptor: c_int, key: &mut FileKey) -> c_int;
    safe fn sf_descriptor_retimed(descriptor: c_int, time: &mut u64) -> c_int;
    fn sf_file_storage(file: *mut c_void) -> Storage;
    fn sf_file_is_roots(file: *mut c_void) -> bool;
    fn sf_file_is_on_root(file: *mut c_void) -> bool;
    fn sf_file_is_mapped(file: *mut c_void) -> bool;
    fn sf_file_watch(file: *mut c_void) -> bool;
    fn sf_file_get(file: *mut c_void);
    fn sf_file_put(file: *mut c_void);
    fn sf_file_read(file: *mut c_void, offset: u64, buffer: *mut u8, length: usize) -> isize;
    fn sf_file_is_writer(file: *mut c_void) -> bool;
    fn sf_file_is_private(file: *mut c_void) -> bool;
    fn sf_file_open(file: *mut c_void, is_private: bool) -> c_int;
    safe fn sf_module_pin() -> bool;
    fn sf_module_unpin();
}

/// One version of one file. It is `struct sf_file_key`.
///
/// These are plain numbers: a key holds no reference, and so keeps no file system busy. The inode's
/// address tells apart what device and inode numbers do not, such as subvolumes; the rest guards
/// against the reuse of that address and against changes in place.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct FileKey {
    pub(crate) inode: u64,
    pub(crate) number: u64,
    pub(crate) size: u64,
    mtime: u64,
    ctime: u64,
    generation: u32,
    device: u32,
    /// Somebody has a mapping through which it can be changed, with no trace in its times.
    shared_for_writing: bool,
}

impl FileKey {
    /// Returns the key that a mapping of one of this task's open files has. Context: task, may sleep.
    pub(crate) fn of_descriptor(descriptor: i32) -> Result<Self> {
        let mut key = Self::default();
        to_result(sf_descriptor_key(descriptor, &mut key)).map(|()| key)
    }

    /// Tells whether the two are versions of the same file. Context: any.
    pub(crate) fn same_file(&self, other: &Self) -> bool {
        let file = |key: &Self| (key.inode, key.number, key.generation, key.device);
        file(self) == file(other)
    }

    /// Tells whether the two differ at most in their ctime, which any user can move, with
    /// `chown(path, -1, -1)`. The contents are then most likely the same. Context: any.
    pub(crate) fn looks_unwritten(&self, other: &Self) -> bool {
        let signs = |key: &Self| (key.size, key.mtime, key.shared_for_writing);
        self.same_file(other) && signs(self) == signs(other)
    }

    /// Context: any.
    pub(crate) fn has_ctime_of(&self, other: &Self) -> bool {
        self.ctime == other.ctime
    }

    /// Returns the key of the same thing in the version `now` of its file. Context: any.
    pub(crate) fn in_version(&self, now: &Self) -> Self {
        Self {
            inode: self.inode,
            number: self.number,
            generation: self.generation,
            device: self.device,
            ..*now
        }
    }

    /// Returns a key for the library that is mapped from `offset` in this file, as if that were a file
    /// of its own. `archive` is a number that stands for this file alone. Context: any.
    pub(crate) fn of_member(&self, archive: u64, offset: u64) -> Self {
        Self {
            // No inode has an odd address.
            inode: archive.rotate_right(16) ^ offset | 1,
            number: offset,
            generation: archive as u32,
            device: (archive >> 32) as u32,
            ..*self
        }
    }

    /// Tells whether it is from [`Self::of_member`]. Context: any.
    pub(crate) fn is_member(&self) -> bool {
        self.inode & 1 == 1
    }

    /// Tells whether the file can change with no change of its key. Context: any.
    pub(crate) fn is_shared_for_writing(&self) -> bool {
        self.shared_for_writing
    }
}

/// Who must answer a read. It is `enum sf_storage`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
#[expect(dead_code, reason = "only C makes some of the values")]
pub(crate) enum Storage {
    /// It is no regular file, or cannot be read by `read_iter`.
    Unreadable,
    /// Memory or a block device.
    Local,
    /// Any other file system. It may ask another machine, which may never answer.
    Remote,
    /// A process of any user, which may never answer.
    Fuse,
}

/// The file behind a mapping.
///
/// # Invariants
///
/// The pointer holds a reference to a `struct file`.
pub(crate) struct MappedFile(NonNull<c_void>);

// SAFETY: Any task may read a file or drop a reference to it, and its position is never used here.
unsafe impl Send for MappedFile {}
// SAFETY: As for `Send`.
unsafe impl Sync for MappedFile {}

impl Clone for MappedFile {
    /// Context: any.
    fn clone(&self) -> Self {
        // SAFETY: The reference of the invariant keeps the count above zero.
        unsafe { sf_file_get(self.0.as_ptr()) };
        Self(self.0)
    }
}

impl Drop for MappedFile {
    /// Context: task, may sleep. A kernel thread must hold no lock.
    fn drop(&mut self) {
        // SAFETY: This is the reference of the invariant.
        unsafe { sf_file_put(self.0.as_ptr()) }
    }
}

impl MappedFile {
    /// # Safety
    ///
    /// `file` is a `struct file` with a reference that the caller gives up.
    pub(super) unsafe fn from_raw(file: NonNull<c_void>) -> Self {
        Self(file)
    }

    /// Context: any.
    pub(crate) fn key(&self) -> FileKey {
        let mut key = FileKey::default();
        // SAFETY: The reference keeps the file and its inode alive.
        unsafe { sf_file_key(self.0.as_ptr(), &mut key) };
        key
    }

    /// Context: any.
    pub(crate) fn storage(&self) -> Storage {
        // SAFETY: The reference keeps the file and its inode alive.
        unsafe { sf_file_storage(self.0.as_ptr()) }
    }

    /// Tells whether root owns the file. Context: any.
    pub(crate) fn is_roots(&self) -> bool {
        // SAFETY: The reference keeps the file and its inode alive.
        unsafe { sf_file_is_roots(self.0.as_ptr()) }
    }

    /// Tells whether it is on the root mount of this task's init, which keeps that busy anyway.
    ///
    /// Context: task, not yet released.
    pub(crate) fn is_on_root(&self) -> bool {
        // SAFETY: The reference keeps the file and its path alive.
        unsafe { sf_file_is_on_root(self.0.as_ptr()) }
    }

    /// Tells whether any process has the file mapped. Context: any.
    pub(crate) fn is_mapped(&self) -> bool {
        // SAFETY: The reference keeps the file and its inode alive.
        unsafe { sf_file_is_mapped(self.0.as_ptr()) }
    }

    /// Makes the next write alter the key, even within this tick, and tells whether it could.
    ///
    /// Context: task, may sleep.
    pub(crate) fn watch(&self) -> bool {
        // SAFETY: The reference keeps the file and its path alive.
        unsafe { sf_file_watch(self.0.as_ptr()) }
    }

    /// Fills all of `buffer`. Context: task, may sleep, and must not hold the mmap lock.
    pub(crate) fn read_exact(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result {
        if self.storage() == Storage::Unreadable {
            return Err(EINVAL);
        }
        while !buffer.is_empty() {
            let file = self.0.as_ptr();
            // SAFETY: The file is alive and has `read_iter`, and the length is that of `buffer`.
            let read = unsafe { sf_file_read(file, offset, buffer.as_mut_ptr(), buffer.len()) };
            let read = usize::try_from(read).ok().filter(|&n| n > 0).ok_or(EIO)?;
            buffer = buffer.get_mut(read..).ok_or(EIO)?;
            offset = offset.saturating_add(read as u64);
        }
        Ok(())
    }

    /// Tells whether it was opened for writing, so that nobody can execute it while it is open.
    ///
    /// Context: any.
    pub(crate) fn is_writer(&self) -> bool {
        // SAFETY: The reference keeps the file alive.
        unsafe { sf_file_is_writer(self.0.as_ptr()) }
    }

    /// Tells whether this task, which has mapped it, hides it even from its own user.
    ///
    /// Context: a task that has user memory.
    pub(crate) fn is_private(&self) -> bool {
        // SAFETY: The reference keeps the file and its mount alive.
        unsafe { sf_file_is_private(self.0.as_ptr()) }
    }

    /// Opens it anew for reading, with this task's rights, and returns the task's descriptor. One
    /// that was [private](Self::is_private) takes `CAP_SYS_PTRACE`.
    ///
    /// Context: task, may sleep.
    pub(crate) fn open_for_caller(&self, is_private: bool) -> Result<isize> {
        // SAFETY: The reference keeps the file and its path alive.
        let descriptor = unsafe { sf_file_open(self.0.as_ptr(), is_private) };
        to_result(descriptor).map(|()| descriptor as isize)
    }
}

/// A place for a [`MappedFile`]. One that is left in it, or is overwritten, is never closed.
///
/// # Invariants
///
/// The pointer is null or holds a reference to a `struct file`.
pub(crate) struct FileSlot(Atomic<*mut c_void>);

// SAFETY: It only passes on a `MappedFile`, which is `Send`.
unsafe impl Send for FileSlot {}
// SAFETY: As for `Send`.
unsafe impl Sync for FileSlot {}

/// Context: any.
impl FileSlot {
    pub(crate) const fn new() -> Self {
        Self(Atomic::new(null_mut()))
    }

    pub(crate) fn fill(&self, file: &MappedFile) {
        let file = ManuallyDrop::new(file.clone());
        self.0.xchg(file.0.as_ptr(), Full);
    }

    pub(crate) fn take(&self) -> Option<MappedFile> {
        NonNull::new(self.0.xchg(null_mut(), Full)).map(MappedFile)
    }
}

/// A reference to this module, which makes `rmmod` fail where it would otherwise hang.
///
/// The code that follows the drop is kept alive by [`super::task_work::Runtime`], so the holder must be
/// a task work, a work of a `Workqueue` or a file operation, or must not sleep again.
pub(crate) struct ModulePin(());

impl ModulePin {
    /// Fails if the module is being loaded or unloaded. Context: any.
    pub(crate) fn new() -> Option<Self> {
        sf_module_pin().then(|| Self(()))
    }
}

impl Drop for ModulePin {
    fn drop(&mut self) {
        // SAFETY: `new` took this reference.
        unsafe { sf_module_unpin() }
    }
}

/// Returns the latest time at which the ftrace hooks may have seen a local file's mtime set, or 0.
///
/// Context: task, may sleep.
pub(crate) fn retimed(descriptor: i32) -> Result<u64> {
    let mut time = 0;
    to_result(sf_descriptor_retimed(descriptor, &mut time)).map(|()| time)
}
