#!/bin/bash
# Run a command beside a throwaway one-node SLURM on loopback, as an ordinary user:
#   scripts/with-slurm.sh pytest tests/test_configs.py
# Needs Debian's slurmctld, slurmd, slurm-client and munge.
set -euo pipefail

scratch=$(mktemp -d)
node=$(hostname -s)
mkdir "$scratch"/{state,spool}
chmod 755 "$scratch" # munge insists that its socket can be reached.
export PATH="$PATH:/usr/sbin" SLURM_CONF="$scratch/slurm.conf" STREAMPCA_TEST_SLURM=1

echo CgroupPlugin=cgroup/v1 > "$scratch/cgroup.conf"
cat > "$SLURM_CONF" << EOF
ClusterName=streampca
NodeName=$node NodeAddr=127.0.0.1 CPUs=4 RealMemory=4000
PartitionName=compute Nodes=$node Default=YES State=UP
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
ReturnToService=2

SlurmctldHost=$node(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$scratch/munge.sock

ProctrackType=proctrack/pgid
TaskPlugin=task/none
MailProg=/bin/true
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool
SlurmctldPidFile=$scratch/slurmctld.pid
SlurmdPidFile=$scratch/slurmd.pid
EOF

daemons=()
start() {
    "$@" >> "$scratch/daemons.log" 2>&1 &
    daemons=("$!" "${daemons[@]}")
}
stop() {
    scancel --me || true
    for daemon in "${daemons[@]}"; do
        kill "$daemon" && wait "$daemon" || true
    done
    rm -rf "$scratch"
}
trap stop EXIT

mungekey --create --keyfile "$scratch/munge.key"
start munged --foreground --key-file "$scratch/munge.key" --socket "$scratch/munge.sock" \
    --pid-file "$scratch/munge.pid" --seed-file "$scratch/munge.seed"
sleep 1
start slurmctld -D -c
start slurmd -D
until [[ $(timeout 3 sinfo --noheader --format %t 2> /dev/null) == idle ]]; do
    ((SECONDS < 60)) || { tail "$scratch/daemons.log" >&2 && exit 1; }
    sleep 0.5
done
"$@"
