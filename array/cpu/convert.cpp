// Copies, from any dtype and strides to any other.
#include <cstring>
#include <optional>

#include <lockstep/array/core/conversion.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/convert.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {
namespace {

template <class From, class To>
void convert_run(Run from, Run to, std::int64_t length) {
  const From* source = &from.at<From>(0);
  To* target = &to.at<To>(0);
  if (to.stride == 1 && from.stride == 0) {
    std::fill_n(target, length, convert_value<To>(*source));
  } else if (to.stride != 1 || from.stride != 1) {
    for (std::int64_t i = 0; i < length; ++i) to.at<To>(i) = convert_value<To>(from.at<From>(i));
  } else if constexpr (std::is_same_v<From, To>) {
    std::memmove(target, source, length * sizeof(To));
  } else {
    for (std::int64_t i = 0; i < length; ++i) target[i] = convert_value<To>(source[i]);
  }
}

/// The dimension along which `output` is contiguous, if the source's elements lie so far apart
/// along it that each would cost a cache line.
std::optional<int> transposed_dim(const Array& source, const Array& output) {
  if (source.dtype() != output.dtype() || output.numel() < 4096) return std::nullopt;
  for (int dim = 0; dim < output.dim(); ++dim) {
    if (output.stride(dim) == 1 && output.size(dim) >= 16 && source.stride(dim) >= 16) return dim;
  }
  return std::nullopt;
}

/// Walks the other dimensions in the source's order, with a few steps along `dim` at each place.
template <class T>
void copy_transposed(const Array& source, const Array& output, int dim) {
  constexpr std::int64_t steps = 16;
  const Array from = source.select(dim, 0);
  const Array to = output.select(dim, 0);
  const StridedWalk<2> walk({&from, &to});
  const std::int64_t size = source.size(dim);
  const std::int64_t stride = source.stride(dim);
  const std::int64_t grain = std::max<std::int64_t>(grain_for(size), 256);
  parallel_for(from.numel(), grain, [&](std::int64_t begin, std::int64_t end) {
    walk.for_each_run(begin, end, 256, [&](const auto& runs, std::int64_t length) {
      for (std::int64_t next = 0; next < size; next += steps) {
        const std::int64_t first = std::min(next, size - steps);
        for (std::int64_t i = 0; i < length; ++i) {
          const T* read = &runs[0].template at<T>(i) + first * stride;
          T* written = &runs[1].template at<T>(i) + first;
          for (std::int64_t j = 0; j < steps; ++j) written[j] = read[j * stride];
        }
      }
    });
  });
}

}  // namespace

Converter converter(Dtype from, Dtype to) {
  return for_dtype(from, [to]<class From>() {
    return for_dtype(to, []<class To>() -> Converter { return convert_run<From, To>; });
  });
}

void CpuKernels::copy(const Array& source, const Output& output) const {
  if (const auto dim = transposed_dim(source, output)) {
    return for_dtype(source.dtype(), [&]<class T>() { copy_transposed<T>(source, output, *dim); });
  }
  const Converter convert = converter(source.dtype(), output.dtype());
  const StridedWalk<2> walk({&output, &source});
  parallel_for(output.numel(), grain_elements, [&](std::int64_t begin, std::int64_t end) {
    walk.for_each_run(begin, end, grain_elements, [&](const auto& runs, std::int64_t length) {
      convert(runs[1], runs[0], length);
    });
  });
}

void CpuKernels::fill(double value, const Output& output) const {
  const Converter convert = converter(Dtype::float64, output.dtype());
  const Run constant{.first = reinterpret_cast<std::byte*>(&value), .stride = 0};
  const StridedWalk<1> walk({&output});
  parallel_for(output.numel(), grain_elements, [&](std::int64_t begin, std::int64_t end) {
    walk.for_each_run(begin, end, grain_elements, [&](const auto& runs, std::int64_t length) {
      convert(constant, runs[0], length);
    });
  });
}

}  // namespace lockstep::detail::cpu
