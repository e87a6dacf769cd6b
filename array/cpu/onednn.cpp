#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/product.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail::cpu {
namespace {

/// `start` is null or c.
void call_sgemm(const Product<float>& p) {
  const auto form = [](Matrix<float> x) { return x.column_stride == 1 ? 'N' : 'T'; };
  const auto pitch = [](Matrix<float> x, std::int64_t columns) {
    return x.column_stride == 1 ? std::max(x.row_stride, columns) : x.column_stride;
  };
  const dnnl_status_t status = dnnl_sgemm(
      form(p.a), form(p.b), p.m, p.n, p.k, 1.0F, p.a.first, pitch(p.a, p.k), p.b.first,
      pitch(p.b, p.n), p.start.first != nullptr ? 1.0F : 0.0F, p.c.first, pitch(p.c, p.n));
  if (status != dnnl_success) {
    fail("matmul: oneDNN failed with status {} on [{}, {}] times [{}, {}]",
         static_cast<int>(status), p.m, p.k, p.k, p.n);
  }
}

/// oneDNN often reads the rows of b where they lie. Rows that are a multiple of 2 KiB apart then
/// evict one another from the cache, which halves its speed, so these are first copied to another
/// pitch.
void call_on_panels(const Product<float>& whole) {
  constexpr std::int64_t side = 256;
  constexpr std::int64_t pitch = side + 16;
  const Array panel = Array::empty({side, pitch});
  for (std::int64_t front = 0; front < whole.k; front += side) {
    for (std::int64_t column = 0; column < whole.n; column += side) {
      Product<float> part = whole.part(0, column, whole.m, std::min(side, whole.n - column));
      part.k = std::min(side, whole.k - front);
      for (std::int64_t row = 0; row < part.k; ++row) {
        std::copy_n(part.b.at(front + row, 0), part.n, panel.data<float>() + row * pitch);
      }
      part.a = part.a.from(0, front);
      part.b = {panel.data<float>(), pitch};
      if (front > 0) part.start = part.c;
      call_sgemm(part);
    }
  }
}

void call_onednn(Product<float> p) {
  if (p.start.first != nullptr && p.start.first != p.c.first) {
    for (std::int64_t row = 0; row < p.m; ++row) {
      std::copy_n(p.start.at(row, 0), p.n, p.c.at(row, 0));
    }
    p.start = p.c;
  }
  const bool rows_collide = p.b.column_stride == 1 && p.b.row_stride % 512 == 0 && p.k > 64;
  const bool copy_pays = p.m >= 16 && (omp_get_max_threads() == 1 || omp_in_parallel() != 0);
  if (rows_collide && copy_pays) {
    call_on_panels(p);
  } else {
    call_sgemm(p);
  }
}

}  // namespace

void multiply_with_onednn(const Product<float>& p) {
  // oneDNN takes its number of threads from OpenMP's setting, which the program may rely on too.
  const OnExit restore([threads = omp_get_max_threads()] { omp_set_num_threads(threads); });
  if (!FixedSums::are_wanted()) {
    omp_set_num_threads(team_size());
    return call_onednn(p);
  }
  // How oneDNN cuts up a product depends on its threads, so it gets fixed blocks and one thread
  // each.
  constexpr std::int64_t side = 512;
  omp_set_num_threads(1);
  const std::int64_t across = divide_up(p.n, side);
  parallel_for(divide_up(p.m, side) * across, 1, [&](std::int64_t block, std::int64_t /*end*/) {
    const std::int64_t row = block / across * side;
    const std::int64_t column = block % across * side;
    call_onednn(p.part(row, column, std::min(side, p.m - row), std::min(side, p.n - column)));
  });
}

}  // namespace lockstep::detail::cpu
