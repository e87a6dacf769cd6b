// Threads for kernels. They are OpenMP's, so that oneDNN and we share one pool.
#pragma once

#include <algorithm>
#include <cstdint>

#include <lockstep/array/cpu/vectorized.h>

namespace lockstep::detail::cpu {

/// Elements in a piece of work that is worth giving to another thread.
constexpr std::int64_t grain_elements = std::int64_t{1} << 15;

/// How many items of `elements` each make up such a piece.
constexpr std::int64_t grain_for(std::int64_t elements) {
  return std::max<std::int64_t>(grain_elements / std::max<std::int64_t>(elements, 1), 1);
}

/// The threads that a kernel started from this thread may use.
int team_size();
/// The same, but 1 within a kernel whose threads are already at work.
int free_threads();
/// Called by the thread of each "cpu:N" device. They divide num_threads() among them.
void share_threads_with_other_devices();

/// Deterministic mode: while one lives, oneDNN's GEMM too gives the same bits on any number of
/// threads, at some cost in speed.
class FixedSums {
 public:
  [[nodiscard]] FixedSums();
  FixedSums(const FixedSums&) = delete;
  FixedSums& operator=(const FixedSums&) = delete;
  ~FixedSums();

  static bool are_wanted();
};

void run_pieces(std::int64_t count, std::int64_t grain,
                void (*call)(const void* body, std::int64_t begin, std::int64_t end),
                const void* body);

/// Calls body(begin, end) for pieces of `grain` items that cover 0 to `count`. The pieces are the
/// same for any number of threads, and so are the bits of what they compute.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) {
  const auto call = [](const void* erased, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Body*>(erased))(begin, end);
  };
  run_pieces(count, grain, call, &body);
}

/// Calls body(item) for each of `count` items of `elements` each, threaded and vectorised.
template <class Body>
void for_each_item(std::int64_t count, std::int64_t elements, const Body& body) {
  parallel_for(count, grain_for(elements), [&](std::int64_t begin, std::int64_t end) {
    vectorized([&body, begin, end] {
      const Body local = body;  // No store can change what a local copy has captured.
      for (std::int64_t item = begin; item < end; ++item) local(item);
    });
  });
}

}  // namespace lockstep::detail::cpu
