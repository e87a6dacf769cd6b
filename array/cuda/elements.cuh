// Arrays whose dtype a kernel learns only when it runs. Compiling a kernel for each mixture of
// dtypes would take far too long, and all threads take the same branch.
#pragma once

#include <cstdint>

#include <lockstep/array/core/conversion.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cuda/grid.cuh>

namespace lockstep::detail::cuda {

class Elements {
 public:
  explicit Elements(const Array& array)
      : first_(data_or_null<void>(array)), dtype_(array.dtype()) {}

  template <class T>
  __device__ T load(std::int64_t offset) const {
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

  void* first_;
  Dtype dtype_;
};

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
