// Copies in which the elements are reordered, repeated or masked.
#include <algorithm>
#include <numeric>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;
using args::Dims;

namespace {

Tensor triangle_of(const char* op, const Tensor& x, Triangle kept, std::int64_t diagonal) {
  if (x.dim() < 2) fail("{}: shape {} holds no matrices", op, x.shape());
  diagonal = std::clamp(diagonal, -x.size(-2), x.size(-1));
  return linear_map(
      op, x,
      [=](const Array& values) {
        return dispatch(op, &OpKernels::triangle, kept, diagonal, values);
      },
      [=](const Tensor& grad, const Spec&) { return triangle_of(op, grad, kept, diagonal); });
}

/// `count` copies of each element along `dim` if `interleave`, or else of the whole dimension.
Tensor repeat_dim(const Tensor& x, int dim, std::int64_t count, bool interleave) {
  if (count == 1) return x;
  const int added = interleave ? dim + 1 : dim;
  return x.unsqueeze(added).expand(x.shape().inserted(added, count)).flatten(dim, dim + 1);
}

/// A reversal is its own transpose, so its backward keeps no list of places.
Tensor reversed_along(const Tensor& input, int axis) {
  const auto reverse = [axis](const Array& x) {
    std::vector<std::int64_t> places(x.size(axis));
    std::iota(places.rbegin(), places.rend(), 0);
    return array_of(select_places("flip", Tensor(x), axis, places));
  };
  return linear_map("flip", input, reverse, [axis](const Tensor& grad, const Spec& /*input*/) {
    return reversed_along(grad, axis);
  });
}

}  // namespace

Tensor Tensor::flip(const Dims& dims) const {
  Tensor result = *this;
  Shape flipped;
  for (const std::int64_t named : dims.list) {
    const int axis = wrap_dim("flip", named, shape());
    if (std::ranges::count(flipped, axis) > 0) fail("flip: {} repeats a dimension", dims.list);
    flipped.push_back(axis);
    result = reversed_along(result, axis);
  }
  return unshared(result, *this);
}

Tensor Tensor::roll(const Dims& shifts, const Dims& dims) const {
  if (dims.list.empty() && shifts.list.size() == 1)
    return flatten().roll(shifts, 0).reshape(shape());
  if (shifts.list.size() != dims.list.size() || shifts.list.empty()) {
    fail("roll: the shifts {} are not one for each of the dimensions {}", shifts.list, dims.list);
  }
  Tensor result = *this;
  for (std::size_t index = 0; index < dims.list.size(); ++index) {
    const int axis = wrap_dim("roll", dims.list[index], shape());
    const std::int64_t length = size(axis);
    const std::int64_t shift = length == 0 ? 0 : (shifts.list[index] % length + length) % length;
    const Tensors parts = result.split_with_sizes({length - shift, shift}, axis);
    result = cat({parts[1], parts[0]}, axis);
  }
  return result;
}

Tensor Tensor::repeat(Shape counts) const {
  if (counts.size() < shape().size() || std::ranges::any_of(counts, [](auto n) { return n < 0; })) {
    fail("repeat: shape {} needs a count from 0 for each dimension, not {}", shape(), counts);
  }
  Tensor result = *this;
  while (result.shape().size() < counts.size()) result = result.unsqueeze(0);
  for (int axis = result.dim(); axis-- > 0;) result = repeat_dim(result, axis, counts[axis], false);
  return unshared(result, *this);
}

Tensor Tensor::tile(Shape counts) const {
  while (counts.size() < shape().size()) counts = counts.inserted(0, 1);
  return repeat(counts);
}

Tensor Tensor::repeat_interleave(std::int64_t count, std::optional<int> dim) const {
  if (!dim) return flatten().repeat_interleave(count, 0);
  if (count < 0) fail("repeat_interleave: the count must not be negative, but is {}", count);
  return unshared(repeat_dim(*this, wrap_dim("repeat_interleave", *dim, shape()), count, true),
                  *this);
}

Tensor Tensor::repeat_interleave(const Tensor& counts, std::optional<int> dim) const {
  constexpr const char* op = "repeat_interleave";
  if (!dim) return flatten().repeat_interleave(counts, 0);
  const int axis = wrap_dim(op, *dim, shape());
  const std::vector<std::int64_t> each = as_indices(op, counts).to_vector<std::int64_t>();
  if (counts.dim() <= 1 && each.size() == 1) return repeat_interleave(each[0], axis);
  require_shape(op, "list of counts", counts, {size(axis)});
  std::vector<std::int64_t> places;
  for (std::int64_t place = 0; place < size(axis); ++place) {
    if (each[place] < 0) fail("{}: count {} is {}", op, place, each[place]);
    places.insert(places.end(), each[place], place);
  }
  return select_places(op, *this, axis, places);
}

Tensor Tensor::unfold(int dim, std::int64_t window, std::int64_t step) const {
  dim = wrap_dim("unfold", dim, shape());
  if (window < 0 || window > size(dim) || step < 1) {
    fail("unfold: dimension {} of shape {} has no windows of {} at steps of {}", dim, shape(),
         window, step);
  }
  const std::int64_t count = (size(dim) - window) / step + 1;
  std::vector<std::int64_t> places(count * window);
  for (std::int64_t i = 0; i < count * window; ++i) places[i] = i / window * step + i % window;
  return select_places("unfold", *this, dim, places)
      .unflatten(dim, {count, window})
      .movedim(dim + 1, -1);
}

Tensor Tensor::tril(std::int64_t diagonal) const {
  return triangle_of("tril", *this, Triangle::lower, diagonal);
}

Tensor Tensor::triu(std::int64_t diagonal) const {
  return triangle_of("triu", *this, Triangle::upper, diagonal);
}

Tensor diag_embed(const args::Operand& x, std::int64_t offset) {
  if (x.dim() == 0) fail("diag_embed: a scalar has no last dimension");
  // Each column of the matrix holds one value, in the row that lies on the diagonal.
  const Tensor columns =
      pad(x, {std::max<std::int64_t>(offset, 0), std::max<std::int64_t>(-offset, 0)});
  const Tensor matrices =
      columns.unsqueeze(-2).expand(columns.shape().inserted(x.dim(), columns.size(-1)));
  return matrices.tril(offset).triu(offset);
}

Tensor diag(const args::Operand& x, std::int64_t offset) {
  if (x.dim() != 1 && x.dim() != 2) fail("diag: shape {} is no vector or matrix", x.shape());
  return x.dim() == 1 ? diag_embed(x, offset) : x.diagonal(offset).clone();
}

}  // namespace lockstep
