// SPDX-License-Identifier: GPL-2.0-only
/* Probes on the scheduler's fork, exec and exit tracepoints, which are not exported. */

#include <linux/binfmts.h>
#include <linux/string.h>
#include <linux/tracepoint.h>

#include "shim.h"

static void call(struct sf_callback *callback, struct task_struct *child)
{
	callback->func(callback, child);
}

static void on_exit(void *data, struct task_struct *task, bool group_dead)
{
	call(data, NULL);
}

static void before_exec(void *data, struct task_struct *task, struct linux_binprm *bprm)
{
	call(data, NULL);
}

static void after_exec(void *data, struct task_struct *task, pid_t old_pid,
		       struct linux_binprm *bprm)
{
	call(data, NULL);
}

static void on_fork(void *data, struct task_struct *parent, struct task_struct *child)
{
	call(data, child);
}

static const struct {
	const char *name;
	void *probe;
} points[] = {
	[SF_EXIT] = { "sched_process_exit", on_exit },
	[SF_BEFORE_EXEC] = { "sched_prepare_exec", before_exec },
	[SF_AFTER_EXEC] = { "sched_process_exec", after_exec },
	[SF_FORK] = { "sched_process_fork", on_fork },
};

struct search {
	const char *name;
	struct tracepoint *found;
};

static void compare(struct tracepoint *tracepoint, void *data)
{
	struct search *search = data;

	if (!strcmp(tracepoint->name, search->name))
		search->found = tracepoint;
}

static struct tracepoint *find(u32 point)
{
	struct search search = { .name = points[point].name };

	for_each_kernel_tracepoint(compare, &search);
	return search.found;
}

int sf_tracepoint_attach(u32 point, struct sf_callback *callback)
{
	struct tracepoint *tracepoint = find(point);

	if (!tracepoint)
		return -ENOENT;
	return tracepoint_probe_register(tracepoint, points[point].probe, callback);
}

void sf_tracepoint_detach(u32 point, struct sf_callback *callback)
{
	tracepoint_probe_unregister(find(point), points[point].probe, callback);
}

void sf_tracepoint_wait(void)
{
	tracepoint_synchronize_unregister();
}
