# SPDX-License-Identifier: GPL-2.0-only
#
# What `sframe probe` is tried on: one program by each compiler, also stripped and split, and C++.

PROBE_BUILDS := $(addprefix $(OUT)/probe-,gcc-O0 gcc-O2 clang-O0 clang-O2)
TARGETS += $(PROBE_BUILDS) $(OUT)/probe-stripped $(OUT)/probe-split $(OUT)/probe-c++

PROBE_FLAGS := -g -Wall -Wextra -fno-optimize-sibling-calls -pthread

$(OUT)/probe-gcc-%: workloads/probe/subject.c
	$(CC) $(PROBE_FLAGS) -$* -Wa,--gsframe -o $@ $<

$(OUT)/probe-clang-%: workloads/probe/subject.c
	$(CLANG) $(PROBE_FLAGS) -$* -o $@ $<

$(OUT)/probe-stripped: $(OUT)/probe-gcc-O2
	$(STRIP) --strip-debug -o $@ $<

$(OUT)/probe-split: $(OUT)/probe-gcc-O0
	$(OBJCOPY) --only-keep-debug --compress-debug-sections $< $@.debug
	$(OBJCOPY) --strip-all --add-gnu-debuglink=$@.debug $< $@

$(OUT)/probe-c++: workloads/probe/methods.cc
	$(CXX) $(PROBE_FLAGS) -O0 -fno-exceptions -Wl,--as-needed -o $@ $<
