# SPDX-License-Identifier: MIT OR GPL-2.0-only
#
# The programs of `cargo xtask bench`. Each unwinder gets the build that it is meant for.

BENCH_CFLAGS := -O2 -Wall -Wextra -fno-optimize-sibling-calls
BENCH_TARGETS := $(addprefix $(OUT)/bench/,deep-fp deep-sframe measure spawn storm stall churn large allocate churner linger.so empty.so work.lua handlers.py)
$(shell mkdir -p $(OUT)/bench)

.PHONY: bench
bench: $(BENCH_TARGETS) lua

$(OUT)/bench/deep-fp: workloads/bench/deep.c workloads/bench/build.mk
	$(CC) $(BENCH_CFLAGS) -fno-omit-frame-pointer -o $@ $<

$(OUT)/bench/deep-sframe: workloads/bench/deep.c workloads/bench/build.mk
	$(CC) $(BENCH_CFLAGS) -fomit-frame-pointer -Wa,--gsframe -o $@ $<

$(addprefix $(OUT)/bench/,measure spawn storm stall large allocate churner): $(OUT)/bench/%: workloads/bench/%.c
	$(CC) $(BENCH_CFLAGS) -o $@ $<

$(OUT)/bench/churn: workloads/busy/churn.c
	$(CC) $(BENCH_CFLAGS) -fomit-frame-pointer -o $@ $<

$(OUT)/bench/linger.so: workloads/bench/linger.c
	$(CC) $(BENCH_CFLAGS) -fPIC -shared -o $@ $<

$(OUT)/bench/empty.so:
	$(CC) -shared -x c -o $@ /dev/null

$(addprefix $(OUT)/bench/,work.lua handlers.py): $(OUT)/bench/%: workloads/bench/%
	cp $< $@
