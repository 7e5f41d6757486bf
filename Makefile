# SPDX-License-Identifier: GPL-2.0-only
#
# Builds module/sframe_unwind.ko against the kernel tree in KDIR, which needs CONFIG_RUST and its
# Rust metadata. Kbuild's own variables pass through: MO (the output folder), ARCH, CROSS_COMPILE,
# CC, LLVM and CLIPPY.

KDIR ?= /lib/modules/$(shell uname -r)/build

.PHONY: modules clean

modules clean:
	$(MAKE) -C $(KDIR) M=$(CURDIR)/module $@
