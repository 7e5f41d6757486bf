// SPDX-License-Identifier: GPL-2.0-only

//! A process's mappings and memory, with and without sleeping.

use super::file::{FileKey, MappedFile};
use core::{mem::MaybeUninit, ptr::NonNull};
use kernel::{
    error::to_result,
    mm::MmWithUser,
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        aref::ARef,
        rcu::{self, Guard},
    },
    task::Task,
    types::NotThreadSafe,
};

unsafe extern "C" {
    safe fn sf_mm_current() -> usize;
    fn sf_mm_thread_id(mm: *mut c_void, task: *mut c_void) -> ThreadId;
    fn sf_mm_peek(address: u64, recent: Option<&mut VmaCache>, out: *mut Mapping);
    fn sf_mm_try_lock(mm: *mut c_void) -> bool;
    fn sf_mm_lock(mm: *mut c_void) -> bool;
    fn sf_mm_find(mm: *mut c_void, address: u64, out: *mut Mapping) -> *mut c_void;
    fn sf_mm_next_text(mm: *mut c_void, address: u64, out: *mut Mapping) -> *mut c_void;
    fn sf_mm_read_page(mm: *mut c_void, address: u64, buffer: *mut u8) -> c_int;
    fn sf_nofault_begin();
    fn sf_nofault_end();
    safe fn sf_read_first_word(address: u64) -> Word;
    fn sf_read_word(address: u64) -> Word;
    #[cfg(CONFIG_ARM64)]
    fn sf_peek_word(address: u64) -> u64;
    fn sf_read_resident_word(address: u64) -> Word;
    fn sf_read_words(addresses: *const u64, words: *mut u64, count: usize) -> bool;
}

/// What is at an address. It is `enum sf_mapping_kind`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
#[expect(dead_code, reason = "only C makes the values")]
pub(crate) enum Kind {
    /// Nothing that can be read or run.
    Unmapped,
    /// Readable memory that is not executable.
    Data,
    AnonymousText,
    FileText,
    Vdso,
    /// A page of uprobes', with trampolines and displaced instructions.
    ProbeArea,
    /// Unknown, because the map is being changed.
    Busy,
}

/// A copy of what a VMA says. It is `struct sf_mapping`.
#[repr(C)]
pub(crate) struct Mapping {
    start: u64,
    end: u64,
    offset: u64,
    key: FileKey,
    kind: Kind,
    shared: bool,
    /// It is a copy of the program's text in the place of the original. The key is then the
    /// program's, and `offset` is where its text begins in memory.
    moved: bool,
}

/// How a mapping of code lies to its file.
pub(crate) enum Place {
    /// Its start shows this offset in the file.
    Offset(u64),
    /// It is a copy of part of the program's text, all of which begins at this address.
    Moved(u64),
}

/// The VMAs that one user of [`Mapping::peek_with`] has found lately. It is `struct sf_vma_cache`.
///
/// # Invariants
///
/// It is all zeros, or as `sf_mm_peek` left it.
#[derive(zerocopy_derive::FromZeros)]
#[repr(C)]
pub(crate) struct VmaCache {
    version: [u64; 2],
    count: u64,
    vmas: [usize; 8],
}

impl Mapping {
    /// Describes an address of this task's, without taking a lock. Context: any.
    #[inline]
    pub(crate) fn peek(address: u64, rcu: &Guard) -> Self {
        Self::peek_with(address, None, rcu)
    }

    /// Does the same, and for a recent VMA in a time that does not depend on how many there are.
    /// Context: any.
    #[inline]
    pub(crate) fn peek_with(address: u64, recent: Option<&mut VmaCache>, _rcu: &Guard) -> Self {
        let mut out = MaybeUninit::uninit();
        // SAFETY: The guard shows the RCU section that it needs, `recent` is as it expects by that
        // type's invariant, and it writes every field.
        unsafe {
            sf_mm_peek(address, recent, out.as_mut_ptr());
            out.assume_init()
        }
    }

    /// Context: any, as for the other accessors.
    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn range(&self) -> core::ops::Range<u64> {
        self.start..self.end
    }

    pub(crate) fn place(&self) -> Place {
        match self.moved {
            true => Place::Moved(self.offset),
            false => Place::Offset(self.offset),
        }
    }

    /// Returns the offset in the file that the start shows if a loader may have made it, and else 0.
    /// The two views of a JIT's code are shared, which a loader's mappings never are.
    pub(crate) fn loader_offset(&self) -> u64 {
        if self.shared || self.moved {
            0
        } else {
            self.offset
        }
    }

    /// Returns the key of the file or of the vDSO's image, if the mapping has either.
    pub(crate) fn key(&self) -> Option<&FileKey> {
        Some(&self.key).filter(|key| key.inode != 0)
    }

    /// Returns the kernel's own copy of the vDSO, where that has unwind tables.
    pub(crate) fn vdso_image(&self) -> Option<&'static [u8]> {
        let key = self.key().filter(|_| self.kind == Kind::Vdso)?;
        // SAFETY: For the vDSO, C puts the address and size of a `vdso_image` there, which is
        // constant after boot, and the fields of a `Mapping` cannot be changed outside this file.
        Some(unsafe { core::slice::from_raw_parts(key.inode as *const u8, key.size as usize) })
    }
}

/// Tells apart the address spaces that exist at one time. It is the address of an `mm_struct`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct MmId(usize);

/// Context: any.
impl MmId {
    pub(crate) fn current() -> Option<Self> {
        Some(Self(sf_mm_current())).filter(|id| id.0 != 0)
    }

    pub(crate) fn bits(self) -> u64 {
        self.0 as u64
    }
}

/// What an interpreter knows a thread by, and in which memory. It is `struct sf_thread_id`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ThreadId {
    /// The base of FS, or `TPIDR_EL0`.
    pub(crate) pointer: u64,
    /// A number that no other address space ever has, or 0.
    pub(crate) space: u64,
}

impl ThreadId {
    /// Context: any.
    pub(crate) fn current() -> Self {
        // SAFETY: The current task is alive, and null stands for its memory.
        unsafe { sf_mm_thread_id(core::ptr::null_mut(), Task::current_raw().cast()) }
    }
}

/// The memory of any process. Dropping it may sleep.
pub(crate) struct AddressSpace(ARef<MmWithUser>);

impl AddressSpace {
    /// # Safety
    ///
    /// `mm` is an `mm_struct` with a count of `mm_users` that the caller gives up.
    pub(super) unsafe fn from_raw(mm: NonNull<c_void>) -> Self {
        // SAFETY: `MmWithUser` is a transparent `mm_struct`, and counts `mm_users`.
        Self(unsafe { ARef::from_raw(mm.cast()) })
    }

    /// Context: any.
    pub(crate) fn id(&self) -> MmId {
        MmId(self.0.as_raw() as usize)
    }

    /// That of another task is right only while it is off the CPU. Context: any.
    pub(crate) fn thread_id(&self, task: &Task) -> ThreadId {
        // SAFETY: The references keep both alive.
        unsafe { sf_mm_thread_id(self.0.as_raw().cast(), task.as_ptr().cast()) }
    }

    /// If the process has ended meanwhile, leaves it to a kernel thread to unmap its files, which
    /// can wait for their servers. Context: any.
    pub(crate) fn drop_without_waiting(self) {
        drop(MmWithUser::into_mmput_async(self.0));
    }

    /// Takes the mmap lock for reading, and tells whether it did. If the lock is contended, it
    /// waits only if `permit` succeeds, and holds what that returns meanwhile.
    ///
    /// Context: task, may sleep.
    fn lock<T>(&self, permit: fn() -> Result<T>) -> bool {
        let mm = self.0.as_raw().cast();
        // SAFETY: `self` holds a count of `mm_users`, so the mm is alive.
        unsafe {
            sf_mm_try_lock(mm)
                || permit().map_or_else(|_| sf_mm_try_lock(mm), |_permit| sf_mm_lock(mm))
        }
    }

    /// Describes an address, and gives the file if it is [`Kind::FileText`]. If the map is locked,
    /// it waits only if `permit` succeeds, and else gives [`Kind::Busy`]. Context: task, may sleep.
    pub(crate) fn find<T>(
        &self,
        address: u64,
        permit: fn() -> Result<T>,
    ) -> (Mapping, Option<MappedFile>) {
        self.describe(address, permit, sf_mm_find)
    }

    /// Does the same for the first mapping that ends after `address` and has a key, but no FUSE file.
    /// It may stop at an earlier one, and past the last gives an empty range. Context: task, may sleep.
    pub(crate) fn next_text<T>(
        &self,
        address: u64,
        permit: fn() -> Result<T>,
    ) -> (Mapping, Option<MappedFile>) {
        self.describe(address, permit, sf_mm_next_text)
    }

    /// `search` is `sf_mm_find` or `sf_mm_next_text`. Context: task, may sleep.
    #[inline(always)]
    fn describe<T>(
        &self,
        address: u64,
        permit: fn() -> Result<T>,
        search: unsafe extern "C" fn(*mut c_void, u64, *mut Mapping) -> *mut c_void,
    ) -> (Mapping, Option<MappedFile>) {
        let mut mapping = Mapping {
            start: 0,
            end: 0,
            offset: 0,
            key: FileKey::default(),
            kind: Kind::Busy,
            shared: false,
            moved: false,
        };
        if !self.lock(permit) {
            return (mapping, None);
        }
        // SAFETY: `self` holds a count of `mm_users`, and `lock` took the mmap lock, which either
        // search releases. A file that is returned comes with a reference.
        let file = unsafe {
            let file = search(self.0.as_raw().cast(), address, &mut mapping);
            NonNull::new(file).map(|file| MappedFile::from_raw(file))
        };
        (mapping, file)
    }

    /// Copies the page at `address`. `EFAULT`: it is no ordinary memory. `EBUSY`: the map is locked,
    /// and `permit` or the wait failed. Other errors: the page is not resident, and waiting for it
    /// might never end. Context: task, may sleep.
    pub(crate) fn read_page<T>(
        &self,
        address: u64,
        page: &mut [u8; PAGE_SIZE],
        permit: fn() -> Result<T>,
    ) -> Result {
        if !self.lock(permit) {
            return Err(EBUSY);
        }
        // SAFETY: `self` holds a count of `mm_users`, and `lock` took the mmap lock, which the call
        // releases. The buffer has the size of a page.
        to_result(unsafe { sf_mm_read_page(self.0.as_raw().cast(), address, page.as_mut_ptr()) })
    }
}

/// `struct sf_word`.
#[repr(C)]
struct Word {
    value: u64,
    failed: u64,
}

/// Returns a user's word, or 0. Context: any.
///
/// # Safety
///
/// Page faults are disabled.
#[inline(always)]
unsafe fn peek(address: u64) -> u64 {
    #[cfg(CONFIG_ARM64)]
    // SAFETY: It reads only a user's addresses, and the caller has seen to it that it cannot sleep.
    return unsafe { sf_peek_word(address) };
    #[cfg(CONFIG_X86_64)]
    {
        let word;
        // SAFETY: The same holds for this, which is what `get_user()` calls. Unlike a function of C's, it
        // changes no register but these two. It gives 0 after a fault.
        unsafe {
            core::arch::asm!("call __get_user_8", inout("rax") address => _, out("rdx") word)
        };
        word
    }
}

/// Reads this task's memory with page faults disabled. The holder must not sleep.
pub(crate) struct NoFault {
    /// A read has shown that the task's page tables are the ones in use.
    loaded: bool,
    /// The number of the last page that had to be read through the page tables.
    shy_page: u64,
    /// How many more reads may fault. Any after that fails.
    pub(crate) faults_left: u32,
    _here: NotThreadSafe,
}

impl NoFault {
    /// Context: any.
    pub(crate) fn new() -> Self {
        // SAFETY: `drop` undoes it in the same task, since the guard is not `Send`.
        unsafe { sf_nofault_begin() };
        Self {
            loaded: false,
            shy_page: u64::MAX,
            faults_left: u32::MAX,
            _here: NotThreadSafe,
        }
    }

    /// Context: any.
    #[inline(always)]
    pub(crate) fn read(&mut self, address: u64) -> Option<u64> {
        if self.loaded {
            // SAFETY: Faults are disabled, and it checks that the address is a user's.
            let word = unsafe { sf_read_word(address) };
            if word.failed == 0 {
                return Some(word.value);
            }
        }
        self.read_with_care(address)
    }

    /// Makes the first read, and those that fault though the page is there. Context: any.
    #[inline(never)]
    fn read_with_care(&mut self, address: u64) -> Option<u64> {
        let page = address >> kernel::page::PAGE_SHIFT;
        if self.loaded {
            self.faults_left = self.faults_left.checked_sub(1)?;
        }
        if page != self.shy_page {
            if !self.loaded {
                let word = sf_read_first_word(address);
                self.loaded = word.failed == 0;
                if self.loaded {
                    return Some(word.value);
                }
            }
            self.faults_left = self.faults_left.checked_sub(1)?;
            let kind = Mapping::peek(address, &rcu::read_lock()).kind();
            (kind == Kind::Data || kind == Kind::AnonymousText).then_some(())?;
            // A fault for each further word of the page would cost far more than this way does.
            (self.shy_page, self.loaded) = (page, false);
        }
        // SAFETY: The process may use this page, as its VMA has shown.
        let word = unsafe { sf_read_resident_word(address) };
        (word.failed == 0).then_some(word.value)
    }

    /// Returns a function that reads a word, or gives 0. There is one only if a read has worked, or one at
    /// `near` does. Context of both: any.
    #[inline(always)]
    pub(crate) fn peeker(&mut self, near: u64) -> Option<impl Fn(u64) -> u64 + use<'_>> {
        if !self.loaded && self.shy_page == u64::MAX {
            self.loaded = sf_read_first_word(near).failed == 0;
        }
        // SAFETY: Faults are disabled while `self` is borrowed.
        self.loaded.then_some(|address| unsafe { peek(address) })
    }

    /// Reads the word at each address. It works only after a [`Self::read`] has. Context: any.
    #[inline]
    pub(crate) fn read_many(&mut self, addresses: &[u64], words: &mut [u64]) -> Option<()> {
        (self.loaded && addresses.len() == words.len()).then_some(())?;
        // SAFETY: Faults are disabled, it reads only a user's addresses, and both have that length.
        unsafe { sf_read_words(addresses.as_ptr(), words.as_mut_ptr(), words.len()) }.then_some(())
    }
}

impl Drop for NoFault {
    fn drop(&mut self) {
        // SAFETY: It pairs with the call in `new`.
        unsafe { sf_nofault_end() }
    }
}
