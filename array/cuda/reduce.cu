// Sums, variances and extremes, each as a Fold for reduction.cuh.
#include <type_traits>

#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cuda/grid.cuh>
#include <lockstep/array/cuda/kernels.h>
#include <lockstep/array/cuda/reduction.cuh>

namespace lockstep::detail::cuda {
namespace {

template <class T>
struct SumFold {
  /// As on the CPU, a long sum of floats does not drift. Integers wrap around.
  using Value = std::conditional_t<std::is_floating_point_v<T>, double, std::uint64_t>;
  using Combine = Plus;

  __device__ Value term(std::int64_t element, std::int64_t /*row*/, std::int64_t /*column*/) const {
    return static_cast<Value>(input.load<T>(element));
  }
  __device__ void finish(std::int64_t output, Value sum) const {
    sums[output] = static_cast<T>(sum);
  }

  Elements input;
  T* sums;
};

/// This averages the distances from the first row, so the mean of equal values is that value.
struct MeanFold {
  using Value = double;
  using Combine = Plus;

  __device__ double term(std::int64_t element, std::int64_t row, std::int64_t /*column*/) const {
    return input.load<double>(element) - input.load<double>(element - row * extents.inner);
  }
  __device__ void finish(std::int64_t output, double sum) const {
    const std::int64_t column = output % extents.inner;
    const auto first = input.load<double>((output - column) * extents.length + column);
    means[output] = first + sum / static_cast<double>(extents.length);
  }

  Elements input;
  Extents extents;
  double* means;
};

/// Sums the squares of the distances from `centres`, which may be `sums`, or from 0 if it is null.
struct SquaresFold {
  using Value = double;
  using Combine = Plus;

  __device__ double term(std::int64_t element, std::int64_t /*row*/, std::int64_t column) const {
    auto distance = input.load<double>(element);
    if (centres != nullptr) {
      distance -= centres[element / (extents.length * extents.inner) * extents.inner + column];
    }
    return distance * distance;
  }
  __device__ void finish(std::int64_t output, double sum) const { sums[output] = sum; }

  Elements input;
  Extents extents;
  const double* centres;
  double* sums;
};

/// A tie goes to the first element, and NaN propagates, as in PyTorch.
template <class T, bool largest>
struct BestFold {
  struct Value {
    T value;
    std::int64_t ordinal;  ///< The row plus one, so that 0 is no candidate at all.
  };
  struct Combine {
    __device__ Value operator()(const Value& a, const Value& b) const {
      if (a.ordinal == 0 || b.ordinal == 0) return a.ordinal == 0 ? b : a;
      const Value first = a.ordinal < b.ordinal ? a : b;
      const Value later = a.ordinal < b.ordinal ? b : a;
      const bool beats = largest ? later.value > first.value : later.value < first.value;
      return !functor::is_nan(first.value) && (beats || functor::is_nan(later.value)) ? later
                                                                                      : first;
    }
  };

  __device__ Value term(std::int64_t element, std::int64_t row, std::int64_t /*column*/) const {
    return {input.load<T>(element), row + 1};
  }
  __device__ void finish(std::int64_t output, Value best) const {
    if (wants_index) {
      static_cast<std::int64_t*>(results)[output] = best.ordinal - 1;
    } else {
      static_cast<T*>(results)[output] = best.value;
    }
  }

  Elements input;
  void* results;
  bool wants_index;
};

}  // namespace

void CudaKernels::reduce(Reduce kind, const Array& input, const Output& output) const {
  const Extents extents{input.size(0), input.size(1), input.size(2)};
  const Elements values(input);
  if (kind == Reduce::sum_of_squares || kind == Reduce::squared_deviations) {
    auto* sums = output.data<double>();
    const bool from_mean = kind == Reduce::squared_deviations && extents.length > 0;
    if (from_mean) run_reduction(queue_, extents, MeanFold{values, extents, sums});
    run_reduction(queue_, extents, SquaresFold{values, extents, from_mean ? sums : nullptr, sums});
    return;
  }
  const bool wants_index = kind == Reduce::argmax || kind == Reduce::argmin;
  for_compute_dtype(compute_dtype(input.dtype()), [&]<class T>() {
    if (kind == Reduce::sum) {
      run_reduction(queue_, extents, SumFold<T>{values, output.data<T>()});
    } else if (kind == Reduce::max || kind == Reduce::argmax) {
      run_reduction(queue_, extents, BestFold<T, true>{values, output.data(), wants_index});
    } else {
      run_reduction(queue_, extents, BestFold<T, false>{values, output.data(), wants_index});
    }
  });
}

}  // namespace lockstep::detail::cuda
