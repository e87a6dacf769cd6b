// Memory-efficient attention, composed of GEMM and softmax.
//
// The probabilities are computed for one block of queries at a time, and backward computes them
// again, so memory grows linearly with the length. Under a causal mask a block skips later keys.
#include <algorithm>
#include <limits>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/op_kernels.h>
#include <lockstep/array/core/access.h>

namespace lockstep::detail {
namespace {

/// Some consecutive queries, and the keys that they may attend to.
struct AttentionBlock {
  static constexpr std::int64_t size = 64;

  Array of_queries(const Array& all) const { return all.slice(-2, first, first + size); }
  Array of_keys(const Array& all) const { return all.slice(-2, 0, keys); }

  std::int64_t first;
  std::int64_t keys;
};

/// Calls visit(block, probabilities) for each block, in order.
template <class Visit>
void for_each_block(const char* op, const AttentionParams& params, const Array& query,
                    const Array& key, const Array& mask, const Visit& visit) {
  const Device device = query.device();
  const Array masked = constant_beside(query, -std::numeric_limits<double>::infinity());
  for (std::int64_t first = 0; first < query.size(-2); first += AttentionBlock::size) {
    AttentionBlock block{first, key.size(-2)};
    if (params.causal) block.keys = std::min(block.keys, first + AttentionBlock::size);
    const Array scaled = map_scalar(op, functor::Mul{}, block.of_queries(query), params.scale);
    const Array scores = gemm(op, scaled, block.of_keys(key).transpose(-1, -2));
    if (params.causal) {
      const Array positions = iota(first + scaled.size(-2), device).unsqueeze(1);
      const Array is_future =
          map(op, functor::Less{}, block.of_queries(positions), iota(block.keys, device));
      map_into(op, scores, functor::Where{}, is_future, masked, scores);
    }
    if (mask.defined()) {
      const Array part = block.of_queries(mask).slice(-1, 0, block.keys);
      if (mask.dtype() == Dtype::boolean) {
        map_into(op, scores, functor::Where{}, part, scores, masked);
      } else {
        map_into(op, scores, functor::Add{}, scores, part);
      }
    }
    launch(op, &Kernels::softmax, Softmax::masked, scores, Output(scores));
    visit(block, scores);
  }
}

}  // namespace

Array empty_heads_like(const Array& model, std::int64_t width) {
  if (width == model.size(-1)) {
    Array alike = empty_like(model, model.dtype());
    if (alike.stride(-1) == 1) return alike;
  }
  return empty_beside(model, model.shape().with(model.dim() - 1, width));
}

Forward composite::attention(const char* op, const AttentionParams& params, const Array& query,
                             const Array& key, const Array& value, const Array& mask) {
  if (const Dtype wide = compute_dtype(query.dtype()); wide != query.dtype()) {
    const Forward result =
        attention(op, params, query.to(wide), key.to(wide), value.to(wide), mask);
    return {result.output.to(query.dtype())};
  }
  const Array output = empty_heads_like(query, value.size(-1));
  for_each_block(op, params, query, key, mask,
                 [&](AttentionBlock block, const Array& probabilities) {
                   gemm_into(op, block.of_queries(output), probabilities, block.of_keys(value));
                 });
  return {output};
}

AttentionGrads composite::attention_backward(const char* op, const AttentionParams& params,
                                             const Array& grad, const Array& query,
                                             const Array& key, const Array& value,
                                             const Array& mask, const Array& saved) {
  const Dtype dtype = query.dtype();
  if (const Dtype wide = compute_dtype(dtype); wide != dtype) {
    const AttentionGrads grads = attention_backward(op, params, grad.to(wide), query.to(wide),
                                                    key.to(wide), value.to(wide), mask, saved);
    return {grads.query.to(dtype), grads.key.to(dtype), grads.value.to(dtype)};
  }
  AttentionGrads grads{empty_heads_like(query, query.size(-1)), empty_heads_like(key, key.size(-1)),
                       empty_heads_like(value, value.size(-1))};
  RunningSum key_sums(op, grads.key);
  RunningSum value_sums(op, grads.value);
  for_each_block(op, params, query, key, mask,
                 [&](AttentionBlock block, const Array& probabilities) {
                   const Array rows = block.of_queries(grad);
                   gemm_into(op, block.of_keys(grads.value), probabilities.transpose(-1, -2), rows,
                             Write::accumulate);
                   const Array score_grad = gemm(op, rows, block.of_keys(value).transpose(-1, -2));
                   launch(op, &Kernels::softmax_backward, Softmax::plain, score_grad, probabilities,
                          Output(score_grad));
                   gemm_into(op, block.of_queries(grads.query), score_grad, block.of_keys(key));
                   gemm_into(op, block.of_keys(grads.key), score_grad.transpose(-1, -2),
                             block.of_queries(query), Write::accumulate);
                   key_sums.count_addition();
                   value_sums.count_addition();
                 });
  key_sums.finish();
  value_sums.finish();
  for (const Array& scaled : {grads.query, grads.key}) {
    map_into(op, scaled, functor::Mul{}, scaled, constant_beside(scaled, params.scale));
  }
  return grads;
}

}  // namespace lockstep::detail
