// Element-wise kernels: copies, functors, optimizer updates and random numbers.
//
// Each functor has a kernel of its own for the common case, evenly spaced float32. All other cases
// share one kernel for each compute dtype, which picks the functor as it runs.
#include <array>
#include <type_traits>

#include <lockstep/array/backend/draw.h>
#include <lockstep/array/backend/updates.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cuda/grid.cuh>
#include <lockstep/array/cuda/kernels.h>

namespace lockstep::detail::cuda {
namespace {

template <class Word>
__global__ void copy_words(std::int64_t count, Axes<2> axes, const Word* source, Word* output) {
  for (const std::int64_t item : thread_items(count)) {
    const auto [to, from] = axes.offsets(item);
    output[to] = source[from];
  }
}

/// `Wide` holds every value of the source exactly.
template <class Wide>
__global__ void convert_elements(std::int64_t count, Axes<2> axes, Elements source,
                                 Elements output) {
  for (const std::int64_t item : thread_items(count)) {
    const auto [to, from] = axes.offsets(item);
    output.store(to, source.load<Wide>(from));
  }
}

template <class T>
__global__ void fill_elements(std::int64_t count, Axes<1> axes, T value, T* output) {
  for (const std::int64_t item : thread_items(count)) output[axes.offsets(item)[0]] = value;
}

}  // namespace

void CudaKernels::copy(const Array& source, const Output& output) const {
  const Axes<2> axes(output.shape(), {output.strides(), source.strides()});
  if (source.dtype() == output.dtype()) {
    for_word(source.dtype(), [&]<class Word>() {
      launch_items(queue_, copy_words<Word>, output.numel(), axes, source.data<Word>(),
                   output.data<Word>());
    });
  } else {
    for_compute_dtype(compute_dtype(source.dtype()), [&]<class Wide>() {
      launch_items(queue_, convert_elements<Wide>, output.numel(), axes, Elements(source),
                   Elements(output));
    });
  }
}

void CudaKernels::fill(double value, const Output& output) const {
  const Axes<1> axes(output.shape(), {output.strides()});
  for_dtype(output.dtype(), [&]<class T>() {
    launch_items(queue_, fill_elements<T>, output.numel(), axes, convert_value<T>(value),
                 output.data<T>());
  });
}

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

namespace {

template <class Update>
__global__ void update_elements(std::int64_t count, Update update) {
  for (const std::int64_t item : thread_items(count)) update(item);
}

template <class Update>
void run_update(const Queue& queue, std::int64_t count, const Update& update) {
  launch_items(queue, update_elements<Update>, count, update);
}

}  // namespace

void CudaKernels::sgd(const SgdStep& step, const Array& grad, const Output& velocity,
                      const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    if (velocity.defined()) {
      run_update(queue_, weight.numel(), SgdUpdate<T, true>(step, grad, velocity, weight));
    } else {
      run_update(queue_, weight.numel(), SgdUpdate<T, false>(step, grad, velocity, weight));
    }
  });
}

void CudaKernels::adam(const AdamStep& step, const Array& grad, const Output& mean,
                       const Output& square, const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    run_update(queue_, weight.numel(), AdamUpdate<T>(step, grad, mean, square, weight));
  });
}

namespace {

__global__ void count_up(std::int64_t count, std::int64_t* output) {
  for (const std::int64_t item : thread_items(count)) output[item] = item;
}

template <class T, class Sampler>
__global__ void sample_batches(std::int64_t batches, Draw draw, Sampler sample, std::int64_t count,
                               T* output) {
  constexpr std::int64_t width = sampler::batch_size<T>;
  for (const std::int64_t number : thread_items(batches)) {
    const sampler::Batch<T> batch = sample(draw.block(number));
    for (std::int64_t i = 0; i < width; ++i) {
      if (number * width + i < count) output[number * width + i] = batch[i];
    }
  }
}

template <class T, class Sampler>
void generate(const Queue& queue, const Draw& draw, const Sampler& sample, const Output& output) {
  launch_items(queue, sample_batches<T, Sampler>, divide_up(output.numel(), sampler::batch_size<T>),
               draw, sample, output.numel(), output.data<T>());
}

}  // namespace

void CudaKernels::iota(const Output& output) const {
  launch_items(queue_, count_up, output.numel(), output.data<std::int64_t>());
}

void CudaKernels::random(const Draw& draw, const Distribution& distribution,
                         const Output& output) const {
  sampler::choose(distribution, output.dtype(),
                  [&]<class T>(const auto& sample) { generate<T>(queue_, draw, sample, output); });
}

void CudaKernels::random_integers(const Draw& draw, std::int64_t low, std::uint64_t count,
                                  const Output& output) const {
  generate<std::int64_t>(queue_, draw, sampler::Integers{low, count}, output);
}

}  // namespace lockstep::detail::cuda
