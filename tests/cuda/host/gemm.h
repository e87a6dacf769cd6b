// The arithmetic of cuBLAS, written for clarity and with none of the library's own code.
#pragma once

#include <cublas_v2.h>

#include <cstdint>

namespace cuda_host {

/// A batch of column-major matrices, as they are stored.
struct Matrices {
  void* data;
  cudaDataType type;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading_dimension;
  std::int64_t stride;
  bool is_transposed = false;
};

/// c = alpha op(a) op(b) + beta c
struct Gemm {
  Matrices a;
  Matrices b;
  Matrices c;
  double alpha;
  double beta;
  std::int64_t batches;
  cublasComputeType_t compute;
};

std::size_t size_of(cudaDataType);

void run(const Gemm&);

}  // namespace cuda_host
