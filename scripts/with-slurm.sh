#!/usr/bin/env bash
# Runs a command beside a Slurm of its own, with one node on loopback, and leaves nothing behind.
# It needs the programs of Debian's slurmctld, slurmd, slurm-client and munge, and no systemd or cgroups.
set -euo pipefail
PATH=$PATH:/usr/sbin
hash munged slurmctld slurmd sbatch

user=$(id -un)
host=$(hostname -s)
# Slurm listens on every address, or else on that of the host's name.
address=$(getent ahostsv4 "$(hostname)" | awk 'NR == 1 { print $1 }') || true
if [[ $address != 127.* ]]; then
    echo "Slurm would not be on loopback; give $(hostname) the address 127.0.1.1 in /etc/hosts." >&2
    exit 1
fi

scratch=$(mktemp -d)
daemons=()
export SLURM_CONF=$scratch/slurm.conf

# Polls a command for up to a minute.
await() {
    for _ in {1..300}; do
        "$@" && return
        sleep 0.2
    done
    echo "gave up waiting for: $*" >&2
    return 1
}
node_is_idle() { [[ $(sinfo --noheader --partition=day --format=%t 2>/dev/null) == idle ]]; }
queue_is_empty() { [[ -z $(squeue --noheader 2>/dev/null) ]]; }

clean_up() {
    local status=$?
    set +e
    if [[ -v is_up ]]; then
        scancel --user="$user" && await queue_is_empty
    fi
    ((status == 0)) || tail --lines=20 "$scratch"/*.log >&2
    kill "${daemons[@]}" 2>/dev/null
    wait
    rm -rf "$scratch"
}
trap clean_up EXIT

start() {
    "$@" >"$scratch/$1.log" 2>&1 &
    daemons+=($!)
}

read -r controller_port node_port < <(python3 -c '
import socket
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]))')

# A requeued job waits for cred_expire, which is two minutes by default.
cat >"$SLURM_CONF" <<END
ClusterName=loopback
SlurmctldHost=$host($address)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$user
SlurmdUser=$user
AuthType=auth/munge
AuthInfo=socket=$scratch/munge.socket,cred_expire=5
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool
SlurmctldPidFile=$scratch/slurmctld.pid
SlurmdPidFile=$scratch/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
ReturnToService=2
NodeName=$host NodeAddr=$address CPUs=2
PartitionName=day Nodes=ALL Default=YES
PartitionName=night Nodes=ALL
END
mkdir "$scratch"/{state,spool}
(umask 077 && head --bytes=128 /dev/urandom >"$scratch/munge.key")
chmod 755 "$scratch"

start munged --foreground --key-file="$scratch/munge.key" --socket="$scratch/munge.socket" \
    --pid-file="$scratch/munged.pid" --seed-file="$scratch/munged.seed"
await test -S "$scratch/munge.socket"
start slurmctld -D
start slurmd -D
await node_is_idle
is_up=yes

SKYSIFT_TEST_SLURM=$SLURM_CONF "$@"
