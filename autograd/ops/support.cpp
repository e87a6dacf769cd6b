#include <cmath>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/autograd/grad.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep::detail {

Tensors Builtin::differentiate(const std::function<Tensor(const Tensors&)>& composite,
                               Tensors inputs, const Tensor& grad_output) const {
  // Each input gets a node of its own, in case one is another, or was computed from another.
  Tensors wanted;
  std::vector<std::size_t> places;
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    if (!needs_input_grad(input) || !inputs[input].requires_grad()) continue;
    inputs[input] = wanted.emplace_back(inputs[input].reshape(inputs[input].shape()));
    places.push_back(input);
  }
  Tensors gradients(inputs.size());
  if (wanted.empty()) return gradients;
  const Tensors found =
      grad({composite(inputs)}, wanted, {.grad_outputs = {grad_output}, .create_graph = true});
  for (std::size_t index = 0; index < found.size(); ++index)
    gradients[places[index]] = found[index];
  return gradients;
}

void require_defined(std::string_view op, const Tensor& tensor) {
  if (!tensor.defined()) fail("{}: an operand is an undefined tensor", op);
}

void require_same_float(std::string_view op, const Tensor& first, const Tensors& others) {
  require_defined(op, first);
  if (!is_floating(first.dtype())) {
    fail("{}: needs a floating-point tensor, not {}", op, first.dtype());
  }
  for (const Tensor& other : others) {
    if (!other.defined() || other.dtype() == first.dtype()) continue;
    fail("{}: needs operands of one dtype, not {} and {}", op, first.dtype(), other.dtype());
  }
}

void require_same_device(std::string_view op, const Tensors& tensors) {
  CommonDevice device(op);
  for (const Tensor& tensor : tensors) device.include(tensor);
}

void require_same_dtype(std::string_view op, const Tensor& a, const Tensor& b) {
  require_defined(op, a);
  require_defined(op, b);
  if (a.dtype() == b.dtype()) return;
  fail("{}: needs operands of one dtype, not {} and {}", op, a.dtype(), b.dtype());
}

void require_mask(std::string_view op, const Tensor& mask) {
  require_defined(op, mask);
  if (mask.dtype() != Dtype::boolean)
    fail("{}: the mask must be boolean, not {}", op, mask.dtype());
}

void require_shape(std::string_view op, std::string_view role, const Tensor& tensor,
                   const Shape& shape) {
  if (!tensor.defined() || tensor.shape() == shape) return;
  fail("{}: the {} has shape {}, but must have {}", op, role, tensor.shape(), shape);
}

void require_fraction(std::string_view op, std::string_view role, double value) {
  if (value >= 0 && value <= 1) return;
  fail("{}: {} must be from 0 to 1, not {}", op, role, value);
}

Tensor kernel_operand(OpFamily family, const Tensor& tensor) {
  return tensor.defined() ? tensor.to(kernel_dtype(family, array_of(tensor))) : tensor;
}

Tensor widened(const Tensor& tensor) {
  return tensor.defined() ? tensor.to(compute_dtype(tensor.dtype())) : tensor;
}

Tensor autocast_down(const Tensor& tensor) {
  const bool applies = is_autocast_enabled() && tensor.defined() && is_floating(tensor.dtype());
  return applies && tensor.dtype() != Dtype::float64 ? tensor.to(Dtype::bfloat16) : tensor;
}

Tensor autocast_up(const Tensor& tensor) {
  const bool applies = is_autocast_enabled() && tensor.defined() && is_floating(tensor.dtype());
  return applies ? widened(tensor) : tensor;
}

Dtype autocast_up_dtype(const Tensor& tensor) {
  return is_autocast_enabled() ? compute_dtype(tensor.dtype()) : tensor.dtype();
}

Tensor per_channel(const Tensor& values, const Tensor& like) {
  Shape shape = values.shape();
  for (int dim = 2; dim < like.dim(); ++dim) shape.push_back(1);
  return values.reshape(shape);
}

Array contiguous_array(const Tensor& tensor) {
  return tensor.defined() ? array_of(tensor).contiguous() : Array();
}

Array empty_in_order_of(const Array& model, const Shape& shape) {
  const Shape strides = model.strides();
  Array memory = empty_beside(model, shape);
  if (shape.size() < 4 || repeats_elements(model.shape(), strides)) return memory;
  return ArrayAccess::view(memory, shape, dense_strides_like(shape, strides), 0);
}

Tensor as_indices(std::string_view op, const Tensor& indices) {
  require_defined(op, indices);
  if (is_floating(indices.dtype()) || indices.dtype() == Dtype::boolean) {
    fail("{}: indices must be integers, not {}", op, indices.dtype());
  }
  return indices.to(Dtype::int64);
}

Tensor unshared(const Tensor& result, const Tensor& input) {
  return array_of(result).shares_memory_with(array_of(input)) ? result.clone() : result;
}

Tensor along(const Tensor& vector, int dim, int dims) {
  Shape shape;
  for (int other = 0; other < dims; ++other) shape.push_back(other == dim ? vector.numel() : 1);
  return vector.reshape(shape);
}

Shape all_dims(const Tensor& tensor) {
  Shape dims;
  for (int dim = 0; dim < tensor.dim(); ++dim) dims.push_back(dim);
  return dims;
}

Shape spliced(const Shape& shape, int first, int end, const Shape& sizes) {
  Shape result = shape.slice(0, first);
  for (const std::int64_t size : sizes) result.push_back(size);
  for (const std::int64_t size : shape.slice(end, shape.size())) result.push_back(size);
  return result;
}

Tensor constant(std::string_view op, const Tensor& other, args::Number number) {
  require_defined(op, other);
  if (number.is_boolean && other.dtype() == Dtype::boolean) {
    return full({}, number, options_like(other));
  }
  return Tensor(number.is_integer && !is_floating(other.dtype())
                    ? constant_beside(array_of(other), number.integer)
                    : constant_beside(array_of(other), number.real));
}

Tensor constant_kept_whole(std::string_view op, const Tensor& other, args::Number number) {
  require_defined(op, other);
  const bool whole = std::trunc(number.real) == number.real && std::abs(number.real) < 0x1p63;
  return whole && !number.is_integer && !is_floating(other.dtype())
             ? constant(op, other, static_cast<std::int64_t>(number.real))
             : constant(op, other, number);
}

Tensor fill_value(std::string_view op, const Tensor& target, args::Number number) {
  require_defined(op, target);
  const Dtype dtype = target.dtype();
  const double value = number.real;
  // As in PyTorch, a negative number wraps around in uint8, so that -1 sets every bit.
  const bool overflows =
      (dtype == Dtype::uint8 && !(std::abs(value) < 256)) ||
      (dtype == Dtype::int32 && !(value >= -0x1p31 && value < 0x1p31)) ||
      (dtype == Dtype::int64 && !number.is_integer && !(value >= -0x1p63 && value < 0x1p63));
  if (overflows) fail("{}: {} is outside the range of {}", op, value, dtype);
  return full({}, number, options_like(target));
}

}  // namespace lockstep::detail
