#!/usr/bin/env bash
# Usage: gdb_test.sh PRINTERS DEBUGGEE
set -euo pipefail

output=$(gdb -nx -batch -x "$1" -ex 'break stop_here' -ex run -ex up -ex 'info locals' "$2" 2>&1) || true
if [[ $output == *'ptrace: Operation not permitted'* ]]; then
  echo "SKIPPED: gdb may not trace a process here"
  exit 77
fi
for expected in \
  'matrix = Tensor float32 [2, 3] cpu: 1, 2, 3, 4, 5, 6.5' \
  'turned = Tensor float32 [2, 2] cpu: 2, 5, 3, 6.5' \
  'halves = Tensor bfloat16 [2] cpu: 0.5, -2' \
  'many = Tensor int64 [1000] cpu: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, ...' \
  'nothing = Tensor undefined' \
  'shape = [2, 3]'; do
  grep --quiet --fixed-strings --line-regexp "$expected" <<<"$output" && continue
  printf 'Missing: %s\nIn:\n%s\n' "$expected" "$output"
  exit 1
done
