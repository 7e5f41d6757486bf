// SPDX-License-Identifier: GPL-2.0-only
/* Taking over the kernel's own walks of user stacks, by ftrace. There is no supported way. */

#include <linux/fs.h>
#include <linux/ftrace.h>
#include <linux/mm.h>
#include <linux/moduleparam.h>
#include <linux/perf_event.h>
#include <linux/perf_regs.h>
#include <linux/sched/task_stack.h>
#include <linux/srcu.h>
#ifdef CONFIG_UNWIND_USER
#include <linux/unwind_user.h>
#endif

#include "shim.h"

static bool drop_in = true;
module_param(drop_in, bool, 0644);
MODULE_PARM_DESC(drop_in, "Give perf and BPF this module's stacks (default: Y)");

bool sf_ftrace_enabled(void)
{
	return READ_ONCE(drop_in);
}

#ifdef CONFIG_DYNAMIC_FTRACE
/* Each is static. Only the module's init adds to them. */
static struct ftrace_ops *hooked[8];
static size_t hooked_count;
#endif

/* Describes an address in one of our trampolines as %pS would, if that knew them. Else returns 0. */
int sf_ftrace_symbol(char *buffer, size_t size, u64 address)
{
#ifdef CONFIG_DYNAMIC_FTRACE
	for (size_t i = 0; i < smp_load_acquire(&hooked_count); i++) {
		unsigned long start = READ_ONCE(hooked[i]->trampoline);
		unsigned long length = READ_ONCE(hooked[i]->trampoline_size);

		if (start && address - start < length)
			return scnprintf(buffer, size, "ftrace_trampoline+0x%llx/0x%lx [__builtin__ftrace]",
					 address - start, length);
	}
#endif
	return 0;
}

#ifdef CONFIG_DYNAMIC_FTRACE

/* An empty filter means every function, and ftrace leaves one, with no error, if memory is short. */
int sf_ftrace_hook(struct ftrace_ops *ops, const char *function)
{
	/* The filter's parser writes into the name. */
	char name[32];
	/* This gives it the one hash that all empty filters share. */
	int error = ftrace_set_filter(ops, NULL, 0, 1);
	const void *empty = error ? NULL : ops->func_hash->filter_hash;

	if (!error)
		error = ftrace_set_filter(ops, name, strscpy(name, function), 1);
	if (!error && ops->func_hash->filter_hash == empty)
		error = -ENOMEM;
	if (!error)
		error = register_ftrace_function(ops);
	if (error) {
		ftrace_free_filter(ops);
	} else if (hooked_count < ARRAY_SIZE(hooked)) {
		hooked[hooked_count] = ops;
		smp_store_release(&hooked_count, hooked_count + 1);
	}
	return error;
}

void sf_ftrace_unhook(struct ftrace_ops *ops)
{
	unregister_ftrace_function(ops);
	ftrace_free_filter(ops);
}

#endif

#ifdef CONFIG_DYNAMIC_FTRACE_WITH_ARGS

static struct sf_callback *handler;
/* While the hooks are being tried: the one task that they serve, and the calls that it has had. */
static struct task_struct *tester;
static unsigned long tried;

static void note_call(void *callback, void *argument)
{
	struct sf_ftrace_request *request = argument;

	if (current == READ_ONCE(tester))
		set_bit(request->kind, &tried);
	request->room = 0;
}

static struct sf_callback trial = { note_call };

static size_t call(u32 kind, void *subject, u64 *frames, size_t room)
{
	struct sf_ftrace_request request = { kind, subject, frames, room };
	struct sf_callback *callback = smp_load_acquire(&handler);

	callback->func(callback, &request);
	return request.room;
}

/* Does what perf_callchain_store() would, for all frames at once. */
static void callchain_user(struct perf_callchain_entry_ctx *context, struct pt_regs *regs)
{
	struct perf_callchain_entry *entry = context->entry;
	size_t count;

	if (context->contexts_maxed || context->nr >= context->max_stack) {
		if (current == READ_ONCE(tester))
			set_bit(SF_CALLCHAIN, &tried);
		return;
	}
	count = call(SF_CALLCHAIN, regs, entry->ip + entry->nr, context->max_stack - context->nr);
	entry->nr += count;
	context->nr += count;
}

#ifdef CONFIG_UNWIND_USER
/* Covers the calls that are asleep, which RCU Tasks does not. */
DEFINE_STATIC_SRCU(sleepers);

static int deferred_user(struct unwind_stacktrace *trace, unsigned int room)
{
	guard(srcu)(&sleepers);
	trace->nr = call(SF_DEFERRED, NULL, (u64 *)trace->entries, room);
	return 0;
}
#endif

/*
 * Diverts the traced function to ops->private. The kernel's own walk still serves 32-bit tasks,
 * and tasks that run a guest: perf's test for those is not exported, so PF_VCPU stands in.
 */
static void redirect(unsigned long ip, unsigned long parent_ip, struct ftrace_ops *ops,
		     struct ftrace_regs *regs)
{
	struct task_struct *only = smp_load_acquire(&tester);

	if (unlikely(only) ? only == current :
			     sf_ftrace_enabled() && !(current->flags & PF_VCPU) && sf_task_is_native())
		ftrace_regs_set_instruction_pointer(regs, (unsigned long)ops->private);
}

#ifdef CONFIG_ARM64
static u64 link_register(struct pt_regs *regs, int index)
{
	return ptrauth_strip_user_insn_pac(
		sf_task_link_register(ptrauth_strip_user_insn_pac(regs->regs[30])));
}

/* perf's reports make a frame of a sample's x30, even if it is signed or a uretprobe's trampoline. */
static void on_register(unsigned long ip, unsigned long parent_ip, struct ftrace_ops *ops,
			struct ftrace_regs *regs)
{
	if ((int)ftrace_regs_get_argument(regs, 1) == PERF_REG_ARM64_LR &&
	    ftrace_regs_get_argument(regs, 0) == (unsigned long)task_pt_regs(current))
		redirect(ip, parent_ip, ops, regs);
}
#endif

/* The caller holds the mmap lock for writing. */
static void on_mmap(unsigned long ip, unsigned long parent_ip, struct ftrace_ops *ops,
		    struct ftrace_regs *regs)
{
	struct vm_area_struct *vma = (void *)ftrace_regs_get_argument(regs, 0);
	struct sf_mapped mapped;

	if (vma->vm_file && mapping_writably_mapped(vma->vm_file->f_mapping)) {
		sf_file_key(vma->vm_file, &mapped.mapping.key);
		call(SF_SHARED, &mapped.mapping.key, NULL, 0);
	}
	if (!(vma->vm_flags & VM_EXEC) || vma->vm_mm != current->mm)
		return;
	mapped.file = sf_vma_describe(vma, &mapped.mapping);
	if (mapped.file)
		call(SF_MAPPED, &mapped, NULL, 0);
}

/* The caller holds the inode's lock. An overlay goes on to call this for the file below. */
static void on_attributes(unsigned long ip, unsigned long parent_ip, struct ftrace_ops *ops,
			  struct ftrace_regs *regs)
{
	struct dentry *dentry = (void *)ftrace_regs_get_argument(regs, 1);
	struct iattr *attributes = (void *)ftrace_regs_get_argument(regs, 2);

	if (attributes->ia_valid & ATTR_MTIME_SET && d_is_reg(dentry))
		sf_inode_note_retimed(d_inode(dentry));
}

static void on_buffers(unsigned long ip, unsigned long parent_ip, struct ftrace_ops *ops,
		       struct ftrace_regs *regs)
{
	call((unsigned long)ops->private, NULL, NULL, 0);
}

/* ftrace does not know what a function takes. */
static_assert(__same_type(perf_callchain_user, callchain_user));
static_assert(__same_type(&perf_event_mmap, void (*)(struct vm_area_struct *)));
/* The last parameter of this one differs among kernels. */
static_assert(sizeof(notify_change((struct mnt_idmap *)0, (struct dentry *)0, (struct iattr *)0, NULL)));
#ifdef CONFIG_ARM64
static_assert(__same_type(perf_reg_value, link_register));
#endif
#ifdef CONFIG_UNWIND_USER
static_assert(__same_type(unwind_user, deferred_user));
#endif

/* PERMANENT: refuse to be switched off behind our back by kernel.ftrace_enabled. */
#define WATCH		FTRACE_OPS_FL_PERMANENT
#define REPLACE		(WATCH | FTRACE_OPS_FL_IPMODIFY)

static struct {
	char *name;
	struct ftrace_ops ops;
} hooks[] = {
	{ "perf_event_mmap", { .func = on_mmap, .flags = WATCH } },
	{ "notify_change", { .func = on_attributes, .flags = WATCH } },
	/* First, so that no user of the buffers is seen to come and not to go. */
	{ "put_callchain_buffers", { .func = on_buffers, .flags = WATCH, .private = (void *)SF_RELEASE } },
	{ "get_callchain_buffers", { .func = on_buffers, .flags = WATCH, .private = (void *)SF_INTEREST } },
	{ "perf_callchain_user", { .func = redirect, .flags = REPLACE, .private = callchain_user } },
#ifdef CONFIG_ARM64
	{ "perf_reg_value", { .func = on_register, .flags = REPLACE, .private = link_register } },
#endif
#ifdef CONFIG_UNWIND_USER
	{ "unwind_user", { .func = redirect, .flags = REPLACE, .private = deferred_user } },
#endif
};

static void remove_hooks(size_t count)
{
	while (count--)
		sf_ftrace_unhook(&hooks[count].ops);
	/* These wait for callbacks with preemption off, and for tasks on their way to one. */
	synchronize_rcu();
	synchronize_rcu_tasks();
#ifdef CONFIG_UNWIND_USER
	synchronize_srcu(&sleepers);
#endif
}

/* A compiler may have inlined a function into its callers. A trial that cannot be made proves nothing. */
static bool hooks_are_called(void)
{
	unsigned long wanted = BIT(SF_CALLCHAIN) | BIT(SF_SHARED) | BIT(SF_INTEREST) | BIT(SF_RELEASE);

	return !sf_self_test_provoke_hooks() || (tried & wanted) == wanted;
}

int sf_ftrace_install(struct sf_callback *callback)
{
	char why[64];

	if (sf_feature_is_off(SF_DROP_IN))
		return -EOPNOTSUPP;
	handler = &trial;
	tester = current;
	for (size_t i = 0; i < ARRAY_SIZE(hooks); i++) {
		int error = sf_ftrace_hook(&hooks[i].ops, hooks[i].name);

		if (error) {
			snprintf(why, sizeof(why), "ftrace gives %d for %s", error, hooks[i].name);
			sf_feature_fails(SF_DROP_IN, why);
			remove_hooks(i);
			return error;
		}
	}
	if (!hooks_are_called()) {
		sf_feature_fails(SF_DROP_IN, "perf passes by a function that it should call");
		sf_ftrace_remove();
		return -EOPNOTSUPP;
	}
	smp_store_release(&handler, callback);
	smp_store_release(&tester, NULL);
	return 0;
}

void sf_ftrace_remove(void)
{
	remove_hooks(ARRAY_SIZE(hooks));
}

#else

int sf_ftrace_install(struct sf_callback *callback)
{
	sf_feature_fails(SF_DROP_IN, "the kernel lacks CONFIG_DYNAMIC_FTRACE_WITH_ARGS");
	return -EOPNOTSUPP;
}

void sf_ftrace_remove(void)
{
}

#endif
