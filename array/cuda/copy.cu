// Copies, from any dtype and strides to any other.
#include <lockstep/array/core/axes.h>
#include <lockstep/array/cuda/elements.cuh>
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

}  // namespace lockstep::detail::cuda
