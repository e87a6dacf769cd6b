// Attention as batched GEMMs around one fused kernel, for float32 and bfloat16.
//
// Like the composite, it takes a block of queries at a time and computes the probabilities again in
// backward. But a block is as large as the workspace allows, all heads share one call of cuBLAS,
// and one kernel scales, masks and normalises. The GEMMs take 16-bit operands and give float32
// scores.
#include <bit>
#include <functional>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/cuda/softmax.cuh>

namespace lockstep::detail::cuda {
namespace {

/// The scores of a block, as rows of the products of one query with the keys.
struct Scores {
  enum class Mask { none, boolean, added };

  /// The scaled and masked scores of one pack of a row.
  __device__ Pack at(std::int64_t row, PackSpan span) const {
    const std::int64_t last_key = causal ? first_query + row % queries : keys;
    if (span.first > last_key) return make_pack([](int /*place*/) { return minus_infinity; });
    const Pack raw = products.load(row * pitch + span.first, span.count);
    Pack scores = make_pack(
        [&](int i) { return span.first + i > last_key ? minus_infinity : raw[i] * scale; });
    if (masking == Mask::none) return scores;
    const std::int64_t start = mask_rows.offsets(row)[1] + span.first * mask_stride;
    return make_pack([&](int i) {
      if (i >= span.count) return minus_infinity;
      const std::int64_t place = start + i * mask_stride;
      if (masking == Mask::added) return scores[i] + static_cast<const float*>(mask)[place];
      return static_cast<const bool*>(mask)[place] ? scores[i] : minus_infinity;
    });
  }

  Packs products;
  std::int64_t rows;
  std::int64_t queries;  ///< The rows of one head.
  std::int64_t keys;
  std::int64_t pitch;
  std::int64_t first_query;
  bool causal;
  float scale;
  Mask masking;
  const void* mask;
  Axes<2> mask_rows;
  std::int64_t mask_stride;
};

/// Returns the function that gives a pack of one row's probabilities. A row in which every key is
/// masked has zeros.
template <int threads>
__device__ auto probabilities_of(const Scores& scores, std::int64_t row) {
  const auto load = [&scores, row](PackSpan span) { return scores.at(row, span); };
  const float largest = row_peak<threads>(scores.keys, load);
  const bool is_blank = largest == minus_infinity;
  const float peak = is_blank ? 0 : largest;
  const float total = row_exp_sum<threads>(scores.keys, peak, load);
  return [load, peak, factor = is_blank ? 0 : 1 / total](PackSpan span) {
    const Pack values = load(span);
    return make_pack([&](int i) { return math::exp_to_zero(values[i] - peak) * factor; });
  };
}

template <int threads>
__global__ void attention_rows(const __grid_constant__ Scores scores, Packs probabilities) {
  for (const std::int64_t row : block_rows(scores.rows)) {
    const auto probability = probabilities_of<threads>(scores, row);
    for (const std::int64_t pack : thread_columns(packs_in(scores.keys))) {
      const PackSpan span(pack, scores.keys);
      probabilities.store(row * scores.pitch + span.first, span.count, probability(span));
    }
  }
}

/// With P the probabilities and G their gradient, that of the products is P (G - sum(P G)) scale.
template <int threads>
__global__ void attention_row_gradients(const __grid_constant__ Scores scores, Packs grad,
                                        Packs probabilities, Packs product_grad) {
  for (const std::int64_t row : block_rows(scores.rows)) {
    const auto probability = probabilities_of<threads>(scores, row);
    const float mean = row_sum<threads>(packs_in(scores.keys), [&](std::int64_t pack) {
      const PackSpan span(pack, scores.keys);
      const Pack p = probability(span);
      const Pack g = grad.load(row * scores.pitch + span.first, span.count);
      return pack_sum(span.count, [&](int i) { return p[i] * g[i]; });
    });
    for (const std::int64_t pack : thread_columns(packs_in(scores.keys))) {
      const PackSpan span(pack, scores.keys);
      const std::int64_t at = row * scores.pitch + span.first;
      const Pack p = probability(span);
      const Pack g = grad.load(at, span.count);
      probabilities.store(at, span.count, p);
      product_grad.store(at, span.count,
                         make_pack([&](int i) { return p[i] * (g[i] - mean) * scores.scale; }));
    }
  }
}

/// Some consecutive queries of every head, and the keys that they may attend to.
class QueryBlock {
 public:
  QueryBlock(const AttentionParams& params, const Array& query, const Array& key,
             std::int64_t first, std::int64_t count)
      : params_(params),
        first_(first),
        end_(std::min(first + count, query.size(-2))),
        keys_(params.causal ? std::min(key.size(-2), end_) : key.size(-2)),
        shape_(with_matrix(batch_of(query.shape()), end_ - first, packs_in(keys_) * pack_size)),
        device_(query.device()) {}

  Array of_queries(const Array& all) const { return all.slice(-2, first_, end_); }
  Array of_keys(const Array& all) const { return all.slice(-2, 0, keys_); }

  /// The float32 products of the block's rows of one array with its rows of another.
  Array products(const char* op, const Array& for_queries, const Array& for_keys) const {
    Array result = empty_scores(Dtype::float32);
    gemm_into(op, result, of_queries(for_queries), of_keys(for_keys).transpose(-1, -2));
    return result;
  }

  /// Memory for what the kernel makes of `products`. In float32 it overwrites them.
  Array result_for(const Array& products, Dtype dtype) const {
    return dtype == Dtype::float32 ? products : empty_scores(dtype);
  }

  Scores scores(const Array& products, const Array& mask) const {
    const Shape rows = shape_.slice(0, shape_.size() - 1);
    const Array part = mask.defined() ? of_queries(mask) : mask;
    using enum Scores::Mask;
    return {Packs(products),
            rows.numel(),
            end_ - first_,
            keys_,
            shape_[shape_.size() - 1],
            first_,
            params_.causal,
            static_cast<float>(params_.scale),
            !mask.defined() ? none : (mask.dtype() == Dtype::boolean ? boolean : added),
            data_or_null<void>(part),
            Axes<2>(rows, {contiguous_strides(rows),
                           mask.defined() ? part.strides().slice(0, rows.size()) : Shape()}),
            mask.defined() ? mask.stride(-1) : 0};
  }

 private:
  /// The rows are padded to whole packs, which aligns them for cuBLAS too.
  Array empty_scores(Dtype dtype) const {
    return Array::empty(shape_, dtype, device_).slice(-1, 0, keys_);
  }

  AttentionParams params_;
  std::int64_t first_;
  std::int64_t end_;
  std::int64_t keys_;
  Shape shape_;
  Device device_;
};

template <class Visit>
void for_each_query_block(const AttentionParams& params, const Array& query, const Array& key,
                          const Visit& visit) {
  // Backward holds four arrays of scores. Under a causal mask, short blocks skip more of the keys.
  constexpr std::int64_t longest_causal_block = 256;
  const std::int64_t scores_per_query = batch_of(query.shape()).numel() * key.size(-2);
  auto count = static_cast<std::int64_t>(
      std::bit_floor(std::max<std::uint64_t>(workspace_elements / 4 / scores_per_query, 16)));
  if (params.causal) count = std::min(count, std::max(longest_causal_block, query.size(-2) / 8));
  for (std::int64_t first = 0; first < query.size(-2); first += count) {
    visit(QueryBlock(params, query, key, first, count));
  }
}

bool suits_attention(const Array& query, const Array& key, const Array& value) {
  return has_packs(query.dtype()) && query.numel() > 0 && key.numel() > 0 && value.numel() > 0;
}

std::optional<Forward> run_attention(Queue& queue, const char* op, const AttentionParams& params,
                                     const Array& given_query, const Array& given_key,
                                     const Array& given_value, const Array& mask) {
  if (!suits_attention(given_query, given_key, given_value)) return std::nullopt;
  // One stride then covers the heads of all samples, as one call of cuBLAS needs.
  const Array query = given_query.contiguous();
  const Array key = given_key.contiguous();
  const Array value = given_value.contiguous();
  const Array output = empty_beside(query, query.shape().with(query.dim() - 1, value.size(-1)));
  for_each_query_block(params, query, key, [&](const QueryBlock& block) {
    const Array products = block.products(op, query, key);
    const Array probabilities = block.result_for(products, query.dtype());
    const Scores scores = block.scores(products, mask);
    queue.run(op, bytes_of(products, probabilities), [&] {
      for_row_threads(packs_in(scores.keys), [&]<int threads>() {
        launch_blocks(queue, scores.rows, threads, attention_rows<threads>, scores,
                      Packs(probabilities));
      });
    });
    gemm_into(op, block.of_queries(output), probabilities, block.of_keys(value));
  });
  return Forward{output};
}

std::optional<AttentionGrads> run_attention_backward(
    Queue& queue, const char* op, const AttentionParams& params, const Array& given_grad,
    const Array& given_query, const Array& given_key, const Array& given_value, const Array& mask,
    const Array& /*saved*/) {
  if (!suits_attention(given_query, given_key, given_value)) return std::nullopt;
  const Array grad = given_grad.contiguous();
  const Array query = given_query.contiguous();
  const Array key = given_key.contiguous();
  const Array value = given_value.contiguous();
  const Dtype dtype = query.dtype();
  const Array query_grad = empty_beside(query, query.shape());
  const Array key_grad = Array::empty(key.shape(), Dtype::float32, key.device());
  const Array value_grad = Array::empty(value.shape(), Dtype::float32, key.device());
  RunningSum key_sums(op, key_grad);
  RunningSum value_sums(op, value_grad);
  for_each_query_block(params, query, key, [&](const QueryBlock& block) {
    const Array products = block.products(op, query, key);
    const Array probability_grad = block.products(op, grad, value);
    const Array probabilities = block.result_for(products, dtype);
    const Array product_grad = block.result_for(probability_grad, dtype);
    const Scores scores = block.scores(products, mask);
    queue.run(op, bytes_of(products, probability_grad, probabilities, product_grad), [&] {
      for_row_threads(packs_in(scores.keys), [&]<int threads>() {
        launch_blocks(queue, scores.rows, threads, attention_row_gradients<threads>, scores,
                      Packs(probability_grad), Packs(probabilities), Packs(product_grad));
      });
    });
    gemm_into(op, block.of_keys(value_grad), probabilities.transpose(-1, -2),
              block.of_queries(grad), Write::accumulate);
    gemm_into(op, block.of_keys(key_grad), product_grad.transpose(-1, -2), block.of_queries(query),
              Write::accumulate);
    gemm_into(op, block.of_queries(query_grad), product_grad, block.of_keys(key));
    key_sums.count_addition();
    value_sums.count_addition();
  });
  key_sums.finish();
  value_sums.finish();
  return AttentionGrads{query_grad, key_grad.to(dtype), value_grad.to(dtype)};
}

}  // namespace

void offer_attention(OpKernels& kernels, Queue& queue) {
  kernels.attention.offer(std::bind_front(run_attention, std::ref(queue)));
  kernels.attention_backward.offer(std::bind_front(run_attention_backward, std::ref(queue)));
}

}  // namespace lockstep::detail::cuda
