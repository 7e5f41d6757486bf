# shellcheck shell=sh
# The guest's half of `cargo xtask bench`. A COMMAND lacks only the workload's number of turns.

quietly() {
	"$@" 2>errors || { cat errors >&2; exit 1; }
}

# measure_pair COMMAND...
measure_pair() {
	for length in "$TURNS" 0; do
		quietly measure perf.data "$@" "$length" >numbers
		xargs <numbers
	done
}

# The kernel has work left for a while after a boot. Idle time costs nothing under -icount.
measure_bare() {
	sleep 20
	deep-fp 1 "$TURNS" >/dev/null
	measure_pair deep-fp 1
}

# measure_runs COMMAND...
measure_runs() {
	for _ in $(seq "$RUNS"); do
		measure_pair "$@"
	done
}

# prepare_peer COMMAND...
prepare_peer() {
	if [ -d /sys/module/sframe_unwind ]; then
		rmmod sframe_unwind
	fi
	quietly "$@" 100000 >/dev/null
}

# check_stacks DEPTH COMMAND...: a recorder that lost frames would look cheap.
check_stacks() {
	chain=";main$(seq $(($1 - 1)) -1 0 | xargs printf ';level_%02d');spin"
	shift
	quietly "$@" 400000 >/dev/null
	quietly sframe report --format folded >stacks
	awk -v chain="$chain" '
		/;spin/ { in_loop += $NF }
		/;_start;/ && index($0, chain) { whole += $NF }
		END { exit !(whole > 100 && whole == in_loop) }
	' stacks || { echo "sframe record gave wrong stacks:" >&2; head -5 stacks >&2; exit 1; }
}
