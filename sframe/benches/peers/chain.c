// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Calls through DEPTH functions that are drawn anew each time, and writes to memory at the end. */

#include <stdlib.h>

#define DEPTH 64

static long (*const links[257])(const unsigned short *path);
static volatile char *memory;
static long size;

#define LINK(n)                                                                     \
	static __attribute__((noinline)) long link_##n(const unsigned short *path) \
	{                                                                           \
		volatile long locals[1 + 0x##n % 8 * 2];                            \
                                                                                    \
		locals[0] = 0;                                                      \
		return links[*path](path + 1) + locals[0];                          \
	}
#define NAME(n) link_##n,
#define FOUR(X, n, a, b, c, d) X(n##a) X(n##b) X(n##c) X(n##d)
#define ROW(X, n) FOUR(X, n, 0, 1, 2, 3) FOUR(X, n, 4, 5, 6, 7) FOUR(X, n, 8, 9, a, b) FOUR(X, n, c, d, e, f)
#define ROWS(X, a, b, c, d) ROW(X, a) ROW(X, b) ROW(X, c) ROW(X, d)
#define ALL(X) ROWS(X, 0, 1, 2, 3) ROWS(X, 4, 5, 6, 7) ROWS(X, 8, 9, a, b) ROWS(X, c, d, e, f)

ALL(LINK)

static long leaf(const unsigned short *path)
{
	for (long at = 0; at < size; at += 64)
		memory[at]++;
	return *path;
}

static long (*const links[257])(const unsigned short *path) = { ALL(NAME) leaf };

void chains(long times, long bytes)
{
	unsigned short path[DEPTH + 1] = { [DEPTH - 1] = 256 };
	unsigned long state = 1;

	memory = calloc(size = bytes, 1);
	while (times-- > 0) {
		for (int i = 0; i < DEPTH - 1; i++)
			path[i] = (state = state * 6364136223846793005 + 1) >> 56;
		links[path[0]](path + 1);
	}
	free((char *)memory);
}
