// How many threads and which instruction set a kernel runs with.
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/vectorized.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>

namespace lockstep::detail::cpu {

namespace {
std::atomic<int> fixed_sums_holders = 0;
}  // namespace

FixedSums::FixedSums() { ++fixed_sums_holders; }
FixedSums::~FixedSums() { --fixed_sums_holders; }
bool FixedSums::are_wanted() { return fixed_sums_holders > 0; }

int free_threads() { return omp_in_parallel() == 0 ? team_size() : 1; }

void run_pieces(std::int64_t count, std::int64_t grain,
                void (*call)(const void*, std::int64_t, std::int64_t), const void* body) {
  const std::int64_t pieces = divide_up(count, grain);
  const auto run = [&](std::int64_t piece) {
    call(body, piece * grain, std::min(count, (piece + 1) * grain));
  };
  const int threads = pieces > 1 ? free_threads() : 1;
  if (threads == 1) {
    for (std::int64_t piece = 0; piece < pieces; ++piece) run(piece);
    return;
  }

  std::exception_ptr failure;  // No exception may leave a parallel region.
#pragma omp parallel for num_threads(threads) schedule(static)
  for (std::int64_t piece = 0; piece < pieces; ++piece) {
    try {
      run(piece);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

namespace {

Vectors vectors_of_processor() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Vectors::baseline;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return has_avx512 ? Vectors::avx512 : Vectors::avx2;
#else
  return Vectors::baseline;
#endif
}

Vectors vectors_allowed() {
  const std::string name = environment_text("LOCKSTEP_VECTORS").value_or("avx512");
  if (name == "baseline") return Vectors::baseline;
  if (name == "avx2") return Vectors::avx2;
  if (name == "avx512") return Vectors::avx512;
  fail("LOCKSTEP_VECTORS: '{}' is not baseline, avx2 or avx512", name);
}

}  // namespace

Vectors widest_vectors() {
  static const Vectors widest = std::min(vectors_of_processor(), vectors_allowed());
  return widest;
}

}  // namespace lockstep::detail::cpu
