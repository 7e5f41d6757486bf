# shellcheck shell=sh
# The guest's half of the group `stalls`. Each line is a situation, a tab, the nanoseconds with the
# module, and those without it.

LLVM=$(echo /usr/lib/*/libLLVM.so.*.*)
PERF='perf record -q --no-buildid --no-bpf-event -e cpu-clock -F 99 -g -o perf.data'
SFRAME='sframe record -e cpu-clock -F 99 -o perf.data'

# The module starts without tables.
fresh() {
	without_module
	with_module
}

# compare SITUATION FUNCTION RECORDER: its peer is perf without the module.
compare() {
	without_module
	without=$(quietly "$2" "$PERF")
	fresh
	printf '%s\t%s %s\n' "$1" "$(quietly "$2" "$3")" "$without"
}

# shellcheck disable=SC2086 # A recorder is a list of words.
{
	during() {
		$1 -- sleep 20 &
		sleep 10
		stall open "$LLVM"
		wait
	}

	after() {
		$1 -- true
		sleep 30
		stall open "$LLVM"
	}

	opens() {
		$1 -- stall open "$LLVM"
	}

	# The most of several runs, as it depends on where the samples fall.
	pauses() {
		for _ in 1 2 3 4 5; do
			[ ! -d /sys/module/sframe_unwind ] || fresh
			$1 -- stall pause "$LLVM"
		done | sort -n | tail -n 1
	}

	executes() {
		$1 -- stall exec "$PROGRAMS/large"
	}

	serves() {
		rm -f ready
		stall serve "$LLVM" &
		service=$!
		until [ -e ready ]; do sleep 0.1; done
		kill -USR1 "$service"
		$1 -p "$service" -- sleep 4
		kill -USR2 "$service"
		wait
	}

	short_stacks() {
		quietly $PERF -F 999 -- "$PROGRAMS/churn" "$1" 10
		perf script -i perf.data -F ip,sym --kallsyms /dev/null | awk -v how="$1" '
			BEGIN { RS = "" }
			/ spin(\n|$)/ { all++; short += !/ middle\n.* outer\n.* worker\n/ }
			END { printf "short stacks while another thread calls %s\t%d of %d\n", how, short, all }'
	}
}

stalls() {
	# A recorder that starts competes with the program.
	umount /proc/kallsyms
	compare "opens libLLVM unprofiled, during perf" during "$PERF"
	compare "opens libLLVM unprofiled, during sframe record" during "$SFRAME"
	compare "opens libLLVM unprofiled, after perf" after "$PERF"
	compare "opens libLLVM under perf" opens "$PERF"
	compare "opens libLLVM under sframe record" opens "$SFRAME"
	compare "longest pause in that under perf" pauses "$PERF"
	compare "longest pause in that under sframe record" pauses "$SFRAME"
	compare "executes a huge program under perf" executes "$PERF"
	compare "executes a huge program under sframe record" executes "$SFRAME"
	compare "longest request while perf attaches" serves "$PERF"
	compare "longest request while sframe record attaches" serves "$SFRAME"
	short_stacks mmap
	short_stacks mprotect
}
