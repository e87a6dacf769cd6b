// Cross-entropy in one kernel, and its gradient in another, on float32 or bfloat16 logits.
//
// No probabilities are stored. Forward keeps an exact copy of the logits, with each row's peak and
// the logarithm of its sum, and backward writes the gradient in the logits' dtype.
#include <functional>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/cuda/indexed.cuh>
#include <lockstep/array/cuda/softmax.cuh>

namespace lockstep::detail::cuda {
namespace {

template <int threads>
__global__ void cross_entropy_rows(std::int64_t rows, IndexedDim classes, Packs logits,
                                   const std::int64_t* labels, Packs scores, float* normalizers,
                                   float* losses) {
  const std::int64_t n = classes.size;
  for (const std::int64_t row : block_rows(rows)) {
    const auto load = [&](PackSpan span) { return logits.load(row * n + span.first, span.count); };
    const float peak = row_peak<threads>(n, [&](PackSpan span) {
      const Pack values = load(span);
      scores.store(row * n + span.first, span.count, values);
      return values;
    });
    const float log_total = std::log(row_exp_sum<threads>(n, peak, load));
    if (threadIdx.x != 0) continue;
    normalizers[2 * row] = peak;
    normalizers[2 * row + 1] = log_total;
    const std::int64_t label = labels[row];
    losses[row] = classes.admits(label) ? log_total - (logits.load_one(row * n + label) - peak) : 0;
  }
}

__global__ void cross_entropy_gradients(std::int64_t count, std::int64_t n, const float* grad,
                                        Packs scores, const float* normalizers,
                                        const std::int64_t* labels, Packs output) {
  for (const std::int64_t item : thread_items(count)) {
    const std::int64_t row = item / packs_in(n);
    const PackSpan span(item % packs_in(n), n);
    const Pack x = scores.load(row * n + span.first, span.count);
    const float peak = normalizers[2 * row];
    const float log_total = normalizers[2 * row + 1];
    const float slope = grad[row];
    const std::int64_t right = labels[row] - span.first;
    output.store(row * n + span.first, span.count, make_pack([&](int i) {
                   return slope *
                          (math::exp_to_zero(x[i] - peak - log_total) - (i == right ? 1.0F : 0.0F));
                 }));
  }
}

std::optional<CrossEntropyForward> run_cross_entropy(Queue& queue, const char* op,
                                                     const Array& given_logits,
                                                     const Array& given_labels) {
  if (!has_packs(given_logits.dtype()) || given_logits.numel() == 0) return std::nullopt;
  const Array logits = given_logits.contiguous();
  const Array labels = given_labels.contiguous();
  const auto per_row = [&](std::int64_t count) {
    return Array::empty(labels.shape().with(labels.dim() - 1, count), Dtype::float32,
                        labels.device());
  };
  CrossEntropyForward result{per_row(1), empty_beside(logits, logits.shape()), per_row(2)};
  const IndexedDim classes{logits.size(-1), 1, op, queue.fault};
  queue.run(op, bytes_of(logits, result.scores), [&] {
    for_row_threads(packs_in(classes.size), [&]<int threads>() {
      launch_blocks(queue, labels.numel(), threads, cross_entropy_rows<threads>, labels.numel(),
                    classes, Packs(logits), labels.data<std::int64_t>(), Packs(result.scores),
                    result.normalizers.data<float>(), result.losses.data<float>());
    });
  });
  return result;
}

std::optional<Array> run_cross_entropy_backward(Queue& queue, const char* op,
                                                const Array& given_grad, const Array& given_scores,
                                                const Array& given_normalizers,
                                                const Array& given_labels) {
  if (!given_normalizers.defined()) return std::nullopt;
  const Array grad = given_grad.contiguous();
  const Array scores = given_scores.contiguous();
  const Array normalizers = given_normalizers.contiguous();
  const Array labels = given_labels.contiguous();
  const std::int64_t n = scores.size(-1);
  Array output = empty_beside(scores, scores.shape());
  queue.run(op, bytes_of(scores, output), [&] {
    launch_items(queue, cross_entropy_gradients, labels.numel() * packs_in(n), n,
                 grad.data<float>(), Packs(scores), normalizers.data<float>(),
                 labels.data<std::int64_t>(), Packs(output));
  });
  return output;
}

}  // namespace

void offer_cross_entropy(OpKernels& kernels, Queue& queue) {
  kernels.cross_entropy.offer(std::bind_front(run_cross_entropy, std::ref(queue)));
  kernels.cross_entropy_backward.offer(
      std::bind_front(run_cross_entropy_backward, std::ref(queue)));
}

}  // namespace lockstep::detail::cuda
