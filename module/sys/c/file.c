// SPDX-License-Identifier: GPL-2.0-only
/* The identity and the bytes of a mapped file. */

#include <linux/capability.h>
#include <linux/cred.h>
#include <linux/file.h>
#include <linux/fs.h>
#include <linux/fs_struct.h>
#include <linux/hash.h>
#include <linux/magic.h>
#include <linux/module.h>
#include <linux/mount.h>
#include <linux/pid.h>
#include <linux/sched/task.h>
#include <linux/uio.h>

#include "compat/compat.h"
#include "shim.h"

void sf_inode_key(struct inode *inode, struct sf_file_key *key)
{
	*key = (struct sf_file_key) {
		.inode = (unsigned long)inode,
		.number = inode->i_ino,
		.size = i_size_read(inode),
		.mtime = inode_get_mtime_sec(inode) << 30 ^ inode_get_mtime_nsec(inode),
		/* The accessor hides I_CTIME_QUERIED, which any stat() sets. */
		.ctime = inode_get_ctime_sec(inode) << 30 ^ inode_get_ctime_nsec(inode),
		.generation = inode->i_generation,
		.device = inode->i_sb->s_dev,
		/* Unlike what i_mapping may point at, this lasts as long as the inode. */
		.shared_for_writing = mapping_writably_mapped(&inode->i_data),
	};
}

void sf_file_key(struct file *file, struct sf_file_key *key)
{
	sf_inode_key(file_inode(file), key);
}

/* Returns the inode that a mapping of an open file has. On overlayfs, that is the one below. */
static struct inode *mapped_inode(struct file *file)
{
	if (!file)
		return ERR_PTR(-EBADF);
	if (!S_ISREG(file_inode(file)->i_mode))
		return ERR_PTR(-EINVAL);
	return d_real_inode(file->f_path.dentry);
}

int sf_descriptor_key(int descriptor, struct sf_file_key *key)
{
	struct file *file __free(fput) = fget(descriptor);
	struct inode *inode = mapped_inode(file);

	if (IS_ERR(inode))
		return PTR_ERR(inode);
	sf_inode_key(inode, key);
	return 0;
}

/* When an mtime was last set. Files share places, and each keeps the latest of its times. */
#define RETIMED_BITS 14
static atomic64_t retimed[1 << RETIMED_BITS];

static atomic64_t *retimed_place(u64 number, u32 device)
{
	return &retimed[hash_64(number ^ (u64)device << 32, RETIMED_BITS)];
}

/* The exchange is fully ordered, so whoever sees the new mtime also sees this. */
void sf_inode_note_retimed(struct inode *inode)
{
	atomic64_t *place = retimed_place(inode->i_ino, inode->i_sb->s_dev);
	s64 now = sf_now(), old = atomic64_read(place);

	while (!atomic64_try_cmpxchg(place, &old, max(old, now)))
		;
}

/* Tells whether only this kernel can change the files of a file system. */
static bool is_local(struct super_block *sb)
{
	return sb->s_magic != FUSE_SUPER_MAGIC &&
	       (sb->s_type->fs_flags & FS_REQUIRES_DEV || sb->s_magic == TMPFS_MAGIC ||
		sb->s_magic == RAMFS_MAGIC || sb->s_magic == HUGETLBFS_MAGIC);
}

int sf_descriptor_retimed(int descriptor, u64 *time)
{
	struct file *file __free(fput) = fget(descriptor);
	struct inode *inode = mapped_inode(file);

	if (IS_ERR(inode))
		return PTR_ERR(inode);
	if (!is_local(inode->i_sb))
		return -EOPNOTSUPP;
	smp_rmb();
	*time = atomic64_read(retimed_place(inode->i_ino, inode->i_sb->s_dev));
	return 0;
}

u32 sf_file_storage(struct file *file)
{
	struct inode *inode = file_inode(file);
	struct super_block *sb = inode->i_sb;

	if (!S_ISREG(inode->i_mode) || !(file->f_mode & FMODE_READ) ||
	    !file->f_op->read_iter || file->f_op->read)
		return SF_UNREADABLE;
	/* A VMA has the file below an overlay. A moved program has the overlay's, which may hide FUSE. */
	if (sb->s_magic == FUSE_SUPER_MAGIC || sb->s_magic == OVERLAYFS_SUPER_MAGIC)
		return SF_FUSE;
	return is_local(sb) ? SF_LOCAL : SF_REMOTE;
}

bool sf_file_is_roots(struct file *file)
{
	return uid_eq(file_inode(file)->i_uid, GLOBAL_ROOT_UID);
}

bool sf_file_is_on_root(struct file *file)
{
	struct task_struct *init;

	guard(rcu)();
	init = pid_task(find_vpid(1), PIDTYPE_PID);
	if (!init)
		return false;
	/* exit_fs() takes the pointer away under this lock. The mounts are only compared. */
	guard(task_lock)(init);
	return init->fs && READ_ONCE(init->fs->root.mnt) == file_user_path(file)->mnt;
}

bool sf_file_is_mapped(struct file *file)
{
	return mapping_mapped(file->f_mapping);
}

/*
 * Where timestamps are multigrain, a change after a query gets a time of its own. Elsewhere it does
 * only once the file system's clock has moved on.
 */
bool sf_file_watch(struct file *file)
{
	struct inode *inode = file_inode(file);
	struct timespec64 changed, now;
	struct kstat stat;

	if (is_mgtime(inode)) {
		vfs_getattr_nosec(&file->f_path, &stat, STATX_CTIME, AT_STATX_DONT_SYNC);
		return true;
	}
	changed = inode_get_ctime(inode);
	now = current_time(inode);
	return !timespec64_equal(&changed, &now);
}

void sf_file_get(struct file *file)
{
	get_file(file);
}

/* A kernel thread's last fput() would keep the file system busy until some later tick. */
void sf_file_put(struct file *file)
{
	if (current->flags & PF_KTHREAD)
		__fput_sync(file);
	else
		fput(file);
}

/*
 * Gives the bytes that a page fault would. kernel_read() would also raise fanotify and audit events
 * in the profiled task's name, and fail on a file that its owner has switched to O_DIRECT.
 */
ssize_t sf_file_read(struct file *file, u64 offset, void *buffer, size_t length)
{
	struct kvec vec = { .iov_base = buffer, .iov_len = min_t(size_t, length, MAX_RW_COUNT) };
	struct iov_iter iter;
	struct kiocb kiocb;

	if (offset > MAX_LFS_FILESIZE - vec.iov_len)
		return -EINVAL;
	init_sync_kiocb(&kiocb, file);
	kiocb.ki_flags &= ~IOCB_DIRECT;
	kiocb.ki_pos = offset;
	iov_iter_kvec(&iter, ITER_DEST, &vec, 1, vec.iov_len);
	return file->f_op->read_iter(&kiocb, &iter);
}

bool sf_file_is_writer(struct file *file)
{
	return file->f_mode & FMODE_WRITER;
}

/* A memfd or shared memory is open to all who reach it, and no security module has a path for it. */
bool sf_file_is_private(struct file *file)
{
	return file->f_path.mnt->mnt_flags & MNT_INTERNAL || !sf_current_is_dumpable();
}

/* This passes over the folders on the way, as /proc/PID/exe does, and so asks for as much. */
static bool may_reach(struct file *file, bool is_private)
{
	const struct cred *ours = current_cred(), *theirs = file->f_cred;

	if (!is_private && uid_eq(ours->fsuid, theirs->fsuid) &&
	    gid_eq(ours->fsgid, theirs->fsgid) && ours->user_ns == theirs->user_ns &&
	    cap_issubset(theirs->cap_permitted, ours->cap_effective))
		return true;
	return ns_capable_noaudit(&init_user_ns, CAP_SYS_PTRACE);
}

int sf_file_open(struct file *file, bool is_private)
{
	/* Not the path in an overlay, which may lead to another layer by now, and that to FUSE. */
	const struct path *path = &file->f_path;
	struct file *opened;
	int result;

	if (!may_reach(file, is_private))
		return -EACCES;
	result = inode_permission(mnt_idmap(path->mnt), d_inode(path->dentry), MAY_READ);
	if (result)
		return result;
	result = get_unused_fd_flags(O_CLOEXEC);
	if (result < 0)
		return result;
	/* Without O_NONBLOCK, a lease on the file would make this wait. */
	opened = dentry_open(path, O_RDONLY | O_LARGEFILE | O_NONBLOCK, current_cred());
	if (IS_ERR(opened)) {
		put_unused_fd(result);
		return PTR_ERR(opened);
	}
	fd_install(result, opened);
	return result;
}

bool sf_module_pin(void)
{
	/* A module whose initialisation fails is freed whatever its references. */
	return READ_ONCE(THIS_MODULE->state) == MODULE_STATE_LIVE && try_module_get(THIS_MODULE);
}

void sf_module_unpin(void)
{
	module_put(THIS_MODULE);
}
