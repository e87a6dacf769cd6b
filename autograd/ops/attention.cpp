// Scaled dot-product attention.
#include <algorithm>
#include <cmath>
#include <limits>

#include <lockstep/array/backend/backend.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

constexpr const char* op_name = "scaled_dot_product_attention";

/// The textbook formula on {query, key, value, mask}, for derivatives that the kernels lack.
Tensor attention_formula(const Tensors& inputs, const AttentionParams& params) {
  constexpr double minus_infinity = -std::numeric_limits<double>::infinity();
  const Tensor query = widened(inputs[0]);
  const Tensor key = widened(inputs[1]);
  const Tensor& mask = inputs[3];
  Tensor scores = matmul(query * params.scale, key.transpose(-1, -2));
  if (params.causal) {
    const Tensor positions = arange(query.size(-2), query.device()).unsqueeze(1);
    scores = masked_fill(scores, arange(key.size(-2), key.device()) > positions, minus_infinity);
  }
  if (mask.defined() && mask.dtype() == Dtype::boolean) {
    scores = where(mask, scores, constant(op_name, scores, minus_infinity));
  } else if (mask.defined()) {
    scores = scores + mask;
  }
  const Tensor probabilities = softmax_rows(op_name, Softmax::masked, scores);
  return matmul(probabilities, widened(inputs[2])).to(inputs[0].dtype());
}

/// Takes {query, key, value, mask}.
class Attention final : public Builtin {
 public:
  explicit Attention(const AttentionParams& params) : Builtin(op_name), params_(params) {}

  Tensors forward(const Tensors& in) override {
    const Forward result =
        dispatch(op(), &OpKernels::attention, params_, in[0], in[1], in[2], in[3]);
    save_for_backward({in[0], in[1], in[2], in[3], Tensor(result.saved)});
    return {Tensor(result.output)};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    if (is_grad_enabled()) {
      const auto formula = [&](const Tensors& in) { return attention_formula(in, params_); };
      return differentiate(formula, {saved[0], saved[1], saved[2], saved[3]}, grads[0]);
    }
    const AttentionGrads found = dispatch(op(), &OpKernels::attention_backward, params_, grads[0],
                                          saved[0], saved[1], saved[2], saved[3], saved[4]);
    return {Tensor(found.query), Tensor(found.key), Tensor(found.value), {}};
  }

 private:
  AttentionParams params_;
};

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& given_query, const Tensor& given_key,
                                    const Tensor& given_value, const AttentionOptions& options) {
  const Tensor query = autocast_down(given_query);
  const Tensor key = autocast_down(given_key);
  const Tensor value = autocast_down(given_value);
  const Autocast settled(false);  // The products inside are summed and kept in float32.
  require_defined(op_name, key);
  require_defined(op_name, value);
  require_same_float(op_name, query, {key, value});
  if (std::min({query.dim(), key.dim(), value.dim()}) < 2 || query.size(-1) != key.size(-1) ||
      key.size(-2) != value.size(-2)) {
    fail("{}: queries {}, keys {} and values {} do not fit together", op_name, query.shape(),
         key.shape(), value.shape());
  }
  const Shape batch =
      broadcast_shapes(op_name, batch_of(query.shape()),
                       broadcast_shapes(op_name, batch_of(key.shape()), batch_of(value.shape())));
  Tensors inputs;
  for (const Tensor& input : {query, key, value}) {
    const Shape shape = with_matrix(batch, input.size(-2), input.size(-1));
    inputs.push_back(kernel_operand(OpFamily::attention, input).expand(shape));
  }

  Tensor mask = options.mask;
  if (mask.defined()) {
    const Shape scores = with_matrix(batch, query.size(-2), key.size(-2));
    const bool added = is_floating(mask.dtype());
    if (!broadcasts_to(mask.shape(), scores) || (!added && mask.dtype() != Dtype::boolean)) {
      fail("{}: the mask must be boolean or floating-point and broadcast to {}, but is {} {}",
           op_name, scores, mask.dtype(), mask.shape());
    }
    mask = (added ? mask.to(inputs[0].dtype()) : mask).expand(scores);
  }
  inputs.push_back(mask);

  const auto width = static_cast<double>(query.size(-1));
  const AttentionParams params{options.is_causal, options.scale.value_or(1 / std::sqrt(width))};
  if (mask.requires_grad()) return attention_formula(inputs, params).to(query.dtype());
  return apply<Attention>(inputs, params)[0].to(query.dtype());
}

}  // namespace lockstep
