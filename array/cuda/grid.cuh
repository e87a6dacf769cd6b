// Launching kernels, grid-stride loops, and access to elements of any dtype.
#pragma once

#include <algorithm>
#include <cstdint>

#include <lockstep/array/array.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cuda/kernels.h>

namespace lockstep::detail::cuda {

constexpr int warp_threads = 32;
constexpr int block_threads = 256;

/// The numbers from `next` up to `limit`, `step` apart, for a range-based loop.
struct StridedRange {
  struct End {};
  constexpr StridedRange begin() const { return *this; }
  static constexpr End end() { return {}; }
  constexpr std::int64_t operator*() const { return next; }
  constexpr void operator++() { next += step; }
  constexpr bool operator!=(End /*end*/) const { return next < limit; }

  std::int64_t next;
  std::int64_t limit;
  std::int64_t step;
};

/// A grid-stride loop over `count` items, so that accesses coalesce.
__device__ inline StridedRange thread_items(std::int64_t count) {
  const std::int64_t threads = blockDim.x;
  return {blockIdx.x * threads + threadIdx.x, count, gridDim.x * threads};
}

/// This block's rows, of `count` for the whole grid.
__device__ inline StridedRange block_rows(std::int64_t count) {
  return {blockIdx.x, count, gridDim.x};
}

/// This thread's columns, of `count` in its block's row.
__device__ inline StridedRange thread_columns(std::int64_t count) {
  return {threadIdx.x, count, blockDim.x};
}

/// Enqueues a kernel. It may get fewer blocks than asked for, so it must loop over its share.
template <class... Parameters, class... Arguments>
void launch_blocks(const Queue& queue, std::int64_t blocks, int threads,
                   void (*kernel)(Parameters...), const Arguments&... arguments) {
  if (blocks == 0) return;
  constexpr std::int64_t most_blocks = 8192;  // Enough to fill any GPU several times.
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min(blocks, most_blocks)));
  config.blockDim = dim3(threads);
  config.stream = queue.stream.get();
  const DeviceGuard guard(queue.device);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "cudaLaunchKernelEx");
}

/// Enqueues a kernel that loops over thread_items(count). The count is its first argument.
template <class... Parameters, class... Arguments>
void launch_items(const Queue& queue, void (*kernel)(std::int64_t, Parameters...),
                  std::int64_t count, const Arguments&... arguments) {
  const auto threads = static_cast<int>(std::min<std::int64_t>(count, block_threads));
  launch_blocks(queue, divide_up(count, block_threads), threads, kernel, count, arguments...);
}

template <class T>
T* data_or_null(const Array& array) {
  return array.defined() ? array.data<T>() : nullptr;
}

inline bool is_host_number(const Array& array) {
  return array.defined() && array.device() == Device();
}

/// An array whose dtype a kernel learns only when it runs. Compiling a kernel for each mixture of
/// dtypes would take far too long, and all threads take the same branch. A scalar on "cpu"
/// travels by value.
class Elements {
 public:
  explicit Elements(const Array& array) : dtype_(array.dtype()) {
    if (!is_host_number(array)) {
      first_ = data_or_null<void>(array);
    } else if (is_floating(dtype_)) {
      real_ = array.item<double>();
    } else {
      integer_ = array.item<std::int64_t>();
    }
  }

  template <class T>
  __device__ T load(std::int64_t offset) const {
    if (first_ == nullptr) {
      return is_floating(dtype_) ? convert_value<T>(real_) : convert_value<T>(integer_);
    }
    return for_dtype(dtype_, Load<T>{first_, offset});
  }
  template <class T>
  __device__ void store(std::int64_t offset, T value) const {
    for_dtype(dtype_, Store<T>{first_, offset, value});
  }

 private:
  template <class T>
  struct Load {
    template <class Stored>
    ANY_DEVICE T operator()() const {
      return convert_value<T>(static_cast<const Stored*>(first)[offset]);
    }
    const void* first;
    std::int64_t offset;
  };

  template <class T>
  struct Store {
    template <class Stored>
    ANY_DEVICE void operator()() const {
      static_cast<Stored*>(first)[offset] = convert_value<Stored>(value);
    }
    void* first;
    std::int64_t offset;
    T value;
  };

  void* first_ = nullptr;
  Dtype dtype_;
  double real_ = 0;
  std::int64_t integer_ = 0;
};

/// Applies a functor to as many of the three operands as it takes.
template <class Chosen, class T>
__device__ T result_of([[maybe_unused]] T a, [[maybe_unused]] T b, [[maybe_unused]] T c) {
  if constexpr (Chosen::domain == Domain::reals && std::is_integral_v<T>) {
    return 0;  // Never asked for: integers become float32 first.
  } else if constexpr (Chosen::arity == 1) {
    return static_cast<T>(Chosen::of(a));
  } else if constexpr (Chosen::arity == 2) {
    return static_cast<T>(Chosen::of(a, b));
  } else {
    return static_cast<T>(Chosen::of(a, b, c));
  }
}

/// The elements in 16 bytes, the widest load of a thread.
inline std::int64_t vector_length(const Array& array) {
  return static_cast<std::int64_t>(sizeof(uint4) / size_of(array.dtype()));
}

inline bool is_vector_aligned(const Array& array) {
  return reinterpret_cast<std::uintptr_t>(array.data()) % sizeof(uint4) == 0;
}

/// Calls body<Word>() with an integer as wide as an element, for kernels that only move bits.
template <class Body>
void for_word(Dtype dtype, const Body& body) {
  switch (size_of(dtype)) {
    case 1:
      return body.template operator()<std::uint8_t>();
    case 2:
      return body.template operator()<std::uint16_t>();
    case 4:
      return body.template operator()<std::uint32_t>();
    default:
      return body.template operator()<std::uint64_t>();
  }
}

}  // namespace lockstep::detail::cuda
