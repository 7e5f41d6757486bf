/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The ioctls of /dev/sframe. docs/abi.md says how to use them, and sframe/src/abi.rs describes each
 * field. A test keeps this file in step with that one.
 */
#ifndef SFRAME_UNWIND_H
#define SFRAME_UNWIND_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define SFRAME_DEVICE		"/dev/sframe"
#define SFRAME_ABI_VERSION	1

#define SFRAME_DEFAULT_DEPTH	1024
#define SFRAME_MAX_DEPTH	7000
#define SFRAME_MAX_FREQUENCY	100000
#define SFRAME_MAX_FETCHES	8
#define SFRAME_MAX_RECORD	(1 << 16)
#define SFRAME_MIN_BUFFER	(1 << 17)
#define SFRAME_MAX_BUFFER	(1 << 28)

/* Needs no privilege, and returns SFRAME_ABI_VERSION. */
#define SFRAME_GET_VERSION	_IO(0xde, 0)

/* Code without a file. These need no privilege. */

struct sframe_code {
	__u64 table;
	__u64 table_size;
	__u64 text;
	__u64 text_size;
};

#define SFRAME_REGISTER_CODE	_IOW(0xde, 10, struct sframe_code)
#define SFRAME_UNREGISTER_CODE	_IOW(0xde, 11, struct sframe_code)

/* Stacks. All that follows needs CAP_PERFMON. */

#define SFRAME_SOURCES_SFRAME	1
#define SFRAME_SOURCES_EH_FRAME	2
#define SFRAME_SOURCES_FP	4
#define SFRAME_SOURCES_GO	8
#define SFRAME_SOURCES_ALL	15

enum sframe_source {
	SFRAME_SOURCE_NONE,
	SFRAME_SOURCE_SFRAME,
	SFRAME_SOURCE_EH_FRAME,
	SFRAME_SOURCE_FP,
	SFRAME_SOURCE_SIGNAL,
	SFRAME_SOURCE_GO,
};

enum sframe_end {
	SFRAME_END_COMPLETE = 1,
	SFRAME_END_NO_RULE,
	SFRAME_END_BAD_STACK,
	SFRAME_END_DEPTH,
	SFRAME_END_UNSUPPORTED,
	SFRAME_END_NO_USER_STACK,
	SFRAME_END_NO_TABLE,
	SFRAME_END_NOT_RESIDENT,
	SFRAME_END_BUSY,
	SFRAME_END_NO_SLOT,
	SFRAME_END_LOST,
};

struct sframe_stack {
	__s32 tid;
	__u32 sources;
	__u32 depth;
	__u32 end;
	__u64 addresses;
	__u64 frame_sources;
};

#define SFRAME_GET_STACK	_IOWR(0xde, 7, struct sframe_stack)

/* Recording. */

#define SFRAME_CONFIG_HOLD_FILES	1

struct sframe_config {
	__u32 sources;
	__u32 depth;
	__u32 buffer_size;
	__u32 flags;
};

#define SFRAME_EVENT_FREQUENCY			(1 << 0)
#define SFRAME_EVENT_INHERIT			(1 << 1)
#define SFRAME_EVENT_ENABLE_ON_EXEC		(1 << 2)
#define SFRAME_EVENT_EXCLUDE_USER		(1 << 3)
#define SFRAME_EVENT_EXCLUDE_KERNEL		(1 << 4)
#define SFRAME_EVENT_EXCLUDE_KERNEL_FRAMES	(1 << 5)
#define SFRAME_EVENT_EXCLUDE_IDLE		(1 << 6)
#define SFRAME_EVENT_EXCLUDE_RECORDER		(1 << 7)
#define SFRAME_EVENT_EXCLUDE_CHILDREN		(1 << 8)

struct sframe_event {
	__u64 id;
	__u32 kind;
	__u32 flags;
	__u64 config;
	__u64 period;
	__s32 tid;
	__s32 cpu;
	__u64 breakpoint_address;
	__u32 breakpoint_length;
	__u32 breakpoint_type;
	__u64 cgroup;
};

struct sframe_blocked {
	__u64 id;
	__s32 tid;
	__u32 flags;
};

struct sframe_runtime {
	__u64 id;
	__u64 nanoseconds;
};

struct sframe_mapped {
	__u64 time;
	__u64 address;
	__u32 pid;
	__u32 reserved;
};

#define SFRAME_FETCH_PC		32
#define SFRAME_FETCH_VALUE	0
#define SFRAME_FETCH_STRING	0xff
#define SFRAME_FETCH_MAX_STRING	255
#define SFRAME_FETCH_UNREADABLE	(~0ULL)

#define SFRAME_FIELD_VALUE	0
#define SFRAME_FIELD_UNREADABLE	(~0U)

struct sframe_fieldhead {
	__u32 length;
	__u32 tag;
};

struct sframe_fetch {
	__u8 base;
	__u8 pointers;
	__u8 size;
	__u8 reserved[5];
	__s64 offsets[3];
};

struct sframe_probe {
	__u64 id;
	__u64 offset;
	__s32 fd;
	__u32 fetch_count;
	struct sframe_fetch fetches[SFRAME_MAX_FETCHES];
};

struct sframe_counters {
	__u64 samples;
	__u64 lost;
	__u64 deferred;
	__u64 walks;
	__u64 throttled;
	__u64 ends[16];
};

#define SFRAME_START		_IOW(0xde, 1, struct sframe_config)
#define SFRAME_ADD_EVENT	_IOW(0xde, 2, struct sframe_event)
#define SFRAME_STOP		_IO(0xde, 3)
#define SFRAME_GET_COUNTERS	_IOR(0xde, 4, struct sframe_counters)
#define SFRAME_SAMPLE_BLOCKED	_IOW(0xde, 8, struct sframe_blocked)
#define SFRAME_ADD_PROBE	_IOW(0xde, 9, struct sframe_probe)
#define SFRAME_SETTLE		_IO(0xde, 12)
#define SFRAME_GET_RUNTIME	_IOWR(0xde, 13, struct sframe_runtime)
#define SFRAME_OPEN_MAPPED	_IOW(0xde, 14, struct sframe_mapped)
#define SFRAME_RELEASE_MAPPED	_IOW(0xde, 15, __u64)

/* Files that may change through a shared mapping. */

struct sframe_shared {
	__u64 inodes[32];
};

#define SFRAME_GET_SHARED	_IOR(0xde, 18, struct sframe_shared)
#define SFRAME_IS_SHARED	_IOW(0xde, 19, __s32)

/* Files whose mtime was set, which can hide a write. */

struct sframe_retimed {
	__s32 fd;
	__u32 reserved;
	__u64 time;
};

#define SFRAME_GET_RETIMED	_IOWR(0xde, 22, struct sframe_retimed)

/* The name of an address of the kernel's. It needs CAP_SYSLOG too. */

struct sframe_symbol {
	__u64 address;
	__u64 text;
	__u64 size;
};

#define SFRAME_GET_SYMBOL	_IOW(0xde, 24, struct sframe_symbol)

/* Samples of the whole machine: their cgroups, and waits with a weight. */

#define SFRAME_EVENT_NOTE_CGROUP	(1 << 10)
#define SFRAME_FIELD_CGROUP		8

struct sframe_waiting {
	struct sframe_blocked blocked;
	__u64 period;
};

#define SFRAME_SAMPLE_WAITING	_IOW(0xde, 23, struct sframe_waiting)

/* Calls, blocks of the heap and wakers. sframe/src/abi/calls.rs describes each field. */

#define SFRAME_EVENT_NOTE_FUTEX	(1 << 9)

#define SFRAME_FIELD_FUTEX	3
#define SFRAME_FIELD_WAKEE	4
#define SFRAME_FIELD_CALL	5
#define SFRAME_FIELD_RETURN	6
#define SFRAME_FIELD_FREED	7

#define SFRAME_WATCH_HIT	0
#define SFRAME_WATCH_CALL	1
#define SFRAME_WATCH_EXIT	2
#define SFRAME_WATCH_ALLOCATE	3
#define SFRAME_WATCH_ALLOCATED	4
#define SFRAME_WATCH_FREE	5

#define SFRAME_WATCH_EVERYWHERE		(1 << 0)
#define SFRAME_WATCH_TRAP_RETURN	(1 << 1)
#define SFRAME_WATCH_OUTERMOST		(1 << 2)

#define SFRAME_WATCH_NONE	0xff

struct sframe_watch {
	struct sframe_probe probe;
	__u64 mark_id;
	__u64 semaphore;
	__u32 period;
	__u32 role;
	__u32 flags;
	__u8 size;
	__u8 count;
	__u8 freed;
	__u8 place;
};

struct sframe_wakers {
	__u64 id;
	__u64 of;
};

#define SFRAME_ADD_WATCH	_IOW(0xde, 20, struct sframe_watch)
#define SFRAME_ADD_WAKERS	_IOW(0xde, 21, struct sframe_wakers)

/* Script frames. sframe/src/abi/script.rs describes each field. A recipe needs CAP_SYS_PTRACE too. */

#define SFRAME_MAX_RECIPES	256
#define SFRAME_MAX_SCRIPT_READS	(1 << 15)
#define SFRAME_MAX_SCRIPT_BYTES	(1 << 19)

struct sframe_load {
	__s32 offset;
	__u32 shift;
	__u64 mask;
};

struct sframe_path {
	struct sframe_load loads[3];
};

#define SFRAME_BLOB_OF_CODE	1
#define SFRAME_BLOB_OPTIONAL	2

struct sframe_blob {
	struct sframe_path object;
	struct sframe_load length;
	struct sframe_load unit;
	struct sframe_load selector;
	struct sframe_load form;
	__s32 start;
	__s32 stride;
	__u32 limit;
	__u32 flags;
};

#define SFRAME_RECIPE_RELATIVE	1

struct sframe_recipe {
	__s32 fd;
	__u32 dialect;
	__u64 salt;
	__u64 text[2];
	__u64 loops[2][2];
	__u64 root;
	struct sframe_path threads;
	struct sframe_load next_thread;
	struct sframe_load thread_key;
	__u64 key_distance;
	struct sframe_load first_group;
	struct sframe_load next_group;
	struct sframe_load top;
	struct sframe_load next;
	struct sframe_load kind;
	__u64 markers;
	__u64 group_ends;
	struct sframe_load subject;
	struct sframe_load has_code;
	struct sframe_path position;
	struct sframe_path origin;
	struct sframe_load index;
	__u64 first_element;
	struct sframe_load check;
	struct sframe_path facts[4];
	struct sframe_blob blobs[3];
	__u64 flags;
};

struct sframe_scriptstack {
	struct sframe_stack stack;
	__u64 fields;
	__u64 size;
};

#define SFRAME_FIELD_SCRIPT	1
#define SFRAME_FIELD_SUBJECT	2

struct sframe_scripthead {
	__u32 dialect;
	__u16 end;
	__u16 unnamed;
};

#define SFRAME_ENTRY_FRAME	0
#define SFRAME_ENTRY_ANCHOR	1
#define SFRAME_ENTRY_LOOP	2
#define SFRAME_ENTRY_NOWHERE	0xffff

struct sframe_scriptentry {
	__u64 key;
	__u32 position;
	__u16 holder;
	__u8 kind;
	__u8 role;
};

struct sframe_subjecthead {
	__u64 key;
	__u64 facts[4];
};

struct sframe_blobhead {
	__u16 length;
	__u16 is_cut;
	__u32 form;
};

#define SFRAME_ADD_RECIPE	_IOW(0xde, 16, struct sframe_recipe)
#define SFRAME_GET_SCRIPT_STACK	_IOWR(0xde, 17, struct sframe_scriptstack)

/* Status. */

#define SFRAME_STATUS_DROP_IN_UNAVAILABLE	0
#define SFRAME_STATUS_DROP_IN_OFF		1
#define SFRAME_STATUS_DROP_IN_ON		2

struct sframe_status {
	__u64 files;
	__u64 tables;
	__u64 rows;
	__u64 bytes;
	__u64 byte_limit;
	__u64 builds;
	__u64 evictions;
	__u64 refused_files;
	__u64 damaged_functions;
	__u64 overruled_functions;
	__u64 recordings;
	__u64 pending;
	__u64 code_ranges;
	__u64 drop_in;
	__u64 drop_in_stacks;
	__u64 drop_in_misses;
	__u64 failed_builds;
	__u64 refused_requests;
	struct sframe_counters counters;
};

#define SFRAME_OBJECT_EXEC	1
#define SFRAME_OBJECT_MMAP	2
#define SFRAME_OBJECT_WALK	3

struct sframe_object {
	__s32 tid;
	__u32 registered;
	__u64 address;
	__u64 load_bias;
	__u64 sframe;
	__u64 rows;
	__u64 bytes;
	__u32 sframe_functions;
	__u32 eh_frame_functions;
	__u32 damaged_functions;
	__u32 overruled_functions;
};

#define SFRAME_GET_STATUS	_IOR(0xde, 5, struct sframe_status)
#define SFRAME_GET_OBJECT	_IOWR(0xde, 6, struct sframe_object)

#endif
