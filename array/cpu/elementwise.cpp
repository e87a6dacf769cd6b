// Element-wise kernels: copies, functors, optimizer updates and random numbers.
//
// Each functor is compiled only as a plain loop over contiguous values of one type. Operands of
// other strides or dtypes reach that loop through small buffers that stay in the cache.
#include <cstring>
#include <optional>

#include <lockstep/array/backend/draw.h>
#include <lockstep/array/backend/updates.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/strided.h>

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

/// A blocked transpose: it walks the other dimensions in the source's order, and copies a few
/// elements along `dim` at each position.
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

/// Copies `length` elements from one run to another.
using Converter = void (*)(Run from, Run to, std::int64_t length);

Converter converter(Dtype from, Dtype to) {
  return for_dtype(from, [to]<class From>() {
    return for_dtype(to, []<class To>() -> Converter { return convert_run<From, To>; });
  });
}

}  // namespace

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

namespace {

constexpr std::size_t loop_arrays = 4;  // The output, and up to three operands.
constexpr std::int64_t buffer_elements = 1024;

using Loop = void (*)(const std::array<void*, loop_arrays>&, std::int64_t length);

template <class Chosen, class T>
void loop(const std::array<void*, loop_arrays>& data, std::int64_t length) {
  T* out = static_cast<T*>(data[0]);
  const T* a = static_cast<T*>(data[1]);
  const T* b = static_cast<T*>(data[2]);
  const T* c = static_cast<T*>(data[3]);
  vectorized([=] {
#pragma omp simd
    for (std::int64_t i = 0; i < length; ++i) {
      if constexpr (Chosen::arity == 1) out[i] = static_cast<T>(Chosen::of(a[i]));
      if constexpr (Chosen::arity == 2) out[i] = static_cast<T>(Chosen::of(a[i], b[i]));
      if constexpr (Chosen::arity == 3) out[i] = static_cast<T>(Chosen::of(a[i], b[i], c[i]));
    }
  });
}

template <class Chosen, class T>
constexpr Loop loop_if_defined() {
  if constexpr (Chosen::domain == Domain::reals && std::is_integral_v<T>) {
    return nullptr;
  } else {
    return loop<Chosen, T>;
  }
}

template <class... Members>
Loop find_loop(functor::List<Members...> /*all*/, Functor chosen, Dtype compute) {
  return for_compute_dtype(compute, [&]<class T>() {
    static constexpr std::array loops{loop_if_defined<Members, T>()...};
    return loops[chosen.index];
  });
}

/// Presents the runs of one array to a loop as contiguous values of the compute dtype.
class BufferedOperand {
 public:
  BufferedOperand(const Array& array, Dtype compute) : dtype_(array.dtype()), compute_(compute) {}

  void* read(Run run, std::int64_t length) {
    if (is_direct(run)) return run.first;
    // A broadcast operand repeats one run, which is converted only once.
    if (run.first != buffered_from_ || length > buffered_length_) {
      converter(dtype_, compute_)(run, {buffer_.data(), 1}, length);
      buffered_from_ = run.first;
      buffered_length_ = length;
    }
    return buffer_.data();
  }

  void* begin_write(Run run) { return is_direct(run) ? run.first : buffer_.data(); }
  void end_write(Run run, std::int64_t length) {
    if (!is_direct(run)) converter(compute_, dtype_)({buffer_.data(), 1}, run, length);
  }

 private:
  bool is_direct(Run run) const { return dtype_ == compute_ && run.stride == 1; }

  Dtype dtype_;
  Dtype compute_;
  const std::byte* buffered_from_ = nullptr;
  std::int64_t buffered_length_ = 0;
  alignas(64) std::array<std::byte, buffer_elements * sizeof(double)> buffer_;
};

}  // namespace

void CpuKernels::map(Functor chosen, Dtype compute, const Array& a, const Array& b, const Array& c,
                     const Output& output) const {
  const Loop apply = find_loop(functor::All{}, chosen, compute);
  const StridedWalk<loop_arrays> walk({&output, &a, &b, &c});
  parallel_for(output.numel(), grain_elements, [&](std::int64_t begin, std::int64_t end) {
    std::array<BufferedOperand, loop_arrays> buffered{
        {{output, compute}, {a, compute}, {b, compute}, {c, compute}}};
    walk.for_each_run(begin, end, buffer_elements, [&](const auto& runs, std::int64_t length) {
      std::array<void*, loop_arrays> data{buffered[0].begin_write(runs[0])};
      for (int i = 1; i <= chosen.arity; ++i) data[i] = buffered[i].read(runs[i], length);
      apply(data, length);
      buffered[0].end_write(runs[0], length);
    });
  });
}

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
