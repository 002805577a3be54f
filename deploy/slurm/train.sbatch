#!/usr/bin/env bash
# sbatch [--nodes=N --gpus-per-node=8 ...] deploy/slurm/train.sbatch [perdure's flags] script.py [arguments]
#
# Five minutes before the time limit the job saves, and goes back into the queue until it has finished.
#SBATCH --job-name=perdure
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0  # all of it, which --exclusive does not give
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A requeued job keeps its id. Set this yourself to go on with another job's run.
export PERDURE_RUN_DIR=${PERDURE_RUN_DIR:-$SLURM_SUBMIT_DIR/perdure-runs/slurm-$SLURM_JOB_ID}
PERDURE_JOB_SECRET=$(head --bytes=24 /dev/urandom | base64)
export PERDURE_JOB_SECRET
export SLURM_OOM_KILL_STEP=0  # a site may have one OOM kill end the whole step, and perdure recovers from it

# After any OOM kill in the step, srun exits with 1 whatever its tasks did. So each task leaves a file here, named after
# its daemon's exit code.
codes=$(mktemp --directory "$SLURM_SUBMIT_DIR/.perdure-exit-codes-XXXXXX")
trap 'rm -rf "$codes"' EXIT

task() {
    perdure run --shutdown-timeout=240 "${@:2}" &
    daemon=$!
    for signal in HUP INT TERM USR1 USR2; do  # SLURM may signal only the task's own process
        trap "kill -$signal $daemon 2>/dev/null" "$signal"
    done
    while kill -0 "$daemon" 2>/dev/null; do  # a signal interrupts `wait`
        wait "$daemon"
    done
    wait "$daemon"
    code=$?
    touch "$1/$code"
    exit "$code"
}

# The daemons read their hosts, ranks and rendezvous from SLURM's variables. None is to be killed because another has
# exited: it may still be writing the checkpoint.
code=0
srun --kill-on-bad-exit=0 --wait=0 --cpu-bind=none bash -c "$(declare -f task); task \"\$@\"" perdure "$codes" "$@" ||
    code=$?

finished=0 stopped=3 out_of_time=$((128 + $(kill -l USR1)))
for outcome in "$finished" "$stopped" "$out_of_time"; do
    if ls "$codes" | grep --quiet --line-regexp "$outcome"; then  # NFS refreshes a folder when it is listed
        code=$outcome
        break
    fi
done

if ((code == out_of_time)); then
    # One task of an array has the array's own id, and that id alone would requeue them all.
    if [[ -v SLURM_ARRAY_TASK_ID ]]; then
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$code"
