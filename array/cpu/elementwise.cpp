// Element-wise kernels over contiguous memory: optimizer updates, sequences and random numbers.
#include <lockstep/array/backend/draw.h>
#include <lockstep/array/backend/updates.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {

void CpuKernels::sgd(const SgdStep& step, const Array& grad, const Output& velocity,
                     const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    if (velocity.defined()) {
      for_each_item(weight.numel(), 1, SgdUpdate<T, true>(step, grad, velocity, weight));
    } else {
      for_each_item(weight.numel(), 1, SgdUpdate<T, false>(step, grad, velocity, weight));
    }
  });
}

void CpuKernels::adam(const AdamStep& step, const Array& grad, const Output& mean,
                      const Output& square, const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    for_each_item(weight.numel(), 1, AdamUpdate<T>(step, grad, mean, square, weight));
  });
}

namespace {

template <class T, class Sampler>
void generate(Draw draw, Sampler sample, const Output& output) {
  constexpr std::int64_t width = sampler::batch_size<T>;
  T* out = output.data<T>();
  const std::int64_t whole = output.numel() / width;
  const auto write = [=](std::int64_t block, std::int64_t count) {
    const sampler::Batch<T> batch = sample(draw.block(block));
    for (std::int64_t i = 0; i < count; ++i) out[block * width + i] = batch[i];
  };
  for_each_item(whole, 4 * width, [=](std::int64_t block) { write(block, width); });
  write(whole, output.numel() - whole * width);
}

}  // namespace

void CpuKernels::iota(const Output& output) const {
  for_each_item(output.numel(), 1,
                [out = output.data<std::int64_t>()](std::int64_t i) { out[i] = i; });
}

void CpuKernels::random(const Draw& draw, const Distribution& distribution,
                        const Output& output) const {
  sampler::choose(distribution, output.dtype(),
                  [&]<class T>(const auto& sample) { generate<T>(draw, sample, output); });
}

void CpuKernels::random_integers(const Draw& draw, std::int64_t low, std::uint64_t count,
                                 const Output& output) const {
  generate<std::int64_t>(draw, sampler::Integers{low, count}, output);
}

}  // namespace lockstep::detail::cpu
