// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * host write|store|protect|stay PATH BUILD...: for each BUILD of a plugin, all of one size, makes the existing
 * file PATH a copy of it in place, loads that, and calls it. `write` puts the old mtime back, as
 * `cp -p` of a reproducible build does. `store` goes through a shared mapping that it has read first,
 * which on tmpfs moves no time at all. `protect` writes too, but then makes PATH executable by one
 * mprotect() that also takes in another file. `stay` writes too, but keeps the plugin loaded and the
 * process's map as it is.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../regress/burn.h"

static void rewrite(const char *how, const char *path, const char *build)
{
	int from = open(build, O_RDONLY), to = open(path, O_RDWR);
	struct stat old, new;
	static char bytes[1 << 18];
	char *place;

	if (fstat(to, &old) || fstat(from, &new) || old.st_size != new.st_size)
		errx(1, "%s and %s are not two files of one size", path, build);
	if (read(from, bytes, sizeof(bytes)) != new.st_size)
		errx(1, "cannot read all of %s", build);
	if (strcmp(how, "store")) {
		if (write(to, bytes, new.st_size) != new.st_size ||
		    futimens(to, (struct timespec[]) { old.st_atim, old.st_mtim }))
			err(1, "%s", path);
	} else {
		place = mmap(NULL, new.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, to, 0);
		for (off_t i = 0; i < new.st_size; i++)
			if (((volatile char *)place)[i] != bytes[i])
				place[i] = bytes[i];
		munmap(place, new.st_size);
	}
	close(from);
	close(to);
}

static FUNCTION void call(const char *path)
{
	void *library = dlopen(path, RTLD_NOW);

	if (!library)
		errx(1, "%s", dlerror());
	((void (*)(void))dlsym(library, "plugin_main"))();
	dlclose(library);
}

/* The plugin has no relocations, and its code lies in the file as it does in memory. */
static FUNCTION void call_by_hand(const char *path, const char *build)
{
	const size_t half = 1 << 20;
	char *place = mmap(NULL, 2 * half, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int files[] = { open(path, O_RDONLY), memfd_create("other", 0) };
	void *twin = dlopen(build, RTLD_NOW);
	Dl_info found;

	if (!twin || !dladdr(dlsym(twin, "plugin_main"), &found))
		errx(1, "%s", dlerror());
	for (int i = 0; i < 2; i++) {
		mmap(place + i * half, half, PROT_READ, MAP_PRIVATE | MAP_FIXED, files[i], 0);
		close(files[i]);
	}
	if (mprotect(place, 2 * half, PROT_READ | PROT_EXEC))
		err(1, "mprotect");
	((void (*)(void))(place + ((char *)found.dli_saddr - (char *)found.dli_fbase)))();
	munmap(place, 2 * half);
}

int main(int argc, char **argv)
{
	if (!strcmp(argv[1], "stay") && !dlopen(argv[2], RTLD_NOW))
		errx(1, "%s", dlerror());
	for (int i = 3; i < argc; i++) {
		rewrite(argv[1], argv[2], argv[i]);
		if (strcmp(argv[1], "protect"))
			call(argv[2]);
		else
			call_by_hand(argv[2], argv[i]);
	}
	return 0;
}
