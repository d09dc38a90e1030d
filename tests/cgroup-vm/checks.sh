#!/bin/busybox sh
# The first process of the guest that ../cgroup-vm.sh boots. It runs every check twice: on a root
# worker with `cgroup = true`, and on an ordinary user's worker in a delegated subtree. The jobs are
# that user's both times.
[ $$ = 1 ] || { echo "this runs only as a guest's init; use cgroup-vm.sh" >&2; exit 2; }

/bin/busybox --install -s /bin
export PATH=/bin HOME=/tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mount -t tmpfs -o mode=1777 tmp /tmp
mount -t cgroup2 -o nsdelegate cgroup2 /sys/fs/cgroup
echo '+memory +cpu +pids' > /sys/fs/cgroup/cgroup.subtree_control
ip link set lo up
printf '%s\n' root:x:0:0::/tmp:/bin/sh alice:x:1000:1000::/tmp:/bin/sh > /etc/passwd
printf '%s\n' root:x:0: alice:x:1000: > /etc/group
cd /tmp

# Polls a command, for a minute or more.
eventually() {
    for _ in $(seq 300); do "$@" && return; sleep 0.2; done
    echo "gave up waiting for: $*"
    return 1
}
# The values of a key in the JSON on stdin, one on each line.
values() { tr -d ' \n"' | grep -o "[{,]$1:[^],}]*" | cut -d: -f2; }
shown() { xcectl --json show "$job" | values "$1"; }
has() { [ "$(shown "$1" | head -n 1)" = "$2" ]; }
host_has() { [ "$(xcectl --json hosts | values "$1")" = "$2" ]; }
# Takes options and then a shell command, and sets `job`.
submit() { job=$(xcectl submit $1 -- sh -c "$2"); }
ends_with() { xcectl wait --timeout 2m "$job"; has "$1" "$2"; }
is_gone() { ! grep -qs '^State:.[^Z]' "/proc/$(cat "$1")/status"; }
is_frozen() { grep -qs 'frozen 1' "$subtree"/xce-job-*/cgroup.events; }
has_no_job_cgroup() { ! ls -d "$subtree"/xce-job-* 2> /dev/null; }
allocate() { echo "dd if=/dev/zero of=/dev/null bs=$1 count=1"; }
# Leaves the session, loses its parent, clears its environment, and ignores TERM.
escape() { echo "(env -i setsid sh -c 'trap \"\" TERM; echo \$\$ > $1; exec sleep 999' &)"; }
await() { echo "until [ -s $1 ]; do sleep 0.2; done"; }

# Starts the worker in a cgroup, as a service manager would.
start_worker() {
    rm -f worker.log
    sh -c "echo \$\$ > $1/cgroup.procs && exec su $user -c 'exec xce-worker -c worker.conf'" \
        > worker.log 2>&1 &
    echo $! > worker.pid
    eventually grep -qs joined worker.log
}

hosts_says_cgroup() { host_has containment cgroup && xcectl hosts | grep cgroup; }

the_subtrees_limit_is_the_hosts_memory() { host_has mem $((600 << 20)); }

only_the_job_is_in_its_cgroup() {
    submit '' 'cat /proc/self/cgroup > own; cat /proc/$PPID/cgroup > shepherds'
    ends_with state done && grep /xce-job- own && grep /xce-daemons shepherds
}

too_much_memory_ends_the_whole_job() {
    submit '--mem 32M' "$(allocate 100M); sleep 999"
    ends_with code out_of_memory
}

the_smallest_limit_harms_only_the_job() {
    submit '--mem 1M' "$(allocate 10M)"
    ends_with code out_of_memory && host_has state ok
}

the_peak_is_recorded() {
    submit '--mem 128M' "$(allocate 64M)"
    ends_with state done || return
    peak=$(($(shown peak_mem) >> 20))
    [ "$peak" -ge 64 ] && [ "$peak" -lt 80 ]
}

memory_grows_until_the_job_fits() {
    submit '--mem 24M --mem-growth 2' "$(allocate 64M)"
    ends_with state done && has attempt 3 && shown mem | grep $((96 << 20))
}

a_time_limit_ends_the_job() {
    submit '--time 1s' 'trap "" TERM; sleep 999'
    ends_with code time_limit
}

suspend_freezes_and_resume_thaws() {
    submit '' "echo > begun; $(await thawed)"
    eventually test -s begun && xcectl suspend "$job" && eventually is_frozen || return
    echo > thawed
    has state suspended && xcectl resume "$job" && ends_with state done
}

a_frozen_job_can_be_cancelled() {
    submit '' 'echo $$ > frozen; sleep 999'
    eventually test -s frozen && xcectl suspend "$job" && eventually is_frozen || return
    xcectl cancel "$job" && ends_with state cancelled && is_gone frozen
}

an_escaping_descendant_dies_with_its_job() {
    submit '' "$(escape escaper); $(await escaper)"
    ends_with state done && is_gone escaper
}

a_killed_shepherd_leaves_nothing() {
    submit '' "echo \$PPID > shepherd; $(escape orphan); sleep 999"
    eventually test -s orphan && kill -9 "$(cat shepherd)" || return
    ends_with code host_lost && is_gone orphan
}

a_restarted_worker_adopts_the_job_and_its_limit() {
    submit '--mem 32M' "echo > first; $(await adopted); exit 7"
    first=$job
    submit '--mem 32M' "echo > second; $(await adopted); $(allocate 100M)"
    eventually test -s first -a -s second && kill -9 "$(cat worker.pid)" || return
    # The subtree now hands a controller down, so the kernel lets processes only into its leaves.
    eventually is_gone worker.pid && start_worker "$subtree/xce-daemons" || return
    echo > adopted
    ends_with code out_of_memory && job=$first && ends_with exit_code 7 && has attempt 1
}

an_array_of_short_tasks_runs() {
    submit '--array 1-60 --mem 32M --stdout none' true
    ends_with state done
}

no_cgroup_is_left_behind() {
    eventually has_no_job_cgroup && kill "$(cat worker.pid)" || return
    eventually grep -q 'populated 0' "$subtree/cgroup.events" && rmdir "$subtree/xce-daemons" "$subtree"
}

failures=0
check() {
    if "$@" > /tmp/check.log 2>&1; then
        echo "pass  $user: $1" | tr _ ' '
    else
        echo "FAIL  $user: $1" | tr _ ' '
        failures=$((failures + 1))
        { cat /tmp/check.log; tail -n 5 worker.log; xcectl why "$job"; xcectl cancel --all; } 2>&1 |
            sed 's/^/      /'
    fi
}

echo "Linux $(uname -r)"
for user in root alice; do
    mkdir -m 1777 "/tmp/$user" && cd "/tmp/$user"
    printf '%s\n' "state_dir = 'state'" "listen = '127.0.0.1:0'" "kill_grace = '1s'" \
        "heartbeat_interval = '20s'" '[local_worker]' 'enabled = false' > controller.conf
    xced -c controller.conf > controller.log 2>&1 &
    controller=$!
    eventually grep -qs 'ready on' controller.log
    export XCE_ACCESS="$PWD/state/admin.access"
    xcectl access issue --role worker -o worker.access 2> /dev/null
    xcectl access issue --role client --name alice -o alice.access 2> /dev/null
    export XCE_ACCESS="$PWD/alice.access"
    printf '%s\n' "access = 'worker.access'" "state_dir = 'worker'" "name = 'guest'" 'cpus = 2' \
        > worker.conf

    subtree=/sys/fs/cgroup/$user
    mkdir "$subtree"
    echo 600M > "$subtree/memory.max"
    if [ $user = root ]; then
        echo 'cgroup = true' >> worker.conf
    else
        chown $user worker.access "$subtree" "$subtree/cgroup.procs" "$subtree/cgroup.threads" \
            "$subtree/cgroup.subtree_control"
    fi

    check start_worker "$subtree"
    check hosts_says_cgroup
    check the_subtrees_limit_is_the_hosts_memory
    check only_the_job_is_in_its_cgroup
    check too_much_memory_ends_the_whole_job
    check the_smallest_limit_harms_only_the_job
    check the_peak_is_recorded
    check memory_grows_until_the_job_fits
    check a_time_limit_ends_the_job
    check suspend_freezes_and_resume_thaws
    check a_frozen_job_can_be_cancelled
    check an_escaping_descendant_dies_with_its_job
    check a_killed_shepherd_leaves_nothing
    check a_restarted_worker_adopts_the_job_and_its_limit
    check an_array_of_short_tasks_runs
    check no_cgroup_is_left_behind
    kill $controller
done

if [ $failures = 0 ]; then echo 'all checks passed'; else echo "$failures checks failed"; fi
poweroff -f
