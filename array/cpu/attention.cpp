// Fused attention, in the manner of flash attention: the matrix of probabilities never exists.
//
// One thread takes one head, 32 queries at a time. Their scores against all keys stay in the cache
// through softmax and the product with the values, and backward computes them again. Unlike
// FlashAttention on a GPU it does not tile the keys, and so needs no online softmax. Scores are
// kept as [keys, queries], so that each query is one SIMD lane.
#include <array>
#include <limits>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/product.h>

namespace lockstep::detail::cpu {
namespace {

constexpr std::int64_t query_lanes = 32;

template <class T>
constexpr T masked_score = -std::numeric_limits<T>::infinity();

/// Some queries of one head, and the keys that they may attend to.
struct QueryBlock {
  std::int64_t head;
  std::int64_t first;
  std::int64_t queries;
  std::int64_t keys;
};

template <class T>
using Lanes = std::array<T, query_lanes>;

/// Scales the scores, masks for lane i the keys after number `last_seen` + i, and returns each
/// lane's maximum.
template <class T>
Lanes<T> scale_and_mask(T* scores, std::int64_t keys, T scale, std::int64_t last_seen) {
  Lanes<T> peak;
  peak.fill(masked_score<T>);
  for (std::int64_t key = 0; key < keys; ++key) {
    T* row = scores + key * query_lanes;
    const auto hidden = static_cast<int>(std::max<std::int64_t>(key - last_seen, 0));
#pragma omp simd
    for (int i = 0; i < query_lanes; ++i) {
      const T scaled = row[i] * scale;
      row[i] = i < hidden ? masked_score<T> : scaled;
    }
#pragma omp simd
    for (int i = 0; i < query_lanes; ++i) {
      const T score = row[i];
      const T held = peak[i];
      peak[i] = score > held ? score : held;
    }
  }
  return peak;
}

/// For each lane, the sum of term(element, lane) over the keys. Chunks of keys are summed in T, and
/// their sums in double.
template <class T, class Term>
Lanes<T> sum_over_keys(std::int64_t keys, Term term) {
  constexpr std::int64_t chunk = 256;
  const auto sum_chunk = [&](std::int64_t first) {
    Lanes<T> sums{};
    const std::int64_t end = std::min(first + chunk, keys) * query_lanes;
    for (std::int64_t at = first * query_lanes; at < end; at += query_lanes) {
#pragma omp simd
      for (int i = 0; i < query_lanes; ++i) sums[i] += term(at + i, i);
    }
    return sums;
  };
  if (keys <= chunk) return sum_chunk(0);
  Lanes<double> totals{};
  Lanes<T> sums;
  for (std::int64_t first = 0; first < keys; first += chunk) {
    sums = sum_chunk(first);
    move_to_totals(sums.data(), totals.data(), query_lanes);
  }
  std::ranges::copy(totals, sums.begin());
  return sums;
}

/// A query whose keys are all masked gets zeros.
template <class T>
void softmax_over_keys(T* scores, std::int64_t keys, Lanes<T> peak) {
  for (T& value : peak) value = value == masked_score<T> ? 0 : value;
  Lanes<T> total = sum_over_keys<T>(keys, [&](std::int64_t at, int lane) {
    return scores[at] = math::exp_to_zero(scores[at] - peak[lane]);
  });
  for (T& value : total) value = value == 0 ? 0 : 1 / value;
  for (T* row = scores; row < scores + keys * query_lanes; row += query_lanes) {
#pragma omp simd
    for (int i = 0; i < query_lanes; ++i) row[i] *= total[i];
  }
}

/// From the gradient of the probabilities to that of the scores before scaling, in place.
template <class T>
void softmax_over_keys_backward(T* grad, const T* probabilities, std::int64_t keys, T scale) {
  vectorized([=] {
    const Lanes<T> dot = sum_over_keys<T>(
        keys, [=](std::int64_t at, int /*lane*/) { return grad[at] * probabilities[at]; });
    for (std::int64_t at = 0; at < keys * query_lanes; at += query_lanes) {
#pragma omp simd
      for (int i = 0; i < query_lanes; ++i) {
        grad[at + i] = probabilities[at + i] * (grad[at + i] - dot[i]) * scale;
      }
    }
  });
}

/// out[key][query] is the product of a key's row and a query's. Lanes with no query get zeros.
template <class T>
void dot_products(const QueryBlock& block, Matrix<T> of_keys, Matrix<T> of_queries,
                  std::int64_t width, Matrix<T> out) {
  if (block.queries < query_lanes) std::fill_n(out.first, block.keys * query_lanes, T{0});
  multiply<T>({of_keys, of_queries.from(block.first, 0).transposed(), out, block.keys,
               block.queries, width});
}

/// The gradient of the keys or of the values, to which every block of queries adds. With many
/// queries, the sums so far move into totals of double every so often, so that they do not drift.
template <class T>
class SumOverQueries {
 public:
  SumOverQueries(const Output& sums, std::int64_t queries)
      : sums_(sums), width_(sums.size(-1)), queries_(queries) {
    CpuKernels().fill(0, sums);
    if (queries <= chunk || !std::is_same_v<T, float>) return;
    totals_ = Array::empty(sums.shape(), Dtype::float64);
    CpuKernels().fill(0, Output(totals_));
  }

  /// Adds [keys, queries] times [queries, width]. The blocks of a head must come in order.
  void add(const QueryBlock& block, Matrix<T> factors, Matrix<T> of_queries) const {
    const Matrix<T> sums = sums_.at(block.head);
    multiply<T>({factors, of_queries, sums, block.keys, width_, block.queries, sums});
    const std::int64_t done = block.first + block.queries;
    if (!totals_.defined() || (done % chunk != 0 && done != queries_)) return;
    const Matrix<double> totals = Matrices<double>(totals_).at(block.head);
    for (std::int64_t key = 0; key < block.keys; ++key) {
      move_to_totals(sums.at(key, 0), totals.at(key, 0), width_);
      if (done == queries_) std::copy_n(totals.at(key, 0), width_, sums.at(key, 0));
    }
  }

 private:
  static constexpr std::int64_t chunk = 128 * query_lanes;

  Matrices<T> sums_;
  std::int64_t width_;
  std::int64_t queries_;
  Array totals_;
};

template <class T>
struct Heads {
  /// Calls visit(block, probabilities, spare), where both are [keys, query_lanes]. The blocks of a
  /// head come in order, on one thread.
  template <class Visit>
  void for_each_block(const Visit& visit) const {
    const std::int64_t queries = query.size(-2);
    const std::int64_t keys = key.size(-2);
    const std::int64_t heads = batch_of(query.shape()).numel();
    const std::int64_t share = std::max(divide_up(heads, team_size()), grain_for(queries * keys));
    parallel_for(heads, share, [&](std::int64_t begin, std::int64_t end) {
      const Array scratch = Array::empty({2, keys, query_lanes}, query.dtype());
      const Matrix<T> probabilities{scratch.data<T>(), query_lanes};
      for (std::int64_t head = begin; head < end; ++head) {
        for (std::int64_t first = 0; first < queries; first += query_lanes) {
          QueryBlock block{head, first, std::min(query_lanes, queries - first), keys};
          if (params.causal) block.keys = std::min(keys, first + block.queries);
          compute_probabilities(block, probabilities);
          visit(block, probabilities, probabilities.from(keys, 0));
        }
      }
    });
  }

  void compute_probabilities(const QueryBlock& block, Matrix<T> probabilities) const {
    dot_products(block, Matrices<T>(key).at(block.head), Matrices<T>(query).at(block.head),
                 query.size(-1), probabilities);
    const auto scale = static_cast<T>(params.scale);
    if (mask.defined() && mask.dtype() == Dtype::boolean) {
      apply_mask<bool>(block, probabilities,
                       [=](T x, bool seen) { return seen ? x * scale : masked_score<T>; });
    } else if (mask.defined()) {
      apply_mask<T>(block, probabilities, [=](T x, T added) { return x * scale + added; });
    }
    const T scale_left = mask.defined() ? T{1} : scale;
    const std::int64_t last_seen = params.causal ? block.first : block.keys;
    vectorized([=, scores = probabilities.first, keys = block.keys] {
      softmax_over_keys(scores, keys, scale_and_mask(scores, keys, scale_left, last_seen));
    });
  }

  template <class Element, class Combine>
  void apply_mask(const QueryBlock& block, Matrix<T> scores, Combine combine) const {
    const Matrix<Element> rows = Matrices<Element>(mask).at(block.head).from(block.first, 0);
    for (std::int64_t i = 0; i < block.queries; ++i) {
      for (std::int64_t j = 0; j < block.keys; ++j) {
        *scores.at(j, i) = combine(*scores.at(j, i), *rows.at(i, j));
      }
    }
  }

  const AttentionParams& params;
  const Array& query;
  const Array& key;
  const Array& mask;
};

void flash_attention(const AttentionParams& params, const Array& query, const Array& key,
                     const Array& value, const Array& mask, const Output& output) {
  for_real(query.dtype(), [&]<class T>() {
    const Heads<T> heads{params, query, key, mask};
    heads.for_each_block(
        [&](const QueryBlock& block, Matrix<T> probabilities, Matrix<T> /*spare*/) {
          multiply<T>({probabilities.transposed(), Matrices<T>(value).at(block.head),
                       Matrices<T>(output).at(block.head).from(block.first, 0), block.queries,
                       value.size(-1), block.keys});
        });
  });
}

void flash_attention_backward(const AttentionParams& params, const Array& grad, const Array& query,
                              const Array& key, const Array& value, const Array& mask,
                              const Output& query_grad, const Output& key_grad,
                              const Output& value_grad) {
  for_real(query.dtype(), [&]<class T>() {
    const SumOverQueries<T> key_sums(key_grad, query.size(-2));
    const SumOverQueries<T> value_sums(value_grad, query.size(-2));
    const Heads<T> heads{params, query, key, mask};
    heads.for_each_block(
        [&](const QueryBlock& block, Matrix<T> probabilities, Matrix<T> score_grad) {
          const auto whole = [&](const Array& array) { return Matrices<T>(array).at(block.head); };
          const auto rows = [&](const Array& array) { return whole(array).from(block.first, 0); };
          value_sums.add(block, probabilities, rows(grad));
          dot_products(block, whole(value), whole(grad), value.size(-1), score_grad);
          softmax_over_keys_backward(score_grad.first, probabilities.first, block.keys,
                                     static_cast<T>(params.scale));
          key_sums.add(block, score_grad, rows(query));
          multiply<T>({score_grad.transposed(), whole(key), rows(query_grad), block.queries,
                       key.size(-1), block.keys});
        });
  });
}

Array with_contiguous_rows(const Array& matrices) {
  return matrices.stride(-1) == 1 ? matrices : matrices.contiguous();
}

}  // namespace

void offer_flash_attention(OpKernels& kernels) {
  kernels.attention.offer([](const char* op, const AttentionParams& params, const Array& query,
                             const Array& key, const Array& value,
                             const Array& mask) -> std::optional<Forward> {
    if (query.numel() == 0 || value.numel() == 0) return std::nullopt;
    const Array output = empty_heads_like(query, value.size(-1));
    launch(op, flash_attention, params, with_contiguous_rows(query), with_contiguous_rows(key),
           with_contiguous_rows(value), mask, Output(output));
    return Forward{output};
  });
  kernels.attention_backward.offer([](const char* op, const AttentionParams& params,
                                      const Array& grad, const Array& query, const Array& key,
                                      const Array& value, const Array& mask,
                                      const Array& /*saved*/) -> std::optional<AttentionGrads> {
    if (query.numel() == 0 || value.numel() == 0) return std::nullopt;
    const auto like = [](const Array& input) { return empty_heads_like(input, input.size(-1)); };
    AttentionGrads grads{like(query), like(key), like(value)};
    launch(op, flash_attention_backward, params, with_contiguous_rows(grad),
           with_contiguous_rows(query), with_contiguous_rows(key), with_contiguous_rows(value),
           mask, Output(grads.query), Output(grads.key), Output(grads.value));
    return grads;
  });
}

}  // namespace lockstep::detail::cpu
