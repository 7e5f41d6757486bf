// SPDX-License-Identifier: GPL-2.0-only
/* Interrupts, time and waiting. */

#include <linux/irq_work.h>
#include <linux/poll.h>
#include <linux/random.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/timekeeping.h>
#include <linux/wait_bit.h>

#include "shim.h"

unsigned long sf_irq_save(void)
{
	unsigned long flags;

	local_irq_save(flags);
	return flags;
}

void sf_irq_restore(unsigned long flags)
{
	local_irq_restore(flags);
}

u64 sf_now(void)
{
	return ktime_get_mono_fast_ns();
}

u32 sf_context_level(void)
{
	return interrupt_context_level();
}

/* The stacks of interrupts have bounds that are not exported, and nothing deep below them. */
size_t sf_stack_left(void)
{
	size_t left = current_stack_pointer - (unsigned long)task_stack_page(current);

	return min_t(size_t, left, THREAD_SIZE);
}

bool sf_cpu_online(unsigned int cpu)
{
	return cpu < nr_cpu_ids && cpu_online(cpu);
}

int sf_cpu_node(unsigned int cpu)
{
	return cpu_to_node(cpu);
}

unsigned int sf_cpus_online(void)
{
	return num_online_cpus();
}

u32 sf_random_below(u32 ceiling)
{
	return get_random_u32_below(ceiling);
}

/* Left alone, the scheduler keeps others off this CPU for a slice and up to a tick more. */
bool sf_yield(bool at_once)
{
	if (at_once)
		yield();
	else
		cond_resched();
	return !fatal_signal_pending(current);
}

bool sf_sleep_killable(unsigned int milliseconds)
{
	schedule_timeout_killable(msecs_to_jiffies(milliseconds));
	return !fatal_signal_pending(current);
}

void sf_waiters_wake(atomic_t *wakeups)
{
	/* It is fully ordered: after the news, and before the look at the queue. */
	atomic_inc_return(wakeups);
	wake_up_var(wakeups);
}

bool sf_waiters_wait(atomic_t *wakeups, int seen, u64 nanoseconds)
{
	return ___wait_var_event(wakeups, ___wait_cond_timeout(atomic_read(wakeups) != seen),
				 (TASK_KILLABLE | TASK_NOLOAD), 0,
				 nsecs_to_jiffies(min(nanoseconds, 60ULL * NSEC_PER_SEC)) + 1,
				 __ret = schedule_timeout(__ret)) >= 0;
}

struct sf_poll_queue {
	struct irq_work work;
	wait_queue_head_t queue;
};

static void wake(struct irq_work *work)
{
	wake_up_all(&container_of(work, struct sf_poll_queue, work)->queue);
}

struct sf_poll_queue *sf_poll_queue_new(void)
{
	struct sf_poll_queue *pollers = kzalloc(sizeof(*pollers), GFP_KERNEL);

	if (pollers) {
		init_irq_work(&pollers->work, wake);
		init_waitqueue_head(&pollers->queue);
	}
	return pollers;
}

void sf_poll_queue_free(struct sf_poll_queue *pollers)
{
	irq_work_sync(&pollers->work);
	kfree(pollers);
}

void sf_poll_queue_wake(struct sf_poll_queue *pollers)
{
	irq_work_queue(&pollers->work);
}

void sf_poll_queue_poll(struct sf_poll_queue *pollers, struct file *file, struct poll_table_struct *table)
{
	poll_wait(file, &pollers->queue, table);
}
