// SIMD. Most loops are vectorised by the compiler, once for each instruction set, and the best
// version is chosen at run time. The few that it cannot vectorise use explicit vector types, which
// it builds from narrower registers where it has to.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::detail::cpu {

/// The baseline is what the library was built for, and all that there is apart from x86-64.
enum class Vectors : std::uint8_t { baseline, avx2, avx512 };

/// The widest that this processor has and LOCKSTEP_VECTORS allows.
Vectors widest_vectors();

#if defined(__x86_64__)

template <class Loop>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(const Loop& loop) {
  loop();
}

template <class Loop>
[[gnu::target("avx512f,avx512vl,avx512dq,avx512bw,fma"), gnu::flatten]] void run_with_avx512(
    const Loop& loop) {
  loop();
}

#else

template <class Loop>
void run_with_avx2(const Loop& loop) {
  loop();
}

template <class Loop>
void run_with_avx512(const Loop& loop) {
  loop();
}

#endif

/// As vectorized(), for a loop that has no use for vectors of more than 32 bytes.
template <class Loop>
void narrowly_vectorized(const Loop& loop) {
  if (widest_vectors() == Vectors::baseline) {
    loop();
  } else {
    run_with_avx2(loop);
  }
}

/// Compiles `loop`, and all that it calls, once for each instruction set, and runs the best one.
/// It should capture by value: a store might change a variable that it only refers to.
template <class Loop>
void vectorized(const Loop& loop) {
  if (widest_vectors() == Vectors::avx512) {
    run_with_avx512(loop);
  } else {
    narrowly_vectorized(loop);
  }
}

/// For a loop with explicit vectors. Those of 64 bytes need AVX-512.
template <std::size_t vector_bytes, class Loop>
void vectorized_for(const Loop& loop) {
  if constexpr (vector_bytes == 64) {
    run_with_avx512(loop);
  } else {
    narrowly_vectorized(loop);
  }
}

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

template <int lane_count, class T>
const UnalignedVector<T, lane_count>& vector_at(const T* first) {
  return *reinterpret_cast<const UnalignedVector<T, lane_count>*>(first);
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
