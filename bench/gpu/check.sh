#!/usr/bin/env bash
# Usage: check.sh RESULTS ARGUMENTS...
#
# The stages of `run`, which starts this from the unpacked folder.
set -euo pipefail
export LC_ALL=C
payload=$(realpath "$(dirname "$0")/..")
mkdir -p "$1"
results=$(realpath "$1")
shift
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
not_run=0

say() { echo "$*" | tee -a "$results/summary.txt"; }

# Usage: check LABEL COMMAND...
# The output goes straight to the stage's log, so that a hang leaves it. The verdict goes to the summary.
check() {
  if ((EPOCHSECONDS >= END_TIME)); then
    say "NOT RUN  $1: the deadline has passed"
    not_run=$((not_run + 1))
    return 1
  fi
  local status=0 began=$EPOCHSECONDS first_line skipped
  echo "== $1" >>"$log"
  first_line=$(wc -l <"$log")
  "${@:2}" &>>"$log" </dev/null || status=$?
  if ((status == 0)); then
    say "ok       $1 ($((EPOCHSECONDS - began)) s)"
  else
    say "FAILED   $1 (exit status $status after $((EPOCHSECONDS - began)) s; see $(basename "$log"))"
    failures=$((failures + 1))
  fi
  skipped=$(sed -nE "$first_line,\$ s/^\[  SKIPPED \] ([0-9]+ tests?)\b.*/\1/p" "$log" | tail -1)
  [[ -z $skipped ]] || say "SKIPPED  $skipped of those, which the log names"
  # A fallback keeps the results right, but the times are then not those of cuDNN.
  if tail -n "+$first_line" "$log" | grep 'slower kernel' >"$payload/fallbacks"; then
    say "$(sort -u "$payload/fallbacks" | sed 's/^/WARNED   /')"
  fi
  return "$status"
}

# Usage: suites_of PROGRAM FILTER
suites_of() { bundled "$1" --gtest_list_tests --gtest_filter="$2" 2>>"$log" | sed -nE 's/^([^ ]+)\.( .*)?$/\1/p'; }

# Usage: each_suite LABEL PROGRAM FILTER LAUNCHER...
# Each suite is a process of its own, so that a crash hides no other.
each_suite() {
  local suites=()
  mapfile -t suites < <(suites_of "$2" "$3")
  ((${#suites[@]} > 0)) || check "$2 lists its suites" false || true
  for suite in "${suites[@]}"; do
    check "$suite$1" "${@:4}" "$2" --gtest_brief=1 --gtest_filter="$suite.*" || true
  done
}

# Usage: on_one_gpu COMMAND...
on_one_gpu() { CUDA_VISIBLE_DEVICES=$first_gpu CUDA_HOST_DEVICES=1 "$@"; }

# Usage: as_two_hosts PROGRAM ARGS...
# NCCL lets two ranks share a GPU if it takes them to be on different hosts.
as_two_hosts() {
  # shellcheck disable=SC2016
  NCCL_NET=Socket NCCL_IB_DISABLE=1 on_one_gpu on_ranks 2 \
    bash -c 'NCCL_HOSTID=host-$OMPI_COMM_WORLD_RANK exec "$@"' rank "$@"
}

stage_speed() { compare_workloads 1; }

stage_suites() {
  each_suite "" unit_tests "$unit_filter" bundled
  each_suite ", on one rank" distributed_tests "$distributed_filter" on_one_gpu on_ranks 1
  $has_loopback || return 0
  each_suite ", on two ranks through the host" distributed_tests 'CommOnDevices/*' on_one_gpu on_ranks 2
}

# Usage: train_with_nccl LAUNCHER...
# Without NCCL everything would still pass, through the host, after a warning.
train_with_nccl() {
  "$@" mlp --device cuda --data data --steps 1 --batch-size 2 --no-eval 2>&1 |
    tee nccl-output && ! grep -q 'slower path' nccl-output
}

stage_nccl() {
  if ! $has_loopback; then
    say "SKIPPED  NCCL: it needs mpirun"
    return
  fi
  local launcher=(as_two_hosts) place="two ranks on one GPU"
  check "NCCL carries the gradients of $place" train_with_nccl as_two_hosts || true
  if ((gpus > 1)); then
    launcher=(on_ranks 2) place="two GPUs"
    check "NCCL carries the gradients of $place" train_with_nccl "${launcher[@]}" || true
    compare_workloads 2
  fi
  each_suite ", by NCCL between $place" distributed_tests "$distributed_filter" "${launcher[@]}"
}

stage_sanitizer() {
  if $is_rehearsal || ! command -v compute-sanitizer >/dev/null; then
    say "SKIPPED  compute-sanitizer: it needs a real GPU, and must be on PATH or in CUDA_HOME"
    return
  fi
  # Some tests ask for too much memory on purpose, so errors of the API are left to them. The table
  # of ops is too long for these tools, and the other suites reach the same kernels.
  for tool in memcheck racecheck synccheck; do
    each_suite ", under $tool" unit_tests "$unit_filter-DeviceTable/*" \
      bundled compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no
  done
}

# Usage: run_tests FILTER
run_tests() {
  local found=false
  if [[ -n $(suites_of unit_tests "$1") ]]; then
    found=true
    check "$1" bundled unit_tests --gtest_filter="$1" || true
  fi
  if [[ -n $(suites_of distributed_tests "$1") ]]; then
    found=true
    check "$1, by NCCL" as_two_hosts distributed_tests --gtest_filter="$1" || true
  fi
  $found || check "some test matches $1" false || true
}

describe_machine() {
  say "Lockstep $(<commit) on $gpus GPU(s)"
  if $is_rehearsal; then
    say "A REHEARSAL: the GPUs are stand-ins on the host, and the times mean nothing"
  else
    say "$(nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader 2>&1)"
  fi
  say "Libraries: $(bundled ldd lib/liblockstep_*.so |
    awk '$1 ~ /^lib(cud|cublas|nccl)/ { print $3 == "not" ? $1 "(missing)" : $3 }' |
    xargs -r realpath --canonicalize-missing | sed 's,.*/,,' | sort -u | paste -sd ' ')"
  [[ -z $python ]] || say "$("$python" -c 'import torch
print("PyTorch", torch.__version__, "with CUDA", torch.version.cuda, "and cuDNN", torch.backends.cudnn.version())' 2>&1 | tail -1)"
}

begin_log() {
  log=$results/$1.log
  : >"$log"
}

: >"$results/summary.txt"
if ! gpus=$(bundled count_gpus 2>"$payload/output"); then
  say "gpu-check: nothing was checked, since no GPU can be used. $(<"$payload/output")" >&2
  exit 2
fi
visible=${CUDA_VISIBLE_DEVICES:-0}
first_gpu=${visible%%,*}
export GTEST_COLOR=no LOCKSTEP_TEST_DEVICES=cuda LOCKSTEP_TIMEOUT=60 LOCKSTEP_TEST_SEEDS=${LOCKSTEP_TEST_SEEDS:-4}

describe_machine
begin_log "$1"
# mpirun and NCCL both need the loopback interface, which a sandbox may have left down.
has_loopback=true
STEP_SECONDS=20 check "mpirun starts two ranks over loopback" on_ranks 2 true || has_loopback=false
case $1 in
  test) run_tests "$2" ;;
  exec) check "${*:2}" bundled "${@:2}" || true ;;
  *)
    for stage in "$@"; do
      [[ $stage == "$1" ]] || begin_log "$stage"
      "stage_$stage"
    done
    ;;
esac
say "$failures failed, and $not_run did not run. The logs are in $results"
((failures + not_run == 0))
