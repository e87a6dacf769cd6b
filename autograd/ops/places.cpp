// Picking and blending the elements along one dimension, at places that the host knows.
#include <algorithm>
#include <numeric>
#include <utility>

#include <lockstep/autograd/ops/support.h>

namespace lockstep::detail {
namespace {

/// The most terms that one result has, in either direction.
std::int64_t most_terms(const std::vector<Tap>& taps, std::int64_t from, std::int64_t to) {
  std::vector<std::int64_t> counts(from + to + 1);
  for (const Tap& tap : taps) {
    ++counts[tap.from];
    ++counts[from + tap.to];
  }
  return std::ranges::max(counts);
}

/// A stable counting sort, since a comparison sort can take as long as the product itself.
std::vector<Tap> by_destination(const std::vector<Tap>& taps, std::int64_t size) {
  if (std::ranges::is_sorted(taps, {}, &Tap::to)) return taps;
  std::vector<std::size_t> starts(size + 1);
  for (const Tap& tap : taps) ++starts[tap.to + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Tap> sorted(taps.size());
  for (const Tap& tap : taps) sorted[starts[tap.to]++] = tap;
  return sorted;
}

Array apply_taps(const char* op, const Array& x, int dim, std::int64_t size,
                 const std::vector<Tap>& unsorted) {
  const std::vector<Tap> taps = by_destination(unsorted, size);
  const bool has_long_sum = std::ssize(taps) > longest_float32_sum &&
                            most_terms(taps, x.size(dim), size) > longest_float32_sum;
  const Dtype dtype = has_long_sum ? Dtype::float64 : x.dtype();
  const auto listed = [&]<class T>(T Tap::* field) {
    const Array values = Array::empty({std::ssize(taps)}, dtype_of<T>());
    std::ranges::transform(taps, values.data<T>(), field);
    return values.to(x.device());
  };
  const Shape order = memory_order(x.strides());
  const Shape back = inverse_permutation(order);
  const Array stored = x.permute(order).to(dtype);
  const Shape shape = stored.shape();
  const auto axis = static_cast<std::size_t>(back[dim]);
  const Shape around{shape.slice(0, axis).numel(), shape[axis],
                     shape.slice(axis + 1, shape.size()).numel()};
  const Array result =
      dispatch(op, &OpKernels::sparse_product, size, listed(&Tap::to), listed(&Tap::from),
               listed(&Tap::weight).to(dtype), stored.reshape(around));
  return result.to(x.dtype()).reshape(shape.with(axis, size)).permute(back);
}

}  // namespace

Tensor blend_places(const char* op, const Tensor& input, int dim, std::int64_t size,
                    const std::vector<Tap>& taps) {
  return linear_map(
      op, input, [=](const Array& x) { return apply_taps(op, x, dim, size, taps); },
      [=](const Tensor& grad, const Spec& spec) {
        std::vector<Tap> transposed = taps;
        for (Tap& tap : transposed) std::swap(tap.from, tap.to);
        return blend_places(op, grad, dim, spec.shape[dim], transposed);
      });
}

Tensor select_places(const char* op, const Tensor& input, int dim,
                     const std::vector<std::int64_t>& places) {
  const bool is_real = input.dtype() == Dtype::float32 || input.dtype() == Dtype::float64;
  // A CPU's sparse product is faster than a gather, if its taps serve enough elements.
  if (is_real && input.device().kind() == Device::Kind::cpu &&
      input.numel() > 64 * input.size(dim)) {
    std::vector<Tap> taps;
    taps.reserve(places.size());
    for (const std::int64_t place : places) taps.push_back({place, std::ssize(taps), 1});
    return blend_places(op, input, dim, std::ssize(places), taps);
  }
  const Shape order = memory_order(array_of(input).strides());
  const Shape back = inverse_permutation(order);
  const Tensor stored = input.permute(order);
  const auto axis = static_cast<int>(back[dim]);
  const Tensor list(Array::from_vector(places, {std::ssize(places)}).to(input.device()));
  const Tensor index =
      along(list, axis, input.dim()).expand(stored.shape().with(axis, list.numel()));
  return take_along(op, stored, axis, index).permute(back);
}

}  // namespace lockstep::detail
