#!/bin/sh
# What a user does with the packages in /opt, in a fresh Debian system.
#
#	packages.sh build KERNEL NEWEST	on the host, where compiling is quick
#	packages.sh use			in a guest that runs KERNEL

set -eux
cd /opt
export DEBIAN_FRONTEND=noninteractive LC_ALL=C

# Lists all files but the package manager's, and the signing key that DKMS makes for all modules.
list_files() {
	find / -xdev | grep -Ev '^/(lost.found|opt|run|tmp|var/(cache|log|lib/(apt|dpkg|dkms/mok)))' | sort
}

build() {
	apt-get update
	apt-get install --yes "linux-image-$1" "linux-headers-$1" linux-perf python3 sqlite3 zstd
	apt-get satisfy --yes "$(dpkg-deb --field sframe-unwind-dkms_*.deb Depends | xargs)"
	list_files >before
	start=$(date +%s)
	# It must need no network. DKMS leaves a `sleep` behind, which on a terminal of apt's would keep
	# /dev/pts from being unmounted.
	unshare --net apt-get install --yes --no-install-recommends -o Dpkg::Use-Pty=0 ./sframe-unwind-dkms_*.deb
	echo "DKMS took $(($(date +%s) - start)) s" >took
	is_built "$1"
	builds_for_new_headers "$2"
	skips "$1" 6.1.0-old 'too old' :
	skips "$1" 6.18.0-broken 'does not build' 'echo "#error" >>include/generated/autoconf.h'
}

is_built() {
	modinfo -k "$1" --field signer sframe_unwind | grep DKMS || {
		cat /var/cache/sframe-unwind-dkms/*.log
		exit 1
	}
}

# Installs the headers of the newest kernel for a while. They lack only the package with their copyright file.
builds_for_new_headers() {
	dpkg --force-depends --install linux-*.deb
	depmod "$1"
	is_built "$1"
	dkms remove -k "$1" "$(dkms status -k "$1" | cut -d, -f1)"
	for file in linux-*.deb; do dpkg-deb --field "$file" Package; done | xargs dpkg --purge
	rm -rf "/lib/modules/$1"
}

# skips KERNEL RELEASE MESSAGE COMMAND: spoils a copy of the headers, and runs the hook of their installation.
skips() {
	cp -a "/usr/src/linux-headers-$1" "/usr/src/linux-headers-$2"
	(cd "/usr/src/linux-headers-$2" && echo "$2" >include/config/kernel.release && eval "$4")
	mkdir "/lib/modules/$2"
	ln -s "/usr/src/linux-headers-$2" "/lib/modules/$2/build"
	/etc/kernel/header_postinst.d/dkms "$2" >said 2>&1
	grep "skips this kernel: .*$3" said
	rm -r "/usr/src/linux-headers-$2" "/lib/modules/$2"
}

use() {
	apt-get install --yes ./sframe-unwind_*.deb
	ls /usr/share/man/man1/sframe-record.1.gz /usr/share/bash-completion/completions/sframe
	ls /usr/lib/systemd/system/sframe-agent.service /etc/sframe/agent.conf
	[ ! -e /etc/systemd/system/multi-user.target.wants/sframe-agent.service ]
	cat took

	[ ! -e /sys/module/sframe_unwind ]
	sframe record -F 499 -- python3 -c '
import time
deadline = time.process_time() + 4
while time.process_time() < deadline: sum(i * i for i in range(10**4))'
	sframe report --format json | python3 -c '
import json, sys
samples = [s for s in map(json.loads, sys.stdin) if s["end"] != "no_user_stack"]
calls = lambda sample, name: any(frame["symbol"] == name for frame in sample["user"])
whole = [s for s in samples if s["end"] == "complete"]
inside = [s for s in samples if calls(s, "_PyEval_EvalFrameDefault")]
print(len(samples), "samples,", len(whole), "complete,", len(inside), "in the interpreter")
assert len(whole) > 0.99 * len(samples) and all(s["end"] == "complete" for s in inside)
assert sum(calls(s, "Py_BytesMain") for s in inside) > 100'
	sframe doctor

	mkdir selftests
	tar -xf sframe-unwind-selftests-*.tar.gz -C selftests --strip-components=1
	selftests/run_kselftest.sh --list | grep -x sframe_unwind:regression
	selftests/run_kselftest.sh --test sframe_unwind:regression | tee results
	grep -x 'ok 1 selftests: sframe_unwind: regression' results

	modprobe --remove sframe_unwind
	apt-get purge --yes sframe-unwind sframe-unwind-dkms
	list_files | comm -13 before - >left
	grep -rl sframe_unwind "/lib/modules/$(uname -r)"/modules.* >>left || :
	cat left
	[ ! -s left ]
}

"$@"
