// One GPU's kernels, and what they run with: its stream and memory, cuBLAS, and error reports.
#pragma once

#include <cublas_v2.h>

#include <cstdint>
#include <memory>
#include <mutex>

#include <lockstep/array/backend/allocator.h>
#include <lockstep/array/backend/op_kernels.h>
#include <lockstep/array/cuda/api.h>
#include <lockstep/array/cuda/profiler.h>

namespace lockstep::detail::cuda {

/// Device memory. A freed block may still be in use by work that waits in `stream`.
SystemMemory device_memory(int device, cudaStream_t stream);

/// Pinned host memory, which every GPU can reach at the same address.
SystemMemory pinned_memory(int device);

/// How a kernel reports an index out of range without a synchronisation. It lies in pinned memory.
/// The first thread to find a bad index fills it in, and the host clears it.
struct IndexFault {
  static constexpr int clear = 0;
  static constexpr int being_written = 1;
  static constexpr int written = 2;

  int state = clear;
  const char* op = nullptr;
  std::int64_t index = 0;
  std::int64_t size = 0;
};

/// A new record for one GPU's kernels, which lasts and is watched until the process ends.
IndexFault* watched_fault(CachingAllocator& pinned);

/// Hands what the kernels of any GPU have reported so far to defer_failure().
void collect_faults();

/// The stream on which a GPU computes, and the memory that is reused in that stream's order.
///
/// A block goes back to the allocator while work that uses it is still waiting. That is safe, since
/// the work of its next owner comes later in the same stream.
struct Queue {
  Queue(int index, CachingAllocator& pinned)
      : device(index),
        stream(index),
        allocator(device_memory(index, stream.get())),
        fault(watched_fault(pinned)),
        profiler(EventProfiler::from_environment(index, stream.get())) {}

  /// Calls `enqueue`, whose kernels work for `op` on `bytes`. It gives the kernels that only a GPU
  /// has their line in a profile, as launch() does for the primitives.
  template <class Enqueue>
  void run(const char* op, std::int64_t bytes, const Enqueue& enqueue) const {
    const EventHandle begun = profiler ? profiler->begin() : nullptr;
    enqueue();
    if (profiler) profiler->end(op, begun, bytes);
  }

  /// Workspace for the kernels that are launched while the pointer is held.
  template <class T>
  std::shared_ptr<T> scratch(std::int64_t count) {
    return std::static_pointer_cast<T>(allocator.allocate(count * sizeof(T)));
  }

  const int device;
  const OwnedStream stream;
  CachingAllocator allocator;
  IndexFault* const fault;
  const std::unique_ptr<EventProfiler> profiler;
};

template <class... Arrays>
std::int64_t bytes_of(const Arrays&... arrays) {
  return (distinct_bytes(arrays) + ...);
}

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

/// The primitives, implemented family by family in this folder. Each only enqueues its work.
class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(Queue& queue) : queue_(queue), blas_(queue) {}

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
  void softmax_backward(Softmax, const Array&, const Array&, const Output&) const override;
  void sgd(const SgdStep&, const Array&, const Output&, const Output&) const override;
  void adam(const AdamStep&, const Array&, const Output&, const Output&,
            const Output&) const override;
  void batch_norm_sums(const Array&, const Array&, const Array&, const Output&) const override;
  void batch_norm_affine(const Array&, const Array&, const Array&, const Array&, const Array&,
                         const Array&, const Output&) const override;
  void im2col(const Window&, const Array&, const Output&) const override;
  void col2im(const Window&, const Array&, const Output&) const override;
  void max_pool(const Pooling&, const Array&, const Output&, const Output&) const override;
  void average_pool(const Pooling&, const Array&, const Output&) const override;
  void average_pool_backward(const Pooling&, const Array&, const Output&) const override;

 private:
  /// The same matrices, with rows that are padded to a multiple of 16 bytes if they are not so.
  Array with_aligned_rows(const Array& matrices) const;
  void plain_gemm(const Array& a, const Array& b, Write, const Output&) const;
  /// Split-K GEMM, with k cut into pieces of `length`.
  void split_k_gemm(const Array& a, const Array& b, std::int64_t length, Write,
                    const Output&) const;

  Queue& queue_;
  Blas blas_;
};

// As Kernels::map in float32, and Kernels::copy. They return false for what they do not take.
bool try_packed_map(const Queue&, Functor, const Array& a, const Array& b, const Array& c,
                    const Output&);
bool try_packed_copy(const Queue&, const Array& source, const Output&);

// Each adds a GPU's versions of some op kernels, and lies in the file that computes them.
void offer_attention(OpKernels&, Queue&);
void offer_batch_norm(OpKernels&, Queue&);
void offer_cross_entropy(OpKernels&, Queue&);
void offer_foreach(OpKernels&, Queue&);
void offer_layer_norm(OpKernels&, Queue&);
void offer_max_pool(OpKernels&, Queue&);
void offer_nvidia(OpKernels&, Queue&);  ///< It comes last, since it checks against the others.

inline constexpr std::array offers{offer_attention, offer_batch_norm, offer_cross_entropy,
                                   offer_foreach,   offer_layer_norm, offer_max_pool,
                                   offer_nvidia};

/// OpKernels::workspace_elements on a GPU: a gigabyte of float32.
inline constexpr std::int64_t workspace_elements = std::int64_t{1} << 28;

}  // namespace lockstep::detail::cuda
