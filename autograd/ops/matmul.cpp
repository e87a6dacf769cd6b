// matmul and linear, and the products that are special cases of them.
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

/// [..., n] as [rows, n].
Tensor as_rows(const Tensor& values) {
  if (values.dim() == 2) return values;
  return values.reshape({values.shape().erased(values.dim() - 1).numel(), values.size(-1)});
}

/// The base of both products. Each factor is saved only if the other needs a gradient.
class Product : public Builtin {
 protected:
  using Builtin::Builtin;

  void save_factors(const Tensors& inputs) {
    save_for_backward(
        {needs_input_grad(1) ? inputs[0] : Tensor(), needs_input_grad(0) ? inputs[1] : Tensor()});
  }

  /// a b, as the gradient of an input. If nothing is recorded, GEMM writes it straight into the
  /// input's gradient buffer.
  Tensor gradient_product(std::size_t input, const Tensor& a, const Tensor& b) const {
    const Shape& shape = input_spec(input).shape;
    if (is_grad_enabled() || a.dim() > 2 || b.dim() > 2) return sum_to(matmul(a, b), shape);
    if (defer_product(*this, input, a, b)) return {};
    const auto [result, write] = gradient_target(*this, input);
    gemm_into(op(), result, a, b, write);
    return Tensor(result);
  }
};

/// For operands of two dimensions or more.
struct Matmul final : Product {
  Matmul() : Product("matmul") {}

  Tensors forward(const Tensors& inputs) override {
    save_factors(inputs);
    return {Tensor(gemm(op(), inputs[0], inputs[1]))};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    Tensors results(2);
    if (needs_input_grad(0)) results[0] = gradient_product(0, grads[0], saved[1].transpose(-1, -2));
    if (needs_input_grad(1)) results[1] = gradient_product(1, saved[0].transpose(-1, -2), grads[0]);
    return results;
  }
};

/// For an input of two dimensions.
struct Linear final : Product {
  Linear() : Product("linear") {}

  Tensors forward(const Tensors& inputs) override {
    const Tensor& input = inputs[0];
    const Tensor& bias = inputs[2];
    require_same_device(op(), inputs);
    save_factors(inputs);
    const Array weight = array_of(inputs[1]).transpose(0, 1);
    return {Tensor(bias.defined() ? dispatch(op(), &OpKernels::linear, input, weight, bias)
                                  : gemm(op(), input, weight))};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    const Tensor& grad = grads[0];
    Tensors results(3);
    if (needs_input_grad(2)) results[2] = hand_over(*this, 2, grad.sum(0));
    if (needs_input_grad(1)) {
      results[1] = hand_over(*this, 1, gradient_product(1, grad.transpose(0, 1), saved[0]));
    }
    if (needs_input_grad(0)) results[0] = gradient_product(0, grad, saved[1]);
    return results;
  }
};

/// Linear under mixed precision, for a 16-bit input and float32 parameters. It rounds them itself,
/// so that a widening GEMM writes the weight's float32 gradient straight into its buffer.
struct MixedLinear final : Builtin {
  MixedLinear() : Builtin("linear") {}

  Tensors forward(const Tensors& inputs) override {
    require_same_device(op(), inputs);
    const Tensor& input = inputs[0];
    const Array weight = array_of(inputs[1]).to(input.dtype());
    save_for_backward(
        {needs_input_grad(1) ? input : Tensor(), needs_input_grad(0) ? Tensor(weight) : Tensor()});
    if (!inputs[2].defined()) return {Tensor(gemm(op(), input, weight.transpose(0, 1)))};
    // The bias is rounded as it is copied to the result.
    return {Tensor(dispatch(op(), &OpKernels::linear, input, weight.transpose(0, 1), inputs[2]))};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    const Tensor& grad = grads[0];
    if (is_grad_enabled()) return recorded_backward(grad, saved[0], saved[1]);
    Tensors results(3);
    if (needs_input_grad(2)) {
      results[2] = hand_over(*this, 2, Tensor(reduce(op(), Reduce::sum, grad, {0}).select(0, 0)));
    }
    if (needs_input_grad(1)) {
      const auto [buffer, write] = gradient_target(*this, 1);
      gemm_into(op(), buffer, array_of(grad).transpose(0, 1), saved[0], write);
      results[1] = hand_over(*this, 1, Tensor(buffer));
    }
    if (needs_input_grad(0)) results[0] = Tensor(gemm(op(), grad, saved[1]));
    return results;
  }

 private:
  Tensors recorded_backward(const Tensor& grad, const Tensor& input, const Tensor& rounded) const {
    Tensors results(3);
    if (needs_input_grad(2)) results[2] = widened(grad).sum(0);
    if (needs_input_grad(1)) results[1] = widened(matmul(grad.transpose(0, 1), input));
    if (needs_input_grad(0)) {
      // Rounding has a slope of 1, so the rounded values take the weight's place in the graph.
      const Tensor weight(array_of(rounded).to(Dtype::float32));
      impl_of(weight).history = node_of(*this).edges[1];
      results[0] = matmul(grad, weight.to(grad.dtype()));
    }
    return results;
  }
};

bool suits_mixed_linear(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  const auto is_float32 = [](const Tensor& x) {
    return x.defined() && x.dtype() == Dtype::float32;
  };
  return is_autocast_enabled() && input.defined() && input.dtype() == Dtype::bfloat16 &&
         is_float32(weight) && (!bias.defined() || is_float32(bias)) &&
         backend_of(input.device()).op_kernels().has_widening_gemm;
}

}  // namespace

Tensor matmul(const Tensor& given_a, const Tensor& given_b) {
  const Tensor a = autocast_down(given_a);
  const Tensor b = autocast_down(given_b);
  require_defined("matmul", b);
  require_same_float("matmul", a, {b});
  if (a.dim() == 0 || b.dim() == 0 || a.size(-1) != b.size(b.dim() == 1 ? 0 : -2)) {
    fail("matmul: shapes {} and {} cannot be multiplied", a.shape(), b.shape());
  }
  if (b.dim() == 1) return matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (a.dim() == 1) return matmul(a.unsqueeze(0), b).squeeze(-2);
  if (a.dim() > 2 && b.dim() == 2) {  // One tall product is faster than many short ones.
    return matmul(as_rows(a), b).reshape(a.shape().with(a.dim() - 1, b.size(1)));
  }
  return apply<Matmul>({a, b})[0];
}

Tensor linear(const Tensor& given_input, const Tensor& given_weight, const Tensor& given_bias) {
  const Tensor input = autocast_down(given_input);
  const bool is_mixed = suits_mixed_linear(input, given_weight, given_bias);
  const Tensor weight = is_mixed ? given_weight : autocast_down(given_weight);
  const Tensor bias = is_mixed ? given_bias : autocast_down(given_bias);
  require_defined("linear", weight);
  if (!is_mixed) require_same_float("linear", input, {weight, bias});
  if (input.dim() == 0 || weight.dim() != 2 || input.size(-1) != weight.size(1)) {
    fail("linear: an input of shape {} does not fit a weight of shape {}", input.shape(),
         weight.shape());
  }
  require_shape("linear", "bias", bias, {weight.size(0)});
  const Tensors operands{as_rows(input), weight, bias};
  Tensor rows = (is_mixed ? apply<MixedLinear>(operands) : apply<Linear>(operands))[0];
  if (input.dim() == 2) return rows;
  return rows.reshape(input.shape().with(input.dim() - 1, weight.size(0)));
}

Tensor bmm(const args::Operand& a, const Tensor& b) {
  if (a.dim() != 3 || b.dim() != 3 || a.size(0) != b.size(0)) {
    fail("bmm: shapes {} and {} are not equally many matrices", a.shape(), b.shape());
  }
  return matmul(a, b);
}

Tensor dot(const args::Operand& a, const Tensor& b) {
  if (a.dim() != 1 || b.dim() != 1)
    fail("dot: shapes {} and {} are not vectors", a.shape(), b.shape());
  return matmul(a, b);
}

Tensor outer(const args::Operand& a, const Tensor& b) {
  if (a.dim() != 1 || b.dim() != 1)
    fail("outer: shapes {} and {} are not vectors", a.shape(), b.shape());
  return a.unsqueeze(1) * b;
}

Tensor cross(const args::Operand& a, const Tensor& b, std::int64_t dim) {
  const int axis = wrap_dim("cross", dim, a.shape());
  if (a.dim() != b.dim() || a.size(axis) != 3 || b.size(axis) != 3) {
    fail("cross: dimension {} of shapes {} and {} must have size 3", dim, a.shape(), b.shape());
  }
  require_same_dtype("cross", a, b);
  const auto rolled = [&](const Tensor& x, int shift) { return widened(x).roll(shift, axis); };
  return (rolled(a, -1) * rolled(b, 1) - rolled(a, 1) * rolled(b, -1)).to(a.dtype());
}

Tensor cdist(const args::Operand& a, const Tensor& b, double p) {
  require_same_float("cdist", a, {b});
  if (a.dim() < 2 || b.dim() < 2 || a.size(-1) != b.size(-1) || !(p >= 0)) {
    fail("cdist: the rows of shapes {} and {} have no distance of order {}", a.shape(), b.shape(),
         p);
  }
  return (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(a.size(-1) == 0 ? 1 : p, -1);
}

}  // namespace lockstep
