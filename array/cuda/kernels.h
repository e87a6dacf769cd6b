#pragma once

#include <lockstep/array/backend/kernels.h>
#include <lockstep/array/cuda/blas.h>
#include <lockstep/array/cuda/faults.h>
#include <lockstep/array/cuda/queue.h>

namespace lockstep::detail::cuda {

/// Each only enqueues its work. Implemented family by family in the .cu files of this folder.
class CudaKernels final : public Kernels {
 public:
  CudaKernels(Queue& queue, CachingAllocator& pinned)
      : queue_(queue), blas_(queue), fault_(watched_fault(pinned)) {}

  void copy(const Array&, const Output&) const override;
  void fill(double, const Output&) const override;
  void map(Functor, Dtype, const Array&, const Array&, const Array&, const Output&) const override;
  void iota(const Output&) const override;
  void random(const Draw&, const Distribution&, const Output&) const override;
  void random_integers(const Draw&, std::int64_t, std::uint64_t, const Output&) const override;
  void reduce(Reduce, const Array&, const Output&) const override;
  void gemm(const Array&, const Array&, Write, const Output&) const override;
  void take(const char*, const Array&, int, const Array&, const Output&) const override;
  void scatter_add(const char*, const Array&, int, const Array&, const Output&) const override;
  void softmax(Softmax, const Array&, const Output&) const override;
  void softmax_gradient(Softmax, const Array&, const Array&, const Output&) const override;
  void sgd(const SgdStep&, const Array&, const Output&, const Output&) const override;
  void adam(const AdamStep&, const Array&, const Output&, const Output&,
            const Output&) const override;
  void normalize_rows(const Array&, const Array&, const Array&, double, bool, const Output&,
                      const Output&) const override;
  void normalize_rows_gradient(const Array&, const Array&, const Array&, const Array&, bool,
                               const Output&, const Output&, const Output&) const override;
  void column_moments(const Array&, const Array&, const Array&, const Output&) const override;
  void column_affine(const Array&, const Array&, const Array&, const Array&, const Array&,
                     const Array&, const Output&) const override;
  void unfold(const Window&, const Array&, const Output&) const override;
  void fold(const Window&, const Array&, const Output&) const override;
  void max_pool(const Pooling&, const Array&, const Output&, const Output&) const override;
  void average_pool(const Pooling&, const Array&, const Output&) const override;
  void average_pool_transposed(const Pooling&, const Array&, const Output&) const override;

 private:
  /// As gemm(), with k cut into pieces of `length`.
  void split_k_gemm(const Array& a, const Array& b, std::int64_t length, Write,
                    const Output&) const;

  Queue& queue_;
  Blas blas_;
  IndexFault* fault_;
};

}  // namespace lockstep::detail::cuda
