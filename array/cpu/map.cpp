// Element-wise functors. Each is compiled only as a plain loop over contiguous values of one type.
// Operands of other strides or dtypes reach it through small buffers that stay in the cache.
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/convert.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {
namespace {

constexpr std::size_t ports = 4;  // The output, and up to three operands.
constexpr std::int64_t buffer_elements = 1024;

using Loop = void (*)(const std::array<void*, ports>&, std::int64_t length);

template <class Chosen, class T>
void loop(const std::array<void*, ports>& data, std::int64_t length) {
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
class Port {
 public:
  Port(const Array& array, Dtype compute) : dtype_(array.dtype()), compute_(compute) {}

  void* read(Run run, std::int64_t length) {
    if (is_direct(run)) return run.first;
    // A broadcast operand shows the same run again and again.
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
  const StridedWalk<ports> walk({&output, &a, &b, &c});
  parallel_for(output.numel(), grain_elements, [&](std::int64_t begin, std::int64_t end) {
    std::array<Port, ports> port{{{output, compute}, {a, compute}, {b, compute}, {c, compute}}};
    walk.for_each_run(begin, end, buffer_elements, [&](const auto& runs, std::int64_t length) {
      std::array<void*, ports> data{port[0].begin_write(runs[0])};
      for (int i = 1; i <= chosen.arity; ++i) data[i] = port[i].read(runs[i], length);
      apply(data, length);
      port[0].end_write(runs[0], length);
    });
  });
}

}  // namespace lockstep::detail::cpu
