// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * deep SCENE COUNT DEPTH TURNS: turns a loop below DEPTH different functions, and prints the
 * nanoseconds that this took. The scenes are:
 *
 * steady     The stack never changes.
 * shifting   The stack is built anew, at another address, several times between two samples.
 * random     So is it here, of functions that are drawn anew from 256 for each depth.
 * libraries  As steady, with COUNT libraries loaded from lib/1.so and so on.
 * processes  COUNT processes pass the loop round, after two or three samples each.
 * threads    COUNT threads of one process do.
 */

#include <alloca.h>
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MAX_DEPTH 1000
#define TURNS_PER_HANDOVER 5000
#define TURNS_PER_SHIFT 700
#define NO_INLINE __attribute__((noipa))

static long turns;

static NO_INLINE long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

static NO_INLINE long nothing(void)
{
	return 0;
}

/* The call makes this no leaf, so that frame pointers find its caller too. */
static NO_INLINE long spin(void)
{
	/* An emulator gets through these faster than through anything else. */
	for (long turn = turns; turn > 0; turn--)
		__asm__ volatile(".rept 98; nop; .endr");
	return nothing();
}

/* Frames differ in size, as in a real program, and so do the rules that unwind them. */
#define LEVEL(n, callee)                                    \
	static NO_INLINE long level_##n(void)               \
	{                                                   \
		volatile long locals[1 + 1##n % 8 * 2];     \
                                                            \
		locals[0] = 0;                              \
		return callee() + locals[0];                \
	}

#define TEN(n, callee)                                                                  \
	LEVEL(n##0, callee) LEVEL(n##1, level_##n##0) LEVEL(n##2, level_##n##1)         \
	LEVEL(n##3, level_##n##2) LEVEL(n##4, level_##n##3) LEVEL(n##5, level_##n##4)   \
	LEVEL(n##6, level_##n##5) LEVEL(n##7, level_##n##6) LEVEL(n##8, level_##n##7)   \
	LEVEL(n##9, level_##n##8)

#define HUNDRED(n, callee)                                                              \
	TEN(n##0, callee) TEN(n##1, level_##n##09) TEN(n##2, level_##n##19)             \
	TEN(n##3, level_##n##29) TEN(n##4, level_##n##39) TEN(n##5, level_##n##49)      \
	TEN(n##6, level_##n##59) TEN(n##7, level_##n##69) TEN(n##8, level_##n##79)      \
	TEN(n##9, level_##n##89)

HUNDRED(0, spin)
HUNDRED(1, level_099)
HUNDRED(2, level_199)
HUNDRED(3, level_299)
HUNDRED(4, level_399)
HUNDRED(5, level_499)
HUNDRED(6, level_599)
HUNDRED(7, level_699)
HUNDRED(8, level_799)
HUNDRED(9, level_899)

#define NAME(n) level_##n,
#define TEN_NAMES(n)                                                                    \
	NAME(n##0) NAME(n##1) NAME(n##2) NAME(n##3) NAME(n##4)                          \
	NAME(n##5) NAME(n##6) NAME(n##7) NAME(n##8) NAME(n##9)
#define HUNDRED_NAMES(n)                                                                \
	TEN_NAMES(n##0) TEN_NAMES(n##1) TEN_NAMES(n##2) TEN_NAMES(n##3) TEN_NAMES(n##4) \
	TEN_NAMES(n##5) TEN_NAMES(n##6) TEN_NAMES(n##7) TEN_NAMES(n##8) TEN_NAMES(n##9)

static long (*const levels[MAX_DEPTH])(void) = {
	HUNDRED_NAMES(0) HUNDRED_NAMES(1) HUNDRED_NAMES(2) HUNDRED_NAMES(3) HUNDRED_NAMES(4)
	HUNDRED_NAMES(5) HUNDRED_NAMES(6) HUNDRED_NAMES(7) HUNDRED_NAMES(8) HUNDRED_NAMES(9)
};

/* Each of these calls whichever of them the next number of the path names. The path ends at spin(). */
static long (*const links[257])(const unsigned short *path);

#define LINK(n)                                                         \
	static NO_INLINE long link_##n(const unsigned short *path)      \
	{                                                               \
		volatile long locals[1 + 0x##n % 8 * 2];                \
                                                                        \
		locals[0] = 0;                                          \
		return links[*path](path + 1) + locals[0];              \
	}
#define LINK_NAME(n) link_##n,
#define SIXTEEN(X, n)                                                   \
	X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7) \
	X(n##8) X(n##9) X(n##a) X(n##b) X(n##c) X(n##d) X(n##e) X(n##f)
#define ALL_LINKS(X)                                                    \
	SIXTEEN(X, 0) SIXTEEN(X, 1) SIXTEEN(X, 2) SIXTEEN(X, 3)         \
	SIXTEEN(X, 4) SIXTEEN(X, 5) SIXTEEN(X, 6) SIXTEEN(X, 7)         \
	SIXTEEN(X, 8) SIXTEEN(X, 9) SIXTEEN(X, a) SIXTEEN(X, b)         \
	SIXTEEN(X, c) SIXTEEN(X, d) SIXTEEN(X, e) SIXTEEN(X, f)

ALL_LINKS(LINK)

static NO_INLINE long last_link(const unsigned short *path)
{
	(void)path;
	return spin();
}

static long (*const links[257])(const unsigned short *path) = { ALL_LINKS(LINK_NAME) last_link };

static NO_INLINE void follow_random_path(int depth)
{
	static unsigned long state = 1;
	unsigned short path[MAX_DEPTH];

	for (int i = 0; i < depth - 1; i++) {
		state = state * 6364136223846793005 + 1;
		path[i] = state >> 56;
	}
	path[depth - 1] = 256;
	links[path[0]](path + 1);
}

/* Lets the recorder get done with the start of the program, which is no sample's cost. */
static long begin(void)
{
	sleep(3);
	return now();
}

static NO_INLINE long shift(long bytes, long (*top)(void))
{
	volatile char *gap = alloca(bytes);

	gap[0] = 0;
	return top() + gap[0];
}

static void load_libraries(int count)
{
	char path[32];

	for (int number = 1; number <= count; number++) {
		snprintf(path, sizeof(path), "lib/%d.so", number);
		if (!dlopen(path, RTLD_NOW))
			errx(1, "%s", dlerror());
	}
}

enum order { REHEARSE, WORK, QUIT };

struct worker {
	int orders[2], answers;
	long (*top)(void);
	pthread_t thread;
};

static NO_INLINE void *serve(void *argument)
{
	const struct worker *worker = argument;
	char order;

	while (read(worker->orders[0], &order, 1) == 1 && order != QUIT) {
		turns = order == WORK ? TURNS_PER_HANDOVER : 0;
		worker->top();
		if (write(worker->answers, &order, 1) != 1)
			_exit(1);
	}
	return NULL;
}

static void start(struct worker *worker, int as_thread)
{
	pid_t child = as_thread ? 1 : fork();

	if (child < 0 || (as_thread && pthread_create(&worker->thread, NULL, serve, worker)))
		err(1, "cannot start a worker");
	if (child == 0) {
		serve(worker);
		_exit(0);
	}
}

static void ask(int orders, int answers, char order)
{
	if (write(orders, &order, 1) != 1 || (order != QUIT && read(answers, &order, 1) != 1))
		err(1, "a child is gone");
}

/* Each worker waits for an order on its own pipe, and answers on one for all. Returns the time. */
static NO_INLINE long pass_round(int count, int as_threads, long (*top)(void))
{
	const struct rlimit files = { 4096, 4096 };
	const long handovers = turns / TURNS_PER_HANDOVER;
	struct worker *workers = calloc(count, sizeof(*workers));
	int answers[2];
	long time;

	if (!workers || setrlimit(RLIMIT_NOFILE, &files) || pipe(answers))
		err(1, "cannot prepare");
	for (int i = 0; i < count; i++) {
		workers[i] = (struct worker) { .answers = answers[1], .top = top };
		if (pipe(workers[i].orders))
			err(1, "cannot prepare");
		start(&workers[i], as_threads);
		/*
		 * How many page faults a child takes at first depends on the random layout of the
		 * run. A thousand children would make that outweigh the cost of the samples.
		 */
		ask(workers[i].orders[1], answers[0], REHEARSE);
	}
	time = begin();
	for (long i = 0; i < handovers; i++)
		ask(workers[i % count].orders[1], answers[0], WORK);
	time = now() - time;
	for (int i = 0; i < count; i++) {
		ask(workers[i].orders[1], answers[0], QUIT);
		if (as_threads)
			pthread_join(workers[i].thread, NULL);
		else
			wait(NULL);
	}
	return time;
}

int main(int argc, char **argv)
{
	int count = argc == 5 ? atoi(argv[2]) : 0, depth = argc == 5 ? atoi(argv[3]) : 0;
	long (*top)(void), began, all_turns;

	if (count < 1 || depth < 1 || depth > MAX_DEPTH)
		errx(2, "usage: deep SCENE COUNT DEPTH TURNS, with a DEPTH of 1 to %d", MAX_DEPTH);
	top = levels[depth - 1];
	turns = all_turns = atol(argv[4]);
	if (!strcmp(argv[1], "processes") || !strcmp(argv[1], "threads")) {
		printf("%ld\n", pass_round(count, argv[1][0] == 't', top));
		return 0;
	}
	if (!strcmp(argv[1], "libraries"))
		load_libraries(count);
	began = begin();
	if (!strcmp(argv[1], "shifting")) {
		turns = TURNS_PER_SHIFT;
		for (long i = 0; i < all_turns / TURNS_PER_SHIFT; i++)
			shift(16 + i % 61 * 16, top);
	} else if (!strcmp(argv[1], "random")) {
		turns = TURNS_PER_SHIFT;
		for (long i = 0; i < all_turns / TURNS_PER_SHIFT; i++)
			follow_random_path(depth);
	} else {
		top();
	}
	printf("%ld\n", now() - began);
	return 0;
}
