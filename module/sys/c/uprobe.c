// SPDX-License-Identifier: GPL-2.0-only
/* A uprobe for the tasks that a perf event of ours follows, since uprobes follow no children. */

#include <linux/file.h>
#include <linux/fs.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uprobes.h>

#include "shim.h"

#ifdef CONFIG_UPROBES

struct sf_uprobe {
	struct uprobe_consumer consumer;
	struct uprobe *uprobe;
	struct file *file;
	struct sf_sink *sink;
};

static struct sf_sink *sink_of(struct uprobe_consumer *consumer)
{
	return container_of(consumer, struct sf_uprobe, consumer)->sink;
}

/* Every consumer sees every hit, also those on breakpoints that others have asked for. */
static int hit(struct uprobe_consumer *consumer, struct pt_regs *regs, __u64 *data)
{
	struct sf_sink *sink = sink_of(consumer);

	if (sf_perf_follows(current, sink))
		sink->callback.func(sink, NULL);
	return 0;
}

/* Says whether a process is to have the breakpoint. */
static bool filter(struct uprobe_consumer *consumer, struct mm_struct *mm)
{
	struct task_struct *process, *thread;

	/* An mmap is not to cost a look at every task. A process is followed as a whole. */
	if (mm == current->mm)
		return sf_perf_follows(current, sink_of(consumer));

	guard(rcu)();
	/* With lockdep, for_each_thread() refers to tasklist_lock, which is not exported. */
	for_each_process(process)
		list_for_each_entry_rcu(thread, &process->signal->thread_head, thread_node)
			if (READ_ONCE(thread->mm) == mm &&
			    sf_perf_follows(thread, sink_of(consumer)))
				return true;
	return false;
}

struct sf_uprobe *sf_uprobe_open(int fd, u64 offset, struct sf_sink *sink)
{
	struct sf_uprobe *probe __free(kfree) = kzalloc(sizeof(*probe), GFP_KERNEL);
	struct file *file __free(fput) = fget(fd);
	struct inode *inode;

	if (!capable(CAP_SYS_ADMIN))
		return ERR_PTR(-EACCES);
	if (!probe)
		return ERR_PTR(-ENOMEM);
	if (!file)
		return ERR_PTR(-EBADF);
	/* On overlayfs, processes map the file below. */
	inode = d_real_inode(file->f_path.dentry);
	if (!S_ISREG(inode->i_mode) || offset >= i_size_read(inode))
		return ERR_PTR(-EINVAL);

	probe->consumer.handler = hit;
	probe->consumer.filter = filter;
	probe->sink = sink;
	probe->uprobe = uprobe_register(inode, offset, 0, &probe->consumer);
	if (IS_ERR(probe->uprobe))
		return ERR_CAST(probe->uprobe);
	probe->file = no_free_ptr(file);
	return_ptr(probe);
}

void sf_uprobe_close(struct sf_uprobe *probe)
{
	uprobe_unregister_nosync(probe->uprobe, &probe->consumer);
	uprobe_unregister_sync();
	fput(probe->file);
	kfree(probe);
}

#else

struct sf_uprobe *sf_uprobe_open(int fd, u64 offset, struct sf_sink *sink)
{
	return ERR_PTR(-EOPNOTSUPP);
}

void sf_uprobe_close(struct sf_uprobe *probe)
{
}

#endif
