// SPDX-License-Identifier: GPL-2.0-only
/* Kernel counters, and the kernel's half of a sample. */

#include <linux/capability.h>
#include <linux/hw_breakpoint.h>
#include <linux/kallsyms.h>
#include <linux/perf_event.h>
#include <linux/stacktrace.h>
#include <linux/trace_events.h>
#include <linux/uaccess.h>
#ifdef CONFIG_X86_64
#include <asm/unwind.h>
#endif

#include "compat/compat.h"
#include "shim.h"

/* The scheduler's tracepoints fire with interrupts off too, but never after the last task work. */
static bool is_scheduler_tracepoint(struct perf_event *event)
{
#ifdef CONFIG_EVENT_TRACING
	if (event->attr.type == PERF_TYPE_TRACEPOINT)
		return !strcmp(event->tp_event->class->system, "sched");
#endif
	return false;
}

static void overflow(struct perf_event *event, struct perf_sample_data *data, struct pt_regs *regs)
{
	struct sf_callback *callback = event->overflow_handler_context;
	bool anywhere = event->attr.type == PERF_TYPE_TRACEPOINT ||
			event->attr.type == PERF_TYPE_BREAKPOINT;
	struct sf_sample sample = {
		.regs = regs,
		.ip = instruction_pointer(regs),
		.period = data->period,
		.user_mode = user_mode(regs),
		/* MAX_INTERRUPTS, which is private to the core. */
		.throttled = event->hw.interrupts == ~0ULL,
		.anywhere = anywhere,
		.maybe_leaving = anywhere && !user_mode(regs) && in_task() && irqs_disabled() &&
				 !is_scheduler_tracepoint(event),
	};

	callback->func(callback, &sample);
}

/*
 * perf_event_create_kernel_counter() asks for the right to watch a CPU, but not the kernel. It does
 * not vet the attributes, so they start from zero. Without a sink the event only counts, under the
 * core's own handler.
 */
struct perf_event *sf_perf_open(const struct sf_event *event, int cpu, struct task_struct *task,
				struct sf_sink *sink)
{
	struct perf_event_attr attr = {
		.type = event->type,
		.size = sizeof(attr),
		.config = event->config,
		.sample_period = sink ? event->period : 0,
		.freq = sink && event->frequency,
		.inherit = event->inherit,
		.inherit_thread = event->inherit && event->threads_only,
		.disabled = event->enable_on_exec,
		.enable_on_exec = event->enable_on_exec,
		.exclude_user = event->exclude_user,
		.exclude_kernel = event->exclude_kernel,
		.exclude_guest = event->type == PERF_TYPE_HARDWARE ||
				 event->type == PERF_TYPE_HW_CACHE || event->type == PERF_TYPE_RAW,
	};
	int error = event->exclude_kernel ? 0 : sf_perf_allow_kernel(&attr);
	struct perf_event *counter;

	if (error)
		return ERR_PTR(error);
	if (event->type == PERF_TYPE_BREAKPOINT) {
		attr.bp_type = event->breakpoint_type;
		attr.bp_addr = event->breakpoint_address;
		attr.bp_len = event->breakpoint_length;
	}
	/* A hit may count for more than one, and would otherwise overflow as many times. */
	if (event->type == PERF_TYPE_TRACEPOINT && !attr.freq && attr.sample_period == 1)
		attr.sample_type = PERF_SAMPLE_PERIOD;
	counter = perf_event_create_kernel_counter(&attr, cpu, task, sink ? overflow : NULL, sink);
	if (!IS_ERR(counter) && counter->pmu->capabilities & PERF_PMU_CAP_NO_INTERRUPT) {
		perf_event_release_kernel(counter);
		/* The caller is about to free the sink, which find_twin() may be looking at. */
		synchronize_rcu();
		return ERR_PTR(-EOPNOTSUPP);
	}
	return counter;
}

/* Returns a task's event of the sink's identity for a CPU. The caller is in an RCU section. */
static struct perf_event *find_twin(struct task_struct *task, int cpu, const struct sf_sink *sink)
{
	/* Contexts, events and sinks are all freed only after a grace period. */
	struct perf_event_context *context = rcu_dereference(task->perf_event_ctxp);
	const struct sf_sink *other;
	struct perf_event *event;

	if (!context)
		return NULL;
	list_for_each_entry_rcu(event, &context->event_list, event_entry) {
		other = event->overflow_handler_context;
		if (event->overflow_handler == overflow && event->cpu == cpu &&
		    !memcmp(other->identity, sink->identity, sizeof(sink->identity)))
			return event;
	}
	return NULL;
}

bool sf_perf_has_twin(struct task_struct *task, int cpu, const struct sf_sink *sink)
{
	guard(rcu)();
	return find_twin(task, cpu, sink);
}

bool sf_perf_follows(struct task_struct *task, const struct sf_sink *sink)
{
	struct perf_event *event;

	guard(rcu)();
	event = find_twin(task, -1, sink);
	return event && READ_ONCE(event->state) > PERF_EVENT_STATE_OFF;
}

bool sf_perf_follows_identity(struct task_struct *task, const u64 *identity)
{
	struct sf_sink sink = { .identity = { identity[0], identity[1] } };

	return sf_perf_follows(task, &sink);
}

u64 sf_perf_runtime(struct perf_event *event, const u64 *identity)
{
	const struct sf_sink *sink = event->overflow_handler_context;
	u64 enabled, running = 0;

	if (event->overflow_handler == overflow &&
	    !memcmp(sink->identity, identity, sizeof(sink->identity)))
		perf_event_read_value(event, &enabled, &running);
	return running;
}

void sf_perf_close(struct perf_event *event)
{
	perf_event_release_kernel(event);
}

/* Enough questions give away where the kernel lies, so it takes the right that kallsyms does. */
long sf_perf_symbol(u64 address, u64 text, u64 size)
{
	char buffer[KSYM_SYMBOL_LEN];
	size_t length;

	if (!ns_capable_noaudit(&init_user_ns, CAP_SYSLOG))
		return -EACCES;
	/* With kptr_restrict at 2, this shows only zeros to everybody. */
	snprintf(buffer, sizeof(buffer), "%pK", current);
	if (!buffer[strspn(buffer, "0")])
		return -EACCES;
	/* Older kernels print a module's name after they have ceased to hold the module. */
	rcu_read_lock();
	length = sf_ftrace_symbol(buffer, sizeof(buffer), address) ?: sprint_symbol(buffer, address);
	rcu_read_unlock();
	if (length > size || length > sizeof(buffer))
		return -ENOSPC;
	return copy_to_user(u64_to_user_ptr(text), buffer, length) ? -EFAULT : length;
}

#ifdef CONFIG_X86_64
size_t sf_perf_kernel_frames(struct pt_regs *regs, u64 *frames, size_t room)
{
	struct unwind_state state;
	size_t count = 0;

	/* A software event fills in only a few registers, and leaves the flags zero. */
	if (room && regs->flags & X86_EFLAGS_FIXED) {
		frames[count++] = regs->ip;
		unwind_start(&state, current, regs, NULL);
	} else {
		unwind_start(&state, current, NULL, (unsigned long *)regs->sp);
	}
	while (count < room && !unwind_done(&state)) {
		frames[count] = unwind_get_return_address(&state);
		if (!frames[count])
			break;
		count++;
		unwind_next_frame(&state);
	}
	return count;
}
#else
/* No exported function starts from given registers: start here, and drop our own frames. */
size_t sf_perf_kernel_frames(struct pt_regs *regs, u64 *frames, size_t room)
{
	size_t count = stack_trace_save((unsigned long *)frames, room, 0);

	for (size_t first = 0; first < count; first++) {
		if (frames[first] == regs->pc) {
			memmove(frames, frames + first, (count - first) * sizeof(*frames));
			return count - first;
		}
	}
	if (!room)
		return 0;
	frames[0] = regs->pc;
	return 1;
}
#endif
