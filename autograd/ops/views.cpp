// Views and copies. All are linear, so each derivative is the op that undoes it.
#include <algorithm>
#include <functional>
#include <numeric>

#include <lockstep/array/core/access.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

Tensor same_gradient(const Tensor& grad, const Spec& /*input*/) { return grad; }

/// Gives a part of any array of one shape, in which no element occurs twice.
using PartOf = std::function<Array(const Array&)>;

Tensor part(const char* op, const Tensor& whole, PartOf);

/// The transpose of part(): `values`, placed among zeros.
Tensor among_zeros(const char* op, const Tensor& values, const Shape& whole,
                   const PartOf& part_of) {
  return linear_map(
      "unslice", values,
      [=](const Array& x) {
        Array result = Array::zeros(whole, x.dtype(), x.device());
        part_of(result).copy_(x);
        return result;
      },
      [=](const Tensor& grad, const Spec&) { return part(op, grad, part_of); });
}

/// A view of some of a tensor's elements. Its backward adds to the gradient that the engine is
/// summing. Padding each part with zeros would make a loop over a sequence quadratic.
class Part final : public Builtin {
 public:
  Part(const char* op, PartOf part_of) : Builtin(op), part_of_(std::move(part_of)) {
    node_of(*this).is_view = true;
  }

  Tensors forward(const Tensors& inputs) override {
    const Array& whole = array_of(inputs[0]);
    // A gradient that is laid out like its tensor is likely to need no transposition.
    strides_ = repeats_elements(whole.shape(), whole.strides())
                   ? contiguous_strides(whole.shape())
                   : dense_strides_like(whole.shape(), whole.strides());
    return {Tensor(part_of_(whole))};
  }

  Tensors backward(const Tensors& grads) override {
    const Array sum = gradient_sum(*this, 0, strides_);
    if (!sum.defined()) return {among_zeros(op(), grads[0], input_spec(0).shape, part_of_)};
    const Array target = part_of_(sum);
    map_into(op(), target, functor::Add{}, target, grads[0]);
    return Tensors(1);
  }

 private:
  PartOf part_of_;
  Shape strides_;
};

Tensor part(const char* op, const Tensor& whole, PartOf part_of) {
  require_defined(op, whole);
  return apply<Part>({whole}, op, std::move(part_of))[0];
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
  return part("slice", *this, [=](const Array& x) { return x.slice(dim, begin, end, step); });
}

Tensor Tensor::select(int dim, std::int64_t index) const {
  return part("select", *this, [=](const Array& x) { return x.select(dim, index); });
}

Tensor Tensor::narrow(int dim, std::int64_t begin, std::int64_t length) const {
  const std::int64_t whole = size(wrap_dim("narrow", dim, shape()));
  const std::int64_t first = begin < 0 ? begin + whole : begin;
  if (first < 0 || length < 0 || length > whole - first) {
    fail("narrow: {} elements from {} are not in dimension {} of shape {}", length, begin, dim,
         shape());
  }
  return slice(dim, first, first + length);
}

Tensor Tensor::diagonal(std::int64_t offset, int first, int second) const {
  first = wrap_dim("diagonal", first, shape());
  second = wrap_dim("diagonal", second, shape());
  if (first == second) fail("diagonal: both dimensions are {}", first);
  return part("diagonal", *this, [=](const Array& whole) {
    const Array x = offset < 0 ? whole.slice(first, -offset, INT64_MAX)
                               : whole.slice(second, offset, INT64_MAX);
    const auto replace_both = [&](const Shape& values, std::int64_t last) {
      Shape rest = values.erased(std::max(first, second)).erased(std::min(first, second));
      rest.push_back(last);
      return rest;
    };
    return ArrayAccess::view(x, replace_both(x.shape(), std::min(x.size(first), x.size(second))),
                             replace_both(x.strides(), x.stride(first) + x.stride(second)),
                             ArrayAccess::offset(x));
  });
}

Tensor Tensor::movedim(int from, int to) const {
  from = wrap_dim("movedim", from, shape());
  return permute(all_dims(*this).erased(from).inserted(wrap_dim("movedim", to, shape()), from));
}

Tensor Tensor::t() const {
  if (dim() > 2) fail("t: shape {} has more than two dimensions; use transpose()", shape());
  return dim() == 2 ? transpose(0, 1) : reshape(shape());
}

Tensor Tensor::unflatten(int dim, Shape sizes) const {
  dim = wrap_dim("unflatten", dim, shape());
  if (sizes.empty()) fail("unflatten: needs at least one size");
  return reshape(spliced(shape(), dim, dim + 1, resolve_reshape({size(dim)}, sizes, "unflatten")));
}

Tensor Tensor::squeeze() const {
  Shape kept;
  for (const std::int64_t size : shape()) {
    if (size != 1) kept.push_back(size);
  }
  return reshape(kept);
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
  for (const std::int64_t each : sizes) {
    if (each < 0 || each > whole) fail("split: a part of {} cannot come from {}", each, whole);
  }
  if (const auto total = std::reduce(sizes.begin(), sizes.end()); total != whole) {
    fail("split: the parts add up to {}, but dimension {} of shape {} has {}", total, dim, shape(),
         whole);
  }
  return apply<Split>({*this}, sizes, dim);
}

Tensors Tensor::chunk(std::int64_t count, int dim) const {
  if (count < 1) fail("chunk: the number of parts must be positive, not {}", count);
  const std::int64_t whole = size(wrap_dim("chunk", dim, shape()));
  if (whole == 0) return split_with_sizes(std::vector<std::int64_t>(count), dim);
  return split(divide_up(whole, std::min(count, whole)), dim);
}

Tensors Tensor::unbind(int dim) const {
  if (size(wrap_dim("unbind", dim, shape())) == 0) return {};
  Tensors parts = split(1, dim);
  for (Tensor& each : parts) each = each.squeeze(dim);
  return parts;
}

Tensors broadcast_tensors(const Tensors& tensors) {
  Shape shape;
  for (const Tensor& tensor : tensors)
    shape = broadcast_shapes("broadcast_tensors", shape, tensor.shape());
  Tensors views;
  for (const Tensor& tensor : tensors) views.push_back(tensor.expand(shape));
  return views;
}

Tensors meshgrid(const Tensors& vectors) {
  if (vectors.empty()) fail("meshgrid: needs at least one tensor");
  require_same_device("meshgrid", vectors);
  Tensors axes;
  for (const Tensor& vector : vectors) {
    if (vector.dim() > 1 || vector.dtype() != vectors[0].dtype()) {
      fail("meshgrid: needs vectors of {}, but one is {} {}", vectors[0].dtype(), vector.dtype(),
           vector.shape());
    }
    axes.push_back(along(vector, static_cast<int>(axes.size()), static_cast<int>(vectors.size())));
  }
  return broadcast_tensors(axes);
}

}  // namespace lockstep
