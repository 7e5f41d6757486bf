// SPDX-License-Identifier: MIT OR GPL-2.0-only
// main -> outer -> caller -> each function of bare.S in turn. With BRIEF, short enough to step through.

#include "awhile.h"

#ifdef BRIEF
#define REPEAT(function, rounds) function(1)
#else
#define REPEAT(function, rounds) FOR_A_WHILE function(rounds)
#endif

void scratches_fp(long rounds), unrolled(long rounds), has_empty_fde(long rounds);
void calls_back(void (*function)(void));

static FUNCTION void callback(void)
{
#ifndef BRIEF
	burn();
#endif
}

static FUNCTION void caller(void)
{
	FRAME(72);
	REPEAT(scratches_fp, 50000);
	REPEAT(unrolled, 2000);
	REPEAT(has_empty_fde, 50000);
	calls_back(callback);
	NO_TAIL_CALL();
}

static FUNCTION void outer(void)
{
	FRAME(200);
	caller();
	NO_TAIL_CALL();
}

int main(void)
{
	outer();
	return 0;
}
