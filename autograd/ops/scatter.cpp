// Copies of a tensor into which other values are written or combined, at given indices.
#include <limits>

#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

Tensor combine_along(const char* op, Combine how, const Tensor& input, int dim, const Tensor& index,
                     const Tensor& source) {
  const auto rows = [=](const Tensor& x) { return array_of(x).transpose(dim, -1); };
  const Array result =
      dispatch(op, &OpKernels::scatter_reduce, how, rows(input), rows(index), rows(source));
  return Tensor(result.transpose(dim, -1));
}

/// A maximum, minimum or product. Takes {input, index, source}, of a dtype that kernels compute in.
class ScatterCombine final : public Builtin {
 public:
  ScatterCombine(Combine how, int dim) : Builtin("scatter_reduce"), how_(how), dim_(dim) {}

  Tensors forward(const Tensors& inputs) override {
    const Tensor result = combine_along(op(), how_, inputs[0], dim_, inputs[1], inputs[2]);
    save_for_backward({inputs[0], inputs[1], inputs[2], result});
    return {result};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    const Tensor& input = saved[0];
    const Tensor& index = saved[1];
    const Tensor& source = saved[2];
    const Tensor& result = saved[3];
    const auto at_sources = [&](const Tensor& x) { return take_along(op(), x, dim_, index); };
    const auto count = [&](const Tensor& in_input, const Tensor& in_source) {
      return in_input +
             scatter_add_along(op(), in_source.to(Dtype::int64), dim_, index, input.size(dim_));
    };
    if (how_ != Combine::product) {
      // Equal extremes share the gradient.
      const Tensor input_won = logical_or(input == result, isnan(input));
      const Tensor source_won = logical_or(source == at_sources(result), isnan(source));
      const Tensor share = grads[0] / count(input_won, source_won);
      return {share * input_won, {}, at_sources(share) * source_won};
    }
    const Tensor zeros = count(input == 0, source == 0);
    if (!zeros.any().item<bool>()) {
      return {grads[0] * result / input, {}, at_sources(grads[0] * result) / source};
    }
    // A factor's derivative is the product of the others, which is 0 if any of those is.
    const auto nonzero = [](const Tensor& x) { return masked_fill(x.detach(), x == 0, 1); };
    const Tensor scaled =
        grads[0].detach() * combine_along(op(), how_, nonzero(input), dim_, index, nonzero(source));
    Tensors found{scaled / nonzero(input) * (zeros == (input == 0)),
                  {},
                  at_sources(scaled) / nonzero(source) * (at_sources(zeros) == (source == 0))};
    if (!is_grad_enabled()) return found;
    return refuse_differentiation(
        found, {grads[0], input, source},
        "scatter_reduce: a product with a factor of 0 cannot be differentiated twice");
  }

 private:
  Combine how_;
  int dim_;
};

/// `change(input, dim, index, source)` is given operands that differ in size along `dim` alone.
/// The user's index may be smaller than the input and the source in any dimension.
template <class Change>
Tensor scatter_with(const char* op, const Tensor& input, int dim, const Tensor& given_index,
                    Tensor source, const Change& change) {
  require_same_dtype(op, input, source);
  const Tensor index = as_indices(op, given_index);
  dim = wrap_dim(op, dim, input.shape());
  if (index.numel() == 0) return input.clone();
  bool fits = index.dim() == input.dim() && source.dim() == input.dim();
  for (int each = 0; fits && each < index.dim(); ++each) {
    fits = index.size(each) <= source.size(each) &&
           (each == dim || index.size(each) <= input.size(each));
  }
  if (!fits) {
    fail(
        "{}: an index of shape {} does not fit a source of shape {} and an input of shape {} along "
        "dimension {}",
        op, index.shape(), source.shape(), input.shape(), dim);
  }
  for (int each = 0; each < index.dim(); ++each) {
    const std::int64_t size = index.size(each);
    if (size < source.size(each)) source = source.slice(each, 0, size);
    if (each == dim || size == input.size(each)) continue;
    const Tensors parts = input.split_with_sizes({size, input.size(each) - size}, each);
    return cat({scatter_with(op, parts[0], dim, index, source, change), parts[1]}, each);
  }
  return change(input, dim, index, source);
}

/// The value that leaves another as it is, when the two are combined.
args::Number identity_of(ScatterReduction reduction, Dtype dtype) {
  using enum ScatterReduction;
  if (reduction != amax && reduction != amin) return reduction == prod ? 1 : 0;
  if (!is_floating(dtype)) return reduction == amax ? INT64_MIN : INT64_MAX;
  return (reduction == amax ? -1 : 1) * std::numeric_limits<double>::infinity();
}

}  // namespace

Tensor detail::last_writers(const char* op, const Tensor& index, int dim, std::int64_t size) {
  const Tensor none = full(index.shape().with(dim, size), -1, options_like(index));
  const Tensor positions = along(arange(index.size(dim), index.device()), dim, index.dim());
  return combine_along(op, Combine::max, none, dim, index, positions.expand_as(index));
}

Tensor Tensor::scatter(int dim, const Tensor& index, const Tensor& source) const {
  constexpr const char* op = "scatter";
  // Each place gathers from its last writer, so repeated indices cannot race.
  const auto write = [](const Tensor& input, int axis, const Tensor& places, const Tensor& values) {
    const Tensor writers = last_writers(op, places, axis, input.size(axis));
    return where(writers >= 0, take_along(op, values, axis, clamp_min(writers, 0)), input);
  };
  return scatter_with(op, *this, dim, index, source, write);
}

Tensor Tensor::scatter(int dim, const Tensor& index, args::Number value) const {
  require_defined("scatter", index);
  return scatter(dim, index, fill_value("scatter", *this, value).expand_as(index));
}

Tensor Tensor::scatter_add(int dim, const Tensor& index, const Tensor& source) const {
  constexpr const char* op = "scatter_add";
  const auto add = [](const Tensor& input, int axis, const Tensor& places, const Tensor& values) {
    return scatter_add_onto(op, input, values, axis, places);
  };
  return scatter_with(op, *this, dim, index, source, add);
}

Tensor Tensor::scatter_reduce(int dim, const Tensor& index, const Tensor& source,
                              ScatterReduction reduction, bool include_self) const {
  constexpr const char* op = "scatter_reduce";
  const auto combine = [=](const Tensor& input, int axis, const Tensor& places,
                           const Tensor& values) {
    using enum ScatterReduction;
    const auto total = [&](const Tensor& terms) {
      return scatter_add_along(op, terms, axis, places, input.size(axis));
    };
    const bool needs_counts = !include_self || reduction == mean;
    const Tensor counts =
        needs_counts ? total(ones({}, options_like(places)).expand_as(places)) : Tensor();
    Tensor start = widened(input);
    if (!include_self)
      start = masked_fill(start, counts > 0, identity_of(reduction, input.dtype()));
    if (reduction != sum && reduction != mean) {
      const Combine extreme = reduction == amax ? Combine::max : Combine::min;
      return apply<ScatterCombine>({start, places, widened(values)},
                                   reduction == prod ? Combine::product : extreme, axis)[0];
    }
    Tensor sums = start + total(widened(values));
    if (reduction == sum) return sums;
    const Tensor divisor = include_self ? counts + 1 : clamp_min(counts, 1);
    return is_floating(sums.dtype()) ? sums / divisor : floor_divide(sums, divisor);
  };
  const auto change = [&](const Tensor& input, int axis, const Tensor& places,
                          const Tensor& values) {
    return combine(input, axis, places, values).to(input.dtype());
  };
  return scatter_with(op, *this, dim, index, source, change);
}

}  // namespace lockstep
