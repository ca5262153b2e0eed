#!/bin/bash
# Run a command with a private Slurm cluster on loopback: scripts/local_slurm.sh COMMAND...
# Its one node declares two GPUs, which are placeholder devices: Slurm only assigns them to tasks.
set -euo pipefail
state=$(mktemp -d)
daemons=()
stop_cluster() {
    scancel --quiet --full --signal=KILL --partition=local || true
    kill "${daemons[@]}"
    wait
    rm -rf "$state"
}
export SLURM_CONF="$state/slurm.conf"
trap stop_cluster EXIT

find_free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

chmod 755 "$state"
mkdir "$state/spool"
echo "Name=gpu File=/dev/zero,/dev/full" >"$state/gres.conf"
cat >"$SLURM_CONF" <<CONFIG
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$(find_free_port)
SlurmdPort=$(find_free_port)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$state/munge.socket,cred_expire=10
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
GresTypes=gpu
$(slurmd -C | head -1) NodeAddr=127.0.0.1 Gres=gpu:2
PartitionName=local Nodes=ALL Default=YES
CONFIG

mungekey --create --keyfile "$state/munge.key"
munged --foreground --socket "$state/munge.socket" --key-file "$state/munge.key" \
    --pid-file "$state/munged.pid" --seed-file "$state/munged.seed" 2>"$state/munged.log" &
daemons+=($!)
sleep 1
for daemon in slurmctld slurmd; do
    "$daemon" -D 2>"$state/$daemon.log" &
    daemons+=($!)
done
timeout 60 srun --quiet true || { tail "$state"/*.log; exit 1; }
"$@"
