// What the built-in ops share.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/autograd/autocast.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>

namespace lockstep::detail {

/// A Function of the library's own.
class Builtin : public Function {
 public:
  explicit Builtin(const char* op) : op_(op) {}
  std::string name() const final { return op_; }

 protected:
  const char* op() const { return op_; }
  /// The shape, dtype and device of an input that needs a gradient.
  const Spec& input_spec(std::size_t input) const { return spec_of(node_of(*this).edges[input]); }

  /// The gradients of `composite`, which computes this op from other ops. A backward that is one
  /// fused kernel falls back on this while recording, and so has derivatives of any order.
  Tensors differentiate(const std::function<Tensor(const Tensors&)>& composite, Tensors inputs,
                        const Tensor& grad_output) const;

 private:
  const char* op_;
};

/// A linear op of one tensor. `compute` works on its array. Its derivative is its transpose, which
/// `transpose(gradient, input's spec)` applies with recorded ops.
template <class Compute, class Transpose>
class LinearMap final : public Builtin {
 public:
  LinearMap(const char* op, Compute compute, Transpose transpose)
      : Builtin(op), compute_(std::move(compute)), transpose_(std::move(transpose)) {
    node_of(*this).is_view = true;  // If its result shares the input's memory at all.
  }
  Tensors forward(const Tensors& inputs) override {
    return {Tensor(compute_(array_of(inputs[0])))};
  }
  Tensors backward(const Tensors& grads) override { return {transpose_(grads[0], input_spec(0))}; }

 private:
  Compute compute_;
  Transpose transpose_;
};

void require_defined(std::string_view op, const Tensor&);

template <class Compute, class Transpose>
Tensor linear_map(const char* op, const Tensor& input, Compute compute, Transpose transpose) {
  require_defined(op, input);
  return apply<LinearMap<Compute, Transpose>>({input}, op, std::move(compute),
                                              std::move(transpose))[0];
}

/// Refuses tensors that are not all of the first one's floating-point dtype. Undefined ones pass.
void require_same_float(std::string_view op, const Tensor& first, const Tensors& others = {});
/// For an op whose kernels would not notice, since it copies its operands. Undefined ones pass.
void require_same_device(std::string_view op, const Tensors&);
void require_same_dtype(std::string_view op, const Tensor&, const Tensor&);
void require_mask(std::string_view op, const Tensor&);
void require_shape(std::string_view op, std::string_view role, const Tensor&, const Shape&);
void require_fraction(std::string_view op, std::string_view role, double);

// The dtype policy of the ops. Each of these leaves an undefined tensor undefined.
/// In the dtype that the device's kernels for `family` take, which kernel_dtype() decides.
Tensor kernel_operand(OpFamily family, const Tensor&);
/// 16-bit floats become float32, for a formula of several steps that should round only once.
Tensor widened(const Tensor&);
/// Mixed precision: under Autocast, floats other than float64 become bfloat16.
Tensor autocast_down(const Tensor&);
/// Mixed precision: under Autocast, 16-bit floats become float32.
Tensor autocast_up(const Tensor&);
/// The dtype that this would give a floating-point tensor, for an op whose kernel widens as it
/// reads.
Dtype autocast_up_dtype(const Tensor&);

/// A vector with one value for each channel, reshaped to broadcast against [n, channels, ...].
Tensor per_channel(const Tensor& values, const Tensor& like);
/// The tensor's values in row-major order. Undefined stays undefined.
Array contiguous_array(const Tensor&);
/// New memory like the model's. Images and volumes keep its order in memory, such as channels last,
/// as in PyTorch.
Array empty_in_order_of(const Array& model, const Shape&);

/// A number as a scalar tensor to combine with `other`, promoted as a Python number would be.
Tensor constant(std::string_view op, const Tensor& other, args::Number);
/// The same for an op that cannot change the dtype: beside integers, 2.0 counts as 2.
Tensor constant_kept_whole(std::string_view op, const Tensor& other, args::Number);
/// A number that will be stored in `target`. Refuses one outside the range of an integer dtype.
Tensor fill_value(std::string_view op, const Tensor& target, args::Number);

/// take_along_dim() with int64 `index` of the result's shape, and `op` in its errors.
Tensor take_along(const char* op, const Tensor& source, int dim, const Tensor& index);
/// Its transpose: `source` summed into zeros that have `size` along `dim`.
Tensor scatter_add_along(const char* op, const Tensor& source, int dim, const Tensor& index,
                         std::int64_t size);
/// The same, summed into a copy of `start`.
Tensor scatter_add_onto(const char* op, const Tensor& start, const Tensor& source, int dim,
                        const Tensor& index);

/// For each of `size` places along `dim`, the last position in `index` that names it, or -1.
Tensor last_writers(const char* op, const Tensor& index, int dim, std::int64_t size);

/// int64 `indices`, which must be integers.
Tensor as_indices(std::string_view op, const Tensor& indices);
/// The elements at `places` along `dim`. The result's dimensions lie in memory as the input's do.
Tensor select_places(const char* op, const Tensor&, int dim,
                     const std::vector<std::int64_t>& places);

/// The result's element at `to` gets `weight` times the input's at `from`.
struct Tap {
  std::int64_t from;
  std::int64_t to;
  double weight;
};

/// As select_places(), but each of the `size` results is the sum of its taps. For float32 or
/// float64.
Tensor blend_places(const char* op, const Tensor&, int dim, std::int64_t size,
                    const std::vector<Tap>&);

/// `result`, or a copy if it is a view of `input`. It is for ops that promise new memory.
Tensor unshared(const Tensor& result, const Tensor& input);
/// A vector, reshaped to lie along `dim` of a tensor of `dims` dimensions.
Tensor along(const Tensor& vector, int dim, int dims);
/// 0 to the number of dimensions - 1.
Shape all_dims(const Tensor&);
/// The sizes of `shape`, with those from `first` up to but without `end` replaced by `sizes`.
Shape spliced(const Shape& shape, int first, int end, const Shape& sizes);

/// The next hidden state and memory. The arguments are those of OpKernels::lstm_cell.
Tensors lstm_cell(const Tensor& terms, const Tensor& memory);

/// Softmax along the last dimension.
Tensor softmax_rows(const char* op, Softmax, const Tensor&);

}  // namespace lockstep::detail
