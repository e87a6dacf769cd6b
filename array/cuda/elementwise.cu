// Element-wise kernels: copies, functors, optimizer updates and random numbers.
//
// These take any dtype and any strides, and one kernel for each compute dtype picks the functor as
// it runs. packed_map.cu has the fast path.
#include <optional>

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

/// The same loops in units of 16 bytes, if both arrays consist of such vectors.
std::optional<Axes<2>> in_vectors(Axes<2> axes, const Array& source, const Array& output) {
  const std::int64_t length = vector_length(output);
  if (!is_vector_aligned(source) || !is_vector_aligned(output) || axes.axes[0].size % length != 0 ||
      axes.axes[0].strides != Axes<2>::Offsets{1, 1}) {
    return std::nullopt;
  }
  axes.axes[0].size /= length;
  for (std::size_t axis = 1; axis < axes.depth; ++axis) {
    for (std::int64_t& stride : axes.axes[axis].strides) {
      if (stride % length != 0) return std::nullopt;
      stride /= length;
    }
  }
  return axes;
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
  // A pack passes through float, which would change the bits of a bfloat16 that is NaN.
  const bool keeps_bits = source.dtype() != output.dtype() || source.dtype() == Dtype::float32;
  if (keeps_bits && try_packed_copy(queue_, source, output)) return;
  const Axes<2> axes(output.shape(), {output.strides(), source.strides()});
  if (source.dtype() == output.dtype()) {
    if (const auto vectors = in_vectors(axes, source, output)) {
      return launch_items(queue_, copy_words<uint4>, output.numel() / vector_length(output),
                          *vectors, source.data<uint4>(), output.data<uint4>());
    }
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
  if (try_packed_copy(queue_, Array::full({}, value, Dtype::float32), output)) return;
  const Axes<1> axes(output.shape(), {output.strides()});
  for_dtype(output.dtype(), [&]<class T>() {
    launch_items(queue_, fill_elements<T>, output.numel(), axes, convert_value<T>(value),
                 output.data<T>());
  });
}

namespace {

/// The output, and up to three operands.
using MapAxes = Axes<4>;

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

}  // namespace

void CudaKernels::map(Functor chosen, Dtype compute, const Array& a, const Array& b, const Array& c,
                      const Output& output) const {
  if (compute == Dtype::float32 && try_packed_map(queue_, chosen, a, b, c, output)) return;
  const MapAxes axes(output.shape(), {output.strides(), a.strides(), b.strides(), c.strides()});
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
