#!/usr/bin/env bash
# Usage: check.sh RESULTS STAGE...
#
# The stages of `run`, which starts this from the unpacked folder.
set -euo pipefail
export LC_ALL=C
payload=$(realpath "$(dirname "$0")/..")
mkdir -p "$1"
results=$(realpath "$1")
cd "$payload"

is_rehearsal=false
[[ ! -e stand-ins ]] || is_rehearsal=true
# shellcheck source=/dev/null
source scripts/environment.sh
# shellcheck source=/dev/null
source scripts/speed.sh

unit_filter='Device*'
distributed_filter='CommOnDevices/*:Reducer*'
failures=0

say() { echo "$*" | tee -a "$results/summary.txt"; }

# Usage: check LABEL COMMAND...
# The command's output goes to the stage's log, and the verdict to the summary.
check() {
  local status=0
  echo "== $1" >>"$log"
  "${@:2}" &>"$payload/output" || status=$?
  cat "$payload/output" >>"$log"
  if ((status == 0)); then
    say "ok       $1"
  else
    say "FAILED   $1 (exit status $status; see $(basename "$log"))"
    failures=$((failures + 1))
  fi
  sed -nE 's/^\[  SKIPPED \] ([0-9]+ tests?)\b.*/SKIPPED  \1 of those, which the log names/p' "$payload/output" |
    tee -a "$results/summary.txt"
  return "$status"
}

stage_suites() {
  check "unit_tests" bundled unit_tests --gtest_filter="$unit_filter" || true
  # Ranks that share a GPU cannot use NCCL, so these go through the host.
  for ranks in 1 2; do
    CUDA_VISIBLE_DEVICES=$first_gpu CUDA_HOST_DEVICES=1 \
      check "distributed_tests, $ranks rank(s) on one GPU" \
      on_ranks "$ranks" distributed_tests --gtest_filter="$distributed_filter" || true
  done
}

stage_sanitizer() {
  if $is_rehearsal || ! command -v compute-sanitizer >/dev/null; then
    say "SKIPPED  compute-sanitizer: it needs a real GPU, and must be on PATH or in CUDA_HOME"
    return
  fi
  # Some tests ask for too much memory on purpose, so errors of the API are left to them.
  for tool in memcheck racecheck synccheck; do
    check "compute-sanitizer's $tool" bundled compute-sanitizer --tool $tool --error-exitcode 1 \
      --report-api-errors no bin/unit_tests --gtest_filter="$unit_filter" || true
  done
}

stage_speed() { compare_workloads 1; }

# Without NCCL everything would still pass, through the host, after a warning.
train_with_nccl() {
  on_ranks 2 mlp --device cuda --data data --steps 1 --batch-size 2 --no-eval 2>&1 |
    tee nccl-output && ! grep -q 'slower path' nccl-output
}

stage_nccl() {
  if ((gpus < 2)); then
    say "SKIPPED  NCCL between GPUs: this machine has one"
    return
  fi
  check "NCCL carries the gradients" train_with_nccl || true
  for ranks in $(printf '%s\n' 1 2 "$gpus" | uniq); do
    check "distributed_tests, $ranks rank(s) on $gpus GPUs" \
      on_ranks "$ranks" distributed_tests --gtest_filter="$distributed_filter" || true
  done
  compare_workloads 2
}

describe_machine() {
  say "Lockstep $(<commit) on $gpus GPU(s)"
  if $is_rehearsal; then
    say "A REHEARSAL: the GPUs are stand-ins on the host, and the times mean nothing"
  else
    say "$(nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader 2>&1)"
  fi
}

: >"$results/summary.txt"
if ! gpus=$(bundled count_gpus 2>"$payload/output"); then
  say "gpu-check: nothing was checked, since no GPU can be used. $(<"$payload/output")" >&2
  exit 2
fi
visible=${CUDA_VISIBLE_DEVICES:-0}
first_gpu=${visible%%,*}
export GTEST_COLOR=no LOCKSTEP_TEST_DEVICES=cuda LOCKSTEP_TIMEOUT=60

describe_machine
for stage in "${@:2}"; do
  log=$results/$stage.log
  : >"$log"
  "stage_$stage"
done
say "$failures failed. The logs are in $results"
((failures == 0))
