#pragma once

#include <cuda_host.h>
#include <cuda_runtime.h>

#include <cstring>

namespace cuda_host {

/// Aborts unless the running block is a row of this many threads.
void expect_block_of(unsigned threads);

}  // namespace cuda_host

namespace cub {

/// As in CUB, only thread 0 gets the result, and the storage needs a barrier before its next use.
template <class T, int Threads>
class BlockReduce {
 public:
  struct TempStorage {
    alignas(T) unsigned char values[Threads][sizeof(T)];
  };

  explicit BlockReduce(TempStorage& storage) : storage_(storage) {}

  template <class Combine>
  T Reduce(T value, Combine combine) {
    cuda_host::expect_block_of(Threads);
    store(threadIdx.x, value);
    __syncthreads();
    if (threadIdx.x != 0) {
      std::memset(static_cast<void*>(&value), cuda_host::poison, sizeof(T));
      return value;
    }
    // A tree, so that rounding errors grow as they do on a GPU.
    for (unsigned step = 1; step < Threads; step *= 2) {
      for (unsigned left = 0; left + step < Threads; left += 2 * step) {
        store(left, combine(load(left), load(left + step)));
      }
    }
    return load(0);
  }

 private:
  void store(unsigned thread, const T& value) {
    std::memcpy(storage_.values[thread], &value, sizeof(T));
  }
  T load(unsigned thread) const {
    T value;
    std::memcpy(static_cast<void*>(&value), storage_.values[thread], sizeof(T));
    return value;
  }

  TempStorage& storage_;
};

}  // namespace cub
