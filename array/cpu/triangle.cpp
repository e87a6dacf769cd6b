// The upper or lower triangles of matrices, row by row as one copy and one fill.
#include <cstring>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {
namespace {

void copy_triangles(Triangle kept, std::int64_t diagonal, const Array& input,
                    const Output& output) {
  const std::int64_t height = input.size(-2);
  const std::int64_t width = input.size(-1);
  const auto bytes = static_cast<std::int64_t>(size_of(input.dtype()));
  const bool is_lower = kept == Triangle::lower;
  parallel_for(input.numel() / width, grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      const std::int64_t left =
          std::clamp<std::int64_t>(row % height + diagonal + (is_lower ? 1 : 0), 0, width) * bytes;
      const std::int64_t right = width * bytes - left;
      const std::byte* from = input.data<std::byte>() + row * width * bytes;
      std::byte* to = output.data<std::byte>() + row * width * bytes;
      std::memcpy(is_lower ? to : to + left, is_lower ? from : from + left,
                  is_lower ? left : right);
      std::memset(is_lower ? to + left : to, 0, is_lower ? right : left);
    }
  });
}

}  // namespace

void offer_triangle(OpKernels& kernels) {
  kernels.triangle.offer([](const char* op, Triangle kept, std::int64_t diagonal,
                            const Array& input) -> std::optional<Array> {
    Output output(empty_beside(input, input.shape()));
    if (output.numel() > 0) launch(op, copy_triangles, kept, diagonal, input.contiguous(), output);
    return output;
  });
}

}  // namespace lockstep::detail::cpu
