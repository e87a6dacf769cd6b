// Sorting, order statistics, searching, and sampling by weight.
#include <algorithm>
#include <bit>
#include <limits>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

/// The places of the first `count` elements along `dim`, once it is sorted.
Tensor sorted_places(const char* op, const Tensor& input, int dim, Order order,
                     std::int64_t count) {
  const Array rows = array_of(input).to(compute_dtype(input.dtype())).transpose(dim, -1);
  return Tensor(dispatch(op, &OpKernels::sort, rows, order, count).transpose(dim, -1));
}

Tensor::WithIndices values_at(const char* op, const Tensor& input, int dim, const Tensor& places,
                              bool keepdim = true) {
  const Tensor values = take_along(op, input, wrap_dim(op, dim, input.shape()), places);
  if (keepdim) return {values, places};
  return {values.squeeze(dim), places.squeeze(dim)};
}

/// The place of the `k`th smallest element, counted from 1.
Tensor place_of_kth(const char* op, const Tensor& input, int dim, std::int64_t k) {
  dim = wrap_dim(op, dim, input.shape());
  if (k < 1 || k > input.size(dim)) {
    fail("{}: dimension {} of shape {} has no element number {}", op, dim, input.shape(), k);
  }
  return sorted_places(op, input, dim, Order::ascending, k).slice(dim, k - 1, k).contiguous();
}

}  // namespace

Tensor::WithIndices Tensor::max_with_indices(int dim, bool keepdim) const {
  return values_at("max", *this, dim, argmax(dim, true), keepdim);
}

Tensor::WithIndices Tensor::min_with_indices(int dim, bool keepdim) const {
  return values_at("min", *this, dim, argmin(dim, true), keepdim);
}

Tensor Tensor::argsort(int dim, bool descending) const {
  dim = wrap_dim("sort", dim, shape());
  return sorted_places("sort", *this, dim, descending ? Order::descending : Order::ascending,
                       size(dim));
}

Tensor::WithIndices Tensor::sort(int dim, bool descending) const {
  return values_at("sort", *this, dim, argsort(dim, descending));
}

Tensor::WithIndices Tensor::topk(std::int64_t k, int dim, bool largest) const {
  dim = wrap_dim("topk", dim, shape());
  if (k < 0 || k > size(dim))
    fail("topk: dimension {} of shape {} has no {} elements", dim, shape(), k);
  const Order order = largest ? Order::descending : Order::ascending;
  return values_at("topk", *this, dim, sorted_places("topk", *this, dim, order, k));
}

Tensor::WithIndices Tensor::kthvalue(std::int64_t k, int dim, bool keepdim) const {
  return values_at("kthvalue", *this, dim, place_of_kth("kthvalue", *this, dim, k), keepdim);
}

Tensor::WithIndices Tensor::median(int dim, bool keepdim) const {
  const Tensor middle =
      place_of_kth("median", *this, dim, (size(wrap_dim("median", dim, shape())) + 1) / 2);
  const Tensor is_nan = isnan(*this);
  return values_at("median", *this, dim,
                   where(is_nan.any(dim, true), is_nan.argmax(dim, true), middle), keepdim);
}

Tensor Tensor::median() const {
  if (numel() == 0 && is_floating(dtype())) return mean();
  Tensor value = detach().flatten().median(0).values;
  if (!requires_grad()) return value;
  // The maximum of the elements that equal the median divides the gradient among them.
  return masked_fill(*this, *this > value, -std::numeric_limits<double>::infinity()).max();
}

Tensor Tensor::nonzero() const {
  return Tensor(dispatch("nonzero", &OpKernels::nonzero, array_of(*this != 0)));
}

// A binary search for all the values at once, which settles one bit of each place in a round.
Tensor searchsorted(const args::Operand& sorted, const Tensor& values, bool right) {
  constexpr const char* op = "searchsorted";
  const int last = sorted.dim() - 1;
  if (last < 0 || (last > 0 && (values.dim() != sorted.dim() ||
                                values.shape().erased(last) != sorted.shape().erased(last)))) {
    fail("{}: rows of shape {} do not fit values of shape {}", op, sorted.shape(), values.shape());
  }
  const NoGrad unrecorded;
  const Tensor keys = last == 0 ? values.flatten() : values;
  const std::int64_t length = sorted.size(last);
  Tensor places = zeros(keys.shape(), {Dtype::int64, keys.device()});
  for (auto bit = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(length)); bit > 0;
       bit /= 2) {
    const Tensor tried = clamp_max(places + bit, length);
    const Tensor before = take_along(op, sorted, last, tried - 1);
    places = where(right ? before > keys : before >= keys, places, tried);
  }
  return places.reshape_as(values);
}

Tensor bernoulli(const args::Operand& probabilities, const Generator& generator) {
  require_same_float("bernoulli", probabilities);
  const Tensor chances = widened(probabilities.detach());
  if (!logical_and(chances >= 0, chances <= 1).all().item<bool>()) {
    fail("bernoulli: probabilities must be from 0 to 1, but go from {} to {}",
         chances.min().item<double>(), chances.max().item<double>());
  }
  return (rand(chances.shape(), generator, options_like(chances)) < chances)
      .to(probabilities.dtype());
}

Tensor multinomial(const args::Operand& weights, std::int64_t count, bool replacement,
                   const Generator& generator) {
  constexpr const char* op = "multinomial";
  require_same_float(op, weights);
  if (weights.dim() < 1 || weights.dim() > 2 || count < 1) {
    fail("{}: needs one row or several and a positive count, not shape {} and {}", op,
         weights.shape(), count);
  }
  const Tensor mass = weights.detach().to(Dtype::float64);
  if (!logical_and(isfinite(mass), mass >= 0).all().item<bool>()) {
    fail("{}: weights must be finite and not negative, but go from {} to {}", op,
         mass.min().item<double>(), mass.max().item<double>());
  }
  const std::int64_t needed = replacement ? 1 : count;
  if ((mass.count_nonzero(-1) < needed).any().item<bool>()) {
    fail("{}: a row of shape {} has fewer than {} positive weights", op, weights.shape(), needed);
  }
  const auto uniform = [&](const Shape& shape) {
    return rand(shape, generator, options_like(mass));
  };
  if (!replacement) {
    // The Gumbel top-k trick.
    const Tensor noise = -log(-log1p(-uniform(mass.shape())));
    return where(mass > 0, log(mass) + noise, -std::numeric_limits<double>::infinity())
        .topk(count)
        .indices;
  }
  // Inverse transform sampling. The last bound is exactly 1, which no draw reaches.
  const Tensor sums = mass.cumsum(-1);
  const Tensor bounds = sums / sums.narrow(-1, -1, 1);
  return searchsorted(bounds, uniform(mass.shape().with(mass.dim() - 1, count)), true);
}

}  // namespace lockstep
