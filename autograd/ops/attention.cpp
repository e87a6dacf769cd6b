// Scaled dot-product attention, and rotary position embedding.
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
Tensor attention_formula(const Tensors& inputs, const AttentionParams& params,
                         double dropout_p = 0) {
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
  const Tensor probabilities = dropout(softmax_rows(op_name, Softmax::masked, scores), dropout_p);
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

/// The queries of each group get a dimension of their own, along which keys and values broadcast.
Tensor grouped_query_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                               AttentionOptions options) {
  if (std::min({query.dim(), key.dim(), value.dim()}) < 3 || key.size(-3) != value.size(-3) ||
      key.size(-3) == 0 || query.size(-3) % key.size(-3) != 0) {
    fail("{}: the heads of queries {} do not divide among those of keys {} and values {}", op_name,
         query.shape(), key.shape(), value.shape());
  }
  const Shape groups{key.size(-3), query.size(-3) / key.size(-3)};
  if (Tensor& mask = options.mask; mask.defined() && mask.dim() >= 3) {
    mask = mask.size(-3) == query.size(-3) ? mask.unflatten(-3, groups) : mask.unsqueeze(-3);
    if (mask.size(-4) != 1 && mask.size(-4) * mask.size(-3) != query.size(-3)) {
      fail("{}: the mask has {} heads, but the queries have {}", op_name, mask.size(-4),
           query.size(-3));
    }
  }
  options.enable_gqa = false;
  return scaled_dot_product_attention(query.unflatten(-3, groups), key.unsqueeze(-3),
                                      value.unsqueeze(-3), options)
      .flatten(-4, -3);
}

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& given_query, const Tensor& given_key,
                                    const Tensor& given_value, const AttentionOptions& options) {
  if (options.enable_gqa)
    return grouped_query_attention(given_query, given_key, given_value, options);
  require_fraction(op_name, "dropout_p", options.dropout_p);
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
    mask = (added ? mask.to(compute_dtype(query.dtype())) : mask).expand(scores);
  }
  inputs.push_back(mask);

  const auto width = static_cast<double>(query.size(-1));
  const AttentionParams params{options.is_causal, options.scale.value_or(1 / std::sqrt(width))};
  if (mask.requires_grad() || options.dropout_p > 0) {
    return attention_formula(inputs, params, options.dropout_p).to(query.dtype());
  }
  return apply<Attention>(inputs, params)[0].to(query.dtype());
}

Tensor rotary_angles(const args::Operand& positions, std::int64_t width, double base) {
  if (width < 2 || width % 2 != 0 || !(base > 0)) {
    fail("rotary_angles: needs an even width and a positive base, not {} and {}", width, base);
  }
  const TensorOptions options{Dtype::float32, positions.device()};
  const Tensor wavelengths = pow(full({}, base, options), arange(0, width, 2, options) / width);
  return positions.to(Dtype::float32).unsqueeze(-1) * (1 / wavelengths);
}

Tensor rotary_embedding(const args::Operand& x, const Tensor& cosines, const Tensor& sines,
                        RotaryOptions options) {
  constexpr const char* op = "rotary_embedding";
  require_same_float(op, x);
  require_same_float(op, cosines, {sines});
  require_shape(op, "tensor of sines", sines, cosines.shape());
  const std::int64_t pairs = cosines.dim() > 0 ? cosines.size(-1) : 0;
  if (x.dim() == 0 || pairs == 0 || 2 * pairs > x.size(-1) ||
      !broadcasts_to(cosines.shape(), x.shape().with(x.dim() - 1, pairs))) {
    fail("{}: angles of shape {} do not fit the pairs of shape {}", op, cosines.shape(), x.shape());
  }
  const auto rotated = [&](const Tensor& a, const Tensor& b) {
    return Tensors{(a * cosines - b * sines).to(x.dtype()),
                   (b * cosines + a * sines).to(x.dtype())};
  };
  const std::int64_t rest = x.size(-1) - 2 * pairs;
  if (options.interleaved) {
    const Tensors parts = x.split_with_sizes({2 * pairs, rest}, -1);
    const Tensors sides = parts[0].unflatten(-1, {pairs, 2}).unbind(-1);
    return cat({stack(rotated(sides[0], sides[1]), -1).flatten(-2), parts[1]}, -1);
  }
  const Tensors parts = x.split_with_sizes({pairs, pairs, rest}, -1);
  const Tensors halves = rotated(parts[0], parts[1]);
  return cat({halves[0], halves[1], parts[2]}, -1);
}

}  // namespace lockstep
