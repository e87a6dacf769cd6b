#!/usr/bin/env bash
# Usage: gpu_check_test.sh PACK BUILD
#
# The real plugins fit in the folder, which starts from anywhere and says so if it finds no GPU.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$1" "$2" "$scratch/folder"
status=0
CUDA_VISIBLE_DEVICES=-1 OUT=$scratch/results "$scratch/folder/run" || status=$?
((status == 2))
grep -E "no GPU can be used.*cannot use 'cuda:0'" "$scratch/results/summary.txt"
! grep "cannot be loaded" "$scratch/results/summary.txt"
