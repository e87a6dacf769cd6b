#pragma once

#include <cstddef>
#include <cstdint>

#include <lockstep/array/cpu/product.h>

namespace lockstep::detail::cpu {

/// Asks for the sole ownership of cache lines that another core has read, which takes long between
/// dies.
inline void prefetch_for_writing(const std::byte* first, std::size_t bytes) {
  for (std::size_t offset = 0; offset < bytes; offset += 64) {
#if defined(__x86_64__)
    // For baseline x86-64, GCC's built-in asks only to read.
    asm volatile("prefetchw (%0)" : : "r"(first + offset));
#else
    __builtin_prefetch(first + offset, 1);
#endif
  }
}

/// Prefetches the cache lines of a matrix a few at a time, so that they arrive during other work.
class Prefetcher {
 public:
  /// A prefetcher with nothing to fetch.
  Prefetcher() = default;

  template <class T>
  Prefetcher(Matrix<T> matrix, std::int64_t rows, std::int64_t columns)
      : run_(reinterpret_cast<const char*>(matrix.first)),
        pitch_((matrix.column_stride == 1 ? matrix.row_stride : matrix.column_stride) * sizeof(T)),
        run_bytes_((matrix.column_stride == 1 ? columns : rows) * sizeof(T)),
        runs_left_(matrix.column_stride == 1 ? rows : columns) {}

  /// It will have asked for all the lines after `turns` calls of advance().
  Prefetcher& spread_over(std::int64_t turns) {
    lines_per_turn_ = runs_left_ * ((run_bytes_ + line - 1) / line) / turns + 1;
    return *this;
  }

  void advance() {
    for (std::int64_t asked = 0; runs_left_ > 0 && asked < lines_per_turn_; ++asked) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      offset_ += line;
      if (offset_ < run_bytes_) continue;
      offset_ = 0;
      if (--runs_left_ > 0) run_ += pitch_;
    }
  }

 private:
  static constexpr std::int64_t line = 64;

  const char* run_ = nullptr;
  std::int64_t pitch_ = 0;
  std::int64_t run_bytes_ = 0;
  std::int64_t runs_left_ = 0;
  std::int64_t lines_per_turn_ = 0;
  std::int64_t offset_ = 0;
};

}  // namespace lockstep::detail::cpu
