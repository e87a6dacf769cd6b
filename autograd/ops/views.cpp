// Views and copies. All are linear, so each derivative is the op that undoes it.
#include <numeric>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

Tensor same_gradient(const Tensor& grad, const Spec& /*input*/) { return grad; }

/// The transpose of slice(): `part`, placed among zeros.
Tensor unslice(const Tensor& part, const Shape& whole, int dim, std::int64_t begin,
               std::int64_t end, std::int64_t step) {
  return linear_map(
      "unslice", part,
      [=](const Array& x) {
        Array result = Array::zeros(whole, x.dtype(), x.device());
        result.slice(dim, begin, end, step).copy_(x);
        return result;
      },
      [=](const Tensor& grad, const Spec&) { return grad.slice(dim, begin, end, step); });
}

/// One node for all the parts, so that their gradients are joined rather than padded and summed.
class Split final : public Builtin {
 public:
  Split(std::vector<std::int64_t> sizes, int dim)
      : Builtin("split"), sizes_(std::move(sizes)), dim_(dim) {
    node_of(*this).is_view = true;
  }

  Tensors forward(const Tensors& inputs) override {
    Tensors parts;
    std::int64_t begin = 0;
    for (const std::int64_t size : sizes_) {
      parts.emplace_back(array_of(inputs[0]).slice(dim_, begin, begin + size));
      begin += size;
    }
    return parts;
  }

  Tensors backward(const Tensors& grads) override { return {cat(grads, dim_)}; }

 private:
  std::vector<std::int64_t> sizes_;
  int dim_;
};

}  // namespace

Tensor Tensor::to(Device destination) const {
  if (destination == device()) return *this;
  return linear_map(
      "to", *this, [=](const Array& x) { return x.to(destination); },
      [](const Tensor& grad, const Spec& input) { return grad.to(input.device); });
}

Tensor Tensor::to(Dtype wanted) const {
  if (wanted == dtype()) return *this;
  return linear_map(
      "to", *this, [=](const Array& x) { return x.to(wanted); },
      [](const Tensor& grad, const Spec& input) { return grad.to(input.dtype); });
}

Tensor Tensor::contiguous() const {
  if (array().is_contiguous()) return *this;
  return linear_map("contiguous", *this, std::mem_fn(&Array::contiguous), same_gradient);
}

Tensor Tensor::clone() const {
  return linear_map("clone", *this, std::mem_fn(&Array::clone), same_gradient);
}

Tensor Tensor::reshape(Shape wanted) const {
  return linear_map(
      "reshape", *this, [=](const Array& x) { return x.reshape(wanted); },
      [](const Tensor& grad, const Spec& input) { return grad.reshape(input.shape); });
}

Tensor Tensor::view(Shape wanted) const {
  require_defined("view", *this);
  const Shape sizes = resolve_reshape(shape(), wanted, "view");
  if (!reshaped_strides(shape(), array().strides(), sizes)) {
    fail(
        "view: shape {} with strides {} has no view of shape {}. To read it, use reshape(), which "
        "copies; to write through a view, first replace the tensor with its contiguous()",
        shape(), array().strides(), wanted);
  }
  return reshape(sizes);
}

Tensor Tensor::permute(Shape dims) const {
  return linear_map(
      "permute", *this, [=](const Array& x) { return x.permute(dims); },
      [=](const Tensor& grad, const Spec&) { return grad.permute(inverse_permutation(dims)); });
}

Tensor Tensor::transpose(int first, int second) const {
  return linear_map(
      "transpose", *this, [=](const Array& x) { return x.transpose(first, second); },
      [=](const Tensor& grad, const Spec&) { return grad.transpose(first, second); });
}

Tensor Tensor::expand(Shape wanted) const {
  // The engine sums a broadcast gradient back to its input's shape.
  return linear_map(
      "expand", *this, [=](const Array& x) { return x.expand(wanted); }, same_gradient);
}

Tensor Tensor::slice(int dim, std::int64_t begin, std::int64_t end, std::int64_t step) const {
  return linear_map(
      "slice", *this, [=](const Array& x) { return x.slice(dim, begin, end, step); },
      [=](const Tensor& grad, const Spec& input) {
        return unslice(grad, input.shape, dim, begin, end, step);
      });
}

Tensor Tensor::select(int dim, std::int64_t index) const {
  return linear_map(
      "select", *this, [=](const Array& x) { return x.select(dim, index); },
      [=](const Tensor& grad, const Spec& input) {
        const std::int64_t end = index == -1 ? INT64_MAX : index + 1;
        return unslice(grad.unsqueeze(dim), input.shape, dim, index, end, 1);
      });
}

Tensor Tensor::flatten(int first, int last) const {
  if (dim() == 0) return reshape({1});
  const Shape sizes = shape();
  first = wrap_dim("flatten", first, sizes);
  last = wrap_dim("flatten", last, sizes);
  if (first > last) fail("flatten: dimension {} comes after {} in shape {}", first, last, sizes);
  Shape merged = sizes.with(first, sizes.slice(first, last + 1).numel());
  for (int gone = last; gone > first; --gone) merged = merged.erased(gone);
  return reshape(merged);
}

Tensor Tensor::squeeze(int dim) const {
  dim = wrap_dim("squeeze", dim, shape());
  return reshape(size(dim) == 1 ? shape().erased(dim) : shape());
}

Tensor Tensor::unsqueeze(int dim) const { return reshape(array().unsqueeze(dim).shape()); }

Tensors Tensor::split(std::int64_t size, int dim) const {
  if (size < 1) fail("split: the size of a part must be positive, not {}", size);
  const std::int64_t whole = shape()[wrap_dim("split", dim, shape())];
  std::vector<std::int64_t> sizes(whole / size, size);
  if (whole % size != 0 || whole == 0) sizes.push_back(whole % size);
  return split_with_sizes(sizes, dim);
}

Tensors Tensor::split_with_sizes(const std::vector<std::int64_t>& sizes, int dim) const {
  const std::int64_t whole = size(wrap_dim("split", dim, shape()));
  for (const std::int64_t part : sizes) {
    if (part < 0 || part > whole) fail("split: a part of {} cannot come from {}", part, whole);
  }
  if (const auto total = std::reduce(sizes.begin(), sizes.end()); total != whole) {
    fail("split: the parts add up to {}, but dimension {} of shape {} has {}", total, dim, shape(),
         whole);
  }
  return apply<Split>({*this}, sizes, dim);
}

}  // namespace lockstep
