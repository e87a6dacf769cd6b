// Concatenation.
#include <algorithm>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

class Cat final : public Builtin {
 public:
  explicit Cat(int dim) : Builtin("cat"), dim_(dim) {}

  Tensors forward(const Tensors& parts) override {
    std::int64_t total = 0;
    for (const Tensor& part : parts) total += sizes_.emplace_back(part.size(dim_));
    const Tensor& largest = *std::ranges::max_element(parts, {}, &Tensor::numel);
    const Array result = empty_in_order_of(largest, parts[0].shape().with(dim_, total));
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

}  // namespace lockstep
