# shellcheck shell=sh
# Recordings as people make them, with nothing left out. It prints finished lines.

# The instructions of all living tasks so far. The module's builders are among them.
living() {
	cat /proc/[0-9]*/schedstat 2>/dev/null | awk '{ sum += $1 } END { printf "%.0f", sum }'
}

# total COMMAND...: prints the instructions of the whole machine, and the samples.
total() {
	before=$(living)
	quietly measure perf.data "$@" >numbers
	sleep 5
	tail -n 1 numbers | awk -v others=$(($(living) - before)) '{ printf "%.0f %d\n", $1 + others, $2 }'
}

# beside NAME PERIOD OUR-PROGRAM PEER'S-PROGRAM: the module starts without a table.
beside() {
	without_module
	sampling="-e cpu-clock -c $2 -o perf.data --"
	total sh -c "$3" >/dev/null
	bare="$(total sh -c "$3") $(total sh -c "$4")"
	# shellcheck disable=SC2086 # These are several words.
	peer=$(total perf record -g $sampling sh -c "$4")
	with_module
	# shellcheck disable=SC2086
	first=$(total sframe record $sampling sh -c "$3")
	check_complete
	# shellcheck disable=SC2086
	second=$(total sframe record $sampling sh -c "$3")
	echo "$bare $peer $first $second" | awk -v name="$1" '{
		peer = $5 - $3; first = $7 - $1; second = $9 - $1
		printf "%s: %.0f million for %d samples, perf record -g %.0f million for %d: %.2f; with tables built %.2f\n",
			name, first / 1e6, $8, peer / 1e6, $6, first / peer, second / peer
	}'
}

# storm_under RECORDER...
storm_under() {
	quietly "$@" -F 499 -o perf.data -- storm 500
}

forks() {
	without_module
	peer=$(storm_under perf record -q -N -B --no-bpf-event -e cpu-clock)
	with_module
	storm_under sframe record >/dev/null
	awk -v ours="$(storm_under sframe record)" -v peer="$peer" \
		'BEGIN { printf "a storm of forks: %.3f of those under perf without stacks\n", peer / ours }'
}

whole() {
	umount /proc/kallsyms
	# For the directory in which perf keeps its copies of files.
	export HOME="$PWD"
	for scene in steady random; do
		beside "32 deep, $scene" 200000 "deep-sframe $scene 1 32 19500000" "deep-fp $scene 1 32 19500000"
	done
	redis='redis-server --port 0 --unixsocket redis.socket --save "" >/dev/null & sleep 2
		redis-benchmark -s redis.socket -c 1 -P 16 -n 40000 -r 1000 -t set,get,zadd,hset -q >/dev/null
		redis-cli -s redis.socket shutdown; wait'
	beside redis 100000 "$redis" "$redis"
	forks
}
