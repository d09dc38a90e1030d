#!/bin/sh
# Runs a command beside a throw-away Slurm from Debian (slurmctld slurmd slurm-client munge), with
# the nodes n1, n2 and so on, whose CPUs SLURM_NODE_CPUS lists. Each has SLURM_NODE_GPUS stand-in
# GPUs. SLURM_ACCOUNTING=yes adds the accounting daemon (slurmdbd mariadb-server), and SLURM_SETTING
# is one more line for slurm.conf. It needs root. Slurm listens on every address, so all of it runs
# in namespaces that have only loopback, and that take every process with them when they end.
set -eu
if [ -z "${SLURM_SANDBOX:-}" ]; then
    SLURM_SANDBOX=$(mktemp -d)
    export SLURM_SANDBOX
    trap 'rm -rf "$SLURM_SANDBOX"' EXIT
    unshare --net --pid --fork --kill-child --mount-proc "$0" "$@"
    exit
fi

home=$SLURM_SANDBOX
gpus=${SLURM_NODE_GPUS:-0}
export SLURM_CONF="$home/slurm.conf" PATH="$PATH:/usr/sbin"

await() {
    tries=0
    until "$@" > /dev/null 2>&1; do
        if [ $((tries += 1)) -gt 600 ]; then
            echo "Slurm did not start:" >&2
            tail "$home"/*.log >&2
            exit 1
        fi
        sleep 0.1
    done
}

are_nodes_idle() {
    [ "$(/usr/bin/sinfo --noheader -o %t/%D)" = "idle/$nodes" ]
}

start_accounting() {
    database="--no-defaults --user=root --datadir=$home/database --innodb-flush-log-at-trx-commit=0"
    mariadb-install-db $database > "$home/install.log"
    mariadbd $database --socket="$home/mariadb" --skip-grant-tables 2> "$home/mariadb.log" &
    await mariadb-admin --socket="$home/mariadb" ping
    cat > "$home/slurmdbd.conf" <<END
AuthInfo=socket=$home/munge
DbdHost=localhost
PidFile=$home/slurmdbd.pid
LogFile=$home/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
END
    chmod 600 "$home/slurmdbd.conf"
    cat >> "$SLURM_CONF" <<END
AccountingStorageType=accounting_storage/slurmdbd
AccountingStoragePass=$home/munge
AccountingStorageTRES=gres/gpu
JobAcctGatherType=jobacct_gather/linux
END
    slurmdbd
    await /usr/bin/sacctmgr list cluster
}

ip link set lo up
# Without an address besides 127.0.0.1, Slurm's name look-ups fail.
ip addr add 127.0.0.2/8 dev lo
chmod 755 "$home"
mkdir "$home/state"
mungekey --create --keyfile "$home/munge.key"
munged --force --key-file "$home/munge.key" --socket "$home/munge" --pid-file "$home/munge.pid" \
    --log-file "$home/munge.log" --seed-file "$home/munge.seed"
cat > "$SLURM_CONF" <<END
ClusterName=xce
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
GresTypes=gpu
MaxArraySize=10001
# These give Slurm its best rate for short jobs.
SchedulerType=sched/builtin
PriorityType=priority/basic
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
Epilog=/bin/true
${SLURM_SETTING:-}
END
for gpu in $(seq "$gpus"); do
    mknod "$home/gpu$((gpu - 1))" c 1 3
    echo "Name=gpu File=$home/gpu$((gpu - 1))" >> "$home/gres.conf"
done
nodes=0
for cpus in ${SLURM_NODE_CPUS:-4 4}; do
    mkdir "$home/n$((nodes += 1))"
    echo "NodeName=n$nodes NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((17000 + nodes))" \
        "CPUs=$cpus RealMemory=4096 $([ "$gpus" = 0 ] || echo "Gres=gpu:$gpus")" >> "$SLURM_CONF"
done
echo "PartitionName=normal Nodes=ALL Default=YES" >> "$SLURM_CONF"
if [ "${SLURM_ACCOUNTING:-}" = yes ]; then start_accounting; fi
slurmctld
for node in $(seq $nodes); do slurmd -N "n$node"; done
await are_nodes_idle
"$@"
