#include <algorithm>

#include <lockstep/array/cpu/vectorized.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>

namespace lockstep::detail::cpu {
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
