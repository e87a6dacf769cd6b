// Vectors, for the few loops that the compiler cannot find by itself. Where the instruction set has
// no register of their size, the compiler makes them of narrower ones.
#pragma once

#include <cstdint>

namespace lockstep::detail::cpu {

template <class T, int lane_count>
struct VectorOf {
  using Type [[gnu::vector_size(lane_count * sizeof(T))]] = T;
};

template <class T, int lane_count>
using Vector = typename VectorOf<T, lane_count>::Type;

template <class T, int lane_count>
struct [[gnu::packed, gnu::may_alias]] UnalignedVector {
  // Packing alone is not enough: GCC reads the right side of += through a pointer to this type.
  using Lanes [[gnu::vector_size(lane_count * sizeof(T)), gnu::aligned(1), gnu::may_alias]] = T;
  Lanes lanes;
};

/// The vector that begins at any element.
template <int lane_count, class T>
UnalignedVector<T, lane_count>& vector_at(T* first) {
  return *reinterpret_cast<UnalignedVector<T, lane_count>*>(first);
}

/// For a `count` that is a multiple of `lane_count`.
template <std::int64_t count, int lane_count, class T>
void copy_vectors(T* from, T* to) {
  for (std::int64_t i = 0; i < count; i += lane_count) {
    const Vector<T, lane_count> copied = vector_at<lane_count>(from + i).lanes;
    vector_at<lane_count>(to + i).lanes = copied;
  }
}

}  // namespace lockstep::detail::cpu
