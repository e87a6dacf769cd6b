// Element-wise functors. Each has a kernel of its own for the common case: evenly spaced float32.
// All other cases share one kernel for each type of arithmetic, which picks the functor as it runs.
#include <array>
#include <type_traits>

#include <lockstep/array/core/axes.h>
#include <lockstep/array/cuda/elements.cuh>
#include <lockstep/array/cuda/kernels.h>

namespace lockstep::detail::cuda {
namespace {

/// The output, and up to three operands.
using MapAxes = Axes<4>;

template <class Chosen, class T>
__device__ T result_of([[maybe_unused]] T a, [[maybe_unused]] T b, [[maybe_unused]] T c) {
  if constexpr (Chosen::domain == Domain::reals && std::is_integral_v<T>) {
    return 0;  // Never asked for: integers become float32 first.
  } else if constexpr (Chosen::arity == 1) {
    return static_cast<T>(Chosen::of(a));
  } else if constexpr (Chosen::arity == 2) {
    return static_cast<T>(Chosen::of(a, b));
  } else {
    return static_cast<T>(Chosen::of(a, b, c));
  }
}

template <class Chosen>
__global__ void map_floats(std::int64_t count, MapAxes::Offsets strides, const float* a,
                           const float* b, const float* c, float* output) {
  for (const std::int64_t i : thread_items(count)) {
    output[i * strides[0]] =
        result_of<Chosen, float>(a[i * strides[1]], Chosen::arity > 1 ? b[i * strides[2]] : 0,
                                 Chosen::arity > 2 ? c[i * strides[3]] : 0);
  }
}

template <class... Members>
auto float_kernel(functor::List<Members...> /*all*/, Functor chosen) {
  using Kernel = decltype(&map_floats<functor::Add>);
  static const std::array<Kernel, sizeof...(Members)> kernels{map_floats<Members>...};
  return kernels[chosen.index];
}

template <class T, class... Members>
__device__ T result_of_chosen(functor::List<Members...> /*all*/, std::size_t chosen, T a, T b,
                              T c) {
  T result = 0;
  std::size_t index = 0;
  static_cast<void>(((index++ == chosen && (result = result_of<Members>(a, b, c), true)) || ...));
  return result;
}

template <class T>
__global__ void map_anything(std::int64_t count, MapAxes axes, Functor chosen, Elements a,
                             Elements b, Elements c, Elements output) {
  for (const std::int64_t item : thread_items(count)) {
    const MapAxes::Offsets at = axes.offsets(item);
    const T first = a.load<T>(at[1]);
    const T second = chosen.arity > 1 ? b.load<T>(at[2]) : 0;
    const T third = chosen.arity > 2 ? c.load<T>(at[3]) : 0;
    output.store(at[0], result_of_chosen(functor::All(), chosen.index, first, second, third));
  }
}

bool is_float_or_absent(const Array& array) {
  return !array.defined() || array.dtype() == Dtype::float32;
}

}  // namespace

void CudaKernels::map(Functor chosen, Dtype compute, const Array& a, const Array& b, const Array& c,
                      const Output& output) const {
  const MapAxes axes(output.shape(), {output.strides(), a.strides(), b.strides(), c.strides()});
  if (axes.depth == 1 && compute == Dtype::float32 && is_float_or_absent(a) &&
      is_float_or_absent(b) && is_float_or_absent(c) && is_float_or_absent(output)) {
    launch_items(queue_, float_kernel(functor::All(), chosen), output.numel(), axes.axes[0].strides,
                 a.data<float>(), data_or_null<float>(b), data_or_null<float>(c),
                 output.data<float>());
    return;
  }
  for_compute_dtype(compute, [&]<class T>() {
    launch_items(queue_, map_anything<T>, output.numel(), axes, chosen, Elements(a), Elements(b),
                 Elements(c), Elements(output));
  });
}

}  // namespace lockstep::detail::cuda
