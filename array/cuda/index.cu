// Gather and scatter-add along one dimension.
#include <bit>

#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cuda/grid.cuh>
#include <lockstep/array/cuda/indexed.cuh>
#include <lockstep/array/cuda/kernels.h>

namespace lockstep::detail::cuda {
namespace {

template <class Word>
__global__ void take_words(std::int64_t count, Axes<3> axes, IndexedDim indexed, const Word* table,
                           const std::int64_t* indices, Word* output) {
  for (const std::int64_t item : thread_items(count)) {
    const auto [in_output, in_table, in_indices] = axes.offsets(item);
    const std::int64_t index = indices[in_indices];
    output[in_output] = indexed.admits(index) ? table[in_table + index * indexed.stride] : 0;
  }
}

/// The lines of a source and its indices along the indexed dimension. Each feeds one line of the
/// table, so different lines never meet.
struct Lines {
  Axes<3> starts;  ///< In the source, the table and the indices.
  std::int64_t count;
  std::int64_t length;
  std::int64_t source_stride;
  std::int64_t index_stride;
};

/// Deterministic scatter-add. Every element of the table has one owning thread, which adds to it in
/// the source's order, so there are no atomics and the bits are the CPU's. A line's owners, a power
/// of two of them, split its elements by the low bits of the index. All read every index, but those
/// come from the cache.
template <class T>
__global__ void add_owned(std::int64_t count, Lines lines, std::int64_t owners, IndexedDim indexed,
                          const T* source, const std::int64_t* indices, T* table) {
  for (const std::int64_t item : thread_items(count)) {
    const std::int64_t owner = item / lines.count;
    const auto [in_source, in_table, in_indices] = lines.starts.offsets(item % lines.count);
    for (std::int64_t i = 0; i < lines.length; ++i) {
      const std::int64_t index = indices[in_indices + i * lines.index_stride];
      if ((index & (owners - 1)) != owner || !indexed.admits(index)) continue;
      table[in_table + index * indexed.stride] += source[in_source + i * lines.source_stride];
    }
  }
}

/// Enough owners to fill a GPU, as long as each has some elements to add.
std::int64_t owners_for(const Lines& lines, const IndexedDim& indexed) {
  constexpr std::int64_t enough_threads = 1 << 17;
  constexpr std::int64_t fewest_elements = 16;
  const std::int64_t most =
      std::min({enough_threads / lines.count, lines.length / fewest_elements, indexed.size});
  return static_cast<std::int64_t>(std::bit_floor(std::max<std::uint64_t>(most, 1)));
}

}  // namespace

void CudaKernels::take(const char* op, const Array& source, int dim, const Array& index,
                       const Output& output) const {
  const Axes<3> axes(index.shape(),
                     {output.strides(), source.strides().with(dim, 0), index.strides()});
  const IndexedDim indexed{source.size(dim), source.stride(dim), op, queue_.fault};
  for_word(source.dtype(), [&]<class Word>() {
    launch_items(queue_, take_words<Word>, index.numel(), axes, indexed, source.data<Word>(),
                 index.data<std::int64_t>(), output.data<Word>());
  });
}

void CudaKernels::scatter_add(const char* op, const Array& source, int dim, const Array& index,
                              const Output& output) const {
  if (index.numel() == 0) return;
  const Shape starts = index.shape().with(dim, 1);
  const Lines lines{Axes<3>(starts, {source.strides(), output.strides(), index.strides()}),
                    starts.numel(), index.size(dim), source.stride(dim), index.stride(dim)};
  const IndexedDim indexed{output.size(dim), output.stride(dim), op, queue_.fault};
  const std::int64_t owners = owners_for(lines, indexed);
  for_compute_dtype(source.dtype(), [&]<class T>() {
    launch_items(queue_, add_owned<T>, lines.count * owners, lines, owners, indexed,
                 source.data<T>(), index.data<std::int64_t>(), output.data<T>());
  });
}

}  // namespace lockstep::detail::cuda
