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
