// The CPU's devices and kernels.
#pragma once

#include <lockstep/array/backend/backend.h>

namespace lockstep::detail::cpu {

/// The device "cpu", which computes on the calling thread.
Backend& host_backend();

constexpr int most_devices = 256;
/// The device "cpu:N". Its thread starts when it is first asked for.
Backend& device_backend(int index);

/// Implemented family by family in the files of this folder.
class CpuKernels final : public FusedKernels {
 public:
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
  void normalize_rows(const Array&, const Array&, const Array&, double, bool, const Output&,
                      const Output&) const override;
  void normalize_rows_gradient(const Array&, const Array&, const Array&, const Array&, bool,
                               const Output&, const Output&, const Output&) const override;
  void batch_norm_sums(const Array&, const Array&, const Array&, const Output&) const override;
  void batch_norm_affine(const Array&, const Array&, const Array&, const Array&, const Array&,
                         const Array&, const Output&) const override;
  void im2col(const Window&, const Array&, const Output&) const override;
  void col2im(const Window&, const Array&, const Output&) const override;
  void max_pool(const Pooling&, const Array&, const Output&, const Output&) const override;
  void average_pool(const Pooling&, const Array&, const Output&) const override;
  void average_pool_backward(const Pooling&, const Array&, const Output&) const override;

  void gemm_with_bias(const Array&, const Array&, const Array&, const Output&) const override;
  void add_sum_of_squares(const Array&, const Output&) const override;
  void max_unpool(const Pooling&, const Array&, const Array&, const Output&) const override;
  void convolve_3x3(Window::Pair, bool, const Array&, const Array&, const Output&) const override;
  void convolve_3x3_for_filters(Window::Pair, const Array&, const Array&,
                                const Output&) const override;
  void convolve_channels(const Window&, const Array&, const Array&, const Output&) const override;
  void convolve_channels_for_images(const Window&, const Array&, const Array&,
                                    const Output&) const override;
  void convolve_channels_for_filters(const Window&, const Array&, const Array&,
                                     const Output&) const override;
  void attend(const AttentionParams&, const Array&, const Array&, const Array&, const Array&,
              const Output&) const override;
  void attend_gradient(const AttentionParams&, const Array&, const Array&, const Array&,
                       const Array&, const Array&, const Output&, const Output&,
                       const Output&) const override;
};

}  // namespace lockstep::detail::cpu
