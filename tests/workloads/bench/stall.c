// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Prints how many nanoseconds a program is held up:
 *
 *	stall open LIBRARY	by a dlopen
 *	stall pause LIBRARY	by the longest time during a dlopen in which it runs no code of its own
 *	stall exec CMD...	by a command, from its fork to its end
 *	stall serve LIBLLVM	by the slowest of its calls into LLVM, from SIGUSR1 to SIGUSR2
 */

#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t last_signal;

static void note(int signal)
{
	last_signal = signal;
}

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void *load(const char *path)
{
	void *library = dlopen(path, RTLD_LAZY);

	if (!library)
		errx(1, "%s", dlerror());
	return library;
}

static volatile long last_tick, longest_pause;

static void tick(int signal)
{
	long time = now();

	(void)signal;
	if (time - last_tick > longest_pause)
		longest_pause = time - last_tick;
	last_tick = time;
}

/* A signal is handled only when the thread runs in user mode, so no tick falls into a wait. */
static long pause_in_load(const char *path)
{
	const struct itimerval often = { { 0, 200 }, { 0, 200 } }, never = { 0 };

	last_tick = now();
	signal(SIGALRM, tick);
	setitimer(ITIMER_REAL, &often, NULL);
	load(path);
	setitimer(ITIMER_REAL, &never, NULL);
	tick(0);
	return longest_pause;
}

static void run(char **command)
{
	int status;

	if (fork() == 0) {
		dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
		execvp(command[0], command);
		err(127, "%s", command[0]);
	}
	if (wait(&status) < 0 || status != 0)
		errx(1, "%s failed", command[0]);
}

static long serve(void *library)
{
	void *(*create)(void) = dlsym(library, "LLVMContextCreate");
	void (*dispose)(void *) = dlsym(library, "LLVMContextDispose");
	long longest = 0, last = now();

	signal(SIGUSR1, note);
	signal(SIGUSR2, note);
	close(creat("ready", 0644));
	while (last_signal != SIGUSR2) {
		long start = last;
		int counts = last_signal == SIGUSR1;

		dispose(create());
		last = now();
		if (counts && last - start > longest)
			longest = last - start;
	}
	return longest;
}

int main(int argc, char **argv)
{
	long start = now(), time;

	if (argc < 3)
		errx(2, "usage: stall open|pause|exec|serve ...");
	if (!strcmp(argv[1], "pause")) {
		time = pause_in_load(argv[2]);
	} else if (!strcmp(argv[1], "serve")) {
		time = serve(load(argv[2]));
	} else {
		if (!strcmp(argv[1], "exec"))
			run(argv + 2);
		else
			load(argv[2]);
		time = now() - start;
	}
	printf("%ld\n", time);
	fflush(stdout);
	_exit(0);
}
