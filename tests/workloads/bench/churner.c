// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * churner COUNT BUSY PAUSE: runs COUNT fresh copies of itself in turn, each in a fresh cgroup and for
 * BUSY million instructions. It deletes both at once, and then sleeps for PAUSE milliseconds.
 */

#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static __attribute__((noipa)) void brief_work(long millions)
{
	for (long turn = 0; turn < millions * 10000; turn++)
		__asm__ volatile(".rept 98; nop; .endr");
}

static void run_copy(int number, char *busy)
{
	char copy[64], group[96], list[128];
	int self = open("/proc/self/exe", O_RDONLY), file, status;

	sprintf(copy, "/tmp/brief-%d-%d", getpid(), number);
	sprintf(group, "/sys/fs/cgroup/%s.service", copy + 5);
	sprintf(list, "%s/cgroup.procs", group);
	file = creat(copy, 0755);
	if (sendfile(file, self, NULL, 1 << 24) <= 0 || close(file) || close(self) || mkdir(group, 0755))
		err(1, "cannot prepare");
	if (fork() == 0) {
		if (write(open(list, O_WRONLY | O_CLOEXEC), "0", 1) == 1)
			execl(copy, copy, busy, NULL);
		err(1, "%s", copy);
	}
	if (wait(&status) < 0 || status || unlink(copy) || rmdir(group))
		err(1, "%s", copy);
}

int main(int argc, char **argv)
{
	if (argc == 2)
		brief_work(atol(argv[1]));
	for (int number = 0; argc == 4 && number < atoi(argv[1]); number++) {
		run_copy(number, argv[2]);
		usleep(atoi(argv[3]) * 1000);
	}
	return 0;
}
