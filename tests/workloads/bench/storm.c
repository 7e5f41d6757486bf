// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* storm TIMES: four parents each fork so many brief children in turn. Prints the nanoseconds of all. */

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PARENTS 4

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void reap(void)
{
	int status;

	if (wait(&status) < 0 || status != 0)
		errx(1, "a child failed");
}

static __attribute__((noipa)) void brief(void)
{
	for (volatile int turn = 0; turn < 100000; turn++)
		;
}

static void parent(long times)
{
	while (times-- > 0) {
		if (fork() == 0) {
			brief();
			_exit(0);
		}
		reap();
	}
	_exit(0);
}

int main(int argc, char **argv)
{
	long began;

	if (argc != 2)
		errx(2, "usage: storm TIMES");
	/* The recorder gets done with this program's start. */
	sleep(3);
	began = now();
	for (int i = 0; i < PARENTS; i++)
		if (fork() == 0)
			parent(atol(argv[1]));
	for (int i = 0; i < PARENTS; i++)
		reap();
	printf("%ld\n", now() - began);
	return 0;
}
