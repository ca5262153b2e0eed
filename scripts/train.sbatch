#!/bin/bash
# Train under Slurm, one task per GPU, and go back into the queue when the time runs out:
#   sbatch [--nodes=4 ...] scripts/train.sbatch loss=rnnt data=files data.train=PATH ...
# Submit it with the environment active, from a directory that every node can see.
# With CONFORMER_IMAGE=PATH in the environment, each task runs in that Apptainer image instead.
#SBATCH --job-name=conformer
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time for a validation, a step and a checkpoint.
#SBATCH --signal=USR1@300
set -u
export PYTHONUNBUFFERED=1

if [ -n "${CONFORMER_IMAGE:-}" ]; then
    # Slurm signals every process of a task. That would end a FUSE helper, and unmount the image
    # before the run has saved. With --unsquash and --underlay, Apptainer starts none.
    command=(apptainer run --nv --no-eval --unsquash --underlay "$CONFORMER_IMAGE" asr-train)
else
    command=(asr-train)
    # Many ranks compiling into one network directory corrupt or stall it, so each node has its own.
    scratch="${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/conformer-recipe-$(id -u)"
    export NUMBA_CACHE_DIR="${NUMBA_CACHE_DIR:-$scratch/numba}"
    export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$scratch/triton}"
fi

# srun does not inherit --cpus-per-task in every version of Slurm. Once one task has ended, the
# others get a minute: a failed rank does not leave them waiting.
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} --wait=60 "${command[@]}" "$@"
status=$?
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
