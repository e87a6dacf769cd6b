// Blocked GEMM on one thread, as in GotoBLAS and BLIS. A block of b is packed to fit the L2 cache,
// and all the rows of a pass over it in the micro-kernel of tiles.cpp. Meanwhile the next block is
// prefetched, which matters when b is a layer's weights and a has few rows.
#include <algorithm>
#include <array>

#include <lockstep/array/cpu/tiles.h>
#include <lockstep/array/cpu/transpose.h>

namespace lockstep::detail::cpu {
namespace {

/// Whether an operand spans so little memory that packing it would not pay.
template <class T>
bool is_compact(std::int64_t runs, std::int64_t pitch) {
  return runs * pitch * sizeof(T) <= 64 << 10;
}

/// Columns of a that lie far apart evict one another, so a few bands at a time become rows.
template <class T>
void multiply_with_a_transposed(const BlockProduct<T>& block) {
  constexpr std::int64_t most_rows = 48;
  constexpr std::int64_t pitch = deepest_block + 16;
  alignas(64) std::array<T, most_rows * pitch> rows;
  for (std::int64_t top = 0; top < block.m; top += most_rows) {
    BlockProduct<T> part = block;
    part.a = {rows.data(), pitch};
    part.c = block.c.from(top, 0);
    part.m = std::min(most_rows, block.m - top);
    if (block.start.first != nullptr) part.start = block.start.from(top, 0);
    transpose(block.a.at(top, 0), block.a.column_stride, rows.data(), pitch, block.k, part.m);
    const std::int64_t next = top + part.m;
    multiply_block(part, {block.a.from(next, 0), std::min(most_rows, block.m - next), block.k});
  }
}

template <class T>
[[gnu::noinline]] void multiply_blocks(const Product<T>& p) {
  const std::int64_t depth = even_size(p.k, deepest_block, 4);
  const std::int64_t width = even_size(p.n, block_width<T>(depth), strip_width<T>());
  alignas(64) std::array<T, (256 << 10) / sizeof(T)> packed;
  // Few rows would not repay a copy, unless the rows of b would evict one another from the L2
  // cache.
  const bool has_few_rows = p.m <= 32 && p.b.row_stride * sizeof(T) % 4096 != 0;
  const bool is_b_ready = p.b.column_stride == 1 && p.n % tile_lanes<T>() == 0 &&
                          (has_few_rows || is_compact<T>(depth, p.b.row_stride));

  for (std::int64_t column = 0; column < p.n; column += width) {
    const Product<T> part = p.part(0, column, p.m, std::min(width, p.n - column));
    for (std::int64_t front = 0; front < p.k; front += depth) {
      BlockProduct<T> block{part.a.from(0, front),
                            Strips<T>::in_place(part.b.from(front, 0)),
                            part.c,
                            part.m,
                            part.n,
                            std::min(depth, p.k - front),
                            front > 0 ? part.c : part.start};
      if (!is_b_ready) {
        block.b = Strips<T>::packed(packed.data(), block.k, block.n);
        pack_strips(part.b.from(front, 0), block.k, block.n, block.b);
      }
      if (p.a.column_stride != 1 && !is_compact<T>(block.k, p.a.column_stride)) {
        multiply_with_a_transposed(block);
        continue;
      }
      const std::int64_t next_front = front + depth < p.k ? front + depth : 0;
      const std::int64_t next_column = next_front > 0 ? column : column + width;
      multiply_block(block, next_column >= p.n ? Prefetcher()
                                               : Prefetcher(p.b.from(next_front, next_column),
                                                            std::min(depth, p.k - next_front),
                                                            std::min(width, p.n - next_column)));
    }
  }
}

/// A linear layer's b is its transposed weights, whose packing costs much of a product that has few
/// rows. The transpose of the whole product reads them where they lie instead.
template <class T>
bool is_faster_transposed(const Product<T>& p) {
  return p.b.column_stride != 1 && p.m % tile_lanes<T>() == 0 && p.m <= 4 * strip_width<T>() &&
         2 * p.m * (p.n + p.k) < p.n * p.k;
}

template <class T>
void multiply_transposed(const Product<T>& p) {
  constexpr std::int64_t most_columns = 96;
  const std::int64_t depth = even_size(p.k, deepest_block, 4);
  const std::int64_t packed_size = Strips<T>::packed_size(p.k, p.m);
  const Array scratch = Array::empty({packed_size + most_columns * p.m}, dtype_of<T>());
  const auto packed = Strips<T>::packed(scratch.data<T>(), p.k, p.m);
  const Matrix<T> sums{scratch.data<T>() + packed_size, p.m};
  pack_strips(p.a.transposed(), p.k, p.m, packed);

  for (std::int64_t column = 0; column < p.n; column += most_columns) {
    const Product<T> part = p.part(0, column, p.m, std::min(most_columns, p.n - column));
    const bool has_start = part.start.first != nullptr;
    if (has_start) transpose(part.start.first, part.start.row_stride, sums.first, p.m, p.m, part.n);
    const std::int64_t next = column + part.n;
    for (std::int64_t front = 0; front < p.k; front += depth) {
      const std::int64_t k = std::min(depth, p.k - front);
      multiply_block<T>({part.b.from(front, 0).transposed(), packed.from(front, 0), sums, part.n,
                         p.m, k, has_start || front > 0 ? sums : Matrix<T>{}},
                        p.m > tile_lanes<T>() ? Prefetcher(p.b.from(front, next), k,
                                                           std::min(most_columns, p.n - next))
                                              : Prefetcher());
    }
    transpose(sums.first, p.m, part.c.first, part.c.row_stride, part.n, p.m);
  }
}

}  // namespace

template <class T>
void multiply_in_tiles(const Product<T>& p) {
  if (is_faster_transposed(p)) {
    multiply_transposed(p);
  } else {
    multiply_blocks(p);
  }
}

template void multiply_in_tiles(const Product<float>&);
template void multiply_in_tiles(const Product<double>&);

}  // namespace lockstep::detail::cpu
