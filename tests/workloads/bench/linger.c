// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Preloaded, it turns a program that is about to exit into ten processes, each busy for 1 ms in 10 s. */

#include <stdlib.h>
#include <unistd.h>

__attribute__((destructor)) static void linger(void)
{
	for (int i = 1; i < 10 && fork(); i++)
		;
	srandom(getpid());
	usleep(random() % 10000000);
	for (;; sleep(10)) {
		for (int turn = 0; turn < 10000; turn++)
			__asm__ volatile(".rept 98; nop; .endr");
	}
}
