// A weight that is used at every step of a sequence gets one thin product as its gradient from each
// step. Adding each to the sum would read and write the whole sum for very little arithmetic, so
// their factors are collected, and one GEMM gives the sum of many.
#pragma once

#include <cstdint>

#include <lockstep/autograd/tensor.h>

namespace lockstep::detail {

/// Copies of the factors [m, k] and [k, n] of some products, joined along k.
class DeferredProducts {
 public:
  /// Whether copying the factors costs much less than a pass over their product.
  static bool pays_for(const Array& a, const Array& b);

  /// With room for about `count` products like this one.
  DeferredProducts(const Array& a, const Array& b, std::int64_t count);

  /// Returns false, and does nothing, if there is no room.
  bool append(const Array& a, const Array& b);
  /// Adds all the products to `sum`, which may be undefined, and forgets them.
  void flush_into(Tensor& sum);

 private:
  Array columns_;  ///< The columns of the first factors, stored as rows.
  Array rows_;
  std::int64_t used_ = 0;
};

}  // namespace lockstep::detail
