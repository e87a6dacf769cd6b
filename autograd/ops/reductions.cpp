// Reductions over some or all dimensions.
#include <algorithm>
#include <limits>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;
using args::Dims;

namespace {

Shape all_dims(const Tensor& tensor) {
  Shape dims;
  for (int dim = 0; dim < tensor.dim(); ++dim) dims.push_back(dim);
  return dims;
}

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
    const Tensor won = logical_or(saved[0] == saved[1].reshape(over_.kept_shape), isnan(saved[0]));
    return {grads[0].reshape(over_.kept_shape) / won.sum(over_.dims, true) * won};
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

}  // namespace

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
Tensor Tensor::argmax() const { return detach().flatten().argmax(0); }
Tensor Tensor::argmin() const { return detach().flatten().argmin(0); }

}  // namespace lockstep
