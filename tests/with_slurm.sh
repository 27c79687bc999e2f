#!/usr/bin/env bash
# Build ./config.yaml through a real one-node SLURM, in a network namespace that has only loopback.
# Usage, as root: with_slurm.sh PYTHON [OPTION...].
# On the way, one running job is killed and one is requeued.
# Needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
set -euo pipefail
if [ "${1:-}" != --inside ]; then
  exec unshare --net --mount --pid --fork --mount-proc "$0" --inside "$@"
fi
python=$2
unset OMP_NUM_THREADS # nproc would obey it.
ip link set lo up
ip address add 127.0.0.2/8 dev lo

# The job-step plugin drops SLURM_CONF, so the file must be in its usual place. These mounts are private.
mount -t tmpfs none /etc/slurm
mount -t tmpfs none /run
state=/run/slurm-test
mkdir -p $state/{control,node} /run/munge
cat >/etc/slurm/slurm.conf <<CONF
ClusterName=prepad
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
StateSaveLocation=$state/control
SlurmdSpoolDir=$state/node
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
AuthInfo=cred_expire=5
SchedulerParameters=batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=$(nproc) RealMemory=4000
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF
mungekey --create --keyfile $state/munge.key
munged --force --key-file $state/munge.key --log-file $state/munge.log --seed-file $state/munge.seed
slurmctld
slurmd
for _ in $(seq 30); do
  [ "$(sinfo --noheader --format %t 2>/dev/null)" = idle ] && break
  sleep 1
done

# Do this to the first running job after the given one.
disturb() {
  until job=$(squeue --noheader --states running --format %i | head -1) && [ "${job:-0}" -gt "$1" ] &&
    [ -n "$(squeue --noheader --steps --jobs "$job" --format %i | grep -F .0)" ] && "${@:3}" "$job"; do
    sleep 0.2
  done
  echo "$2 job $job"
}
(disturb 5 killed scancel --full --signal KILL && disturb 15 requeued scontrol requeue) &

# The daemons end with this shell, which is the first process of its PID namespace.
"$python" -m pipeline.cli build --verbose --workflow-profile slurm --cores "$(nproc)" "${@:3}" --slurm-no-account \
  --slurm-status-command squeue --slurm-init-seconds-before-status-checks 7 --seconds-between-status-checks 1
