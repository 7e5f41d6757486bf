# shellcheck shell=sh
# What `sframe agent` costs. It prints finished lines.

# field PID NAME: a number of /proc/PID/status.
field() {
	awk -v name="$2:" '$1 == name { print $2 }' "/proc/$1/status"
}

# The kilobytes of the kernel's that the module can have taken.
kernel_memory() {
	echo 3 >/proc/sys/vm/drop_caches
	awk '$1 == "SUnreclaim:" || $1 == "VmallocUsed:" { sum += $2 } END { print sum }' /proc/meminfo
}

# The instructions of all threads of a process so far.
spent() {
	cat "/proc/$1"/task/*/schedstat | awk '{ sum += $1 } END { printf "%.0f", sum }'
}

start_agent() {
	rm -rf profiles
	sframe agent --dir profiles "$@" 2>log &
	agent=$!
}

stop_agent() {
	kill "$agent"
	wait "$agent" || { cat log >&2; exit 1; }
}

# Leaves ten processes of each of the 100 largest programs that will linger.
populate() {
	count=0
	for program in $(find /usr/bin /usr/sbin -type f -size +20k -exec stat -c '%s %n' {} + | sort -rn | cut -d ' ' -f 2); do
		case $program in */sframe | */busybox) continue ;; esac
		[ "$(head -c 4 "$program" | tail -c 3)" = ELF ] || continue
		LD_PRELOAD=$PROGRAMS/linger.so "$program" --version >/dev/null 2>&1 </dev/null &
		sleep 2
		if [ "$(pgrep -P $! | wc -l)" -eq 9 ]; then
			count=$((count + 1))
		else
			kill -9 $! 2>/dev/null || :
		fi
		[ $count -lt 100 ] || return 0
	done
	echo "only $count programs linger" >&2
	exit 1
}

# Keeps the CPU busy for about 40 seconds, and prints the nanoseconds that this took.
work() {
	deep-sframe steady 1 32 400000000
}

# share NAME NANOSECONDS: says what part of a run was not in the bare one.
share() {
	awk -v name="$1" -v time="$2" -v bare="$bare" 'BEGIN { printf "%s: %.3f%% of all instructions\n", name, (time - bare) * 100 / time }'
}

with_many_processes() {
	populate
	without_module
	sleep 20
	# The kernel still has work left from starting them.
	work >/dev/null
	bare=$(work)
	share "the bare run again" "$(work)"
	before=$(kernel_memory)
	with_module
	start_agent
	sleep 15
	echo "agent's start and first interval: $(($(spent $agent) / 1000000)) million instructions"
	sleep 120
	share "agent and module, while they meet the program" "$(work)"
	start=$(spent $agent)
	time=$(work)
	own=$(($(spent $agent) - start))
	share "agent and module" "$time"
	share "the agent's threads in that, by the scheduler's count" $((bare + own))
	sleep 300
	echo "agent's peak, with $(pgrep . | wc -l) processes: $(($(field $agent VmHWM) * 1024 / 1000000)) MB"
	echo "module's share: $((($(kernel_memory) - before) * 1024 / 1000000)) MB"
	stop_agent
	start_agent --off-cpu
	sleep 120
	work >/dev/null
	share "the same with --off-cpu" "$(work)"
	stop_agent

	without_module
	perf record -q -a -g -F 19 -o perf.data 2>log &
	sleep 60
	time=$(work)
	kill -INT $!
	wait $! || :
	share "perf record -a -g -F 19" "$time"
	share "the same with perf script" $((time + $(measure none sh -c 'perf script -i perf.data >/dev/null 2>&1' | cut -d ' ' -f 1)))
}

# Three fresh programs a second, each in a cgroup of its own, and now and then a Python.
with_churn() {
	start_agent
	for minute in $(seq 30); do
		churner 180 5 300
		python3 -S -c 'def spin(): return sum(range(1000))
for _ in range(1000): spin()'
		sleep 4
		[ $((minute % 5)) -ne 0 ] ||
			echo "agent after $minute minutes of churn: $(field $agent VmRSS) KiB, $(find /proc/$agent/fd -type l | wc -l) descriptors"
	done
	stop_agent
}

# A sample counts if its stack is whole, and no frame goes by its file alone.
with_short_processes() {
	start_agent
	sleep 5
	churner 400 50 3
	for _ in $(seq 60); do
		sqlite3 :memory: 'with recursive c(x) as (select 1 union all select x + 1 from c limit 45000) select sum(x) from c' >/dev/null
	done
	stop_agent
	for name in 'brief-*' sqlite3; do
		sframe report -i profiles --comm "$name" --format folded >stacks
		complete=$(sframe report -i profiles --comm "$name" | grep -o '[0-9.]*% of user stacks complete')
		awk -v name="$name" -v complete="$complete" '
			{ all += $NF } !/;\[/ { named += $NF }
			END { printf "processes of 50 ms, %s: %d of %d samples named, %s\n", name, named, all, complete }
		' stacks
	done
}

agent() {
	umount /proc/kallsyms
	# As systemd does. Until then, the kernel reports no new cgroup.
	echo +pids >/sys/fs/cgroup/cgroup.subtree_control
	with_module
	with_short_processes
	with_churn
	with_many_processes
}
