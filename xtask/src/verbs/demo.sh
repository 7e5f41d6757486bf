# shellcheck shell=sh
# The guest's half of `cargo xtask demo`.

record_lua() {
	echo "\$ sframe record $* -- lua demo.lua" >&2
	sframe record "$@" -- /tests/workloads/lua /tests/workloads/demo.lua
}

# The trees are of the interpreter alone, without the time that it spends in the kernel.
record_lua -e cpu-clock:u --sources fp -o fp.data
record_lua -e cpu-clock:u -o perf.data

sframe report -i fp.data --threshold 5 -o fp.txt
sframe report --threshold 5 -o sframe.txt
sframe report --format svg -o lua.svg
