// What cuBLAS demands of its callers.

#include <cublas_v2.h>

#include <algorithm>
#include <string>

#include "devices.h"
#include "errors.h"
#include "gemm.h"
#include "heap.h"
#include "streams.h"

using namespace cuda_host;

struct cublasContext {
  int device;
  cudaStream_t stream = nullptr;
};

namespace {

cublasStatus_t refuse_gemm(cublasStatus_t status, std::string_view reason) {
  explain(fmt::format("cuBLAS: {}", reason));
  return status;
}

/// The table in the documentation of cublasGemmStridedBatchedEx.
bool has_supported_types(const Gemm& gemm) {
  const cudaDataType operands = gemm.a.type;
  const cudaDataType result = gemm.c.type;
  if (gemm.b.type != operands) return false;
  if (gemm.compute == CUBLAS_COMPUTE_32F) {
    return operands != CUDA_R_64F && (result == operands || result == CUDA_R_32F);
  }
  const cudaDataType only = gemm.compute == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F;
  return operands == only && result == only;
}

/// In elements, from the first of one matrix to its last.
std::int64_t span_of(const Matrices& matrices) {
  return (matrices.columns - 1) * matrices.leading_dimension + matrices.rows;
}

/// Empty if there is nothing wrong.
std::string flaw_of(const Matrices& matrices, std::int64_t batches, int device) {
  if (matrices.rows < 0 || matrices.columns < 0 || matrices.stride < 0) return "a negative size";
  if (matrices.leading_dimension < std::max<std::int64_t>(1, matrices.rows)) {
    return fmt::format("a leading dimension of {} for {} rows", matrices.leading_dimension,
                       matrices.rows);
  }
  if (matrices.rows == 0 || matrices.columns == 0 || batches == 0) return "";
  const std::size_t size = size_of(matrices.type);
  if (reinterpret_cast<std::uintptr_t>(matrices.data) % size != 0) return "a misaligned address";
  const std::int64_t elements = (batches - 1) * matrices.stride + span_of(matrices);
  if (locate(matrices.data, elements * size).is_on(device)) return "";
  return fmt::format("elements outside its allocation on GPU {}", device);
}

bool batches_overlap(const Matrices& c, std::int64_t batches) {
  if (c.rows == 0 || c.columns == 0) return false;
  for (std::int64_t apart = 1; apart < batches && apart * c.stride < span_of(c); ++apart) {
    const std::int64_t rows_down = apart * c.stride % c.leading_dimension;
    const std::int64_t columns_on = apart * c.stride / c.leading_dimension;
    if (rows_down < c.rows) return true;
    if (rows_down + c.rows > c.leading_dimension && columns_on + 1 < c.columns) return true;
  }
  return false;
}

std::string flaw_of(const Gemm& gemm, int device) {
  if (gemm.batches < 0) return "the count of batches is negative";
  for (const auto& [name, matrices] : {std::pair{'A', gemm.a}, {'B', gemm.b}, {'C', gemm.c}}) {
    const std::string flaw = flaw_of(matrices, gemm.batches, device);
    if (!flaw.empty()) return fmt::format("{} has {}", name, flaw);
  }
  return batches_overlap(gemm.c, gemm.batches) ? "the matrices of C overlap" : "";
}

/// `rows` and `columns` are those after the operation.
Matrices operand(const void* data, cudaDataType type, cublasOperation_t operation, int rows,
                 int columns, int leading_dimension, long long stride) {
  const bool is_transposed = operation == CUBLAS_OP_T;
  if (is_transposed) std::swap(rows, columns);
  return {const_cast<void*>(data), type, rows, columns, leading_dimension, stride, is_transposed};
}

/// A scalar has the type of the computation, and is read before the call returns.
double scalar(const void* value, cublasComputeType_t compute) {
  if (compute == CUBLAS_COMPUTE_64F) return *static_cast<const double*>(value);
  return *static_cast<const float*>(value);
}

cublasStatus_t enqueue_gemm(const cublasContext& context, const Gemm& gemm) {
  const auto lock = lock_devices();
  const int device = context.device;
  Queue* queue = queue_of(context.stream);
  if (queue == nullptr) return CUBLAS_STATUS_EXECUTION_FAILED;
  if (queue->device() != device || current_device() != device) {
    return refuse_gemm(CUBLAS_STATUS_EXECUTION_FAILED,
                       "the handle's GPU is not the current one, or not its stream's");
  }
  if (!has_supported_types(gemm)) {
    return refuse_gemm(CUBLAS_STATUS_NOT_SUPPORTED, "these types do not go together");
  }
  if (const std::string flaw = flaw_of(gemm, device); !flaw.empty()) {
    return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE, flaw);
  }
  if (gemm.c.rows == 0 || gemm.c.columns == 0) return CUBLAS_STATUS_SUCCESS;
  enqueue_kernel(*queue, [=] {
    if (!flaw_of(gemm, device).empty()) fault("memory was freed before a GEMM ran");
    run(gemm);
  });
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

const char* cublasGetStatusString(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED:
      return "the library was not initialized";
    case CUBLAS_STATUS_ALLOC_FAILED:
      return "the resource allocation failed";
    case CUBLAS_STATUS_INVALID_VALUE:
      return "an unsupported value or parameter was passed to the function";
    case CUBLAS_STATUS_EXECUTION_FAILED:
      return "the function failed to launch on the GPU";
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return "the requested functionality is not supported";
  }
  return "unknown status";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext{current_device()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  Queue::finish_device(handle->device);
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

// Sums are always kept in the type of the computation, which satisfies either mode.
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t /*mode*/) {
  return handle != nullptr ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType a_type, int lda, long long stride_a,
    const void* b, cudaDataType b_type, int ldb, long long stride_b, const void* beta, void* c,
    cudaDataType c_type, int ldc, long long stride_c, int batches, cublasComputeType_t compute,
    cublasGemmAlgo_t /*algorithm*/) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  return enqueue_gemm(*handle, {.a = operand(a, a_type, transa, m, k, lda, stride_a),
                                .b = operand(b, b_type, transb, k, n, ldb, stride_b),
                                .c = {c, c_type, m, n, ldc, stride_c},
                                .alpha = scalar(alpha, compute),
                                .beta = scalar(beta, compute),
                                .batches = batches,
                                .compute = compute});
}
