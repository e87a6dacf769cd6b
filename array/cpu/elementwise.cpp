// Element-wise kernels over contiguous memory: optimizer updates, sequences and random numbers.
#include <lockstep/array/backend/draw.h>
#include <lockstep/array/backend/updates.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/update_observer.h>

namespace lockstep::detail::cpu {

thread_local UpdateObserver* UpdateObserver::current = nullptr;

namespace {

/// An update waits on memory, and the processor's own prefetching stops at the end of each page.
/// Prefetches that are spread over the loop overlap its arithmetic, where a burst would stall it.
template <class T, std::size_t count, class Update>
void update_block(const Update& update, const std::array<T*, count>& streams, std::int64_t begin,
                  std::int64_t end) {
  constexpr std::int64_t line = 64 / sizeof(T);
  constexpr std::int64_t distance = 32 * line;
  for (; begin + line <= end; begin += line) {
    for (const T* values : streams) __builtin_prefetch(values + begin + distance);
#pragma omp simd
    for (std::int64_t i = 0; i < line; ++i) update(begin + i);
  }
  for (; begin < end; ++begin) update(begin);
}

/// `arrays` are all that the update reads.
template <class T, class Update, class... Arrays>
void update_in_blocks(const Update& update, const Output& weight, const Arrays&... arrays) {
  const auto update_piece = [&update, observer = UpdateObserver::current,
                             streams = std::array{weight.data<T>(), arrays.template data<T>()...}](
                                std::int64_t first, std::int64_t last) {
    const Update local = update;  // No store can change a local copy.
    for (std::int64_t begin = first; begin < last; begin += UpdateObserver::block_elements) {
      const std::int64_t end = std::min(begin + UpdateObserver::block_elements, last);
      if (observer != nullptr) observer->before_update(begin, end);
      update_block(local, streams, begin, end);
      if (observer != nullptr) observer->after_update(begin, end);
    }
  };
  parallel_for(weight.numel(), grain_elements, [&](std::int64_t first, std::int64_t last) {
    vectorized([&] { update_piece(first, last); });
  });
}

}  // namespace

void CpuKernels::sgd(const SgdStep& step, const Array& grad, const Output& velocity,
                     const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    if (velocity.defined()) {
      update_in_blocks<T>(SgdUpdate<T, true>(step, grad, velocity, weight), weight, grad, velocity);
    } else {
      update_in_blocks<T>(SgdUpdate<T, false>(step, grad, velocity, weight), weight, grad);
    }
  });
}

void CpuKernels::adam(const AdamStep& step, const Array& grad, const Output& mean,
                      const Output& square, const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    update_in_blocks<T>(AdamUpdate<T>(step, grad, mean, square, weight), weight, grad, mean,
                        square);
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
