// Gather and scatter-add along one dimension.
#include <numeric>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/strided.h>

namespace lockstep::detail::cpu {
namespace {

/// It stands apart so that the loops need not keep an index in memory for its message.
[[noreturn, gnu::cold, gnu::noinline]] void refuse_index(const char* op, std::int64_t index,
                                                         std::int64_t size) {
  fail("{}: index {} is out of range for a dimension of size {}", op, index, size);
}

std::int64_t checked_index(const char* op, std::int64_t index, std::int64_t size) {
  if (static_cast<std::uint64_t>(index) >= static_cast<std::uint64_t>(size))
    refuse_index(op, index, size);
  return index;
}

/// Pairs each element of `plain` with the element of `table` that `index` picks for it.
template <class T>
class IndexedWalk : public BlockedWalk<3> {
 public:
  IndexedWalk(const char* op, const Array& plain, const Array& table, int dim, const Array& index)
      : IndexedWalk(op, plain, index, table.size(dim), table.stride(dim),
                    ArrayAccess::view(table, index.shape(), table.strides().with(dim, 0),
                                      ArrayAccess::offset(table))) {}

  template <class Visit>
  void for_each_pair(std::int64_t begin, std::int64_t end, Visit visit) const {
    for_each_block(begin, end, [&](const Blocks& blocks, BlockShape shape) {
      const auto [plain, table, index] = blocks;
      for (std::int64_t row = 0; row < shape.rows; ++row) {
        T* const plain_row = plain.row<T>(row);
        T* const table_row = table.row<T>(row);
        const std::int64_t* const indices = index.row<std::int64_t>(row);
        if (index.stride == 0 && plain.stride == 1 && table.stride == 1) {
          T* const picked = table_row + offset(*indices);
#pragma omp simd
          for (std::int64_t i = 0; i < shape.length; ++i) visit(plain_row[i], picked[i]);
          continue;
        }
        if (index.stride == 1 && plain.stride == 1 && table.stride == 0 && stride_ == 1) {
          const std::int64_t size = size_;
#pragma GCC unroll 4
          for (std::int64_t i = 0; i < shape.length; ++i)
            visit(plain_row[i], table_row[checked_index(op_, indices[i], size)]);
          continue;
        }
        for (std::int64_t i = 0; i < shape.length; ++i) {
          visit(plain_row[i * plain.stride],
                table_row[i * table.stride + offset(indices[i * index.stride])]);
        }
      }
    });
  }

 private:
  IndexedWalk(const char* op, const Array& plain, const Array& index, std::int64_t size,
              std::int64_t stride, const Array& first_rows)
      : BlockedWalk({&plain, &first_rows, &index}, grain_elements),
        op_(op),
        size_(size),
        stride_(stride) {}

  std::int64_t offset(std::int64_t index) const {
    return checked_index(op_, index, size_) * stride_;
  }

  const char* op_;
  std::int64_t size_;
  std::int64_t stride_;
};

/// A counting sort finds the rows of `source` that go to each row of `output`. Each of those is
/// then summed whole, in double and in the order of the indices.
void add_rows_by_destination(const char* op, const Array& source, const Array& list,
                             const Output& output) {
  const std::int64_t width = source.size(1);
  const std::int64_t size = output.size(0);
  const std::span<const std::int64_t> indices(list.data<std::int64_t>(), list.numel());
  std::vector<std::int64_t> borders(size + 1);
  for (const std::int64_t index : indices) ++borders[checked_index(op, index, size)];
  std::partial_sum(borders.begin(), borders.end(), borders.begin());
  std::vector<std::int64_t> rows(indices.size());
  for (std::int64_t row = std::ssize(indices); row-- > 0;) rows[--borders[indices[row]]] = row;

  for_each_item(size, source.numel() / size,
                [width, first = borders.data(), picked = rows.data(), terms = source.data<float>(),
                 pitch = source.stride(0), sums = output.data<float>()](std::int64_t item) {
                  for (std::int64_t left = 0; first[item] < first[item + 1] && left < width;
                       left += column_block) {
                    const std::int64_t count = std::min(column_block, width - left);
                    float* const sum = sums + item * width + left;
                    std::array<double, column_block> totals;
                    for (std::int64_t i = 0; i < count; ++i) totals[i] = sum[i];
                    for (std::int64_t next = first[item]; next < first[item + 1]; ++next) {
                      const float* const term = terms + picked[next] * pitch + left;
                      for (std::int64_t i = 0; i < count; ++i) totals[i] += term[i];
                    }
                    for (std::int64_t i = 0; i < count; ++i) sum[i] = static_cast<float>(totals[i]);
                  }
                });
}

}  // namespace

void CpuKernels::take(const char* op, const Array& source, int dim, const Array& index,
                      const Output& output) const {
  for_dtype(source.dtype(), [&]<class T>() {
    const IndexedWalk<T> walk(op, output, source, dim, index);
    walk.in_parallel([&](std::int64_t begin, std::int64_t end) {
      walk.for_each_pair(begin, end, [](T& out, const T& picked) { out = picked; });
    });
  });
}

void CpuKernels::scatter_add(const char* op, const Array& source, int dim, const Array& index,
                             const Output& output) const {
  // Elements that differ in another dimension never add to the same output, so threads can divide
  // that dimension without atomics.
  const int free_dim = dim == 0 ? index.dim() - 1 : 0;
  const std::int64_t count = free_dim == dim ? 1 : index.size(free_dim);
  if (index.numel() == 0) return;
  const std::int64_t fewest = dim == 0 ? 256 : 1;  // Shorter pieces of a row would not vectorise.
  const std::int64_t grain = std::max(fewest, grain_for(index.numel() / count));
  parallel_for(count, grain, [&](std::int64_t begin, std::int64_t end) {
    const auto part = [&](const Array& whole) {
      return free_dim == dim ? whole : whole.slice(free_dim, begin, end);
    };
    for_compute_dtype(source.dtype(), [&]<class T>() {
      const IndexedWalk<T> walk(op, part(source), part(output), dim, part(index));
      walk.for_each_pair(0, walk.blocks(), [](const T& added, T& picked) { picked += added; });
    });
  });
}

/// For many whole rows of float32, as of an embedding or of a graph's edges.
void offer_scatter_add(OpKernels& kernels) {
  kernels.scatter_add.offer(
      [](const char* op, const Array& source, int dim, const Array& index, const Output& output) {
        const bool adds_rows =
            dim == 0 && index.dim() == 2 && index.stride(1) == 0 && output.is_contiguous();
        if (!adds_rows || output.dtype() != Dtype::float32 || output.numel() == 0 ||
            index.size(0) <= longest_float32_sum) {
          return false;
        }
        const Array rows = source.to(Dtype::float32);
        launch(op, add_rows_by_destination, op, rows.stride(1) == 1 ? rows : rows.contiguous(),
               index.select(1, 0).contiguous(), output);
        return true;
      });
}

}  // namespace lockstep::detail::cpu
