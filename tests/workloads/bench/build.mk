# SPDX-License-Identifier: GPL-2.0-only
#
# The programs of `cargo xtask bench`. Each unwinder gets the build that it is meant for.

BENCH_CFLAGS := -O2 -Wall -Wextra -fno-optimize-sibling-calls
BENCH_TARGETS := $(addprefix $(OUT)/bench/,deep-fp deep-sframe measure)
$(shell mkdir -p $(OUT)/bench)

.PHONY: bench
bench: $(BENCH_TARGETS)

$(OUT)/bench/deep-fp: workloads/bench/deep.c workloads/bench/build.mk
	$(CC) $(BENCH_CFLAGS) -fno-omit-frame-pointer -o $@ $<

$(OUT)/bench/deep-sframe: workloads/bench/deep.c workloads/bench/build.mk
	$(CC) $(BENCH_CFLAGS) -fomit-frame-pointer -Wa,--gsframe -o $@ $<

$(OUT)/bench/measure: workloads/bench/measure.c workloads/bench/build.mk
	$(CC) $(BENCH_CFLAGS) -o $@ $<
