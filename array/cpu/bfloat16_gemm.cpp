// Products of bfloat16 with float32 sums, by oneDNN's matmul primitive.
#include <omp.h>
#include <oneapi/dnnl/dnnl.hpp>

#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/product.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail::cpu {
namespace {

dnnl::memory dnnl_matrix(const dnnl::engine& engine, const Array& matrix) {
  using Type = dnnl::memory::data_type;
  const dnnl::memory::desc layout({matrix.size(0), matrix.size(1)},
                                  matrix.dtype() == Dtype::float32 ? Type::f32 : Type::bf16,
                                  dnnl::memory::dims{matrix.stride(0), matrix.stride(1)});
  return {layout, engine, matrix.data()};
}

}  // namespace

bool has_bfloat16_instructions() {
#if defined(__x86_64__)
  return widest_vectors() == Vectors::avx512 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void multiply_bfloat16(const Array& a, const Array& b, const Array& sums) try {
  const OnExit restore([threads = omp_get_max_threads()] { omp_set_num_threads(threads); });
  omp_set_num_threads(free_threads());
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const dnnl::memory left = dnnl_matrix(engine, a);
  const dnnl::memory right = dnnl_matrix(engine, b);
  const dnnl::memory result = dnnl_matrix(engine, sums);
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc plan(engine, left.get_desc(), right.get_desc(),
                                          result.get_desc());
#else
  const dnnl::matmul::primitive_desc plan({left.get_desc(), right.get_desc(), result.get_desc()},
                                          engine);
#endif
  dnnl::stream stream(engine);
  // oneDNN caches the code that it generates for each shape.
  dnnl::matmul(plan).execute(
      stream, {{DNNL_ARG_SRC, left}, {DNNL_ARG_WEIGHTS, right}, {DNNL_ARG_DST, result}});
  stream.wait();
} catch (const dnnl::error& error) {
  fail("matmul: oneDNN failed on [{}, {}] times [{}, {}]: {}", a.size(0), a.size(1), b.size(0),
       b.size(1), error.what());
}

}  // namespace lockstep::detail::cpu
