#!/bin/sh
# Runs a command beside a throw-away Slurm from Debian (slurmctld slurmd slurm-client munge), with
# the nodes n1, n2 and so on, whose CPUs SLURM_NODE_CPUS lists. SLURM_SETTING is one more line for
# slurm.conf. It needs root. Slurm listens on every address, so all of it runs in namespaces that
# have only loopback, and that take every process with them when they end.
set -eu
if [ -z "${SLURM_SANDBOX:-}" ]; then
    SLURM_SANDBOX=$(mktemp -d)
    export SLURM_SANDBOX
    trap 'rm -rf "$SLURM_SANDBOX"' EXIT
    unshare --net --pid --fork --kill-child --mount-proc "$0" "$@"
    exit
fi

home=$SLURM_SANDBOX
export SLURM_CONF="$home/slurm.conf" PATH="$PATH:/usr/sbin"
ip link set lo up
# Without an address besides 127.0.0.1, Slurm's name look-ups fail.
ip addr add 127.0.0.2/8 dev lo
chmod 755 "$home"
mkdir "$home/state"
mungekey --create --keyfile "$home/munge.key"
munged --force --key-file "$home/munge.key" --socket "$home/munge" --pid-file "$home/munge.pid" \
    --log-file "$home/munge.log" --seed-file "$home/munge.seed"
cat > "$SLURM_CONF" <<END
ClusterName=real
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthInfo=socket=$home/munge
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/%n.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
Licenses=tool:2
MaxArraySize=10001
# These give Slurm its best rate for short jobs.
SchedulerType=sched/builtin
PriorityType=priority/basic
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
Epilog=/bin/true
${SLURM_SETTING:-}
END
nodes=0
for cpus in ${SLURM_NODE_CPUS:-4 4}; do
    mkdir "$home/n$((nodes += 1))"
    echo "NodeName=n$nodes NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((17000 + nodes))" \
        "CPUs=$cpus RealMemory=4096" >> "$SLURM_CONF"
done
echo "PartitionName=normal Nodes=ALL Default=YES" >> "$SLURM_CONF"
slurmctld
for node in $(seq $nodes); do slurmd -N "n$node"; done
tries=0
until [ "$(/usr/bin/sinfo --noheader -o %t/%D 2> /dev/null)" = "idle/$nodes" ]; do
    if [ $((tries += 1)) -gt 300 ]; then
        echo "Slurm did not start:" >&2
        tail "$home"/*.log >&2
        exit 1
    fi
    sleep 0.1
done
"$@"
