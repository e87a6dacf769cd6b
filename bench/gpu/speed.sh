# shellcheck shell=bash
# Times the workloads, each beside PyTorch in eager mode where there is one.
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

# Usage: compare RANKS WORKLOAD PRECISION STEPS
compare() {
  local label="$2 in $3 on $1 GPU(s)" flags=(--steps "$4" --data "$payload/data") ours theirs
  [[ $2 != gpt* ]] || flags=(--steps "$4" --data "$payload/data/text")
  ! $is_rehearsal || flags+=(--steps 2 --batch-size 2)

  check "$label" time_lockstep "$1" "$2" "$3" "${flags[@]}" || return 0
  ours=$(step_ms_in "$payload/ours.json")
  if [[ -z $python ]]; then
    say "$(printf '%9s%.3f ms a step' '' "$ours")"
  elif check "$label, in PyTorch" time_pytorch "$1" "$2" "$3" "${flags[@]}"; then
    theirs=$(step_ms_in "$payload/theirs.json")
    say "$(awk -v ours="$ours" -v theirs="$theirs" 'BEGIN {
      printf "%9s%.3f ms a step; PyTorch %.3f ms; PyTorch / Lockstep %.2f", "", ours, theirs, theirs / ours
    }')"
  fi
}

# Usage: compare_workloads RANKS
compare_workloads() {
  [[ -n $python ]] || say "SKIPPED  PyTorch: no Python with torch was found. PYTHON can name one"
  for workload in mlp cnn gpt; do compare "$1" $workload float32 300; done
  local large=gpt-124m
  ! $is_rehearsal || large=gpt
  for precision in tf32 bfloat16; do compare "$1" $large $precision 30; done
}
