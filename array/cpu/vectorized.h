// Loops that the compiler vectorises, with the instruction set chosen at run time.
#pragma once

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

}  // namespace lockstep::detail::cpu
