// Copies, from any dtype and strides to any other.
#include <cstring>

#include <lockstep/array/conversion.h>
#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/convert.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/dispatch.h>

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

}  // namespace

Converter converter(Dtype from, Dtype to) {
  return for_dtype(from, [to]<class From>() {
    return for_dtype(to, []<class To>() -> Converter { return convert_run<From, To>; });
  });
}

void CpuKernels::copy(const Array& source, const Output& output) const {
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
