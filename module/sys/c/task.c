// SPDX-License-Identifier: GPL-2.0-only
/* A task's user registers, identity and place in the scheduler. */

#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/cgroup.h>
#include <linux/compat.h>
#include <linux/mm.h>
#include <linux/perf_event.h>
#include <linux/pid_namespace.h>
#include <linux/ptrace.h>
#include <linux/sched/mm.h>
#include <linux/sched/rt.h>
#include <linux/sched/task.h>
#include <linux/sched/task_stack.h>
#include <linux/smp.h>
#include <linux/stacktrace.h>
#include <linux/unistd.h>
#include <linux/uprobes.h>
#include <asm/syscall.h>
#ifdef CONFIG_ARM64
#include <asm/pointer_auth.h>
#endif

#include "compat/compat.h"
#include "shim.h"

u32 sf_task_phase(struct task_struct *task)
{
	/* A user-mode helper has neither flag, and no user registers until its exec is done. */
	if (!is_user_task(task) || !user_mode(task_pt_regs(task)))
		return SF_NO_USER_STACK;
	if (task->flags & PF_EXITING)
		return SF_EXITING;
	return task->in_execve ? SF_IN_EXEC : SF_RUNNING;
}

bool sf_task_is_native(void)
{
#ifdef CONFIG_X86_64
	return user_64bit_mode(task_pt_regs(current));
#else
	return !is_compat_task();
#endif
}

bool sf_task_shares_memory(struct task_struct *task)
{
	return task->mm == current->mm;
}

#ifdef CONFIG_X86_64
static void copy_regs(struct pt_regs *regs, struct sf_user_regs *out)
{
	u64 *next = out->general;

	out->pc = regs->ip;
	/* In DWARF's order. */
	*next++ = regs->ax, *next++ = regs->dx, *next++ = regs->cx, *next++ = regs->bx;
	*next++ = regs->si, *next++ = regs->di, *next++ = regs->bp, *next++ = regs->sp;
	*next++ = regs->r8, *next++ = regs->r9, *next++ = regs->r10, *next++ = regs->r11;
	*next++ = regs->r12, *next++ = regs->r13, *next++ = regs->r14, *next++ = regs->r15;
	out->pac_mask = 0;
	out->compat = !user_64bit_mode(regs);
}
#else
static void copy_regs(struct pt_regs *regs, struct sf_user_regs *out)
{
	out->pc = regs->pc;
	memcpy(out->general, regs->regs, sizeof(regs->regs));
	out->general[31] = regs->sp;
	out->pac_mask = system_supports_address_auth() ? ptrauth_user_pac_mask() : 0;
	out->compat = compat_user_mode(regs);
}
#endif

void sf_task_regs(struct pt_regs *regs, struct sf_user_regs *out)
{
	copy_regs(regs ?: task_pt_regs(current), out);
#ifdef CONFIG_UPROBES
	/* A probed instruction runs out of line, with the frame that it has at its own address. */
	struct uprobe_task *utask = current->utask;

	if (unlikely(utask) && utask->state == UTASK_SSTEP && out->pc == utask->xol_vaddr)
		out->pc = utask->vaddr;
	/* A hit that waits to be handled has left the PC behind the breakpoint, on x86. */
	else if (IS_ENABLED(CONFIG_X86) && unlikely(test_thread_flag(TIF_UPROBE)) &&
		 !(utask && utask->active_uprobe))
		out->pc -= UPROBE_SWBP_INSN_SIZE;
#endif
}

struct mm_struct *sf_task_snapshot(struct task_struct *task, struct sf_user_regs *out)
{
	struct mm_struct *mm = NULL;

	/*
	 * exit_mm() clears ->mm under this lock, long before the kernel stack is freed. So while
	 * there is an mm, the registers on that stack can be read.
	 */
	task_lock(task);
	if (sf_task_phase(task) == SF_RUNNING) {
		if (task == current)
			sf_task_regs(NULL, out);
		else
			copy_regs(task_pt_regs(task), out);
		mm = task->mm;
		mmget(mm);
	}
	task_unlock(task);
	return mm;
}

/* __schedule() raises a count before it clears ->on_cpu, so the pair works as a seqcount. */
bool sf_task_switches(struct task_struct *task, u64 *count)
{
	smp_rmb();
	*count = READ_ONCE(task->nvcsw) + READ_ONCE(task->nivcsw);
	smp_rmb();
	if (smp_load_acquire(&task->on_cpu))
		return false;
	return *count == READ_ONCE(task->nvcsw) + READ_ONCE(task->nivcsw);
}

bool sf_task_sleeps(struct task_struct *task)
{
	return !task_is_running(task);
}

struct interruption {
	struct task_struct *task;
	struct sf_callback *callback;
};

static void interrupted(void *data)
{
	struct interruption *call = data;

	if (current == call->task)
		call->callback->func(call->callback, NULL);
}

void sf_task_interrupt(struct task_struct *task, struct sf_callback *callback)
{
	struct interruption call = { task, callback };

	smp_call_function_single(task_cpu(task), interrupted, &call, true);
}

struct task_struct *sf_task_find(int tid)
{
	guard(rcu)();
	return get_pid_task(find_vpid(tid), PIDTYPE_PID);
}

void sf_task_ids(struct task_struct *task, struct pid_namespace *ns, u32 *ids)
{
	/* These two fields outlast the task's struct pid, which goes before its last instruction. */
	if (!ns->level) {
		ids[0] = task->tgid;
		ids[1] = task->pid;
		return;
	}
	ids[0] = task_tgid_nr_ns(task, ns);
	ids[1] = task_pid_nr_ns(task, ns);
}

size_t sf_task_kernel_frames(struct task_struct *task, u64 *frames, size_t room)
{
	return stack_trace_save_tsk(task, (unsigned long *)frames, room, 0);
}

int sf_task_tgid(struct task_struct *task)
{
	return task->tgid;
}

/* A fault or an interrupt leaves a number that is no system call's. */
static u64 futex_of(struct task_struct *task)
{
	struct pt_regs *regs = task_pt_regs(task);
	unsigned long arguments[6];

	if (syscall_get_nr(task, regs) != __NR_futex ||
	    syscall_get_arch(task) != (IS_ENABLED(CONFIG_X86) ? AUDIT_ARCH_X86_64 : AUDIT_ARCH_AARCH64))
		return 0;
	syscall_get_arguments(task, regs, arguments);
	return arguments[0];
}

u64 sf_task_futex(struct task_struct *task)
{
	u64 address;

	if (task == current)
		return sf_task_phase(task) == SF_RUNNING ? futex_of(task) : 0;
	/* As in sf_task_snapshot(). */
	task_lock(task);
	address = sf_task_phase(task) == SF_RUNNING ? futex_of(task) : 0;
	task_unlock(task);
	return address;
}

u64 sf_task_program_address(void)
{
	return current->mm ? current->mm->start_code : 0;
}

/*
 * Returns what the innermost uretprobe replaced whose function was entered with an SP in this range.
 * Only current changes the list, but some kernels free an instance before they unlink it.
 */
static u64 replaced_address(u64 lowest, u64 highest)
{
#ifdef CONFIG_UPROBES
	struct return_instance *instance = current->utask ? current->utask->return_instances : NULL;
	/* On arm64 the bits around it may hold a signature. */
	const u64 kernel_bit = BIT_ULL(IS_ENABLED(CONFIG_X86) ? 63 : 55);
	unsigned long stack, address;

	for (int depth = 0; instance && depth <= MAX_URETPROBE_DEPTH; depth++) {
		if (get_kernel_nofault(stack, &instance->stack) ||
		    get_kernel_nofault(address, &instance->orig_ret_vaddr) ||
		    get_kernel_nofault(instance, &instance->next))
			break;
		if (stack >= lowest && stack <= highest)
			return address & kernel_bit ? 0 : address;
	}
#endif
	return 0;
}

u64 sf_task_probed_return(u64 sp)
{
	/* An instance notes SP at the function's entry, where on x86 it points at the address. */
	u64 entry_sp = IS_ENABLED(CONFIG_X86) ? sp - 8 : sp;

	return replaced_address(entry_sp, entry_sp);
}

u64 sf_task_probed_return_above(u64 address)
{
	return address == U64_MAX ? 0 : replaced_address(address + 1, U64_MAX);
}

u64 sf_task_link_register(u64 x30)
{
	u64 replaced = sf_task_probed_return_above(0);
	struct sf_mapping mapping;

	if (!replaced)
		return x30;
	guard(rcu)();
	sf_mm_peek(x30, NULL, &mapping);
	return mapping.kind == SF_PROBE_AREA ? replaced : x30;
}

bool sf_task_has_events(void)
{
	struct perf_event_context *context;

	guard(rcu)();
	context = rcu_dereference(current->perf_event_ctxp);
	return context && READ_ONCE(context->nr_events);
}

bool sf_task_is_realtime(void)
{
	return rt_or_dl_task_policy(current);
}

long sf_task_syscall_error(void)
{
	return syscall_get_error(current, task_pt_regs(current));
}

/* A process whose first thread has ended is found by each of its others. */
struct task_struct *sf_task_next_process(int *number)
{
	struct task_struct *task;
	struct pid *pid;

	guard(rcu)();
	while ((pid = find_ge_pid(*number, &init_pid_ns))) {
		*number = pid_nr(pid) + 1;
		task = pid_task(pid, PIDTYPE_PID);
		if (task && READ_ONCE(task->mm) &&
		    (thread_group_leader(task) || !READ_ONCE(task->group_leader->mm)))
			return get_task_struct(task);
	}
	return NULL;
}

struct mm_struct *sf_task_mm(struct task_struct *task)
{
	return get_task_mm(task);
}

bool sf_perfmon_capable(void)
{
	return perfmon_capable();
}

bool sf_ptrace_capable(void)
{
	return capable(CAP_SYS_PTRACE);
}

/* Some kernels call a tracepoint's probes with preemption off. */
bool sf_task_may_allocate(void)
{
	return !IS_ENABLED(CONFIG_PREEMPT_RT) || preemptible();
}

struct cgroup *sf_cgroup_get(u64 id)
{
#ifdef CONFIG_CGROUPS
	return cgroup_get_from_id(id);
#else
	return ERR_PTR(-EOPNOTSUPP);
#endif
}

void sf_cgroup_put(struct cgroup *cgroup)
{
#ifdef CONFIG_CGROUPS
	cgroup_put(cgroup);
#endif
}

bool sf_cgroup_has_current(struct cgroup *cgroup)
{
	guard(rcu)();
	return task_under_cgroup_hierarchy(current, cgroup);
}

/* A task keeps its set of cgroups until it is freed, and an old set lasts for a grace period. */
u64 sf_task_cgroup_id(struct task_struct *task)
{
#ifdef CONFIG_CGROUPS
	guard(rcu)();
	return cgroup_id(task_dfl_cgroup(task));
#else
	return 0;
#endif
}
