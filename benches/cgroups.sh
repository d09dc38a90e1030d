#!/bin/sh
# The launch rate with and without cgroups, as a share of a spawn loop's, in interleaved rounds. It
# needs XCE on PATH, and a host that gives a worker cgroups. tests/hosts/run.py runs it in a guest.
#
#   cc -O2 -pthread benches/c/spawn_loop.c -o loop && benches/cgroups.sh ./loop [TASKS [ROUNDS]]
set -eu

loop=$(realpath "$1") tasks=${2:-10000} rounds=${3:-5} slots=$(nproc)
cd "$(mktemp -d -p /var/tmp)"
trap 'for each in true false; do xcectl --access $each/admin.access shutdown; done; wait; rm -r "$PWD"' EXIT

milliseconds() {
    began=$(date +%s%N)
    "$@" > /dev/null
    echo $((($(date +%s%N) - began) / 1000000))
}
array() {
    xcectl --access "$1/admin.access" submit --wait --array "1-$2" --mem 64M --stdout none -- /bin/true
}

for cgroup in true false; do
    printf '%s\n' "state_dir = '$cgroup'" "listen = '127.0.0.1:0'" "[local_worker]" "cgroup = $cgroup" \
        > $cgroup.conf
    xced -c $cgroup.conf > $cgroup.log 2>&1 &
    until grep -q 'ready on' $cgroup.log; do kill -0 $! && sleep 0.2; done
    array $cgroup 100 > /dev/null
done
echo "$tasks tasks on $slots slots: the loop's tasks/s, and XCE's share with cgroups and by sampling"
for _ in $(seq "$rounds"); do
    alone=$(milliseconds "$loop" "$tasks" "$slots")
    with=$(milliseconds array true "$tasks")
    without=$(milliseconds array false "$tasks")
    awk "BEGIN { printf \"%.0f %.2f %.2f\n\", $tasks * 1000 / $alone, $alone / $with, $alone / $without }"
done
