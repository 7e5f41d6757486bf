// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * record-rewriter LIBRARY OTHER obeys and echoes lines of input: `load` and `unload` the library,
 * `call` it, `replace` it with a new file, and `rewrite` it with OTHER through a shared mapping.
 * `share` makes that mapping beforehand, and then it lasts until `unshare`. `write` rewrites it by
 * write(), and keeps its mtime. After `contain`, this process alone finds OTHER at its path.
 * `chown` moves only its ctime, and `delete` unlinks it.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

static char *map(const char *path, int writable, size_t *size)
{
	int file = open(path, writable ? O_RDWR : O_RDONLY);
	char *bytes;

	*size = lseek(file, 0, SEEK_END);
	bytes = mmap(NULL, *size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, file, 0);
	if (bytes == MAP_FAILED)
		err(1, "%s", path);
	close(file);
	return bytes;
}

static char *shared;
static size_t size;

/* Each page is read before it is stored to, so on tmpfs none of the file's times changes. */
static void rewrite(const char *path, const char *other)
{
	size_t other_size;
	char *to = shared ?: map(path, 1, &size), *from = map(other, 0, &other_size);

	if (size != other_size)
		errx(1, "the builds differ in size");
	for (size_t i = 0; i < size; i++) {
		if (to[i] != from[i])
			to[i] = from[i];
	}
	if (!shared)
		munmap(to, size);
}

static void replace(const char *path, const char *other)
{
	char *from = map(other, 0, &size);
	int file = unlink(path) ?: creat(path, 0755);

	if (write(file, from, size) != (ssize_t)size || close(file))
		err(1, "%s", path);
}

static void overwrite(const char *path, const char *other)
{
	char *from = map(other, 0, &size);
	int file = open(path, O_WRONLY);
	struct stat old;

	/* A file's times may be a tick behind. */
	usleep(20000);
	if (fstat(file, &old) || write(file, from, size) != (ssize_t)size ||
	    futimens(file, (struct timespec[]){ old.st_atim, old.st_mtim }) || close(file))
		err(1, "%s", path);
}

static void move_ctime(const char *path)
{
	if (usleep(20000) || chown(path, -1, -1))
		err(1, "%s", path);
}

static void contain(const char *path, const char *other)
{
	if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
	    mount(other, path, NULL, MS_BIND, NULL))
		err(1, "%s", path);
}

int main(int argc, char **argv)
{
	void *library = NULL;
	char line[16];

	while (argc == 3 && fgets(line, sizeof(line), stdin)) {
		if (!strcmp(line, "load\n"))
			library = dlopen(argv[1], RTLD_NOW);
		else if (!strcmp(line, "unload\n"))
			dlclose(library);
		else if (!strcmp(line, "call\n"))
			((void (*)(void))dlsym(library, "entry"))();
		else if (!strcmp(line, "replace\n"))
			replace(argv[1], argv[2]);
		else if (!strcmp(line, "write\n"))
			overwrite(argv[1], argv[2]);
		else if (!strcmp(line, "chown\n"))
			move_ctime(argv[1]);
		else if (!strcmp(line, "delete\n"))
			unlink(argv[1]);
		else if (!strcmp(line, "contain\n"))
			contain(argv[1], argv[2]);
		else if (!strcmp(line, "share\n"))
			shared = map(argv[1], 1, &size);
		else if (!strcmp(line, "unshare\n"))
			munmap(shared, size);
		else
			rewrite(argv[1], argv[2]);
		fputs(line, stdout);
		fflush(stdout);
	}
	return 0;
}
