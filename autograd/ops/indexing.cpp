// Ops that pick or place elements by index. Gather and scatter-add are each the other's derivative,
// and most of the rest are composed of those two.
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
    const auto [sums, write] = gradient_target(*this, 0);
    if (write == Write::overwrite) sums.fill_(0);
    scatter_add_into(op(), sums, grads[0], dim_, index);
    return {Tensor(sums), {}};
  }

 private:
  int dim_;
};

/// Takes {source, index, start}. An undefined start stands for zeros.
class ScatterAdd final : public Builtin {
 public:
  ScatterAdd(const char* op, int dim, std::int64_t size) : Builtin(op), dim_(dim), size_(size) {}

  Tensors forward(const Tensors& inputs) override {
    const Tensor& source = inputs[0];
    save_for_backward({inputs[1]});
    const Array sums = Array::empty(source.shape().with(dim_, size_), compute_dtype(source.dtype()),
                                    source.device());
    inputs[2].defined() ? sums.copy_(inputs[2]) : sums.fill_(0);
    scatter_add_into(op(), sums, source, dim_, inputs[1]);
    return {Tensor(sums.to(source.dtype()))};
  }

  Tensors backward(const Tensors& grads) override {
    return {needs_input_grad(0) ? take_along(op(), grads[0], dim_, saved_tensors()[0]) : Tensor(),
            {},
            grads[0]};
  }

 private:
  int dim_;
  std::int64_t size_;
};

/// A list of indices along `dim`, repeated over the other dimensions of `shape`.
Tensor index_grid(std::string_view op, const Tensor& indices, int dim, const Shape& shape) {
  const Tensor list = as_indices(op, indices);
  if (list.dim() > 1) fail("{}: indices must be a list, but have shape {}", op, list.shape());
  return along(list, dim, static_cast<int>(shape.size())).expand(shape.with(dim, list.numel()));
}

}  // namespace

Tensor detail::take_along(const char* op, const Tensor& source, int dim, const Tensor& index) {
  return apply<Take>({source, index}, op, dim)[0];
}

Tensor detail::scatter_add_along(const char* op, const Tensor& source, int dim, const Tensor& index,
                                 std::int64_t size) {
  return apply<ScatterAdd>({source, index, {}}, op, dim, size)[0];
}

Tensor detail::scatter_add_onto(const char* op, const Tensor& start, const Tensor& source, int dim,
                                const Tensor& index) {
  const bool are_alike = start.dtype() == source.dtype() && start.device() == source.device() &&
                         start.shape() == source.shape().with(dim, start.size(dim));
  if (!are_alike) return start + scatter_add_along(op, source, dim, index, start.size(dim));
  return apply<ScatterAdd>({source, index, start}, op, dim, start.size(dim))[0];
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
  // With no view between, backward can add straight to the input's other gradients.
  const Shape wanted = others.with(dim, input.size(dim));
  return take_along(op, wanted == input.shape() ? input : input.expand(wanted), dim,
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
  return scatter_add_onto(op, input, source, dim, index);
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

Tensor embedding(const args::Operand& ids, const Tensor& weight, std::int64_t padding_idx) {
  const Tensor rows = embedding(ids, weight);
  const std::int64_t count = weight.size(0);
  if (padding_idx < -count || padding_idx >= count) {
    fail("embedding: padding_idx {} is not one of {} rows", padding_idx, count);
  }
  return where((ids == (padding_idx + count) % count).unsqueeze(-1), rows.detach(), rows);
}

Tensor index_copy(const args::Operand& input, std::int64_t dim, const Tensor& indices,
                  const Tensor& source) {
  constexpr const char* op = "index_copy";
  require_defined(op, input);
  require_defined(op, source);
  const int axis = wrap_dim(op, dim, input.shape());
  const Tensor index = index_grid(op, indices, axis, input.shape());
  require_shape(op, "source", source, index.shape());
  require_same_dtype(op, input, source);
  if (indices.numel() == 0) return index_add(input, axis, indices, source);
  const Tensor writers = last_writers(op, as_indices(op, indices).flatten(), 0, input.size(axis));
  return where(along(writers >= 0, axis, input.dim()),
               index_select(source, axis, clamp_min(writers, 0)), input);
}

Tensor index_fill(const args::Operand& input, std::int64_t dim, const Tensor& indices,
                  args::Number value) {
  constexpr const char* op = "index_fill";
  require_defined(op, input);
  const int axis = wrap_dim(op, dim, input.shape());
  const Tensor writers = last_writers(op, index_grid(op, indices, 0, {0}), 0, input.size(axis));
  return masked_fill(input, along(writers >= 0, axis, input.dim()), value);
}

Tensor masked_select(const args::Operand& input, const Tensor& mask) {
  require_mask("masked_select", mask);
  const Tensors both = broadcast_tensors({input, mask});
  return index_select(both[0].flatten(), 0, both[1].flatten().nonzero().squeeze(1));
}

Tensor masked_scatter(const args::Operand& input, const Tensor& mask, const Tensor& source) {
  constexpr const char* op = "masked_scatter";
  require_mask(op, mask);
  const Tensors both = broadcast_tensors({input, mask});
  const Tensor places = both[1].flatten().nonzero().squeeze(1);
  if (places.numel() > source.numel()) {
    fail("{}: the mask has {} places, but the source only {} values", op, places.numel(),
         source.numel());
  }
  const Tensor values = source.flatten().slice(0, 0, places.numel());
  return index_copy(both[0].flatten(), 0, places, values).reshape(both[0].shape());
}

Tensor one_hot(const args::Operand& ids, std::optional<std::int64_t> classes) {
  constexpr const char* op = "one_hot";
  const Tensor index = as_indices(op, ids).unsqueeze(-1);
  if (classes ? *classes < 1 : index.numel() == 0) {
    fail("{}: ids of shape {} need a positive number of classes", op, ids.shape());
  }
  const std::int64_t count =
      classes ? *classes : std::max<std::int64_t>(index.max().item<std::int64_t>(), 0) + 1;
  return scatter_add_along(op, ones_like(index), ids.dim(), index, count);
}

Tensor bincount(const args::Operand& ids, std::int64_t minlength) {
  constexpr const char* op = "bincount";
  const Tensor index = as_indices(op, ids);
  if (index.dim() != 1 || minlength < 0) {
    fail("{}: needs a list and a length from 0, not shape {} and {}", op, index.shape(), minlength);
  }
  const std::int64_t needed = index.numel() > 0 ? index.max().item<std::int64_t>() + 1 : 0;
  return scatter_add_along(op, ones_like(index), 0, index, std::max(needed, minlength));
}

}  // namespace lockstep
