// Concatenation and padding.
#include <algorithm>
#include <cstdlib>

#include <lockstep/array/core/access.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

/// Images and volumes keep their order in memory, such as channels last, as in PyTorch.
Array empty_like_largest(const Tensors& parts, const Shape& shape) {
  const Array& largest = array_of(*std::ranges::max_element(parts, {}, &Tensor::numel));
  Array memory = empty_beside(largest, shape);
  if (shape.size() < 4 || repeats_elements(largest.shape(), largest.strides())) return memory;
  return ArrayAccess::view(memory, shape, dense_strides_like(shape, largest.strides()), 0);
}

class Cat final : public Builtin {
 public:
  explicit Cat(int dim) : Builtin("cat"), dim_(dim) {}

  Tensors forward(const Tensors& parts) override {
    std::int64_t total = 0;
    for (const Tensor& part : parts) total += sizes_.emplace_back(part.size(dim_));
    const Array result = empty_like_largest(parts, parts[0].shape().with(dim_, total));
    std::int64_t begin = 0;
    for (const Tensor& part : parts) {
      result.slice(dim_, begin, begin + part.size(dim_)).copy_(part);
      begin += part.size(dim_);
    }
    return {Tensor(result)};
  }

  Tensors backward(const Tensors& grads) override {
    return grads[0].split_with_sizes(sizes_, dim_);
  }

 private:
  int dim_;
  std::vector<std::int64_t> sizes_;
};

void require_parts(std::string_view op, const Tensors& parts) {
  if (parts.empty()) fail("{}: needs at least one tensor", op);
  for (const Tensor& part : parts) require_defined(op, part);
  require_same_device(op, parts);
}

Tensor pad_dim(Tensor input, int dim, std::int64_t before, std::int64_t after, args::Number value) {
  const std::int64_t begin = std::max<std::int64_t>(-before, 0);
  const std::int64_t end = input.size(dim) + std::min<std::int64_t>(after, 0);
  if (begin > end) {
    fail("pad: widths {} and {} cut more than dimension {} of shape {} has", before, after, dim,
         input.shape());
  }
  if (before < 0 || after < 0) input = input.slice(dim, begin, end);
  const auto border = [&](std::int64_t width) {
    const Shape shape = input.shape().with(dim, std::max<std::int64_t>(width, 0));
    return full(shape, value, options_like(input));
  };
  return cat({border(before), input, border(after)}, dim);
}

/// The place inside a dimension of `size` whose value padding shows at `place`.
std::int64_t padded_from(PaddingMode mode, std::int64_t place, std::int64_t size) {
  if (mode == PaddingMode::replicate) return std::clamp<std::int64_t>(place, 0, size - 1);
  if (mode == PaddingMode::circular) return (place + size) % size;
  return size - 1 - std::abs(size - 1 - std::abs(place));
}

Tensor pad_dim(const Tensor& input, int dim, std::int64_t before, std::int64_t after,
               PaddingMode mode) {
  const std::int64_t size = input.size(dim);
  const std::int64_t most =
      mode == PaddingMode::replicate ? INT32_MAX : size - (mode == PaddingMode::reflect ? 1 : 0);
  if (size == 0 || std::max(before, after) > most || size + before + after < 1) {
    fail("pad: in this mode, dimension {} of shape {} cannot be padded by {} and {}", dim,
         input.shape(), before, after);
  }
  if (mode == PaddingMode::circular && std::min(before, after) < 0) {
    // What wraps around is what the cut leaves.
    const Tensor cut =
        pad_dim(input, dim, std::min<std::int64_t>(before, 0), std::min<std::int64_t>(after, 0), 0);
    return pad_dim(cut, dim, std::max<std::int64_t>(before, 0), std::max<std::int64_t>(after, 0),
                   mode);
  }
  std::vector<std::int64_t> places;
  for (std::int64_t place = -before; place < size + after; ++place) {
    places.push_back(padded_from(mode, place, size));
  }
  return select_places("pad", input, dim, places);
}

/// `filler` is a number or a PaddingMode.
Tensor pad_dims(const Tensor& input, const std::vector<std::int64_t>& widths, auto filler) {
  require_defined("pad", input);
  if (widths.size() % 2 != 0 || widths.size() / 2 > input.shape().size()) {
    fail("pad: {} widths are not pairs for the dimensions of shape {}", widths.size(),
         input.shape());
  }
  Tensor result = input;
  int dim = input.dim();
  for (std::size_t pair = 0; pair < widths.size(); pair += 2) {
    result = pad_dim(result, --dim, widths[pair], widths[pair + 1], filler);
  }
  return result;
}

}  // namespace

Tensor cat(const Tensors& parts, int dim) {
  require_parts("cat", parts);
  const Shape first = parts[0].shape();
  dim = wrap_dim("cat", dim, first);
  Dtype dtype = parts[0].dtype();
  for (const Tensor& part : parts) {
    if (part.dim() != parts[0].dim() || part.shape().with(dim, first[dim]) != first) {
      fail("cat: shapes {} and {} differ in a dimension other than {}", first, part.shape(), dim);
    }
    dtype = promote(dtype, part.dtype());
  }
  Tensors alike = parts;
  for (Tensor& part : alike) part = part.to(dtype);
  return apply<Cat>(alike, dim)[0];
}

Tensor stack(const Tensors& parts, int dim) {
  require_parts("stack", parts);
  if (dim < -parts[0].dim() - 1 || dim > parts[0].dim()) {
    fail("stack: shape {} has no place {} for a new dimension", parts[0].shape(), dim);
  }
  Tensors layers = parts;
  for (Tensor& layer : layers) {
    if (layer.shape() != parts[0].shape()) {
      fail("stack: shapes {} and {} differ", parts[0].shape(), layer.shape());
    }
    layer = layer.unsqueeze(dim);
  }
  return cat(layers, dim);
}

Tensor pad(const Tensor& input, const std::vector<std::int64_t>& widths, args::Number value) {
  return pad_dims(input, widths, value);
}

Tensor pad(const Tensor& input, const std::vector<std::int64_t>& widths, PaddingMode mode) {
  return mode == PaddingMode::zeros ? pad(input, widths) : pad_dims(input, widths, mode);
}

}  // namespace lockstep
