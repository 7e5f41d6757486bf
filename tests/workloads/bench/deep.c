// SPDX-License-Identifier: GPL-2.0-only
/*
 * deep DEPTH TURNS: turns a loop below DEPTH different functions, and prints its nanoseconds.
 */

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MAX_DEPTH 100

static long turns;

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

/* The calls make this no leaf, so that frame pointers find its caller too. */
static __attribute__((noipa)) long spin(void)
{
	long start = now();

	/* An emulator gets through these faster than through anything else. */
	for (long turn = turns; turn > 0; turn--)
		__asm__ volatile(".rept 98; nop; .endr");
	return now() - start;
}

/* Frames differ in size, as in a real program, and so do the rules that unwind them. */
#define LEVEL(number, callee)                                    \
	static __attribute__((noipa)) long level_##number(void)  \
	{                                                        \
		volatile long locals[1 + 1##number % 8 * 2];     \
                                                                 \
		locals[0] = 0;                                   \
		return callee() + locals[0];                     \
	}

#define TEN_LEVELS(n, callee)                                                            \
	LEVEL(n##0, callee) LEVEL(n##1, level_##n##0) LEVEL(n##2, level_##n##1)          \
	LEVEL(n##3, level_##n##2) LEVEL(n##4, level_##n##3) LEVEL(n##5, level_##n##4)    \
	LEVEL(n##6, level_##n##5) LEVEL(n##7, level_##n##6) LEVEL(n##8, level_##n##7)    \
	LEVEL(n##9, level_##n##8)

TEN_LEVELS(0, spin)
TEN_LEVELS(1, level_09)
TEN_LEVELS(2, level_19)
TEN_LEVELS(3, level_29)
TEN_LEVELS(4, level_39)
TEN_LEVELS(5, level_49)
TEN_LEVELS(6, level_59)
TEN_LEVELS(7, level_69)
TEN_LEVELS(8, level_79)
TEN_LEVELS(9, level_89)

#define TEN_NAMES(n)                                                                     \
	level_##n##0, level_##n##1, level_##n##2, level_##n##3, level_##n##4,            \
	level_##n##5, level_##n##6, level_##n##7, level_##n##8, level_##n##9

static long (*const levels[MAX_DEPTH])(void) = {
	TEN_NAMES(0), TEN_NAMES(1), TEN_NAMES(2), TEN_NAMES(3), TEN_NAMES(4),
	TEN_NAMES(5), TEN_NAMES(6), TEN_NAMES(7), TEN_NAMES(8), TEN_NAMES(9),
};

int main(int argc, char **argv)
{
	int depth = argc == 3 ? atoi(argv[1]) : 0;

	if (depth < 1 || depth > MAX_DEPTH) {
		fprintf(stderr, "usage: deep DEPTH TURNS, with a DEPTH of 1 to %d\n", MAX_DEPTH);
		return 2;
	}
	turns = atol(argv[2]);
	printf("%ld\n", levels[depth - 1]());
	return 0;
}
