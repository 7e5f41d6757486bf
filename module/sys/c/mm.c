// SPDX-License-Identifier: GPL-2.0-only
/* A process's mappings and memory. */

#include <linux/fs.h>
#include <linux/highmem.h>
#include <linux/mm.h>
#include <linux/nospec.h>
#include <linux/shmem_fs.h>
#include <linux/uaccess.h>
#include <linux/userfaultfd_k.h>
#ifdef CONFIG_X86_64
#include <asm/fsgsbase.h>
#include <asm/vdso.h>
#endif

#include "compat/compat.h"
#include "shim.h"

/*
 * Returns the program if an executable VMA stands in the place of its text, and is memory such as no
 * loader maps. Programs copy their text there to have it on huge pages.
 */
static struct file *moved_program(struct mm_struct *mm, struct file *file, vm_flags_t flags,
				  struct sf_mapping *out)
{
	unsigned long start = READ_ONCE(mm->start_code);

	if ((file && !(flags & (VM_HUGETLB | VM_MAYSHARE))) || flags & (VM_IO | VM_PFNMAP) ||
	    out->end <= start || out->start >= READ_ONCE(mm->end_code) ||
	    out->start == (unsigned long)mm->context.vdso)
		return NULL;
	/* It is replaced only under the mmap lock for writing, and believed no sooner than vm_file. */
	file = rcu_dereference_raw(mm->exe_file);
	if (file) {
		out->kind = SF_FILE_TEXT;
		out->offset = start;
		out->moved = true;
	}
	return file;
}

/* Follows no pointer of the VMA's, so that it may be a stale one. Returns the file of file text. */
static struct file *describe(struct mm_struct *mm, struct vm_area_struct *vma,
			     struct sf_mapping *out)
{
	struct file *file, *program;
	vm_flags_t flags;

	*out = (struct sf_mapping) { .kind = SF_UNMAPPED };
	if (!vma)
		return NULL;
	flags = READ_ONCE(vma->vm_flags);
	file = READ_ONCE(vma->vm_file);
	out->start = READ_ONCE(vma->vm_start);
	out->end = READ_ONCE(vma->vm_end);

	if (!(flags & VM_EXEC)) {
		out->kind = flags & VM_READ ? SF_DATA : SF_UNMAPPED;
		return NULL;
	}
	program = moved_program(mm, file, flags, out);
	if (program)
		return program;
	if (file && !(flags & (VM_IO | VM_PFNMAP))) {
		out->kind = SF_FILE_TEXT;
		out->shared = flags & VM_MAYSHARE;
		out->offset = (u64)READ_ONCE(vma->vm_pgoff) << PAGE_SHIFT;
		return file;
	} else if (out->start == (unsigned long)mm->context.vdso) {
		out->kind = SF_VDSO;
#ifdef CONFIG_X86_64
		/* The kernel's copy, which ptrace cannot alter, stands in for the file. */
		const struct vdso_image *image = mm->context.vdso_image;

		if (image) {
			out->key.inode = (unsigned long)image->data;
			out->key.size = image->size;
		}
#endif
	} else {
		/* Only uprobes' pages are executable I/O memory without a file. */
		out->kind = !file && flags & VM_IO ? SF_PROBE_AREA : SF_ANONYMOUS_TEXT;
	}
	return NULL;
}

struct mm_struct *sf_mm_current(void)
{
	return current->mm;
}

/* Returns a number that no other address space ever has, or 0. On arm64 it may change. */
static u64 serial(struct mm_struct *mm)
{
#ifdef CONFIG_X86_64
	return mm->context.ctx_id;
#else
	return atomic64_read(&mm->context.id);
#endif
}

/*
 * The count of the mmap lock has only 32 bits. So a version also ends within two seconds, and it takes
 * a minute of nothing but locking for the count to come round.
 */
static struct sf_version version(struct mm_struct *mm, unsigned int seq)
{
	return (struct sf_version) { serial(mm), (u64)(jiffies >> (ilog2(HZ) + 1)) << 32 | seq };
}

struct sf_version sf_mm_version(void)
{
	struct mm_struct *mm = current->mm;
	unsigned int seq;

	if (!mm || !mmap_lock_speculate_try_begin(mm, &seq))
		return (struct sf_version) {};
	return version(mm, seq);
}

/* The thread pointer of a task that is not on a CPU was saved when it left that. */
static u64 thread_pointer(struct task_struct *task)
{
#ifdef CONFIG_X86_64
	return task == current ? x86_fsbase_read_cpu() : READ_ONCE(task->thread.fsbase);
#else
	return task == current ? read_sysreg(tpidr_el0) : READ_ONCE(task->thread.uw.tp_value);
#endif
}

/* With no mm, it is that of current. */
struct sf_thread_id sf_mm_thread_id(struct mm_struct *mm, struct task_struct *task)
{
	mm = mm ?: current->mm;
	return (struct sf_thread_id) { thread_pointer(task), mm ? serial(mm) : 0 };
}

/* The caller holds the mmap lock. */
struct file *sf_vma_describe(struct vm_area_struct *vma, struct sf_mapping *out)
{
	struct file *file = describe(vma ? vma->vm_mm : NULL, vma, out);

	if (file)
		sf_file_key(file, &out->key);
	return file;
}

/* The file may be gone. Some kernels free the one below an overlay at once, and may unmap its memory. */
static __always_inline struct inode *inode_of_stale(struct file *file)
{
	unsigned long inode;

	pagefault_disable();
	__get_kernel_nofault(&inode, &file->f_inode, unsigned long, fault);
	pagefault_enable();
	return (struct inode *)inode;
fault:
	pagefault_enable();
	return NULL;
}

/* Tells whether a VMA is in this map, and has not been locked since `stamp` was read from it. */
static bool stands(struct mm_struct *mm, struct vm_area_struct *vma, unsigned int stamp)
{
	smp_rmb();
	if (!sf_vma_is_attached(vma) || READ_ONCE(vma->vm_mm) != mm)
		return false;
	/* One that was freed and has been attached anew was locked before that. */
	smp_rmb();
	return READ_ONCE(vma->vm_lock_seq) == stamp;
}

/*
 * Describes an address while the map is being changed, unless the change concerns its own VMA.
 *
 * A writer copies the mmap lock's count into a VMA before it alters or removes that, so the
 * copy serves as the VMA's own sequence count. The tree takes a node out before it marks it dead,
 * so a reader gets through even if it has interrupted the writer. But a gap proves nothing: a
 * mapping that is being replaced leaves one for a moment.
 */
static noinline bool peek_during_change(struct mm_struct *mm, u64 address, struct sf_mapping *out)
{
	struct vm_area_struct *vma = vma_lookup(mm, address);
	struct inode *inode;
	struct file *file;
	unsigned int stamp;

	if (!vma)
		return false;
	stamp = smp_load_acquire(&vma->vm_lock_seq);
	if (sf_stamp_is_current(mm, stamp))
		return false;
	if (!stands(mm, vma, stamp))
		return false;
	smp_rmb();
	file = describe(mm, vma, out);
	inode = file ? inode_of_stale(file) : NULL;
	if (!stands(mm, vma, stamp) || (file && !inode) || address < out->start || address >= out->end)
		return false;
	/* The VMA's lock does not cover this. */
	if (out->moved && file != rcu_access_pointer(mm->exe_file))
		return false;
	if (inode)
		sf_inode_key(inode, &out->key);
	return true;
}

/*
 * Does what vma_lookup() does, given the map's version as read in this RCU section. A VMA that was
 * found under the same version was still in the map when that was read.
 */
static struct vm_area_struct *look_up(struct mm_struct *mm, struct sf_version now, u64 address,
				      struct sf_vma_cache *recent)
{
	struct vm_area_struct *vma;

	if (!recent || !now.serial)
		return vma_lookup(mm, address);
	if (recent->version.serial != now.serial || recent->version.stamp != now.stamp) {
		recent->version = now;
		recent->count = 0;
	}
	for (size_t i = 0; i < min_t(u64, recent->count, ARRAY_SIZE(recent->vmas)); i++) {
		vma = recent->vmas[i];
		if (address >= READ_ONCE(vma->vm_start) && address < READ_ONCE(vma->vm_end))
			return vma;
	}
	vma = vma_lookup(mm, address);
	if (vma)
		recent->vmas[recent->count++ % ARRAY_SIZE(recent->vmas)] = vma;
	return vma;
}

/*
 * Describes an address of current's, in any context. The caller is in an RCU section. It takes no
 * lock, not even by trying: releasing the mmap lock or a VMA lock can wake a task.
 */
void sf_mm_peek(u64 address, struct sf_vma_cache *recent, struct sf_mapping *out)
{
	struct mm_struct *mm = current->mm;
	struct inode *inode;
	struct file *file;
	unsigned int seq;

	address = untagged_addr(address);
	if (!mm)
		goto busy;
	if (!mmap_lock_speculate_try_begin(mm, &seq))
		goto changing;
	/* A VMA stays one during an RCU section: readable, but not to be believed yet. */
	file = describe(mm, look_up(mm, version(mm, seq), address, recent), out);
	if (file) {
		inode = inode_of_stale(file);
		if (!inode || mmap_lock_speculate_retry(mm, seq))
			goto changing;
		/* It was mapped during this RCU section, and inodes and superblocks outlast one. */
		sf_inode_key(inode, &out->key);
	}
	if (!mmap_lock_speculate_retry(mm, seq))
		return;
changing:
	/* The lookup itself can lose a race for the VMA's neighbour. */
	for (int tries = 0; tries < 3; tries++)
		if (peek_during_change(mm, address, out))
			return;
busy:
	*out = (struct sf_mapping) { .kind = SF_BUSY };
}

bool sf_mm_try_lock(struct mm_struct *mm)
{
	return mmap_read_trylock(mm);
}

/* Another thread can hold the lock for ever. Then rmmod is to fail, and not to wait with us. */
bool sf_mm_lock(struct mm_struct *mm)
{
	bool locked = false;

	if (sf_module_pin()) {
		locked = !mmap_read_lock_killable(mm);
		sf_module_unpin();
	}
	return locked;
}

/* Releases the mmap lock, which the caller has taken. */
struct file *sf_mm_find(struct mm_struct *mm, u64 address, struct sf_mapping *out)
{
	struct file *file;

	file = sf_vma_describe(vma_lookup(mm, address), out);
	if (file)
		get_file(file);
	mmap_read_unlock(mm);
	return file;
}

/* Releases the mmap lock, which the caller has taken. It stops early, for the sake of writers. */
struct file *sf_mm_next_text(struct mm_struct *mm, u64 address, struct sf_mapping *out)
{
	VMA_ITERATOR(iterator, mm, address);
	struct file *file = NULL;

	for (int steps = 0; steps < 64; steps++) {
		file = sf_vma_describe(vma_next(&iterator), out);
		/* The last reference to a FUSE file waits for its server. */
		if (file && sf_file_storage(file) == SF_FUSE) {
			file = NULL;
			out->key.inode = 0;
		}
		if (out->key.inode || !out->end)
			break;
	}
	if (file)
		get_file(file);
	mmap_read_unlock(mm);
	return file;
}

/* The process chooses SP, so it could make a fault wait for userfaultfd or FUSE for ever. */
static bool fault_ends(struct vm_area_struct *vma)
{
	if (userfaultfd_armed(vma))
		return false;
	return vma_is_anonymous(vma) ||
	       (vma->vm_file && sf_file_storage(vma->vm_file) == SF_LOCAL);
}

/* Releases the mmap lock, which the caller has taken. */
int sf_mm_read_page(struct mm_struct *mm, u64 address, void *buffer)
{
	struct vm_area_struct *vma;
	struct page *page;
	long result;

	address = untagged_addr_remote(mm, address);
	vma = vma_lookup(mm, address);
	if (!vma || !(vma->vm_flags & VM_READ) || vma->vm_flags & (VM_IO | VM_PFNMAP))
		result = -EFAULT;
	else if (get_user_pages_remote(mm, address, 1, fault_ends(vma) ? 0 : FOLL_NOFAULT,
				       &page, NULL) != 1)
		result = -EAGAIN;
	else
		result = 0;
	mmap_read_unlock(mm);

	if (!result) {
		memcpy_from_page(buffer, page, 0, PAGE_SIZE);
		put_page(page);
	}
	return result;
}

void sf_nofault_begin(void)
{
	pagefault_disable();
}

void sf_nofault_end(void)
{
	pagefault_enable();
}

/* Also checks that current's page tables are loaded, which a module has no other way to ask. */
struct sf_word sf_read_first_word(u64 address)
{
	struct sf_word word = {};

	word.failed = copy_from_user_nofault(&word.value, (void __user *)untagged_addr(address), 8);
	return word;
}

struct sf_word sf_read_word(u64 address)
{
	u64 value;

	if (get_user_inline(value, (u64 __user *)address))
		return (struct sf_word) { .failed = 1 };
	return (struct sf_word) { .value = value };
}

#ifdef CONFIG_ARM64
/* It fails for a tagged address too, and so needs less than access_ok() does. */
u64 sf_peek_word(u64 address)
{
	u64 value;

	if (address >> VA_BITS)
		return 0;
	uaccess_ttbr0_enable();
	unsafe_get_user(value, (u64 __user *)address, fault);
	uaccess_ttbr0_disable();
	return value;
fault:
	uaccess_ttbr0_disable();
	return 0;
}
#endif

/* Opens user memory once for all, which on x86-64 costs far more than a read. */
bool sf_read_words(const u64 *addresses, u64 *words, size_t count)
{
	const unsigned long size = TASK_SIZE_MAX;

	if (!user_read_access_begin((void __user *)0, size))
		return false;
#pragma GCC unroll 4
	for (size_t i = 0; i < count; i++) {
		/* What is no user's address becomes 0. */
		unsigned long address = array_index_nospec((unsigned long)addresses[i], size - 7);

		unsafe_get_user(words[i], (u64 __user *)address, fault);
	}
	user_read_access_end();
	return true;
fault:
	user_read_access_end();
	return false;
}
