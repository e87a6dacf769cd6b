// Reductions over some or all dimensions.
#include <algorithm>
#include <cmath>
#include <limits>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;
using args::Dims;

namespace {

/// The dimensions of one reduction, checked, and the shapes that follow from them.
struct ReducedDims {
  ReducedDims(std::string_view op, const Tensor& input, const Dims& given, bool keepdim) {
    require_defined(op, input);
    kept_shape = input.shape();
    for (const std::int64_t named : given.list) {
      const int dim = wrap_dim(op, named, input.shape());
      if (std::ranges::count(dims, dim) > 0) fail("{}: {} repeats a dimension", op, given.list);
      dims.push_back(dim);
      count *= std::exchange(kept_shape[dim], 1);
    }
    for (int dim = 0; dim < input.dim(); ++dim) {
      if (keepdim || std::ranges::count(dims, dim) == 0) result_shape.push_back(kept_shape[dim]);
    }
  }

  Shape dims;
  Shape kept_shape;  ///< With 1 for each reduced dimension.
  Shape result_shape;
  std::int64_t count = 1;  ///< Elements that go into each result.
};

class Extreme final : public Builtin {
 public:
  Extreme(const char* op, Reduce kind, const ReducedDims& over)
      : Builtin(op), kind_(kind), over_(over) {}

  Tensors forward(const Tensors& inputs) override {
    const Array extremes = reduce(op(), kind_, inputs[0], over_.dims).to(inputs[0].dtype());
    const Tensor result(extremes.reshape(over_.result_shape));
    save_for_backward({inputs[0], result});
    return {result};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    const Array extremes = array_of(saved[1]).reshape(over_.kept_shape);
    const Tensor won(map(op(), functor::IsExtreme{}, saved[0], extremes));
    const Tensor winners(reduce(op(), Reduce::sum, won, over_.dims));
    const Tensor share = grads[0].reshape(over_.kept_shape) / winners.reshape(over_.kept_shape);
    return {share.to(won.dtype()) * won};
  }

 private:
  Reduce kind_;
  ReducedDims over_;
};

Tensor extreme(const char* op, Reduce kind, const Tensor& input, const Dims& dims, bool keepdim) {
  return apply<Extreme>({input}, op, kind, ReducedDims(op, input, dims, keepdim))[0];
}

Tensor index_of_extreme(const char* op, Reduce kind, const Tensor& input, const Dims& dims,
                        bool keepdim) {
  const ReducedDims over(op, input, dims, keepdim);
  return Tensor(reduce(op, kind, input, over.dims).reshape(over.result_shape));
}

/// The sum in the dtype that kernels compute in, which is float32 for 16-bit floats.
Tensor wide_sum(const Tensor& input, const ReducedDims& over) {
  return linear_map(
      "sum", input,
      [=](const Array& x) {
        return reduce("sum", Reduce::sum, x, over.dims).reshape(over.result_shape);
      },
      [kept = over.kept_shape](const Tensor& grad, const Spec& spec) {
        return grad.to(spec.dtype).reshape(kept).expand(spec.shape);
      });
}

/// The squares are summed in float64, so the variance is finite whenever its dtype can hold it.
class Variance final : public Builtin {
 public:
  Variance(const ReducedDims& over, double correction)
      : Builtin("var"),
        over_(over),
        degrees_of_freedom_(std::max(static_cast<double>(over.count) - correction, 0.0)) {}

  Tensors forward(const Tensors& inputs) override {
    save_for_backward(inputs);
    const Tensor squares(reduce(op(), Reduce::squared_deviations, inputs[0], over_.dims));
    const Array variance = array_of(squares / degrees_of_freedom_).to(inputs[0].dtype());
    return {Tensor(variance.reshape(over_.result_shape))};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensor x = widened(saved_tensors()[0]);
    const Tensor factor = widened(grads[0]).reshape(over_.kept_shape) * 2 / degrees_of_freedom_;
    return {(factor * (x - x.mean(over_.dims, true))).to(input_spec(0).dtype)};
  }

 private:
  ReducedDims over_;
  double degrees_of_freedom_;
};

/// The product along `dim`, by multiplying its halves again and again. Unlike a quotient of the
/// whole product, the derivatives of that are right where a factor is 0.
Tensor pairwise_product(Tensor x, int dim) {
  if (x.size(dim) == 0) return x.sum(dim, true) + 1;
  while (x.size(dim) > 1) {
    const std::int64_t half = x.size(dim) / 2;
    const Tensors parts = x.split_with_sizes({half, half, x.size(dim) % 2}, dim);
    x = parts[2].size(dim) == 0 ? parts[0] * parts[1] : cat({parts[0] * parts[1], parts[2]}, dim);
  }
  return x;
}

/// x to a positive power, with a derivative of 0 where x is 0. That is the subgradient of a norm.
Tensor power_from_zero(const Tensor& x, double exponent) {
  const Tensor is_zero = x == 0;
  const Tensor base = masked_fill(x, is_zero, 1);
  return masked_fill(exponent == 0.5 ? sqrt(base) : base.pow(exponent), is_zero, 0);
}

Tensor truths(const char* op, const Tensor& input, const Dims& dims, bool keepdim, bool wanted) {
  const ReducedDims over(op, input, dims, keepdim);
  return wide_sum(wanted ? input != 0 : input == 0, over);
}

/// As in PyTorch, all() and any() of uint8 are uint8.
Tensor as_verdict_on(const Tensor& input, const Tensor& flags) {
  return input.dtype() == Dtype::uint8 ? flags.to(Dtype::uint8) : flags;
}

}  // namespace

Tensor Tensor::prod(const Dims& dims, bool keepdim) const {
  const ReducedDims over("prod", *this, dims, keepdim);
  Tensor product = widened(*this);
  for (const std::int64_t dim : over.dims)
    product = pairwise_product(product, static_cast<int>(dim));
  product = unshared(product, *this).reshape(over.result_shape);
  return is_floating(dtype()) ? product.to(dtype()) : product;
}

Tensor Tensor::std(const Dims& dims, bool keepdim, double correction) const {
  require_same_float("std", *this);
  return power_from_zero(widened(*this).var(dims, keepdim, correction), 0.5).to(dtype());
}

Tensor Tensor::norm(double p, const Dims& dims, bool keepdim) const {
  require_same_float("norm", *this);
  const ReducedDims over("norm", *this, dims, keepdim);
  const Tensor x = widened(*this);
  const auto of_order_p = [&] {
    if (p == 2) return power_from_zero(wide_sum(x * x, over), 0.5);
    if (p == 1) return wide_sum(abs(x), over);
    if (p == 0) return wide_sum(abs(sign(x)), over);
    if (std::isinf(p)) return p > 0 ? abs(x).max(dims, keepdim) : abs(x).min(dims, keepdim);
    if (p < 0) return wide_sum(abs(x).pow(p), over).pow(1 / p);
    return power_from_zero(wide_sum(power_from_zero(abs(x), p), over), 1 / p);
  };
  return of_order_p().to(dtype());
}

Tensor Tensor::all(const Dims& dims, bool keepdim) const {
  return as_verdict_on(*this, truths("all", *this, dims, keepdim, false) == 0);
}

Tensor Tensor::any(const Dims& dims, bool keepdim) const {
  return as_verdict_on(*this, truths("any", *this, dims, keepdim, true) > 0);
}

Tensor Tensor::count_nonzero(const Dims& dims) const {
  return truths("count_nonzero", *this, dims, false, true);
}

Tensor Tensor::nansum(const Dims& dims, bool keepdim) const {
  return masked_fill(*this, isnan(*this), 0).sum(dims, keepdim);
}

Tensor Tensor::nanmean(const Dims& dims, bool keepdim) const {
  require_same_float("nanmean", *this);
  return (widened(*this).nansum(dims, keepdim) / logical_not(isnan(*this)).sum(dims, keepdim))
      .to(dtype());
}

Tensor Tensor::trace() const {
  if (dim() != 2) fail("trace: shape {} is no matrix", shape());
  return diagonal().sum();
}

Tensor Tensor::sum(const Dims& dims, bool keepdim) const {
  const Tensor total = wide_sum(*this, ReducedDims("sum", *this, dims, keepdim));
  return is_floating(dtype()) ? total.to(dtype()) : total;
}

Tensor Tensor::mean(const Dims& dims, bool keepdim) const {
  require_same_float("mean", *this);
  const ReducedDims over("mean", *this, dims, keepdim);
  return (wide_sum(*this, over) / over.count).to(dtype());
}

Tensor Tensor::var(const Dims& dims, bool keepdim, double correction) const {
  require_same_float("var", *this);
  const ReducedDims over("var", *this, dims, keepdim);
  // Backward reads a copy, so that this tensor may then be normalised in place.
  const bool records = is_grad_enabled() && requires_grad();
  return apply<Variance>({records ? clone() : *this}, over, correction)[0];
}

Tensor Tensor::logsumexp(const Dims& dims, bool keepdim) const {
  require_same_float("logsumexp", *this);
  const ReducedDims over("logsumexp", *this, dims, keepdim);
  if (over.count == 0) return sum(dims, keepdim) - std::numeric_limits<double>::infinity();
  // Any finite shift gives the same result, so it takes no part in the gradient.
  const Tensor peak = widened(detach().max(dims, true));
  const Tensor shift = masked_fill(peak, logical_not(isfinite(peak)), 0);
  return (log(exp(*this - shift).sum(dims, true)) + shift).reshape(over.result_shape).to(dtype());
}

Tensor Tensor::max(const Dims& dims, bool keepdim) const {
  return extreme("max", Reduce::max, *this, dims, keepdim);
}

Tensor Tensor::min(const Dims& dims, bool keepdim) const {
  return extreme("min", Reduce::min, *this, dims, keepdim);
}

Tensor Tensor::argmax(int dim, bool keepdim) const {
  return index_of_extreme("argmax", Reduce::argmax, *this, dim, keepdim);
}

Tensor Tensor::argmin(int dim, bool keepdim) const {
  return index_of_extreme("argmin", Reduce::argmin, *this, dim, keepdim);
}

Tensor Tensor::sum() const { return sum(all_dims(*this)); }
Tensor Tensor::mean() const { return mean(all_dims(*this)); }
Tensor Tensor::var() const { return var(all_dims(*this)); }
Tensor Tensor::max() const { return max(all_dims(*this)); }
Tensor Tensor::min() const { return min(all_dims(*this)); }
Tensor Tensor::prod() const { return prod(all_dims(*this)); }
Tensor Tensor::std() const { return std(all_dims(*this)); }
Tensor Tensor::all() const { return all(all_dims(*this)); }
Tensor Tensor::any() const { return any(all_dims(*this)); }
Tensor Tensor::count_nonzero() const { return count_nonzero(all_dims(*this)); }
Tensor Tensor::nansum() const { return nansum(all_dims(*this)); }
Tensor Tensor::nanmean() const { return nanmean(all_dims(*this)); }
Tensor Tensor::norm(double p) const { return norm(p, all_dims(*this)); }
Tensor Tensor::argmax() const { return detach().flatten().argmax(0); }
Tensor Tensor::argmin() const { return detach().flatten().argmin(0); }

}  // namespace lockstep
