// Gather and scatter-add along one dimension.
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/strided.h>

namespace lockstep::detail::cpu {
namespace {

/// Pairs each element of `plain` with the element of `table` that `index` picks for it.
template <class T>
class IndexedWalk {
 public:
  IndexedWalk(const char* op, const Array& plain, const Array& table, int dim, const Array& index)
      : op_(op),
        size_(table.size(dim)),
        stride_(table.stride(dim)),
        first_rows_(ArrayAccess::view(table, index.shape(), table.strides().with(dim, 0),
                                      ArrayAccess::offset(table))),
        walk_({&plain, &first_rows_, &index}) {}

  template <class Visit>
  void for_each_pair(std::int64_t begin, std::int64_t end, Visit visit) const {
    walk_.for_each_run(begin, end, end - begin, [&](const auto& runs, std::int64_t length) {
      const auto [plain, table, index] = runs;
      if (index.stride == 0 && plain.stride == 1 && table.stride == 1) {
        T* plain_row = &plain.template at<T>(0);
        T* table_row = &table.template at<T>(0) + offset(index.template at<std::int64_t>(0));
        for (std::int64_t i = 0; i < length; ++i) visit(plain_row[i], table_row[i]);
        return;
      }
      for (std::int64_t i = 0; i < length; ++i) {
        visit(plain.template at<T>(i),
              (&table.template at<T>(i))[offset(index.template at<std::int64_t>(i))]);
      }
    });
  }

 private:
  std::int64_t offset(std::int64_t index) const {
    if (index < 0 || index >= size_) {
      fail("{}: index {} is out of range for a dimension of size {}", op_, index, size_);
    }
    return index * stride_;
  }

  const char* op_;
  std::int64_t size_;
  std::int64_t stride_;
  Array first_rows_;
  StridedWalk<3> walk_;
};

}  // namespace

void CpuKernels::take(const char* op, const Array& source, int dim, const Array& index,
                      const Output& output) const {
  for_dtype(source.dtype(), [&]<class T>() {
    const IndexedWalk<T> walk(op, output, source, dim, index);
    parallel_for(index.numel(), grain_elements, [&](std::int64_t begin, std::int64_t end) {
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
    const Array indices = part(index);
    for_compute_dtype(source.dtype(), [&]<class T>() {
      IndexedWalk<T>(op, part(source), part(output), dim, indices)
          .for_each_pair(0, indices.numel(), [](const T& added, T& picked) { picked += added; });
    });
  });
}

}  // namespace lockstep::detail::cpu
