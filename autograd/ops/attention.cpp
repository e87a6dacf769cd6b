// Attention, for a block of queries at a time. Backward computes a block's weights again, so no
// more than one block of them ever exists.
#include <algorithm>
#include <cmath>
#include <limits>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/access.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

constexpr const char* op_name = "scaled_dot_product_attention";
constexpr std::int64_t block_queries = 64;
constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

/// The weights of the queries from number `first` on. It serves both for one block, with nothing
/// recorded, and for all the queries at once, where higher derivatives are needed.
Tensor weights_of(const Tensor& query, const Tensor& key, const Tensor& mask, std::int64_t first,
                  const AttentionParams& settings) {
  Tensor scores = matmul(query * settings.scale, key.transpose(-1, -2));
  if (settings.causal) {
    const Tensor query_places = (arange(query.size(-2), query.device()) + first).unsqueeze(1);
    const Tensor is_future = arange(key.size(-2), key.device()) > query_places;
    scores = masked_fill(scores, is_future, minus_infinity);
  }
  if (mask.defined() && mask.dtype() == Dtype::boolean) {
    scores = where(mask, scores, constant(op_name, scores, minus_infinity));
  } else if (mask.defined()) {
    scores = scores + mask;
  }
  return softmax_rows(op_name, Softmax::masked, scores);
}

/// From {query, key, value, mask}.
Tensor attend_plainly(const Tensors& inputs, const AttentionParams& settings) {
  return matmul(weights_of(inputs[0], inputs[1], inputs[3], 0, settings), inputs[2]);
}

/// Some queries, and the keys that they may look at.
struct Block {
  Tensor of_queries(const Tensor& all) const { return all.slice(-2, first, first + block_queries); }
  Tensor of_keys(const Tensor& all) const { return all.slice(-2, 0, key_count); }

  std::int64_t first;
  std::int64_t key_count;
  Tensor weights;
};

bool has_unit_rows(const Array& matrices) { return matrices.stride(-1) == 1; }

Array with_unit_rows(const Tensor& matrices) {
  return has_unit_rows(array_of(matrices)) ? array_of(matrices) : contiguous_array(matrices);
}

/// In the layout of `model` if that suits the kernels, so that merging heads again needs no copy.
Tensor matrices_like(const Tensor& model, std::int64_t columns) {
  if (columns == model.size(-1)) {
    const Array alike = empty_like(model, model.dtype());
    if (has_unit_rows(alike)) return Tensor(alike);
  }
  const Shape shape = model.shape().with(model.dim() - 1, columns);
  return Tensor(Array::empty(shape, model.dtype(), model.device()));
}

/// For {query, key, value, mask}.
bool suits_fused_kernels(const Tensors& inputs) {
  return has_fused_kernels(inputs[0].device()) && inputs[0].numel() > 0 && inputs[2].numel() > 0;
}

Array mask_of(const Tensors& inputs) { return inputs[3].defined() ? array_of(inputs[3]) : Array(); }

class Attention final : public Builtin {
 public:
  explicit Attention(const AttentionParams& settings) : Builtin(op_name), settings_(settings) {}

  Tensors forward(const Tensors& inputs) override {
    const Tensor& query = inputs[0];
    const Tensor& value = inputs[2];
    save_for_backward(inputs);
    const Tensor result = matrices_like(query, value.size(-1));
    if (suits_fused_kernels(inputs)) {
      launch(op(), &FusedKernels::attend, settings_, with_unit_rows(query),
             with_unit_rows(inputs[1]), with_unit_rows(value), mask_of(inputs), Output(result));
      return {result};
    }
    for_each_block(inputs, [&](const Block& block) {
      gemm_into(op(), block.of_queries(result), block.weights, block.of_keys(value));
    });
    return {result};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    if (is_grad_enabled()) {
      const auto plainly = [&](const Tensors& inputs) { return attend_plainly(inputs, settings_); };
      return differentiate(plainly, saved, grads[0]);
    }
    const Tensor& query = saved[0];
    const Tensor& key = saved[1];
    const Tensor& value = saved[2];
    const Tensor query_grad = matrices_like(query, query.size(-1));
    const Tensor key_grad = matrices_like(key, key.size(-1));
    const Tensor value_grad = matrices_like(value, value.size(-1));
    if (suits_fused_kernels(saved)) {
      launch(op(), &FusedKernels::attend_gradient, settings_, with_unit_rows(grads[0]),
             with_unit_rows(query), with_unit_rows(key), with_unit_rows(value), mask_of(saved),
             Output(query_grad), Output(key_grad), Output(value_grad));
      return {query_grad, key_grad, value_grad, {}};
    }
    RunningSum key_sums(op(), key_grad);
    RunningSum value_sums(op(), value_grad);
    for_each_block(saved, [&](const Block& block) {
      const Tensor grad = block.of_queries(grads[0]);
      gemm_into(op(), block.of_keys(value_grad), block.weights.transpose(-1, -2), grad,
                Write::accumulate);
      const Tensor score_grad = matmul(grad, block.of_keys(value).transpose(-1, -2));
      launch(op(), &Kernels::softmax_backward, Softmax::plain, array_of(score_grad),
             array_of(block.weights), Output(score_grad));
      gemm_into(op(), block.of_queries(query_grad), score_grad, block.of_keys(key));
      gemm_into(op(), block.of_keys(key_grad), score_grad.transpose(-1, -2),
                block.of_queries(query), Write::accumulate);
      key_sums.count_addition();
      value_sums.count_addition();
    });
    key_sums.finish();
    value_sums.finish();
    return {query_grad.mul_(settings_.scale), key_grad.mul_(settings_.scale), value_grad, {}};
  }

 private:
  void for_each_block(const Tensors& inputs, const std::function<void(const Block&)>& visit) const {
    const Tensor& query = inputs[0];
    const Tensor& key = inputs[1];
    for (std::int64_t first = 0; first < query.size(-2); first += block_queries) {
      Block block{first, key.size(-2), {}};
      if (settings_.causal) block.key_count = std::min(block.key_count, first + block_queries);
      const Tensor mask = inputs[3].defined()
                              ? block.of_queries(inputs[3]).slice(-1, 0, block.key_count)
                              : Tensor();
      block.weights =
          weights_of(block.of_queries(query), block.of_keys(key), mask, first, settings_);
      visit(block);
    }
  }

  AttentionParams settings_;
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
    inputs.push_back(widened(input).expand(with_matrix(batch, input.size(-2), input.size(-1))));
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
  const AttentionParams settings{options.is_causal, options.scale.value_or(1 / std::sqrt(width))};
  if (mask.requires_grad()) return attend_plainly(inputs, settings).to(query.dtype());
  return apply<Attention>(inputs, settings)[0].to(query.dtype());
}

}  // namespace lockstep
