// The CPU's devices and kernels.
#pragma once

#include <lockstep/array/backend/backend.h>

namespace lockstep::detail::cpu {

/// The device "cpu", which computes on the calling thread.
Backend& host_backend();

constexpr int most_devices = 256;
/// The device "cpu:N". Its thread starts when it is first asked for.
Backend& device_backend(int index);

/// The primitives, implemented family by family in the files of this folder.
class CpuKernels final : public Kernels {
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
  void batch_norm_sums(const Array&, const Array&, const Array&, const Output&) const override;
  void batch_norm_affine(const Array&, const Array&, const Array&, const Array&, const Array&,
                         const Array&, const Output&) const override;
  void im2col(const Window&, const Array&, const Output&) const override;
  void col2im(const Window&, const Array&, const Output&) const override;
  void max_pool(const Pooling&, const Array&, const Output&, const Output&) const override;
  void average_pool(const Pooling&, const Array&, const Output&) const override;
  void average_pool_backward(const Pooling&, const Array&, const Output&) const override;
};

// Each adds the CPU's versions of some op kernels, and lies in the file that computes them.
void offer_linear(OpKernels&);
void offer_sum_of_squares(OpKernels&);
void offer_convolution(OpKernels&);
void offer_depthwise(OpKernels&);
void offer_max_pool(OpKernels&);
void offer_flash_attention(OpKernels&);
void offer_layer_norm(OpKernels&);
void offer_group_norm(OpKernels&);
void offer_cross_entropy(OpKernels&);
void offer_scatter_add(OpKernels&);
void offer_fft(OpKernels&);
void offer_triangle(OpKernels&);
void offer_sparse_product(OpKernels&);
void offer_lstm_cell(OpKernels&);

/// A later offer is asked first, so depthwise convolution follows the general one.
inline constexpr std::array offers{
    offer_linear,         offer_sum_of_squares,  offer_convolution, offer_depthwise,
    offer_max_pool,       offer_flash_attention, offer_layer_norm,  offer_group_norm,
    offer_cross_entropy,  offer_scatter_add,     offer_fft,         offer_lstm_cell,
    offer_sparse_product, offer_triangle};

}  // namespace lockstep::detail::cpu
