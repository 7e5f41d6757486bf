// SPDX-License-Identifier: GPL-2.0-only
/*
 * Trying, at load, the private behaviour of the kernel that can be watched without risk. What
 * the module cannot do without refuses the load. Anything else turns its feature off.
 *
 * Context of all: the task that loads the module, may sleep; but for the callbacks and
 * sf_feature_is_off(), which run in any.
 */

#define pr_fmt(format) KBUILD_MODNAME ": " format

#include <linux/completion.h>
#include <linux/delay.h>
#include <linux/kthread.h>
#include <linux/mman.h>
#include <linux/moduleparam.h>
#include <linux/sched/task.h>

#include "compat/compat.h"
#include "shim.h"

static const char *const feature_names[] = {
	[SF_DROP_IN] = "drop_in",
	[SF_EXIT_STACKS] = "exit_stacks",
	[SF_RESIDENT_PAGES] = "resident_pages",
};

static unsigned long features_off __read_mostly;

static int set_features_off(const char *list, const struct kernel_param *parameter)
{
	while (*list) {
		size_t length = strcspn(list, ",");
		char name[16] = "";
		int feature;

		if (length < sizeof(name))
			memcpy(name, list, length);
		feature = match_string(feature_names, ARRAY_SIZE(feature_names), name);
		if (feature < 0)
			return feature;
		set_bit(feature, &features_off);
		list += length + (list[length] == ',');
	}
	return 0;
}

static int get_features_off(char *buffer, const struct kernel_param *parameter)
{
	int length = 0, feature;

	for_each_set_bit(feature, &features_off, ARRAY_SIZE(feature_names))
		length += sprintf(buffer + length, "%s%s", length ? "," : "", feature_names[feature]);
	return length + sprintf(buffer + length, "\n");
}

static const struct kernel_param_ops features_off_operations = {
	.set = set_features_off,
	.get = get_features_off,
};
module_param_cb(features_off, &features_off_operations, NULL, 0444);
MODULE_PARM_DESC(features_off, "Any of drop_in, exit_stacks and resident_pages, with commas");

bool sf_feature_is_off(u32 feature)
{
	return test_bit(feature, &features_off);
}

void sf_feature_fails(u32 feature, const char *why)
{
	if (!test_and_set_bit(feature, &features_off))
		pr_warn("%s is turned off: %s\n", feature_names[feature], why);
}

static int refuse(const char *why)
{
	pr_err("this kernel is refused: %s\n", why);
	return -EOPNOTSUPP;
}

#define WORD 0x5f7a3c1e9d2b4086ULL

/* Being shared, it is a mapping of a file, and merges with no other. */
static unsigned long map_page(void)
{
	return vm_mmap(NULL, 0, PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, 0);
}

static struct sf_mapping peek(u64 address)
{
	struct sf_mapping mapping;

	guard(rcu)();
	sf_mm_peek(address, NULL, &mapping);
	return mapping;
}

/* The caller holds the mmap lock for reading, so that no other thread changes the map. */
static int test_lookup(unsigned long page, struct sf_version before)
{
	struct vm_area_struct *vma = vma_lookup(current->mm, page);
	struct sf_version after = sf_mm_version();
	struct sf_mapping found = peek(page);
	unsigned int changes = after.stamp - before.stamp;
	struct sf_user_regs regs;

	if (!vma)
		return -EFAULT;
	if (!before.serial || !after.serial || !changes)
		return refuse("the mmap lock's count does not show a change of the map");
	if (!sf_vma_is_attached(vma) || vma->vm_lock_seq - (unsigned int)before.stamp >= changes)
		return refuse("a new VMA is not stamped with the mmap lock's count");
	if (found.start != page || found.end != page + PAGE_SIZE || found.kind == SF_BUSY)
		return refuse("a mapping cannot be found without a lock");

	sf_task_regs(NULL, &regs);
	vma = vma_lookup(current->mm, regs.pc);
	if (sf_task_phase(current) != SF_RUNNING || !vma || !(vma->vm_flags & VM_EXEC))
		return refuse("a task's user registers are not where they should be");
	return 0;
}

/* The page may leave memory at any time, so only a wrong word counts, or failing again and again. */
static void test_resident_read(unsigned long page)
{
	struct sf_word word = { .failed = 1 };

	for (int tries = 0; tries < 8 && word.failed; tries++) {
		if (put_user(WORD, (u64 __user *)page + 1))
			return;
		word = sf_read_resident_word(page + 8);
	}
	if (word.failed || word.value != WORD)
		sf_feature_fails(SF_RESIDENT_PAGES, "a page cannot be read through the page tables");
}

static int test_memory(void)
{
	struct mm_struct *mm = current->mm;
	struct sf_version before;
	unsigned long page;
	bool sees_writer;
	int error;

	if (!mm)
		return -EINVAL;
	if (mmap_write_lock_killable(mm))
		return -EINTR;
	sees_writer = !sf_mm_version().serial;
	mmap_write_downgrade(mm);
	before = sf_mm_version();
	mmap_read_unlock(mm);
	if (!sees_writer)
		return refuse("a writer of the map does not show");

	page = map_page();
	if (IS_ERR_VALUE(page))
		return page;
	mmap_read_lock(mm);
	error = test_lookup(page, before);
	mmap_read_unlock(mm);
	if (!error && !sf_feature_is_off(SF_RESIDENT_PAGES))
		test_resident_read(page);
	vm_munmap(page, PAGE_SIZE);
	return error;
}

/* A kernel thread that only exits, and what became of it. It is static, as its work may never run. */
static struct {
	struct sf_callback at_exit;
	struct task_struct *task;
	struct callback_head kept, cancelled;
	struct completion worked;
	bool exit_was_early, cancelled_ran;
} subject;

static int do_nothing(void *data)
{
	return 0;
}

static void note_exit(void *callback, void *argument)
{
	/* exit_mm() clears this, even in a task without memory. */
	if (current == READ_ONCE(subject.task))
		subject.exit_was_early = current->vfork_done;
}

static void note_work(struct callback_head *work)
{
	if (work == &subject.kept)
		complete(&subject.worked);
	else
		subject.cancelled_ran = true;
}

/* Returns whether a task left its CPU within seconds, and gives its count of switches. */
static bool settles(struct task_struct *task, u64 *count)
{
	for (int tries = 0; tries < 1000; tries++) {
		if (sf_task_switches(task, count))
			return true;
		msleep(10);
	}
	return false;
}

/* It lets the thread exit. */
static int test_thread(struct task_struct *task)
{
	bool counts, cancels, works;
	u64 before, after;

	counts = !sf_task_switches(current, &before) && settles(task, &before);
	init_completion(&subject.worked);
	subject.kept.func = subject.cancelled.func = note_work;
	sf_work_add_to_child(task, &subject.cancelled);
	sf_work_add_to_child(task, &subject.kept);
	cancels = sf_work_cancel(task, &subject.cancelled) && !sf_work_cancel(task, &subject.cancelled);

	kthread_stop(task);
	works = wait_for_completion_timeout(&subject.worked, 30 * HZ);
	/* A thread that has not finished may only be starved. */
	if (!works && sf_work_cancel(task, &subject.kept) && !READ_ONCE(task->exit_state))
		return -ETIMEDOUT;
	if (!works || !cancels || subject.cancelled_ran)
		return refuse("task work cannot be added and cancelled");
	if (!counts || !settles(task, &after) || after == before)
		return refuse("a task's switches are not counted before it leaves its CPU");
	if (!subject.exit_was_early)
		sf_feature_fails(SF_EXIT_STACKS, "nothing is called before a task loses its memory");
	return 0;
}

static int test_tasks(void)
{
	struct task_struct *task;
	int error;

	subject.at_exit.func = note_exit;
	error = sf_tracepoint_attach(SF_EXIT, &subject.at_exit);
	if (error)
		return error;
	task = kthread_create(do_nothing, NULL, "sframe_test");
	if (IS_ERR(task)) {
		error = PTR_ERR(task);
	} else {
		WRITE_ONCE(subject.task, get_task_struct(task));
		error = test_thread(task);
		WRITE_ONCE(subject.task, NULL);
		put_task_struct(task);
	}
	/* sf_early_exit_remove() waits for the last call, and what that touches is static. */
	sf_tracepoint_detach(SF_EXIT, &subject.at_exit);
	return error;
}

int sf_self_test(void)
{
	return test_memory() ?: test_tasks();
}

bool sf_self_test_provoke_hooks(void)
{
	struct perf_event_attr attr = {
		.type = PERF_TYPE_SOFTWARE,
		.size = sizeof(attr),
		.config = PERF_COUNT_SW_PAGE_FAULTS,
		.sample_period = 1,
		.sample_type = PERF_SAMPLE_CALLCHAIN,
		.sample_max_stack = 1,
		.exclude_callchain_kernel = true,
	};
	struct perf_event *event = perf_event_create_kernel_counter(&attr, -1, current, NULL, NULL);
	unsigned long page;
	u64 enabled, running;
	bool faulted;

	if (IS_ERR(event))
		return false;
	page = map_page();
	/* After mlockall() the page is there already. */
	faulted = !IS_ERR_VALUE(page) && !put_user(WORD, (u64 __user *)page) &&
		  perf_event_read_value(event, &enabled, &running);
	if (!IS_ERR_VALUE(page))
		vm_munmap(page, PAGE_SIZE);
	perf_event_release_kernel(event);
	return faulted;
}
