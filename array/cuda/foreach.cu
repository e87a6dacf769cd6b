// Multi-tensor apply, as in Apex: one launch works on many float32 arrays, from a table that is
// the kernel's argument. Each array is cut into chunks, and a block takes one chunk at a time.
#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include <lockstep/array/backend/updates.h>
#include <lockstep/array/cuda/packs.cuh>
#include <lockstep/array/cuda/reduction.cuh>

namespace lockstep::detail::cuda {
namespace {

constexpr std::int64_t chunk_elements = 8192;

struct Chunk {
  std::int64_t number;  ///< Among those of its array.
  std::int64_t first;
  std::int64_t count;
};

/// `Work` is called with each Chunk of its array, by all the threads of a block.
template <class Work>
struct Table {
  static constexpr int capacity = 48;  // It keeps the largest table within 4 KiB.
  struct Entry {
    Work work;
    std::int64_t elements;
    std::int64_t first_chunk;
  };

  std::array<Entry, capacity> entries;
  int size;
  std::int64_t chunks;
};

template <class Work>
__global__ void work_on_chunks(const __grid_constant__ Table<Work> table) {
  for (const std::int64_t chunk : block_rows(table.chunks)) {
    int found = table.size - 1;
    while (table.entries[found].first_chunk > chunk) --found;
    const auto entry = table.entries[found];
    const std::int64_t number = chunk - entry.first_chunk;
    const std::int64_t left = entry.elements - number * chunk_elements;
    entry.work(
        Chunk{number, number * chunk_elements, left < chunk_elements ? left : chunk_elements});
  }
}

/// Fills tables and launches each when it is full. Call flush() at the end.
template <class Work>
class TableLauncher {
 public:
  TableLauncher(const Queue& queue, const char* op) : queue_(queue), op_(op) {}

  /// The work is on the elements of `array`, which it may write, and moves `bytes`.
  void add(const Work& work, const Array& array, std::int64_t bytes) {
    if (array.numel() == 0) return;
    // Work on memory that is listed twice must not run at the same time.
    const auto* begin = array.data<std::byte>();
    const Range range{begin, begin + array.nbytes()};
    const auto overlaps = [&](const Range& other) {
      return std::less()(range.begin, other.end) && std::less()(other.begin, range.end);
    };
    if (table_.size == Table<Work>::capacity || std::ranges::any_of(ranges_, overlaps)) flush();
    table_.entries[table_.size++] = {work, array.numel(), table_.chunks};
    table_.chunks += divide_up(array.numel(), chunk_elements);
    ranges_.push_back(range);
    bytes_ += bytes;
  }

  void flush() {
    if (table_.size == 0) return;
    queue_.run(op_, std::exchange(bytes_, 0), [&] {
      launch_blocks(queue_, table_.chunks, block_threads, work_on_chunks<Work>, table_);
    });
    table_ = {};
    ranges_.clear();
  }

 private:
  struct Range {
    const std::byte* begin;
    const std::byte* end;
  };

  const Queue& queue_;
  const char* op_;
  Table<Work> table_{};
  std::vector<Range> ranges_;
  std::int64_t bytes_ = 0;
};

template <class Update>
struct UpdateWork {
  __device__ void operator()(Chunk chunk) const {
    for (const std::int64_t i : thread_columns(chunk.count)) update(chunk.first + i);
  }
  Update update;
};

struct ScaleWork {
  __device__ void operator()(Chunk chunk) const {
    const auto by = static_cast<float>(*factor);
    if (by == 1) return;
    for (const std::int64_t pack : thread_columns(packs_in(chunk.count))) {
      const PackSpan span(pack, chunk.count);
      const Pack x = values.load(chunk.first + span.first, span.count);
      values.store(chunk.first + span.first, span.count,
                   make_pack([&](int i) { return x[i] * by; }));
    }
  }
  Packs values;
  const double* factor;
};

struct SquaresWork {
  __device__ void operator()(Chunk chunk) const {
    double sum = 0;
    for (const std::int64_t pack : thread_columns(packs_in(chunk.count))) {
      const PackSpan span(pack, chunk.count);
      const Pack x = values.load(chunk.first + span.first, span.count);
      sum += pack_sum(span.count, [&](int i) { return static_cast<double>(x[i]) * x[i]; });
    }
    sum = block_sum<block_threads>(sum);
    if (threadIdx.x == 0) chunk_sums[chunk.number] = sum;
  }
  Packs values;
  double* chunk_sums;
};

struct AddToTotalFold {
  using Value = double;
  using Combine = Plus;

  __device__ double term(std::int64_t element, std::int64_t /*row*/,
                         std::int64_t /*column*/) const {
    return terms[element];
  }
  __device__ void finish(std::int64_t /*output*/, double sum) const { *total += sum; }

  const double* terms;
  double* total;
};

template <class Job>
bool are_float32(std::span<const Job> jobs) {
  return std::ranges::all_of(jobs,
                             [](const Job& job) { return job.weight.dtype() == Dtype::float32; });
}

/// Whether the elements fill their memory, in any order, and can be read as packs.
bool is_dense_for_packs(const Array& array) {
  return has_packs(array.dtype()) && array.permute(memory_order(array.strides())).is_contiguous();
}

template <bool has_momentum>
void run_sgd_jobs(const Queue& queue, const char* op, std::span<const SgdJob> jobs) {
  TableLauncher<UpdateWork<SgdUpdate<float, has_momentum>>> launcher(queue, op);
  for (const auto& [step, grad, velocity, weight] : jobs) {
    if (velocity.defined() != has_momentum) continue;
    launcher.add({{step, grad, velocity, weight}}, weight,
                 bytes_of(grad) + 2 * bytes_of(velocity, weight));
  }
  launcher.flush();
}

bool run_foreach_sgd(Queue& queue, const char* op, std::span<const SgdJob> jobs) {
  if (!are_float32(jobs)) return false;
  run_sgd_jobs<false>(queue, op, jobs);
  run_sgd_jobs<true>(queue, op, jobs);
  return true;
}

bool run_foreach_adam(Queue& queue, const char* op, std::span<const AdamJob> jobs) {
  if (!are_float32(jobs)) return false;
  TableLauncher<UpdateWork<AdamUpdate<float>>> launcher(queue, op);
  for (const auto& [step, grad, mean, square, weight] : jobs) {
    launcher.add({{step, grad, mean, square, weight}}, weight,
                 bytes_of(grad) + 2 * bytes_of(mean, square, weight));
  }
  launcher.flush();
  return true;
}

bool run_foreach_sum_of_squares(Queue& queue, const char* op, std::span<const Array> values,
                                const Output& total) {
  if (!std::ranges::all_of(values, is_dense_for_packs)) return false;
  std::int64_t chunks = 0;
  for (const Array& each : values) chunks += divide_up(each.numel(), chunk_elements);
  if (chunks == 0) return true;
  const auto chunk_sums = queue.scratch<double>(chunks);
  TableLauncher<SquaresWork> launcher(queue, op);
  double* next = chunk_sums.get();
  for (const Array& each : values) {
    launcher.add({Packs(each), next}, each, bytes_of(each));
    next += divide_up(each.numel(), chunk_elements);
  }
  launcher.flush();
  queue.run(op, 0, [&] {
    run_reduction(queue, {1, chunks, 1}, AddToTotalFold{chunk_sums.get(), total.data<double>()});
  });
  return true;
}

bool run_foreach_scale(Queue& queue, const char* op, std::span<const Array> values,
                       const Array& factor) {
  if (!std::ranges::all_of(values, is_dense_for_packs)) return false;
  TableLauncher<ScaleWork> launcher(queue, op);
  for (const Array& each : values) {
    launcher.add({Packs(each), factor.data<double>()}, each, 2 * bytes_of(each));
  }
  launcher.flush();
  return true;
}

}  // namespace

void offer_foreach(OpKernels& kernels, Queue& queue) {
  kernels.foreach_sgd.offer(std::bind_front(run_foreach_sgd, std::ref(queue)));
  kernels.foreach_adam.offer(std::bind_front(run_foreach_adam, std::ref(queue)));
  kernels.foreach_sum_of_squares.offer(
      std::bind_front(run_foreach_sum_of_squares, std::ref(queue)));
  kernels.foreach_scale.offer(std::bind_front(run_foreach_scale, std::ref(queue)));
}

}  // namespace lockstep::detail::cuda
