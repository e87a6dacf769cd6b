#include <lockstep/array/backend/samplers.h>
#include <lockstep/array/cuda/grid.cuh>
#include <lockstep/array/cuda/kernels.h>

namespace lockstep::detail::cuda {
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
