#!/bin/bash
# Usage: sbatch examples/slurm.sh PROGRAM ARGS...
#
# Trains until the time is nearly up, saves, and queues itself again until the run is complete.
# Flags given to sbatch override these.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# Without --mpi=pmix the tasks cannot find each other, and refuse to run.
srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  "$@" --threads "$SLURM_CPUS_PER_TASK" --checkpoint-dir "states-$SLURM_JOB_ID"
status=$?

# 75 says that the ranks have saved and stopped on request.
if ((status == 75)); then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
