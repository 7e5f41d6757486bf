// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Does one thing again and again on four threads, and fails if a result is wrong or if a wait is
 * interrupted: storm SCENE SECONDS [LIBRARY]. With 0 seconds it goes on until a line of input.
 * Without arguments it does one sum, and exits with 9.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))
#define WORKERS 4
#define SLEEPERS 2000

static const char *library;
static long terms = 20000;
static atomic_bool stopping;
static atomic_long rounds;
static _Thread_local volatile long handled;

static __attribute__((noipa)) long sum(long count)
{
	volatile long total = 0;

	for (long i = 0; i < count; i++)
		total += i;
	return total;
}

static void work(void)
{
	CHECK(sum(terms) == terms * (terms - 1) / 2);
}

static void *work_once(void *argument)
{
	work();
	return argument;
}

static void *work_for_ever(void *argument)
{
	for (;;)
		work();
	return argument;
}

static void expect_exit(pid_t child, int code)
{
	int status;

	CHECK(child > 0 && waitpid(child, &status, 0) == child);
	CHECK(WIFEXITED(status) && WEXITSTATUS(status) == code);
}

static void scene_fork(void)
{
	pid_t child = fork();

	if (!child) {
		work();
		_exit(7);
	}
	expect_exit(child, 7);
}

static void scene_exec(void)
{
	pid_t child = vfork();

	if (!child) {
		execl("/proc/self/exe", "storm", NULL);
		_exit(1);
	}
	expect_exit(child, 9);
}

/* A process ends while its other threads run. */
static void scene_exit(void)
{
	pid_t child = fork();
	pthread_t thread;

	if (!child) {
		for (int i = 0; i < 2; i++)
			CHECK(!pthread_create(&thread, NULL, work_for_ever, NULL));
		work();
		_exit(5);
	}
	expect_exit(child, 5);
}

static void scene_threads(void)
{
	pthread_t thread;
	void *result;

	CHECK(!pthread_create(&thread, NULL, work_once, &rounds));
	CHECK(!pthread_join(thread, &result) && result == &rounds);
}

static void scene_dlopen(void)
{
	void *handle = dlopen(library, RTLD_NOW);
	long (*plugin_sum)(long);

	CHECK(handle && (plugin_sum = dlsym(handle, "plugin_sum")));
	CHECK(plugin_sum(terms) == terms * (terms - 1) / 2);
	CHECK(!dlclose(handle));
}

static void scene_mmap(void)
{
	const size_t size = 1 << 18;
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	memory[size / 2] = 3;
	CHECK(!mprotect(memory, size, PROT_READ | PROT_EXEC));
	memory = mremap(memory, size, 2 * size, MREMAP_MAYMOVE);
	work();
	CHECK(memory != MAP_FAILED && memory[size / 2] == 3 && !munmap(memory, 2 * size));
}

static void on_signal(int number)
{
	if (number == SIGUSR1)
		raise(SIGUSR2);
	work();
	handled++;
}

static void scene_signals(void)
{
	long before = handled;

	CHECK(!raise(SIGUSR1) && handled == before + 2);
}

/* Stays in the library, which may be truncated or never be readable meanwhile. */
static void scene_resident(void)
{
	static long (*_Atomic plugin_sum)(long);

	if (!plugin_sum)
		CHECK(plugin_sum = dlsym(dlopen(library, RTLD_NOW), "plugin_sum"));
	CHECK(plugin_sum(terms) == terms * (terms - 1) / 2);
}

static void scene_idle(void)
{
	CHECK(!usleep(10000));
}

/* epoll_wait() is never restarted, so it shows any wake-up that looks like a signal. */
static void *sleep_on(void *descriptor)
{
	struct epoll_event event;

	CHECK(epoll_wait((long)descriptor, &event, 1, -1) == 1);
	return NULL;
}

static void (*scene)(void);

static void *repeat(void *argument)
{
	while (!stopping) {
		scene();
		rounds++;
	}
	return argument;
}

static void choose(const char *name)
{
#define SCENE(it) if (!strcmp(name, #it)) scene = scene_##it
	SCENE(fork); SCENE(exec); SCENE(exit); SCENE(threads); SCENE(dlopen);
	SCENE(mmap); SCENE(signals); SCENE(resident); SCENE(idle);
	if (!scene)
		errx(2, "no scene %s", name);
}

int main(int argc, char **argv)
{
	static pthread_t threads[SLEEPERS + WORKERS];
	struct epoll_event event = { .events = EPOLLIN };
	int count = 0, sleepers, wake[2];
	long epoll = epoll_create1(EPOLL_CLOEXEC);
	pthread_attr_t small;
	sigset_t children;

	/* A debug kernel takes so long over each round that no sample would meet the arithmetic. */
	if (!access("/sys/kernel/debug/kmemleak", F_OK))
		terms *= 100;
	if (argc < 3) {
		work();
		return 9;
	}
	choose(argv[1]);
	library = argc > 3 ? argv[3] : NULL;
	sleepers = scene != scene_idle ? 1 : getenv("SFRAME_TEST_FULL") ? SLEEPERS : SLEEPERS / 10;
	signal(SIGUSR1, on_signal);
	signal(SIGUSR2, on_signal);
	/*
	 * fork() blocks all signals for a moment. A child that ends meanwhile has its SIGCHLD queued,
	 * not dropped, and that would interrupt another thread.
	 */
	CHECK(!sigemptyset(&children) && !sigaddset(&children, SIGCHLD));
	CHECK(!sigprocmask(SIG_BLOCK, &children, NULL));
	CHECK(!pipe(wake) && !epoll_ctl(epoll, EPOLL_CTL_ADD, wake[0], &event));
	CHECK(!pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, 128 << 10));
	scene();
	while (count < sleepers)
		CHECK(!pthread_create(&threads[count++], &small, sleep_on, (void *)epoll));
	for (int i = 0; i < WORKERS; i++)
		CHECK(!pthread_create(&threads[count++], NULL, repeat, NULL));

	puts("ready");
	fflush(stdout);
	/* In short waits, so that time in which the host does not run the guest counts for little. */
	for (int ticks = atoi(argv[2]) * 50; ticks > 0; ticks--)
		CHECK(!poll(NULL, 0, 20));
	if (!atoi(argv[2]))
		CHECK(getchar() != EOF || !ferror(stdin));
	stopping = 1;
	CHECK(write(wake[1], "", 1) == 1);
	while (count)
		CHECK(!pthread_join(threads[--count], NULL));
	printf("%ld\n", rounds);
	return 0;
}
