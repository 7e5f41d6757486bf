# SPDX-License-Identifier: MIT OR GPL-2.0-only
#
# Code that has no unwind table, and code that is not where a loader would put it.

UNUSUAL := $(OUT)/unusual
UNUSUAL_CFLAGS := -O2 -Wall -Wextra -fomit-frame-pointer
UNUSUAL_HEADERS := workloads/unusual/awhile.h workloads/regress/burn.h
TARGETS += $(addprefix $(UNUSUAL)/,musl-static musl-steps musl-dynamic ld-musl.so assembly \
	assembly-fp assembly-steps assembly-steps-fp fiber member moved moved-pie libmover.so)
$(shell mkdir -p $(UNUSUAL))

MUSL := $(LIBRARIES)/usr/lib/$(ARCH)-linux-musl
MUSL_CFLAGS := -nostdinc -isystem $(LIBRARIES)/usr/include/$(ARCH)-linux-musl -nostdlib

$(UNUSUAL)/musl-static: workloads/unusual/musl.c $(UNUSUAL_HEADERS)
$(UNUSUAL)/musl-steps: workloads/oracle/musl.c
$(UNUSUAL)/musl-static $(UNUSUAL)/musl-steps:
	$(CC) $(UNUSUAL_CFLAGS) $(MUSL_CFLAGS) -static -o $@ $(MUSL)/crt1.o $(MUSL)/crti.o $(filter %.c,$^) \
		-Wl,--start-group $(MUSL)/libc.a -lgcc -Wl,--end-group $(MUSL)/crtn.o

# It finds its interpreter in the current folder.
$(UNUSUAL)/musl-dynamic: workloads/unusual/musl.c $(UNUSUAL_HEADERS)
	$(CC) $(UNUSUAL_CFLAGS) $(MUSL_CFLAGS) -Wl,--dynamic-linker=ld-musl.so -o $@ $(MUSL)/Scrt1.o \
		$(MUSL)/crti.o $< -L$(MUSL) -lc $(MUSL)/crtn.o

$(UNUSUAL)/ld-musl.so: $(MUSL)/libc.so
	install $< $@

$(UNUSUAL)/assembly-fp $(UNUSUAL)/assembly-steps-fp: UNUSUAL_CFLAGS += -fno-omit-frame-pointer
$(UNUSUAL)/assembly-steps $(UNUSUAL)/assembly-steps-fp: UNUSUAL_CFLAGS += -DBRIEF -Wl,-z,now
$(addprefix $(UNUSUAL)/,assembly assembly-fp assembly-steps assembly-steps-fp): \
		workloads/unusual/assembly.c workloads/unusual/bare.S $(UNUSUAL_HEADERS)
	$(CC) $(UNUSUAL_CFLAGS) -o $@ $(filter-out %.h,$^)

$(UNUSUAL)/fiber: workloads/unusual/fiber.c $(UNUSUAL_HEADERS)
	$(CC) $(UNUSUAL_CFLAGS) -o $@ $< $(LIBRARIES)/usr/lib/$(TRIPLE)/libboost_context.a

$(UNUSUAL)/member: workloads/unusual/member.c $(UNUSUAL_HEADERS)
	$(CC) $(UNUSUAL_CFLAGS) -o $@ $<

$(UNUSUAL)/libmover.so: workloads/unusual/mover.c
	$(CC) $(UNUSUAL_CFLAGS) -shared -fPIC -o $@ $<

# The text has a huge page to itself.
$(UNUSUAL)/moved: UNUSUAL_CFLAGS += -no-pie -Wl,-z,max-page-size=0x200000
$(UNUSUAL)/moved $(UNUSUAL)/moved-pie: workloads/unusual/moved.c $(UNUSUAL_HEADERS) \
		| $(UNUSUAL)/libmover.so
	$(CC) $(UNUSUAL_CFLAGS) -Wl,-z,separate-code,-z,now,-rpath,'$$ORIGIN' -o $@ $< -L$(UNUSUAL) -lmover
