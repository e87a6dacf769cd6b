// Prints the float32 GFLOP/s of one core that does nothing but independent fused multiply-adds.
#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>
#include <vector>

namespace {

using Vector16 [[gnu::vector_size(16)]] = float;
using Vector32 [[gnu::vector_size(32)]] = float;
using Vector64 [[gnu::vector_size(64)]] = float;

constexpr int chains = 12;
constexpr int rounds = 1 << 21;

/// Returns the number of operations.
template <class Vector>
[[gnu::always_inline]] inline double multiply_and_add() {
  constexpr int lanes = sizeof(Vector) / sizeof(float);
  std::array<Vector, chains> sums;
  volatile float seed = 0.5F;
  for (Vector& sum : sums) sum = Vector{} + seed;
  const Vector factor = Vector{} + seed;
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  for (const Vector& sum : sums) {
    for (int lane = 0; lane < lanes; ++lane) seed = seed + sum[lane];
  }
  return 2.0 * lanes * chains * rounds;
}

#if defined(__x86_64__)
[[gnu::target("avx512f")]] double with_avx512() { return multiply_and_add<Vector64>(); }
[[gnu::target("avx2,fma")]] double with_avx2() { return multiply_and_add<Vector32>(); }
#endif

double with_widest_vectors() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return with_avx512();
  if (__builtin_cpu_supports("avx2")) return with_avx2();
#endif
  return multiply_and_add<Vector16>();
}

}  // namespace

int main() {
  std::vector<double> rates(101);
  for (double& rate : rates) {
    const auto began = std::chrono::steady_clock::now();
    const double operations = with_widest_vectors();
    rate =
        operations /
        std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - began).count();
  }
  std::ranges::sort(rates);
  std::cout << rates[rates.size() / 2] << '\n';
}
