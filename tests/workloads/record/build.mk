# SPDX-License-Identifier: GPL-2.0-only
#
# What the recorder's tests profile, with and without unwind tables, and two helpers.

TARGETS += $(OUT)/record-subject $(OUT)/record-bare $(OUT)/record-as-user $(OUT)/other-abi.so

# Fixed addresses let a test set breakpoints before the program runs.
RECORD_FLAGS := -O2 -Wall -Wextra -fomit-frame-pointer -fno-optimize-sibling-calls -no-pie -pthread

$(OUT)/record-subject: workloads/record/subject.c
	$(CC) $(RECORD_FLAGS) -Wa,--gsframe -o $@ $<

$(OUT)/record-bare: workloads/record/subject.c
	$(CC) $(RECORD_FLAGS) -fno-asynchronous-unwind-tables -fno-unwind-tables -o $@ $<

$(OUT)/record-as-user: workloads/record/as-user.c
	$(CC) $(RECORD_FLAGS) -o $@ $<

$(OUT)/other-abi.so: workloads/record/other-abi.c ../include/sframe_unwind.h
	$(CC) -O2 -Wall -Wextra -I../include -fPIC -shared -o $@ $<
