#!/usr/bin/env bash
# Usage: vector_loads_test.sh PLUGIN
#
# In the PTX, every instance of each hot kernel loads 16 bytes at a time.
set -euo pipefail
ptx=$(strings --all "$1")

for kernel in map_packs attention_rows attention_row_gradients cross_entropy_rows \
  cross_entropy_gradients scale_packed_columns ScaleWork SquaresWork \
  copy_wordsI5uint4 im2col_elementsI5uint4; do
  awk -v kernel="$kernel" '
    /\.entry/ { is_wanted = index($0, kernel) > 0; instances += is_wanted }
    is_wanted && /ld(\.global)?(\.nc)?\.(v4\.[buf]32|v2\.[bu]64)/ { ++vectorised; is_wanted = 0 }
    END {
      printf "%s: %d of %d have vector loads\n", kernel, vectorised, instances
      exit instances == 0 || vectorised < instances
    }' <<<"$ptx"
done
