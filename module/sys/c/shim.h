/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What the Rust wrappers in the folder above need of macros, inline functions and structures that
 * kernel::bindings lacks. The functions that Rust calls, and the structures that it shares, are
 * declared again in the Rust file of the same name as the C file, or in fork.rs. The wrapper
 * there says where each function may run. No bindgen keeps the two in step.
 */
#ifndef SFRAME_SHIM_H
#define SFRAME_SHIM_H

#include <linux/types.h>

struct callback_head;
struct cgroup;
struct file;
struct ftrace_ops;
struct mm_struct;
struct perf_event;
struct pid_namespace;
struct poll_table_struct;
struct pt_regs;
struct shrinker;
struct task_struct;
struct vm_area_struct;
struct workqueue_struct;

/* The head of a Rust `Callback`. */
struct sf_callback {
	void (*func)(void *callback, void *argument);
};

/* cpu.c */
unsigned long sf_irq_save(void);
void sf_irq_restore(unsigned long flags);
u64 sf_now(void);
u32 sf_context_level(void);
size_t sf_stack_left(void);
bool sf_cpu_online(unsigned int cpu);
int sf_cpu_node(unsigned int cpu);
unsigned int sf_cpus_online(void);
u32 sf_random_below(u32 ceiling);
bool sf_yield(bool at_once);
bool sf_sleep_killable(unsigned int milliseconds);
void sf_waiters_wake(atomic_t *wakeups);
bool sf_waiters_wait(atomic_t *wakeups, int seen, u64 nanoseconds);
struct sf_poll_queue *sf_poll_queue_new(void);
void sf_poll_queue_free(struct sf_poll_queue *pollers);
void sf_poll_queue_wake(struct sf_poll_queue *pollers);
void sf_poll_queue_poll(struct sf_poll_queue *pollers, struct file *file, struct poll_table_struct *table);

/* device.c */
struct sf_device {
	int (*open)(const void *device, void **private);
	void (*release)(void *private);
	long (*ioctl)(void *private, unsigned int request, unsigned long argument);
	long (*read)(void *private, unsigned long buffer, size_t length);
	bool (*poll)(void *private, void *file, void *table);
} __no_randomize_layout;

int sf_device_register(const struct sf_device *device, const char *name);
void sf_device_deregister(void);

/* self_test.c */
enum sf_feature { SF_DROP_IN, SF_EXIT_STACKS, SF_RESIDENT_PAGES };

int sf_self_test(void);
bool sf_self_test_provoke_hooks(void);
bool sf_feature_is_off(u32 feature);
void sf_feature_fails(u32 feature, const char *why);

/* hotplug.c */
int sf_hotplug_init(void);
void sf_hotplug_exit(void);
struct sf_greeter *sf_greeter_add(struct sf_callback *callback);
void sf_greeter_remove(struct sf_greeter *greeter);

/* workqueue.c */
struct workqueue_struct *sf_workqueue_new(void);
void sf_workqueue_free(struct workqueue_struct *queue);
int sf_task_nice(struct task_struct *task);
void sf_task_set_nice(struct task_struct *task, int nice);

/* memory.c */
struct sf_reclaim {
	size_t scanned;
	size_t pages;
};

u64 sf_memory_for_tables(void);
bool sf_memory_can_spare(size_t bytes);
size_t sf_memory_footprint(const void *start, size_t bytes);
struct shrinker *sf_shrinker_register(struct sf_callback *callback);
void sf_shrinker_unregister(struct shrinker *shrinker);

/* task.c */
enum sf_phase { SF_NO_USER_STACK, SF_EXITING, SF_IN_EXEC, SF_RUNNING };

struct sf_user_regs {
	u64 pc;
	u64 general[IS_ENABLED(CONFIG_X86_64) ? 16 : 32];
	u64 pac_mask;
	bool compat;
};

u32 sf_task_phase(struct task_struct *task);
bool sf_task_is_native(void);
bool sf_task_shares_memory(struct task_struct *task);
void sf_task_regs(struct pt_regs *regs, struct sf_user_regs *out);
struct mm_struct *sf_task_snapshot(struct task_struct *task, struct sf_user_regs *out);
bool sf_task_switches(struct task_struct *task, u64 *count);
bool sf_task_sleeps(struct task_struct *task);
void sf_task_interrupt(struct task_struct *task, struct sf_callback *callback);
struct task_struct *sf_task_find(int tid);
void sf_task_ids(struct task_struct *task, struct pid_namespace *ns, u32 *ids);
size_t sf_task_kernel_frames(struct task_struct *task, u64 *frames, size_t room);
int sf_task_tgid(struct task_struct *task);
u64 sf_task_futex(struct task_struct *task);
u64 sf_task_program_address(void);
u64 sf_task_probed_return(u64 sp);
u64 sf_task_probed_return_above(u64 address);
u64 sf_task_link_register(u64 x30);
bool sf_task_has_events(void);
bool sf_task_is_realtime(void);
long sf_task_syscall_error(void);
struct task_struct *sf_task_next_process(int *number);
struct mm_struct *sf_task_mm(struct task_struct *task);
bool sf_task_may_allocate(void);
bool sf_perfmon_capable(void);
bool sf_ptrace_capable(void);
struct cgroup *sf_cgroup_get(u64 id);
void sf_cgroup_put(struct cgroup *cgroup);
bool sf_cgroup_has_current(struct cgroup *cgroup);
u64 sf_task_cgroup_id(struct task_struct *task);

/* file.c */
struct sf_file_key {
	u64 inode;
	u64 number;
	u64 size;
	u64 mtime;
	u64 ctime;
	u32 generation;
	u32 device;
	bool shared_for_writing;
};

enum sf_storage { SF_UNREADABLE, SF_LOCAL, SF_REMOTE, SF_FUSE };

struct inode;
void sf_inode_key(struct inode *inode, struct sf_file_key *key);
void sf_file_key(struct file *file, struct sf_file_key *key);
int sf_descriptor_key(int descriptor, struct sf_file_key *key);
void sf_inode_note_retimed(struct inode *inode);
int sf_descriptor_retimed(int descriptor, u64 *time);
u32 sf_file_storage(struct file *file);
bool sf_file_is_roots(struct file *file);
bool sf_file_is_on_root(struct file *file);
bool sf_file_is_mapped(struct file *file);
bool sf_file_watch(struct file *file);
void sf_file_get(struct file *file);
void sf_file_put(struct file *file);
ssize_t sf_file_read(struct file *file, u64 offset, void *buffer, size_t length);
bool sf_file_is_writer(struct file *file);
bool sf_file_is_private(struct file *file);
int sf_file_open(struct file *file, bool is_private);
bool sf_module_pin(void);
void sf_module_unpin(void);

/* mm.c */
enum sf_mapping_kind {
	SF_UNMAPPED, SF_DATA, SF_ANONYMOUS_TEXT, SF_FILE_TEXT, SF_VDSO, SF_PROBE_AREA, SF_BUSY
};

struct sf_mapping {
	u64 start;
	u64 end;
	u64 offset;
	struct sf_file_key key;
	u32 kind;
	bool shared;
	bool moved;
};

struct sf_word {
	u64 value;
	u64 failed;
};

struct sf_version {
	u64 serial;
	u64 stamp;
};

struct sf_vma_cache {
	struct sf_version version;
	u64 count;
	struct vm_area_struct *vmas[8];
};

struct mm_struct *sf_mm_current(void);
struct sf_version sf_mm_version(void);

struct sf_thread_id {
	u64 pointer;
	u64 space;
};

struct sf_thread_id sf_mm_thread_id(struct mm_struct *mm, struct task_struct *task);
struct file *sf_vma_describe(struct vm_area_struct *vma, struct sf_mapping *out);
void sf_mm_peek(u64 address, struct sf_vma_cache *recent, struct sf_mapping *out);
bool sf_mm_try_lock(struct mm_struct *mm);
bool sf_mm_lock(struct mm_struct *mm);
struct file *sf_mm_find(struct mm_struct *mm, u64 address, struct sf_mapping *out);
struct file *sf_mm_next_text(struct mm_struct *mm, u64 address, struct sf_mapping *out);
int sf_mm_read_page(struct mm_struct *mm, u64 address, void *buffer);
void sf_nofault_begin(void);
void sf_nofault_end(void);
struct sf_word sf_read_first_word(u64 address);
struct sf_word sf_read_word(u64 address);
u64 sf_peek_word(u64 address);
bool sf_read_words(const u64 *addresses, u64 *words, size_t count);

/* resident.c, for mm.rs */
struct sf_word sf_read_resident_word(u64 address);

/* task_work.c */
bool sf_work_add(struct callback_head *work);
void sf_work_add_to_child(struct task_struct *task, struct callback_head *work);
bool sf_work_cancel(struct task_struct *task, struct callback_head *work);
void sf_work_init(void);
void sf_work_exit(void);

/* perf.c */
struct sf_event {
	u64 config;
	u64 period;
	u64 breakpoint_address;
	u32 breakpoint_length;
	u32 breakpoint_type;
	u32 type;
	bool frequency;
	bool inherit;
	bool threads_only;
	bool enable_on_exec;
	bool exclude_user;
	bool exclude_kernel;
};

struct sf_sample {
	struct pt_regs *regs;
	u64 ip;
	u64 period;
	bool user_mode;
	bool throttled;
	bool anywhere;
	bool maybe_leaving;
};

struct sf_sink {
	struct sf_callback callback;
	u64 identity[2];
};

struct perf_event *sf_perf_open(const struct sf_event *event, int cpu, struct task_struct *task,
				struct sf_sink *sink);
bool sf_perf_has_twin(struct task_struct *task, int cpu, const struct sf_sink *sink);
bool sf_perf_follows(struct task_struct *task, const struct sf_sink *sink);
bool sf_perf_follows_identity(struct task_struct *task, const u64 *identity);
u64 sf_perf_runtime(struct perf_event *event, const u64 *identity);
void sf_perf_close(struct perf_event *event);
size_t sf_perf_kernel_frames(struct pt_regs *regs, u64 *frames, size_t room);
long sf_perf_symbol(u64 address, u64 text, u64 size);

/* tracepoint.c */
enum sf_point { SF_EXIT, SF_BEFORE_EXEC, SF_AFTER_EXEC, SF_FORK };

int sf_tracepoint_attach(u32 point, struct sf_callback *callback);
void sf_tracepoint_detach(u32 point, struct sf_callback *callback);
void sf_tracepoint_wait(void);
int sf_early_exit_install(void);
void sf_early_exit_remove(void);

/* tracepoint.c, for wakeup.rs */
struct sf_wakeup {
	struct task_struct *wakee;
	struct sf_sample sample;
	bool in_interrupt;
};

int sf_wakeup_attach(struct sf_callback *callback);
void sf_wakeup_detach(struct sf_callback *callback);

/* ftrace.c */
enum sf_hook_kind { SF_CALLCHAIN, SF_DEFERRED, SF_MAPPED, SF_SHARED, SF_INTEREST, SF_RELEASE };

struct sf_mapped {
	struct sf_mapping mapping;
	struct file *file;
};

struct sf_ftrace_request {
	u32 kind;
	void *subject;
	u64 *frames;
	size_t room;
};

int sf_ftrace_symbol(char *buffer, size_t size, u64 address);
int sf_ftrace_hook(struct ftrace_ops *ops, const char *function);
void sf_ftrace_unhook(struct ftrace_ops *ops);
bool sf_ftrace_enabled(void);
int sf_ftrace_install(struct sf_callback *callback);
void sf_ftrace_remove(void);

/* uprobe.c */
struct sf_site {
	u64 offset;
	u64 semaphore;
	int fd;
	bool traps_return;
	bool is_everywhere;
};

struct sf_hit {
	bool is_return;
	bool wants_return;
};

struct sf_uprobe *sf_uprobe_open(const struct sf_site *site, struct sf_sink *sink);
void sf_uprobe_close(struct sf_uprobe *probe);

/* mmu_notifier.c */
struct sf_unmapped {
	struct mm_struct *mm;
	u64 start;
	u64 end;
	bool gone;
};

int sf_watch_current(void);
void sf_watch_start(struct sf_callback *callback);
void sf_watch_stop(void);

#endif
