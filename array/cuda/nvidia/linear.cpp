// Linear through cuBLASLt, which adds the bias in the epilogue of its GEMM.
#include <cublasLt.h>

#include <functional>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/cuda/nvidia/cudnn.h>
#include <lockstep/array/gpu.h>

namespace lockstep::detail::cuda {
namespace {

constexpr std::uint32_t alignment = 16;
constexpr std::uint64_t workspace_bytes = std::uint64_t{32} << 20;  // NVIDIA's advice for Hopper.

void check_lt(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
}

cudaDataType lt_type(Dtype dtype) {
  if (dtype == Dtype::bfloat16) return CUDA_R_16BF;
  return dtype == Dtype::float16 ? CUDA_R_16F : CUDA_R_32F;
}

bool has_aligned_rows(const Array& matrix) {
  return matrix.is_contiguous() && matrix.numel() > 0 &&
         reinterpret_cast<std::uintptr_t>(matrix.data()) % alignment == 0 &&
         matrix.size(-1) * size_of(matrix.dtype()) % alignment == 0;
}

/// cuBLASLt is column-major, so this describes the transpose of a contiguous matrix.
cublasLtMatrixLayoutOpaque_t transpose_of(const Array& matrix) {
  cublasLtMatrixLayoutOpaque_t layout{};
  check_lt(cublasLtMatrixLayoutInit(&layout, lt_type(matrix.dtype()), matrix.size(1),
                                    matrix.size(0), matrix.size(1)));
  return layout;
}

cublasLtMatmulDescOpaque_t biased_product(const Array& bias) {
  const bool rounds = bias.dtype() == Dtype::float32 && tf32_allowed();
  cublasLtMatmulDescOpaque_t product{};
  check_lt(cublasLtMatmulDescInit(
      &product, rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    check_lt(cublasLtMatmulDescSetAttribute(&product, attribute, static_cast<const void*>(&value),
                                            sizeof value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data());
  return product;
}

cublasLtMatmulPreferenceOpaque_t preferences() {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check_lt(cublasLtMatmulPreferenceInit(&preference));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
    check_lt(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // The parts of a split sum are added in float32, and with no atomics.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(operand, alignment);
  }
  return preference;
}

std::optional<Array> run_linear(Queue& queue, const std::shared_ptr<cublasLtContext>& handle,
                                const char* op, const Array& input, const Array& transposed_weight,
                                const Array& given_bias) {
  const Array weight = transposed_weight.transpose(0, 1);
  if (input.dtype() == Dtype::float64 || input.size(1) > longest_float32_sum ||
      !has_aligned_rows(input) || !has_aligned_rows(weight)) {
    return std::nullopt;
  }
  const Array bias = given_bias.to(input.dtype());
  if (!has_aligned_rows(bias)) return std::nullopt;

  // result = input weight^T + bias, as result^T = weight input^T.
  Array result = empty_beside(input, {input.size(0), weight.size(0)});
  auto product = biased_product(bias);
  auto a = transpose_of(weight);
  auto b = transpose_of(input);
  auto c = transpose_of(result);
  auto preference = preferences();
  const DeviceGuard guard(queue.device);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  cublasLtMatmulAlgoGetHeuristic(handle.get(), &product, &a, &b, &c, &c, &preference, 1, &best,
                                 &found);
  if (found == 0) return std::nullopt;

  const auto workspace = queue.scratch<std::byte>(workspace_bytes);
  const float one = 1;
  const float zero = 0;
  queue.run(op, bytes_of(input, weight, result), [&] {
    check_lt(cublasLtMatmul(handle.get(), &product, &one, weight.data(), &a, input.data(), &b,
                            &zero, result.data(), &c, result.data(), &c, &best.algo,
                            workspace.get(), workspace_bytes, queue.stream.get()));
  });
  return result;
}

}  // namespace

void add_linear(NvidiaKernels& kernels, Queue& queue) {
  const DeviceGuard guard(queue.device);
  cublasLtHandle_t handle = nullptr;
  check_lt(cublasLtCreate(&handle));
  kernels.linear = std::bind_front(run_linear, std::ref(queue),
                                   std::shared_ptr<cublasLtContext>(handle, cublasLtDestroy));
}

}  // namespace lockstep::detail::cuda
