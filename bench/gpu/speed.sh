# shellcheck shell=bash
# Times the workloads, each beside PyTorch in eager mode where there is one, from the same weights.
: "${payload:?}" "${python?}" "${is_rehearsal:?}"

step_ms_in() { grep -oP '"step_ms": ?\K[0-9.]+' "$1"; }

# Usage: time_lockstep RANKS WORKLOAD PRECISION FLAGS...
time_lockstep() {
  local program=("$2")
  [[ $2 != gpt-124m && $3 == float32 ]] || program=(gpt_bench "$2" "$3")
  on_ranks "$1" "${program[@]}" "${@:4}" --device cuda --no-shuffle --no-eval --schedule constant \
    --report "$payload/ours.json" || return
  cat "$payload/ours.json"
  # The time of a run that diverged, or whose ranks drifted apart, is worth nothing.
  grep -qP '"parameter_checksums":\[(\d+)(,\1)*\],"losses":\[[^n]+\]' "$payload/ours.json"
}

# Usage: time_pytorch RANKS WORKLOAD PRECISION FLAGS...
time_pytorch() {
  local device=cuda
  ! $is_rehearsal || device=cpu
  peer_on_ranks "$1" "$2" --precision "$3" "${@:4}" --device $device --tuned | tee "$payload/theirs.json"
}

# Usage: same_losses PRECISION
same_losses() {
  local tolerance=0.02
  [[ $1 != float32 ]] || tolerance=0.001
  "$python" "$payload/scripts/same_losses.py" "$payload/ours.json" "$payload/theirs.json" $tolerance
}

# Usage: profile WORKLOAD PRECISION FLAGS...
# Prints each op's share of the kernels' time. The first half of the launches is the warm-up.
profile() {
  rm -f "$payload/profile"
  LOCKSTEP_CUDA_PROFILE=$payload/profile check "a profile of $1 in $2" time_lockstep 1 "$@" || return 0
  say "$(tail -n "$(($(wc -l <"$payload/profile") / 2))" "$payload/profile" | awk -F '\t' '
    { bytes[$1] += $2; time[$1] += $3; total += $3 }
    END {
      for (op in time) {
        if (time[op] > total / 200) printf "%12.1f%%  %6.0f GB/s  %s\n", 100 * time[op] / total, bytes[op] / time[op] / 1e6, op
      }
    }' | sort -rn)"
}

# Usage: compare RANKS WORKLOAD PRECISION STEPS FLAGS...
compare() {
  local label="$2 in $3 on $1 GPU(s)" flags=(--steps "$4" --data "$payload/data" "${@:5}") start=() ours
  [[ $2 != gpt* ]] || flags=(--steps "$4" --data "$payload/data/text" "${@:5}")
  ! $is_rehearsal || flags+=(--steps 2 --batch-size 2)

  if [[ -n $python ]] && check "$label, in PyTorch" time_pytorch "$1" "$2" "$3" "${flags[@]}" \
    --save-init "$payload/start.safetensors"; then
    start=(--init "$payload/start.safetensors")
  fi
  check "$label" time_lockstep "$1" "$2" "$3" "${flags[@]}" "${start[@]}" || return 0
  ours=$(step_ms_in "$payload/ours.json")
  if ((${#start[@]} == 0)); then
    say "$(printf '%9s%.3f ms a step' '' "$ours")"
  else
    say "$(awk -v ours="$ours" -v theirs="$(step_ms_in "$payload/theirs.json")" 'BEGIN {
      printf "%9s%.3f ms a step; PyTorch %.3f ms; PyTorch / Lockstep %.2f", "", ours, theirs, theirs / ours
    }')"
    check "$label has PyTorch's losses" same_losses "$3" || true
  fi
  if [[ $1 == 1 && $3 == bfloat16 ]]; then profile "$2" "$3" "${flags[@]}"; fi
}

# Usage: compare_workloads RANKS
compare_workloads() {
  [[ -n $python ]] || say "SKIPPED  PyTorch: no Python with torch was found. PYTHON can name one"
  local large=gpt-124m
  ! $is_rehearsal || large=gpt
  # The figure that matters most comes first, in case the time runs out.
  for precision in bfloat16 tf32; do compare "$1" $large $precision 30 --batch-size $((16 * $1)); done
  for workload in mlp cnn gpt; do compare "$1" $workload float32 300; done
}
