// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * A JIT of one function, which keeps no frame pointer and tells the module how to unwind it.
 *
 *	cc -O2 -Iinclude -o jit examples/jit.c
 *	sframe record -- ./jit && sframe report
 */

#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <sframe_unwind.h>

#define PAGE 4096

/* The generated function: it makes a stack frame, and calls its argument. */
typedef void jitted(void (*callback)(void));

/* An SFrame version 3 section for one function. */
struct __attribute__((packed)) section {
	uint16_t magic;
	uint8_t version, flags, abi;
	int8_t fixed_fp, fixed_ra;
	uint8_t aux_length;
	uint32_t functions, row_count, row_bytes, function_offset, row_offset;

	int64_t start;
	uint32_t size, data_offset;

	uint16_t own_rows;
	uint8_t info, info2, repeat;
	uint8_t rows[24];
};

/* A row is an offset in the function, one of these, and that many one-byte words. */
#define CFA_FROM_SP(words) (1 | (words) << 1)

/* Writes the function at `text` and its table to `table`. `frame` is a multiple of 16 below 128. */
static void compile(void *text, struct section *table, uint8_t frame)
{
#ifdef __x86_64__
	const uint8_t code[] = {
		0x48, 0x83, 0xec, frame - 8,	/* sub $(frame - 8), %rsp */
		0xff, 0xd7,			/* call *%rdi */
		0x48, 0x83, 0xc4, frame - 8,	/* add $(frame - 8), %rsp */
		0xc3,				/* ret */
	};
	const uint8_t rows[] = {
		0, CFA_FROM_SP(1), 8,
		4, CFA_FROM_SP(1), frame,
		10, CFA_FROM_SP(1), 8,
	};
	const int abi = 3, fixed_ra = -8;
#else
	const uint32_t code[] = {
		0xf8000ffe | (-frame & 0x1ff) << 12,	/* str x30, [sp, -frame]! */
		0xd63f0000,				/* blr x0 */
		0xf84007fe | frame << 12,		/* ldr x30, [sp], frame */
		0xd65f03c0,				/* ret */
	};
	const uint8_t rows[] = {
		0, CFA_FROM_SP(1), 0,
		4, CFA_FROM_SP(2), frame, -frame,
		12, CFA_FROM_SP(1), 0,
	};
	const int abi = 2, fixed_ra = 0;
#endif

	memcpy(text, code, sizeof(code));
	__builtin___clear_cache(text, (char *)text + sizeof(code));
	*table = (struct section) {
		.magic = 0xdee2, .version = 3, .abi = abi, .fixed_ra = fixed_ra,
		/* The functions are sorted, and each start counts from its own field. */
		.flags = 1 | 4,
		.functions = 1, .row_count = 3, .row_bytes = 5 + sizeof(rows), .row_offset = 16,
		.start = (intptr_t)text - (intptr_t)&table->start, .size = sizeof(code),
		.own_rows = 3,
	};
	memcpy(table->rows, rows, sizeof(rows));
}

/* Registers or removes a page of code. The device is closed at once, so rmmod is not held up. */
static int tell_module(unsigned long request, void *text, const struct section *table)
{
	struct sframe_code code = {
		.table = (uintptr_t)table, .table_size = sizeof(*table),
		.text = (uintptr_t)text, .text_size = PAGE,
	};
	int device = open(SFRAME_DEVICE, O_RDONLY | O_CLOEXEC);
	int result = device < 0 ? -1 : ioctl(device, request, &code);

	if (device >= 0)
		close(device);
	return result;
}

static void work(void)
{
	for (int i = 0; i < 500000000; i++)
		__asm__ volatile("");
}

int main(void)
{
	void *text = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct section table;

	if (text == MAP_FAILED)
		err(1, "mmap");
	compile(text, &table, 48);
	if (mprotect(text, PAGE, PROT_READ | PROT_EXEC))
		err(1, "mprotect");
	/* A real JIT would go on without a word where the module is not loaded. */
	if (tell_module(SFRAME_REGISTER_CODE, text, &table))
		err(1, "cannot register the code");

	((jitted *)text)(work);

	/* munmap() or exit would do as well. */
	if (tell_module(SFRAME_UNREGISTER_CODE, text, &table))
		err(1, "cannot remove the code");
	return 0;
}
