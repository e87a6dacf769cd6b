#pragma once

#include <cublas_v2.h>

#include <memory>
#include <mutex>

#include <lockstep/array/backend/kernels.h>
#include <lockstep/array/cuda/queue.h>

namespace lockstep::detail::cuda {

/// cuBLAS on one stream. With a handle of its own for each stream, its results are repeatable.
class Blas {
 public:
  explicit Blas(const Queue&);

  /// As Kernels::gemm, for arrays that are not empty. Any thread may call it.
  void multiply(const Array& a, const Array& b, Write, const Array& output) const;

 private:
  struct Destroy {
    void operator()(cublasHandle_t handle) const { cublasDestroy(handle); }
  };

  int device_;
  mutable std::mutex mutex_;
  std::unique_ptr<std::remove_pointer_t<cublasHandle_t>, Destroy> handle_;
};

}  // namespace lockstep::detail::cuda
