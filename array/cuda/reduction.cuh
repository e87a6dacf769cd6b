// Reductions of [outer, length, inner] to [outer, inner], in an order fixed by those sizes alone.
//
// What is computed is up to a Fold, which has:
//
//   Value                      a type with no constructor, whose Value{} is neutral
//   Combine                    a function object that makes one Value of two, in either order
//   term(element, row, column) the Value of one element, given its number and its last two indices
//   finish(output, value)      stores a result
#pragma once

#include <lockstep/array/cuda/rows.cuh>

namespace lockstep::detail::cuda {

struct Extents {
  std::int64_t outer;
  std::int64_t length;
  std::int64_t inner;
};

/// Each thread takes every `parts`-th row of one column, so that neighbouring threads read
/// neighbouring elements whatever `inner` is. `partial` is [outer, parts, inner].
template <class Fold>
__global__ void fold_parts(std::int64_t count, Fold fold, Extents extents, std::int64_t parts,
                           typename Fold::Value* partial) {
  const typename Fold::Combine combine;
  for (const std::int64_t item : thread_items(count)) {
    const std::int64_t column = item % extents.inner;
    const std::int64_t part = item / extents.inner % parts;
    const std::int64_t top = item / extents.inner / parts * extents.length;
    typename Fold::Value value{};
    for (const std::int64_t row : Share{part, extents.length, parts}) {
      value = combine(value, fold.term((top + row) * extents.inner + column, row, column));
    }
    if (parts == 1) {
      fold.finish(item, value);
    } else {
      partial[item] = value;
    }
  }
}

/// A block joins the parts of one result.
template <int threads, class Fold>
__global__ void join_parts(Fold fold, Extents extents, std::int64_t parts,
                           const typename Fold::Value* partial) {
  const typename Fold::Combine combine;
  for (const std::int64_t output : block_rows(extents.outer * extents.inner)) {
    const std::int64_t top = output / extents.inner * parts;
    const std::int64_t column = output % extents.inner;
    typename Fold::Value value{};
    for (const std::int64_t part : thread_columns(parts)) {
      value = combine(value, partial[(top + part) * extents.inner + column]);
    }
    value = across_block<threads>(value, combine);
    if (threadIdx.x == 0) fold.finish(output, value);
  }
}

/// Enough parts to fill a GPU and to give a warp adjacent elements, if each is worth a thread.
inline std::int64_t parts_for(const Extents& extents) {
  constexpr std::int64_t enough_threads = 1 << 17;
  constexpr std::int64_t shortest_part = 16;
  const std::int64_t wanted = std::max(divide_up(enough_threads, extents.outer * extents.inner),
                                       warp_threads / extents.inner);
  return std::clamp<std::int64_t>(extents.length / shortest_part, 1, wanted);
}

template <class Fold>
void run_reduction(Queue& queue, const Extents& extents, const Fold& fold) {
  using Value = typename Fold::Value;
  const std::int64_t outputs = extents.outer * extents.inner;
  if (outputs == 0) return;
  const std::int64_t parts = parts_for(extents);
  const auto partial = parts > 1 ? queue.scratch<Value>(outputs * parts) : nullptr;
  launch_items(queue, fold_parts<Fold>, outputs * parts, fold, extents, parts, partial.get());
  if (parts == 1) return;
  for_row_threads(parts, [&]<int threads>() {
    launch_blocks(queue, outputs, threads, join_parts<threads, Fold>, fold, extents, parts,
                  partial.get());
  });
}

}  // namespace lockstep::detail::cuda
