// Loops that the compiler vectorises, with the instruction set chosen at run time.
#pragma once

namespace lockstep::detail::cpu {

#if defined(__x86_64__)

template <class Loop>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(const Loop& loop) {
  loop();
}

inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

/// Whether vectorized() uses the widest vectors that this processor has.
inline bool uses_widest_vectors() { return has_avx2() && !__builtin_cpu_supports("avx512f"); }

/// Compiles `loop`, and all that it calls, once for each instruction set, and runs the best one.
/// It should capture by value: a store might change a variable that it only refers to.
template <class Loop>
void vectorized(const Loop& loop) {
  if (has_avx2()) {
    run_with_avx2(loop);
  } else {
    loop();
  }
}

#else

inline bool uses_widest_vectors() { return false; }

template <class Loop>
void vectorized(const Loop& loop) {
  loop();
}

#endif

}  // namespace lockstep::detail::cpu
