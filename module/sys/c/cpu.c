// SPDX-License-Identifier: GPL-2.0-only
/* Interrupts, time and waiting. */

#include <linux/irq_work.h>
#include <linux/poll.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/timekeeping.h>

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

bool sf_yield(void)
{
	cond_resched();
	return !fatal_signal_pending(current);
}

bool sf_sleep_killable(unsigned int milliseconds)
{
	schedule_timeout_killable(msecs_to_jiffies(milliseconds));
	return !fatal_signal_pending(current);
}

struct sf_waker {
	struct irq_work work;
	wait_queue_head_t queue;
};

static void wake(struct irq_work *work)
{
	wake_up_all(&container_of(work, struct sf_waker, work)->queue);
}

struct sf_waker *sf_waker_new(void)
{
	struct sf_waker *waker = kzalloc(sizeof(*waker), GFP_KERNEL);

	if (waker) {
		init_irq_work(&waker->work, wake);
		init_waitqueue_head(&waker->queue);
	}
	return waker;
}

void sf_waker_free(struct sf_waker *waker)
{
	irq_work_sync(&waker->work);
	kfree(waker);
}

void sf_waker_wake(struct sf_waker *waker)
{
	irq_work_queue(&waker->work);
}

void sf_waker_poll(struct sf_waker *waker, struct file *file, struct poll_table_struct *table)
{
	poll_wait(file, &waker->queue, table);
}
