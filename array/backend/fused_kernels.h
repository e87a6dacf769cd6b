// Kernels that a device may provide as well. Each does in one pass what an op can also compose of
// the primitives in kernels.h, which it does on a device that has only those.
#pragma once

#include <lockstep/array/backend/kernels.h>

namespace lockstep::detail {

struct AttentionParams {
  bool causal;
  double scale;
};

class FusedKernels : public Kernels {
 public:
  /// The 3 by 3 convolutions want both numbers of channels to be multiples of this.
  static constexpr std::int64_t channel_multiple = 8;

  /// As gemm(), for two real matrices with k above 0. Every row starts from the contiguous `bias`.
  virtual void gemm_with_bias(const Array& a, const Array& b, const Array& bias,
                              const Output&) const = 0;

  /// Of contiguous reals, to one float64.
  virtual void add_sum_of_squares(const Array&, const Output& total) const = 0;

  /// The transpose of max_pool(), which on such a device also takes int32 `places`, as this must.
  virtual void max_unpool(const Pooling&, const Array& pooled, const Array& places,
                          const Output& images) const = 0;

  // With a stride and a dilation of 1, for contiguous float32 images [n, height, width, channels]
  // and filters [3, 3, channels in, channels out]. `padding` may be negative.
  /// With `flipped`, the filters are turned by half a circle.
  virtual void convolve_3x3(Window::Pair padding, bool flipped, const Array& images,
                            const Array& filters, const Output& results) const = 0;
  /// The gradient of the filters, from that of the results.
  virtual void convolve_3x3_for_filters(Window::Pair padding, const Array& images,
                                        const Array& results, const Output& filters) const = 0;

  // Each channel with a filter of its own, [height, width, channels], for contiguous real images.
  virtual void convolve_channels(const Window&, const Array& images, const Array& filters,
                                 const Output& results) const = 0;
  virtual void convolve_channels_for_images(const Window&, const Array& results,
                                            const Array& filters, const Output& images) const = 0;
  virtual void convolve_channels_for_filters(const Window&, const Array& images,
                                             const Array& results, const Output& filters) const = 0;

  // Real [..., rows, columns] of one batch shape, not empty, with unit stride along the last
  // dimension. `mask` is [..., queries, keys] with any strides: boolean, added, or undefined.
  virtual void attend(const AttentionParams&, const Array& query, const Array& key,
                      const Array& value, const Array& mask, const Output&) const = 0;
  virtual void attend_gradient(const AttentionParams&, const Array& grad, const Array& query,
                               const Array& key, const Array& value, const Array& mask,
                               const Output& query_grad, const Output& key_grad,
                               const Output& value_grad) const = 0;
};

}  // namespace lockstep::detail
