// The composite op kernels that are short. Convolution and attention have files of their own.
#include <algorithm>
#include <functional>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/op_kernels.h>

namespace lockstep::detail::composite {
namespace {

using functor::Add;
using functor::Div;
using functor::Mul;
using functor::Sub;

/// The dimension stays, with size 1.
Array mean_along(const char* op, const Array& x, int dim) {
  return map_scalar(op, Div{}, reduce(op, Reduce::sum, x, {dim}), static_cast<double>(x.size(dim)));
}

Array times_weight(const char* op, const Array& x, const Array& weight) {
  return weight.defined() ? map(op, Mul{}, x, weight) : x;
}

Array inverse_deviation_of(const char* op, const Array& variance, double eps) {
  return map(op, functor::Rsqrt{}, map_scalar(op, Add{}, variance, eps));
}

Array column_sums(const char* op, const Array& x, const Array& centre, const Array& y) {
  Array sums = empty_beside(x, {2, x.size(1)});
  launch(op, &Kernels::batch_norm_sums, x, centre, y, Output(sums));
  return sums;
}

/// For a float32 `output`, which is converted slice by slice, so that the
/// gradient of a large embedding needs little more memory.
void scatter_add_in_float64(const char* op, const Array& output, const Array& source, int dim,
                            const Array& index) {
  const auto add = [&](const auto& slice_of) {
    const Array sums = slice_of(output).to(Dtype::float64);
    launch(op, &Kernels::scatter_add, op, slice_of(source).to(Dtype::float64), dim, slice_of(index),
           Output(sums));
    slice_of(output).copy_(sums);
  };
  if (index.dim() == 1) return add(std::identity());

  const std::int64_t slice_elements =
      std::max(std::int64_t{1} << 22, backend_of(output.device()).op_kernels().workspace_elements);
  const Shape others = index.shape().with(dim, 0);
  const auto cut = static_cast<int>(std::ranges::max_element(others) - others.begin());
  const std::int64_t slices = divide_up(output.numel() + source.numel(), slice_elements);
  const std::int64_t width = divide_up(index.size(cut), slices);
  for (std::int64_t first = 0; first < index.size(cut); first += width) {
    add([&](const Array& whole) { return whole.slice(cut, first, first + width); });
  }
}

/// [n, channels, positions] as a contiguous row for each group of each sample.
Array rows_of_groups(const GroupNormParams& params, const Array& samples) {
  return samples.contiguous().reshape(
      {samples.size(0) * params.groups, samples.size(1) / params.groups * samples.size(2)});
}

}  // namespace

Array linear(const char* op, const Array& a, const Array& b, const Array& bias) {
  Array result = empty_beside(a, {a.size(0), b.size(1)});
  result.copy_(bias);
  gemm_into(op, result, a, b, Write::accumulate);
  return result;
}

void add_sum_of_squares(const char* op, const Array& values, const Output& total) {
  map_into(op, total, Add{}, total, reduce(op, Reduce::sum_of_squares, values, {0}).reshape({}));
}

void scatter_add(const char* op, const Array& source, int dim, const Array& index,
                 const Output& output) {
  // All the indices along `dim` may be equal, as the ids of padding tokens are.
  if (output.dtype() == Dtype::float32 && index.size(dim) > longest_float32_sum &&
      index.numel() > 0) {
    return scatter_add_in_float64(op, output, source, dim, index);
  }
  launch(op, &Kernels::scatter_add, op, source.to(output.dtype()), dim, index, output);
}

Array sparse_product(const char* op, std::int64_t height, const Array& rows, const Array& columns,
                     const Array& weights, const Array& matrices) {
  const Shape shape = matrices.shape().with(1, rows.numel());
  const Array terms = take(op, matrices, 1, columns.unsqueeze(1).expand(shape));
  map_into(op, terms, Mul{}, terms, weights.unsqueeze(1));
  Array sums = Array::zeros(shape.with(1, height), matrices.dtype(), matrices.device());
  launch(op, &Kernels::scatter_add, op, terms, 1, rows.unsqueeze(1).expand(shape), Output(sums));
  return sums;
}

Array triangle(const char* op, Triangle kept, std::int64_t diagonal, const Array& matrices) {
  const Array rows = iota(matrices.size(-2), matrices.device()).unsqueeze(1);
  const Array borders = map(op, Add{}, rows, constant_beside(rows, diagonal));
  const Array columns = iota(matrices.size(-1), matrices.device());
  const Array is_kept = kept == Triangle::lower ? map(op, functor::LessEqual{}, columns, borders)
                                                : map(op, functor::LessEqual{}, borders, columns);
  return map(op, functor::Where{}, is_kept, matrices,
             Array::zeros({}, matrices.dtype(), matrices.device()));
}

void foreach_sgd(const char* op, std::span<const SgdJob> jobs) {
  for (const SgdJob& job : jobs) {
    launch(op, &Kernels::sgd, job.step, job.grad, job.velocity, job.weight);
  }
}

void foreach_adam(const char* op, std::span<const AdamJob> jobs) {
  for (const AdamJob& job : jobs) {
    launch(op, &Kernels::adam, job.step, job.grad, job.mean, job.square, job.weight);
  }
}

void foreach_sum_of_squares(const char* op, std::span<const Array> values, const Output& total) {
  for (const Array& each : values) detail::add_sum_of_squares(op, total, each);
}

void foreach_scale(const char* op, std::span<const Array> values, const Array& factor) {
  for (const Array& each : values) map_into(op, each, Mul{}, each, factor);
}

Forward max_pool(const char* op, const Pooling& pooling, const Array& images, const Shape& output) {
  Forward result{empty_beside(images, output), Array::empty(output, Dtype::int64, images.device())};
  launch(op, &Kernels::max_pool, pooling, images, Output(result.saved), Output(result.output));
  return result;
}

Array max_pool_backward(const char* op, const Pooling& /*pooling*/, const Array& grad,
                        const Array& indices, const Shape& images) {
  const auto as_pixels = [](const Array& x) {
    return x.reshape({x.size(0), x.size(1) * x.size(2), x.size(3)});
  };
  Array sums = Array::zeros(images, grad.dtype(), grad.device());
  scatter_add_into(op, as_pixels(sums), as_pixels(grad), 1, as_pixels(indices.to(Dtype::int64)));
  return sums;
}

CrossEntropyForward cross_entropy(const char* op, const Array& logits, const Array& labels) {
  const Array wide = logits.to(compute_dtype(logits.dtype())).contiguous();
  const Array log_probabilities = empty_beside(wide, wide.shape());
  launch(op, &Kernels::softmax, Softmax::log, wide, Output(log_probabilities));
  const Array picked = take(op, log_probabilities, logits.dim() - 1, labels);
  return {map(op, functor::Neg{}, picked), log_probabilities};
}

/// The scores of the composite are the log-probabilities.
Array cross_entropy_backward(const char* op, const Array& grad, const Array& scores,
                             const Array& /*normalizers*/, const Array& labels) {
  Array result = Array::zeros(scores.shape(), grad.dtype(), grad.device());
  scatter_add_into(op, result, map(op, functor::Neg{}, grad), result.dim() - 1, labels);
  launch(op, &Kernels::softmax_backward, Softmax::log, result, scores, Output(result));
  return result;
}

Forward layer_norm(const char* op, const LayerNormParams& params, const Array& input,
                   const Array& weight, const Array& bias) {
  const Array statistics = Array::zeros({input.size(0), 2}, input.dtype(), input.device());
  const Array mean = statistics.slice(1, 0, 1);
  const Array inverse_deviation = statistics.slice(1, 1, 2);
  if (params.centred) mean.copy_(mean_along(op, input, 1));
  const Array x = map(op, Sub{}, input, mean);
  const Array variance = mean_along(op, map(op, Mul{}, x, x), 1);
  inverse_deviation.copy_(inverse_deviation_of(op, variance, params.eps));
  const Array y = times_weight(op, map(op, Mul{}, x, inverse_deviation), weight);
  return {bias.defined() ? map(op, Add{}, y, bias) : y, statistics};
}

/// With x normalised and g = grad weight, it is (g - mean(g) - x mean(g x)) / deviation.
Array layer_norm_backward(const char* op, const LayerNormParams& params, const Array& grad,
                          const Array& input, const Array& weight, const Array& statistics,
                          const Output& weight_grad, const Output& bias_grad) {
  const Array inverse_deviation = statistics.slice(1, 1, 2);
  const Array x =
      map(op, Mul{}, map(op, Sub{}, input, statistics.slice(1, 0, 1)), inverse_deviation);
  const auto sum_rows = [&](const Array& y) {
    return reduce(op, Reduce::sum, y, {0}).select(0, 0);
  };
  if (weight_grad.defined()) weight_grad.copy_(sum_rows(map(op, Mul{}, grad, x)));
  if (bias_grad.defined()) bias_grad.copy_(sum_rows(grad));

  const Array g = times_weight(op, grad, weight);
  Array rest = map(op, Sub{}, g, map(op, Mul{}, x, mean_along(op, map(op, Mul{}, g, x), 1)));
  if (params.centred) rest = map(op, Sub{}, rest, mean_along(op, g, 1));
  return map(op, Mul{}, rest, inverse_deviation);
}

/// The shifted-data algorithm: one pass gives both moments about a guess at the mean. The mean of a
/// sixteenth of the rows is always within four standard deviations, so little cancels.
BatchNormForward batch_norm(const char* op, double eps, const Array& input, const Array& weight,
                            const Array& bias) {
  const std::int64_t rows = input.size(0);
  const Array sample = input.slice(0, 0, std::max<std::int64_t>(divide_up(rows, 16), 256));
  const Array guess = mean_along(op, sample, 0).select(0, 0);
  const Array moments =
      map_scalar(op, Div{}, column_sums(op, input, guess, {}), static_cast<double>(rows));
  const Array miss = moments.select(0, 0);
  const Array mean = map(op, Add{}, guess, miss);
  const Array variance =
      map(op, functor::Relu{}, map(op, Sub{}, moments.select(0, 1), map(op, Mul{}, miss, miss)));
  const Array inverse_deviation = inverse_deviation_of(op, variance, eps);

  const Array shift =
      bias.defined() ? bias : Array::zeros(mean.shape(), mean.dtype(), mean.device());
  const Array output = empty_beside(input, input.shape());
  launch(op, &Kernels::batch_norm_affine, input, mean, times_weight(op, inverse_deviation, weight),
         shift, Array(), Array(), Output(output));
  return {output, mean, variance, inverse_deviation};
}

/// With x normalised, the input's gradient is (grad - mean(grad) - x mean(grad x)) scale.
AffineGrads batch_norm_backward(const char* op, const Array& grad, const Array& input,
                                const Array& weight, const Array& mean,
                                const Array& inverse_deviation, const Output& input_grad) {
  const Array sums = column_sums(op, input, mean, grad);
  AffineGrads grads{map(op, Mul{}, sums.select(0, 1), inverse_deviation), sums.select(0, 0)};
  if (!input_grad.defined()) return grads;
  const Array scale = times_weight(op, inverse_deviation, weight);
  const Array share = map_scalar(op, Div{}, scale, -static_cast<double>(input.size(0)));
  launch(op, &Kernels::batch_norm_affine, input, mean,
         map(op, Mul{}, map(op, Mul{}, share, grads.weight), inverse_deviation),
         map(op, Mul{}, share, grads.bias), grad, scale, input_grad);
  return grads;
}

Forward group_norm(const char* op, const GroupNormParams& params, const Array& input,
                   const Array& weight, const Array& bias) {
  const Forward rows = dispatch(op, &OpKernels::layer_norm, LayerNormParams{params.eps, true},
                                rows_of_groups(params, input), Array(), Array());
  const Array output = rows.output.reshape(input.shape());
  if (weight.defined()) map_into(op, output, Mul{}, output, weight.unsqueeze(1));
  if (bias.defined()) map_into(op, output, Add{}, output, bias.unsqueeze(1));
  return {output, rows.saved};
}

GroupNormGrads group_norm_backward(const char* op, const GroupNormParams& params, const Array& grad,
                                   const Array& input, const Array& weight,
                                   const Array& statistics) {
  const Array rows = rows_of_groups(params, input);
  const Array normalized =
      map(op, Mul{}, map(op, Sub{}, rows, statistics.slice(1, 0, 1)), statistics.slice(1, 1, 2));
  const auto channel_sums = [&](const Array& terms) {
    return reduce(op, Reduce::sum, terms, {0, 2}).reshape({input.size(1)});
  };
  const Array weighted = weight.defined() ? map(op, Mul{}, grad, weight.unsqueeze(1)) : grad;
  const Output unwanted{Array()};
  const Array input_grad =
      dispatch(op, &OpKernels::layer_norm_backward, LayerNormParams{params.eps, true},
               rows_of_groups(params, weighted), rows, Array(), statistics, unwanted, unwanted);
  return {
      input_grad.reshape(input.shape()),
      {channel_sums(map(op, Mul{}, grad, normalized.reshape(input.shape()))), channel_sums(grad)}};
}

}  // namespace lockstep::detail::composite
