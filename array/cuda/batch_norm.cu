// Batch norm over the columns of [rows, channels]: one reduction, and one affine map.
//
// The two primitives serve float64 and SyncBatchNorm. The fused versions, for narrower floats, work
// out each channel's coefficients at the end of the reduction, which would otherwise take a dozen
// launches.
#include <cmath>
#include <functional>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/cuda/kernels.h>
#include <lockstep/array/cuda/packs.cuh>
#include <lockstep/array/cuda/reduction.cuh>

namespace lockstep::detail::cuda {
namespace {

template <class T>
struct BatchNormFold : ColumnSums<T> {
  __device__ TwoSums<double> term(std::int64_t element, std::int64_t /*row*/,
                                  std::int64_t column) const {
    const T deviation = x[element] - centre[column];
    const T factor = y != nullptr ? y[element] : deviation;
    return {factor, factor * deviation};
  }

  const T* x;
  const T* centre;
  const T* y;
};

template <class T>
__global__ void scale_columns(std::int64_t count, std::int64_t n, const T* x, const T* centre,
                              const T* scale, const T* shift, const T* y, const T* y_scale,
                              T* output) {
  for (const std::int64_t item : thread_items(count)) {
    const std::int64_t column = item % n;
    const T value = (x[item] - centre[column]) * scale[column] + shift[column];
    output[item] = y != nullptr ? value + y[item] * y_scale[column] : value;
  }
}

/// As scale_columns(), for float32.
struct ColumnMap {
  Packs x;
  Packs centre;
  Packs scale;
  Packs shift;
  bool has_y;
  Packs y;
  Packs y_scale;
  Packs output;
};

__global__ void scale_packed_columns(std::int64_t count, std::int64_t n, ColumnMap map) {
  for (const std::int64_t item : thread_items(count)) {
    const PackSpan span(item % packs_in(n), n);
    const std::int64_t at = item / packs_in(n) * n + span.first;
    const Pack x = map.x.load(at, span.count);
    const Pack centre = map.centre.load(span.first, span.count);
    const Pack scale = map.scale.load(span.first, span.count);
    const Pack shift = map.shift.load(span.first, span.count);
    Pack result = make_pack([&](int i) { return (x[i] - centre[i]) * scale[i] + shift[i]; });
    if (map.has_y) {
      const Pack y = map.y.load(at, span.count);
      const Pack y_scale = map.y_scale.load(span.first, span.count);
      result = make_pack([&](int i) { return result[i] + y[i] * y_scale[i]; });
    }
    map.output.store(at, span.count, result);
  }
}

void apply_columns(const Queue& queue, const Array& x, const Array& centre, const Array& scale,
                   const Array& shift, const Array& y, const Array& y_scale, const Array& output) {
  const auto optional = [](const Array& array) { return array.defined() ? Packs(array) : Packs(); };
  launch_items(queue, scale_packed_columns, x.size(0) * packs_in(x.size(1)), x.size(1),
               ColumnMap{Packs(x), Packs(centre), Packs(scale), Packs(shift), y.defined(),
                         optional(y), optional(y_scale), Packs(output)});
}

/// The shifted-data algorithm: both moments are summed about the first row, in float64.
struct StatisticsFold {
  using Value = TwoSums<double>;
  using Combine = Plus;

  __device__ Value term(std::int64_t element, std::int64_t /*row*/, std::int64_t column) const {
    const double deviation = static_cast<double>(x.load_one(element)) - x.load_one(column);
    return {deviation, deviation * deviation};
  }
  __device__ void finish(std::int64_t column, Value sums) const {
    const double miss = sums.plain / rows;
    const double spread = functor::Relu::of(sums.weighted / rows - miss * miss);
    const auto inverse = static_cast<float>(1 / std::sqrt(spread + eps));
    mean[column] = static_cast<float>(x.load_one(column) + miss);
    variance[column] = static_cast<float>(spread);
    inverse_deviation[column] = inverse;
    scale[column] = weight != nullptr ? inverse * weight[column] : inverse;
    shift[column] = bias != nullptr ? bias[column] : 0;
  }

  double rows;
  double eps;
  Packs x;
  const float* weight;
  const float* bias;
  float* mean;
  float* variance;
  float* inverse_deviation;
  float* scale;
  float* shift;
};

/// The input's gradient is (x - mean) slope + shift + grad scale.
struct GradientFold {
  using Value = TwoSums<double>;
  using Combine = Plus;

  __device__ Value term(std::int64_t element, std::int64_t /*row*/, std::int64_t column) const {
    return {grad[element], grad[element] * (x.load_one(element) - mean[column])};
  }
  __device__ void finish(std::int64_t column, Value sums) const {
    const double inverse = inverse_deviation[column];
    const double factor = weight != nullptr ? inverse * weight[column] : inverse;
    weight_grad[column] = static_cast<float>(sums.weighted * inverse);
    bias_grad[column] = static_cast<float>(sums.plain);
    slope[column] = static_cast<float>(-factor * sums.weighted * inverse * inverse / rows);
    shift[column] = static_cast<float>(-factor * sums.plain / rows);
    scale[column] = static_cast<float>(factor);
  }

  double rows;
  const float* grad;
  Packs x;
  const float* weight;
  const float* mean;
  const float* inverse_deviation;
  float* weight_grad;
  float* bias_grad;
  float* slope;
  float* shift;
  float* scale;
};

Array empty_channels(const Array& input) {
  return Array::empty({input.size(1)}, Dtype::float32, input.device());
}

Array for_packs(const Array& values) {
  return has_packs(values.dtype()) ? values : values.to(Dtype::float32);
}

std::optional<BatchNormForward> run_batch_norm(Queue& queue, const char* op, double eps,
                                               const Array& given_input, const Array& weight,
                                               const Array& bias) {
  if (given_input.dtype() == Dtype::float64) return std::nullopt;
  const Array input = for_packs(given_input);
  BatchNormForward result{Array::empty(input.shape(), Dtype::float32, input.device()),
                          empty_channels(input), empty_channels(input), empty_channels(input)};
  const Array scale = empty_channels(input);
  const Array shift = empty_channels(input);
  queue.run(op, bytes_of(input, input, result.output), [&] {
    run_reduction(queue, {1, input.size(0), input.size(1)},
                  StatisticsFold{static_cast<double>(input.size(0)), eps, Packs(input),
                                 data_or_null<float>(weight), data_or_null<float>(bias),
                                 result.mean.data<float>(), result.variance.data<float>(),
                                 result.inverse_deviation.data<float>(), scale.data<float>(),
                                 shift.data<float>()});
    apply_columns(queue, input, result.mean, scale, shift, {}, {}, result.output);
  });
  return result;
}

std::optional<AffineGrads> run_batch_norm_backward(Queue& queue, const char* op, const Array& grad,
                                                   const Array& given_input, const Array& weight,
                                                   const Array& mean,
                                                   const Array& inverse_deviation,
                                                   const Output& input_grad) {
  if (given_input.dtype() == Dtype::float64) return std::nullopt;
  const Array input = for_packs(given_input);
  AffineGrads grads{empty_channels(input), empty_channels(input)};
  const Array slope = empty_channels(input);
  const Array shift = empty_channels(input);
  const Array scale = empty_channels(input);
  queue.run(op, bytes_of(grad, input), [&] {
    run_reduction(queue, {1, input.size(0), input.size(1)},
                  GradientFold{static_cast<double>(input.size(0)), grad.data<float>(), Packs(input),
                               data_or_null<float>(weight), mean.data<float>(),
                               inverse_deviation.data<float>(), grads.weight.data<float>(),
                               grads.bias.data<float>(), slope.data<float>(), shift.data<float>(),
                               scale.data<float>()});
  });
  if (!input_grad.defined()) return grads;
  const bool is_direct = has_packs(input_grad.dtype());
  const Array written = is_direct ? Array(input_grad) : empty_beside(grad, grad.shape());
  queue.run(op, bytes_of(grad, input, written),
            [&] { apply_columns(queue, input, mean, slope, shift, grad, scale, written); });
  if (!is_direct) input_grad.copy_(written);
  return grads;
}

}  // namespace

void CudaKernels::batch_norm_sums(const Array& x, const Array& centre, const Array& y,
                                  const Output& output) const {
  const std::int64_t n = x.size(1);
  for_real(x.dtype(), [&]<class T>() {
    const ColumnSums<T> sums{output.data<T>(), output.data<T>() + n};
    run_reduction(queue_, {1, x.size(0), n},
                  BatchNormFold<T>{sums, x.data<T>(), centre.data<T>(), data_or_null<T>(y)});
  });
}

void CudaKernels::batch_norm_affine(const Array& x, const Array& centre, const Array& scale,
                                    const Array& shift, const Array& y, const Array& y_scale,
                                    const Output& output) const {
  if (x.dtype() == Dtype::float32) {
    return apply_columns(queue_, x, centre, scale, shift, y, y_scale, output);
  }
  launch_items(queue_, scale_columns<double>, x.numel(), x.size(1), x.data<double>(),
               centre.data<double>(), scale.data<double>(), shift.data<double>(),
               data_or_null<double>(y), data_or_null<double>(y_scale), output.data<double>());
}

void offer_batch_norm(OpKernels& kernels, Queue& queue) {
  kernels.batch_norm.offer(std::bind_front(run_batch_norm, std::ref(queue)));
  kernels.batch_norm_backward.offer(std::bind_front(run_batch_norm_backward, std::ref(queue)));
}

}  // namespace lockstep::detail::cuda
