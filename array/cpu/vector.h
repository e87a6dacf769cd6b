// Vectors of 32 bytes, for the few loops that the compiler cannot find by itself. Inside
// vectorized() each is one AVX register; elsewhere the compiler makes it of narrower ones.
#pragma once

#include <cstdint>

namespace lockstep::detail::cpu {

template <class T>
struct VectorOf {
  using Type [[gnu::vector_size(32)]] = T;
};

template <class T>
using Vector = typename VectorOf<T>::Type;

template <class T>
constexpr std::int64_t vector_width = 32 / sizeof(T);

template <class T>
struct [[gnu::packed, gnu::may_alias]] UnalignedVector {
  // Packing alone is not enough: GCC reads the right side of += through a pointer to this type.
  using Lanes [[gnu::vector_size(32), gnu::aligned(1), gnu::may_alias]] = T;
  Lanes lanes;
};

/// The vector that begins at any element.
template <class T>
UnalignedVector<T>& vector_at(T* first) {
  return *reinterpret_cast<UnalignedVector<T>*>(first);
}

/// For a `count` that is a multiple of the vector's width.
template <std::int64_t count, class T>
void copy_vectors(T* from, T* to) {
  for (std::int64_t i = 0; i < count; i += vector_width<T>) {
    const Vector<T> copied = vector_at(from + i).lanes;
    vector_at(to + i).lanes = copied;
  }
}

}  // namespace lockstep::detail::cpu
