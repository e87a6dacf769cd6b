#!/usr/bin/env bash
# Runs the programs of scenarios.cpp as real jobs, and checks what they print and how they end.
# Usage: jobs_test.sh MPIRUN SCENARIOS CASE
# shellcheck disable=SC2317  # The cases are called by name.
set -euo pipefail

mpirun=$1
scenarios=$2
output=

fail() {
  printf 'FAILED: %s. The job printed:\n%s\n' "$1" "$output" >&2
  exit 1
}

# run succeeds|fails COMMAND...
run() {
  local status=0 outcome=succeeds
  output=$(timeout 25 "${@:2}" 2>&1) || status=$?
  ((status != 124)) || fail "the job hung"
  ((status == 0)) || outcome=fails
  [[ $outcome == "$1" ]] || fail "the status was $status"
  expect 0 Sanitizer
}

# job succeeds|fails RANKS SCENARIO
job() { run "$1" "$mpirun" -n "$2" "$scenarios" "$3"; }

# expect COUNT PATTERN: that many lines match.
expect() {
  local count
  count=$(grep -cE -- "$2" <<<"$output") || true
  ((count == $1)) || fail "$count lines match '$2', not $1"
}

case_no_launcher() {
  SLURM_NTASKS=4 run succeeds "$scenarios" sum
  expect 1 '^sum 1 of 1 ranks$'
  expect 1 '^mpi 0'
  run fails "$scenarios" fail_alike
  expect 1 '^bad flag$'
  for variable in WORLD_SIZE=2 RANK=1 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=3; do
    run fails env "$variable" "$scenarios" sum
    expect 1 "$variable .* mpirun"
  done
  WORLD_SIZE=2 job fails 1 sum
  expect 1 'WORLD_SIZE=2 .* mpirun'
  LOCKSTEP_TIMEOUT=soon run fails "$scenarios" sum
  expect 1 "LOCKSTEP_TIMEOUT: 'soon'"
  LOCKSTEP_HEARTBEAT_TIMEOUT=-1 run fails "$scenarios" sum
  expect 1 "LOCKSTEP_HEARTBEAT_TIMEOUT: '-1'"
}

case_error_caught_by_all() {
  job succeeds 3 catch_a_mismatch
  expect 3 '^caught$'
}

# Where MPI is started, it finds no launcher that it knows and takes the process to be alone.
case_foreign_launchers() {
  export OMPI_MCA_ess_singleton_isolated=1
  for variable in PMI_ID=1 PMI_RANK=1 PMI_SIZE=2 MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 PALS_RANKID=3 \
    PALS_LOCAL_SIZE=4 MPIRUN_NPROCS=2 FLUX_JOB_SIZE=2 HOROVOD_RANK=1 PET_NNODES=1:4 PET_NODE_RANK=1; do
    run fails env "$variable" "$scenarios" sum
    expect 1 "^(rank .: )?Group::world: $variable .* mpirun"
  done
  run fails env PMI_RANK=0 PMI_SIZE=2 "$scenarios" wrap_mpi_world
  expect 1 'from_mpi: PMI_SIZE=2 '
  run succeeds env PALS_RANKID=0 PALS_LOCAL_SIZE=1 PET_NNODES=1 "$scenarios" sum
  expect 1 '^sum 1 of 1 ranks$'
}

case_forked_child() {
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  STATES=$folder/states LOCKSTEP_VERDICT_FILE=$folder/verdict job succeeds 2 fork_in_mid_run
  expect 2 '^child 0 ended with 0$'
  expect 4 '^child [12] ended with 1$'
  expect 2 "^Group: a child of fork.. cannot use its parent's group"
  expect 2 "^Loader: a child of fork.. cannot use its parent's"
  expect 6 '^sum 3 of 2 ranks$'
  [[ -d $folder/states/step-000000009 ]] || fail "the last state is missing"
  [[ ! -e $folder/verdict ]] || fail "a child's failure was taken for the job's"
}

case_started_program() {
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  export SCENARIOS=$scenarios OMPI_MCA_ess_singleton_isolated=1
  # shellcheck disable=SC2016  # The shell of system() expands these.
  local -r alone='"$SCENARIOS" sum' failing='"$SCENARIOS" fail_alike' with_mpi='"$SCENARIOS" wrap_mpi_world' \
    grandchild='COMMAND="\"\$SCENARIOS\" sum" "$SCENARIOS" start_program'
  COMMAND="$alone && $with_mpi && $grandchild && $failing" WORLD_SIZE=2 \
    LOCKSTEP_VERDICT_FILE=$folder/verdict job succeeds 2 start_program
  expect 8 '^sum 1 of 1 ranks$'
  expect 2 '^bad flag$'
  expect 2 '^the program ended with 1$'
  expect 2 '^sum 3 of 2 ranks$'
  [[ ! -e $folder/verdict ]] || fail "a child's failure was taken for the job's"
}

case_cores_are_shared() {
  unset OMP_NUM_THREADS
  local share=$(($(nproc) / 2))
  job succeeds 2 sum
  expect 2 '^sum 3 of 2 ranks$'
  expect 2 "^mpi 1, threads $((share > 0 ? share : 1))$"
}

case_guest() {
  for level in single multiple; do
    job succeeds 3 "guest_$level"
    expect 2 '^sum 3 of 2 ranks$'
    expect 1 '^sum 1 of 1 ranks$'
    expect 3 '^mail 42$'
  done
  job fails 2 finalize_early
  expect 1 '^barrier: rank 1 has called MPI_Finalize.* \(host '
  expect 1 '^lockstep: rank 1 has called MPI_Finalize, but is still needed in barrier '
}

case_early_exit() {
  job fails 3 return_early
  expect 1 'has exited'
  expect 1 '^lockstep: rank 1 has exited with status 0, but is still needed in barrier '
  job fails 2 exit_early
  expect 1 '^lockstep: rank 1 has exited with status 3, '
  job succeeds 2 finish_alone
  expect 1 '^finished alone$'
}

case_timeout() {
  LOCKSTEP_TIMEOUT=0.5 job fails 2 stall
  expect 1 '^lockstep: waited 0.5 s: rank 1 is alive but has not joined barrier'
  LOCKSTEP_TIMEOUT=1 job fails 3 stall_at_the_end_of_a_chain
  expect 1 '^lockstep: waited 1 s: rank 2 is alive but has not joined barrier'
  expect 0 '^lockstep: .*rank [01]'
}

case_one_message() {
  job fails 3 fail_alike
  expect 1 'bad flag'
  expect 1 '^bad flag$'
  job fails 3 fail_differently
  expect 2 'no (images|labels)'
  expect 1 '^rank 0, rank 2: no images$'
  expect 1 '^rank 1: no labels$'
}

case_lone_failure() {
  for scenario in fail_alone fail_alone_before_mpi; do
    job fails 2 "$scenario"
    expect 1 '^rank 1: no labels$'
  done
}

# With 9 MB not even the scratch fits beside Open MPI's own files. With 64 MB the arrays do not.
case_small_dev_shm() {
  if ! unshare --mount mount -t tmpfs tmpfs /dev/shm 2>/dev/null; then
    echo "SKIPPED: mounting a small /dev/shm takes a privilege that this user lacks"
    exit 77
  fi
  for size in 9m 64m; do
    # shellcheck disable=SC2016  # The inner shell expands these.
    run succeeds unshare --mount sh -c 'mount -t tmpfs -o "size=$0" tmpfs /dev/shm && "$@" && ls /dev/shm' \
      "$size" "$mpirun" -n 2 "$scenarios" sum_large_arrays
    expect 4 '^sum 3 of 2 ranks$'
    expect 1 'warning: .*/dev/shm'
    expect 0 '^lockstep-'
  done
}

"case_$3"
