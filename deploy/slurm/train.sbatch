#!/usr/bin/env bash
# sbatch [--nodes=N --gpus-per-node=8 ...] deploy/slurm/train.sbatch [perdure's flags] script.py [arguments]
#
# Five minutes before the time limit the job saves, and goes back into the queue until it has finished.
#SBATCH --job-name=perdure
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A requeued job keeps its id. Set this yourself to go on with another job's run.
export PERDURE_RUN_DIR=${PERDURE_RUN_DIR:-$SLURM_SUBMIT_DIR/perdure-runs/slurm-$SLURM_JOB_ID}
PERDURE_JOB_SECRET=$(head --bytes=24 /dev/urandom | base64)
export PERDURE_JOB_SECRET

# The daemons read their hosts, ranks and rendezvous from SLURM's variables. None is to be killed because another has
# exited: it may still be writing the checkpoint.
code=0
srun --kill-on-bad-exit=0 --wait=0 --cpu-bind=none perdure run --shutdown-timeout=240 "$@" || code=$?

if ((code == 128 + $(kill -l USR1))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
