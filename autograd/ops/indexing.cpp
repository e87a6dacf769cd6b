// Ops that move elements: gather and scatter-add, each the other's derivative, and concatenation.
#include <algorithm>

#include <lockstep/array/core/dispatch.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

class Take final : public Builtin {
 public:
  Take(const char* op, int dim) : Builtin(op), dim_(dim) {}

  Tensors forward(const Tensors& inputs) override {
    save_for_backward({inputs[1]});
    return {Tensor(take(op(), inputs[0], dim_, inputs[1]))};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensor index = saved_tensors()[0];
    if (is_grad_enabled() || compute_dtype(grads[0].dtype()) != grads[0].dtype()) {
      return {scatter_add_along(op(), grads[0], dim_, index, input_spec(0).shape[dim_]), {}};
    }
    const Array sums = gradient_buffer(*this, 0);
    sums.fill_(0);
    scatter_add_into(op(), sums, grads[0], dim_, index);
    return {Tensor(sums), {}};
  }

 private:
  int dim_;
};

class ScatterAdd final : public Builtin {
 public:
  ScatterAdd(const char* op, int dim, std::int64_t size) : Builtin(op), dim_(dim), size_(size) {}

  Tensors forward(const Tensors& inputs) override {
    const Tensor& source = inputs[0];
    save_for_backward({inputs[1]});
    const Array sums = Array::zeros(source.shape().with(dim_, size_), compute_dtype(source.dtype()),
                                    source.device());
    scatter_add_into(op(), sums, source, dim_, inputs[1]);
    return {Tensor(sums.to(source.dtype()))};
  }

  Tensors backward(const Tensors& grads) override {
    return {take_along(op(), grads[0], dim_, saved_tensors()[0]), {}};
  }

 private:
  int dim_;
  std::int64_t size_;
};

Tensor as_indices(std::string_view op, const Tensor& indices) {
  require_defined(op, indices);
  if (is_floating(indices.dtype()) || indices.dtype() == Dtype::boolean) {
    fail("{}: indices must be integers, not {}", op, indices.dtype());
  }
  return indices.to(Dtype::int64);
}

/// A list of indices along `dim`, repeated over the other dimensions of `shape`.
Tensor index_grid(std::string_view op, const Tensor& indices, int dim, const Shape& shape) {
  const Tensor list = as_indices(op, indices);
  if (list.dim() > 1) fail("{}: indices must be a list, but have shape {}", op, list.shape());
  Shape line = shape;
  for (std::int64_t& size : line) size = 1;
  return list.reshape(line.with(dim, list.numel())).expand(shape.with(dim, list.numel()));
}

}  // namespace

Tensor detail::take_along(const char* op, const Tensor& source, int dim, const Tensor& index) {
  return apply<Take>({source, index}, op, dim)[0];
}

Tensor detail::scatter_add_along(const char* op, const Tensor& source, int dim, const Tensor& index,
                                 std::int64_t size) {
  return apply<ScatterAdd>({source, index}, op, dim, size)[0];
}

Tensor gather(const Tensor& input, int dim, const Tensor& index) {
  constexpr const char* op = "gather";
  require_defined(op, input);
  const Tensor indices = as_indices(op, index);
  dim = wrap_dim(op, dim, input.shape());
  if (indices.dim() != input.dim()) {
    fail("{}: shapes {} and {} differ in their number of dimensions", op, input.shape(),
         indices.shape());
  }
  Tensor source = input;
  for (int other = 0; other < input.dim(); ++other) {
    if (other == dim || indices.size(other) == input.size(other)) continue;
    if (indices.size(other) > input.size(other)) {
      fail("{}: an index of shape {} is larger than an input of shape {} in dimension {}", op,
           indices.shape(), input.shape(), other);
    }
    source = source.slice(other, 0, indices.size(other));
  }
  return take_along(op, source, dim, indices);
}

Tensor take_along_dim(const Tensor& input, const Tensor& indices, int dim) {
  constexpr const char* op = "take_along_dim";
  require_defined(op, input);
  const Tensor index = as_indices(op, indices);
  dim = wrap_dim(op, dim, input.shape());
  if (index.dim() != input.dim()) {
    fail("{}: shapes {} and {} differ in their number of dimensions", op, input.shape(),
         index.shape());
  }
  const Shape others = broadcast_shapes(op, input.shape().with(dim, 1), index.shape().with(dim, 1));
  return take_along(op, input.expand(others.with(dim, input.size(dim))), dim,
                    index.expand(others.with(dim, index.size(dim))));
}

Tensor index_select(const Tensor& input, int dim, const Tensor& indices) {
  constexpr const char* op = "index_select";
  require_defined(op, input);
  dim = wrap_dim(op, dim, input.shape());
  return take_along(op, input, dim, index_grid(op, indices, dim, input.shape()));
}

Tensor index_add(const Tensor& input, int dim, const Tensor& indices, const Tensor& source) {
  constexpr const char* op = "index_add";
  require_defined(op, input);
  require_defined(op, source);
  dim = wrap_dim(op, dim, input.shape());
  const Tensor index = index_grid(op, indices, dim, input.shape());
  require_shape(op, "source", source, index.shape());
  return input + scatter_add_along(op, source, dim, index, input.size(dim));
}

Tensor embedding(const Tensor& ids, const Tensor& weight) {
  constexpr const char* op = "embedding";
  require_defined(op, ids);
  require_defined(op, weight);
  if (weight.dim() != 2) fail("{}: the weight has shape {}, not [ids, width]", op, weight.shape());
  Shape shape = ids.shape();
  shape.push_back(weight.size(1));
  return take_along(op, weight, 0, index_grid(op, ids.flatten(), 0, weight.shape())).reshape(shape);
}

namespace {

class Cat final : public Builtin {
 public:
  explicit Cat(int dim) : Builtin("cat"), dim_(dim) {}

  Tensors forward(const Tensors& parts) override {
    std::int64_t total = 0;
    for (const Tensor& part : parts) total += sizes_.emplace_back(part.size(dim_));
    const Tensor& first = parts[0];
    const Array result =
        Array::empty(first.shape().with(dim_, total), first.dtype(), first.device());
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
  require_defined("pad", input);
  if (widths.size() % 2 != 0 || widths.size() / 2 > input.shape().size()) {
    fail("pad: {} widths are not pairs for the dimensions of shape {}", widths.size(),
         input.shape());
  }
  Tensor result = input;
  int dim = input.dim();
  for (std::size_t pair = 0; pair < widths.size(); pair += 2) {
    result = pad_dim(result, --dim, widths[pair], widths[pair + 1], value);
  }
  return result;
}

}  // namespace lockstep
