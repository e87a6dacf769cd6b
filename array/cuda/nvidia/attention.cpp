// Flash attention through cuDNN, for 16-bit floats with no mask but the causal one.
#include <array>
#include <functional>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/cuda/nvidia/cudnn.h>

namespace lockstep::detail::cuda {
namespace {

constexpr std::int64_t aligned_elements = 8;

/// As [samples, heads, length, width], with aligned rows that are all distinct.
Array as_heads(const Array& values) {
  if (values.dim() != 4)
    return values.contiguous().reshape({-1, 1, values.size(-2), values.size(-1)});
  bool is_aligned = values.stride(3) == 1;
  for (int dim = 0; dim < 3; ++dim) {
    is_aligned = is_aligned && values.stride(dim) > 0 && values.stride(dim) % aligned_elements == 0;
  }
  return is_aligned ? values : values.contiguous();
}

/// The heads of one position lie side by side, so that merging them needs no copy.
Array empty_heads(const Array& like, std::int64_t width) {
  return empty_beside(like, {like.size(0), like.size(2), like.size(1), width}).transpose(1, 2);
}

/// What backward needs of forward, in one float32 array: each row's log-sum-exp, and then a copy of
/// the output, which the user is free to overwrite.
class Saved {
 public:
  /// `heads` has the layout of the output.
  Saved(const Array& heads, const Array& memory) : output_(heads), log_sum_exp_(heads) {
    log_sum_exp_.data = memory.data();
    log_sum_exp_.dtype = Dtype::float32;
    log_sum_exp_.shape = heads.shape().with(3, 1);
    log_sum_exp_.strides = contiguous_strides(log_sum_exp_.shape);
    output_.data = memory.data<float>() + padded_rows(heads);
  }

  static Array allocate(const Array& heads) {
    return Array::empty({padded_rows(heads) + heads.numel() / 2}, Dtype::float32, heads.device());
  }

  const GraphOperand& output() const { return output_; }
  const GraphOperand& log_sum_exp() const { return log_sum_exp_; }

 private:
  static std::int64_t padded_rows(const Array& heads) {
    return divide_up(heads.numel() / heads.size(3), aligned_elements) * aligned_elements;
  }

  GraphOperand output_;
  GraphOperand log_sum_exp_;
};

std::optional<Forward> run_attention(const std::shared_ptr<Cudnn>& cudnn, const char* op,
                                     const AttentionParams& params, const Array& given_query,
                                     const Array& given_key, const Array& given_value,
                                     const Array& mask) {
  const std::int64_t width = given_value.size(-1);
  if (size_of(given_query.dtype()) != 2 || mask.defined() || given_query.numel() == 0 ||
      given_value.numel() == 0 || given_query.size(-1) % aligned_elements != 0 ||
      width % aligned_elements != 0) {
    return std::nullopt;
  }
  const Array query = as_heads(given_query);
  const Array key = as_heads(given_key);
  const Array value = as_heads(given_value);
  const Array output = empty_heads(query, width);
  const Array memory = Saved::allocate(output);
  const Saved saved(output, memory);
  const std::array operands{GraphOperand(query), GraphOperand(key), GraphOperand(value),
                            GraphOperand(output), saved.log_sum_exp()};
  if (!cudnn->run(op, GraphKind::attention, params, operands)) return std::nullopt;

  const DeviceGuard guard(cudnn->queue().device);
  check(cudaMemcpyAsync(saved.output().data, output.data(), output.nbytes(),
                        cudaMemcpyDeviceToDevice, cudnn->queue().stream.get()),
        "cudaMemcpyAsync");
  return Forward{output.reshape(given_query.shape().with(given_query.dim() - 1, width)), memory};
}

std::optional<AttentionGrads> run_attention_backward(
    const std::shared_ptr<Cudnn>& cudnn, const char* op, const AttentionParams& params,
    const Array& given_grad, const Array& given_query, const Array& given_key,
    const Array& given_value, const Array& /*mask*/, const Array& memory) {
  if (!memory.defined()) return std::nullopt;  // Forward was not cuDNN's.
  const Array query = as_heads(given_query);
  const Array key = as_heads(given_key);
  const Array value = as_heads(given_value);
  // Some versions of cuDNN assume that the gradient has the output's strides.
  const Array grad = as_heads(given_grad).transpose(1, 2).contiguous().transpose(1, 2);
  const Saved saved(grad, memory);
  const std::array found{empty_heads(query, query.size(3)), empty_heads(key, key.size(3)),
                         empty_heads(value, value.size(3))};
  const std::array operands{GraphOperand(query),    GraphOperand(key),      GraphOperand(value),
                            saved.output(),         GraphOperand(grad),     saved.log_sum_exp(),
                            GraphOperand(found[0]), GraphOperand(found[1]), GraphOperand(found[2])};
  if (!cudnn->run(op, GraphKind::attention_backward, params, operands)) return std::nullopt;
  return AttentionGrads{found[0].reshape(given_query.shape()), found[1].reshape(given_key.shape()),
                        found[2].reshape(given_value.shape())};
}

}  // namespace

void add_attention(NvidiaKernels& kernels, const std::shared_ptr<Cudnn>& cudnn) {
  kernels.attention = std::bind_front(run_attention, cudnn);
  kernels.attention_backward = std::bind_front(run_attention_backward, cudnn);
}

}  // namespace lockstep::detail::cuda
