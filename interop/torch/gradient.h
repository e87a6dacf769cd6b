#pragma once

#include <c10/core/CPUAllocator.h>

#include <cstdint>
#include <cstring>
#include <utility>

#include <lockstep/interop/torch/placement.h>

namespace lockstep::detail::libtorch {

/// One parameter's gradient, in two parts: what is settled, and this rank's sum since.
///
/// Between passes `.grad()` shows both. During one it is undefined, so that LibTorch puts each new
/// gradient there as it is, with no copy and no addition.
class Gradient {
 public:
  enum class Change { none, cleared, muddled };

  /// What `.grad()` holds already was never synchronised.
  explicit Gradient(const Placement& parameter)
      : parameter_(parameter), local_(parameter.tensor().grad()) {}

  bool has_local() const { return local_.defined(); }

  /// Before a pass: empties `.grad()`, and tells what the user has done to the local sum.
  Change withdraw() {
    reclaim_bucket();
    const at::Tensor grad = take_grad();
    const at::Tensor shown = std::exchange(shown_, {});
    if (!has_local() || was_cleared(grad, shown)) {
      settled_ = grad;
      return std::exchange(local_, {}).defined() ? Change::cleared : Change::none;
    }
    if (is_unchanged(grad, shown)) return Change::none;
    // There is no telling what a change means for a settled part, which must not be averaged again.
    if (settled_.defined() && !is_zero(settled_)) return Change::muddled;
    local_ = grad;
    return Change::none;
  }

  void scale_local(double factor) {
    if (has_local()) widen_local().mul_(factor);
  }

  /// Moves what LibTorch has just put in `.grad()` to the local sum.
  void accumulate(double factor) {
    const at::Tensor grad = take_grad();
    if (has_local()) {
      widen_local().add_(grad, factor);
    } else {
      local_ = grad;
      if (factor != 1) scale_local(factor);
    }
  }

  Array take_local() { return parameter_.array_like(std::exchange(local_, {})); }
  void drop_local() { local_.reset(); }

  void settle(const Array& mean) {
    if (!mean.defined()) return;
    const at::Tensor view = parameter_.tensor_like(mean);
    if (settled_.defined()) {
      settled_.add_(view);
    } else {
      settled_ = view;
      lent_ = view.storage();
    }
  }

  /// After a pass: fills `.grad()` again.
  void show() {
    at::Tensor& grad = parameter_.tensor().mutable_grad();
    if (!has_local()) {
      grad = std::exchange(settled_, {});
      return;
    }
    const at::Tensor sum = settled_.defined() ? settled_ + local_ : local_;
    grad = shown_ = sum.to(parameter_.tensor().scalar_type());
    shown_version_ = shown_._version();
  }

 private:
  /// A sum of 16-bit gradients can overflow or underflow where their mean does not.
  at::Tensor& widen_local() {
    if (local_.element_size() == 2) local_ = local_.to(at::kFloat);
    return local_;
  }

  static bool is_zero(const at::Tensor& tensor) { return !tensor.any().item<bool>(); }

  bool is_unchanged(const at::Tensor& grad, const at::Tensor& shown) const {
    return grad.is_same(shown) && grad._version() == shown_version_;
  }
  /// As after zero_grad(), with set_to_none or without.
  bool was_cleared(const at::Tensor& grad, const at::Tensor& shown) const {
    return !grad.defined() || (!is_unchanged(grad, shown) && is_zero(grad));
  }

  at::Tensor take_grad() const {
    const at::Tensor grad = std::exchange(parameter_.tensor().mutable_grad(), {});
    return grad.defined() && grad.layout() != at::kStrided ? grad.to_dense() : grad;
  }

  /// A mean is lent in its bucket. If any tensor still uses it, all move to a copy.
  void reclaim_bucket() {
    const c10::Storage lent = std::exchange(lent_, {});
    if (!lent || lent.unique() || lent.nbytes() == 0) return;
    at::DataPtr copy = c10::GetCPUAllocator()->allocate(lent.nbytes());
    std::memcpy(copy.get(), lent.data(), lent.nbytes());
    lent.set_data_ptr_noswap(std::move(copy));
  }

  const Placement& parameter_;
  at::Tensor settled_;
  at::Tensor local_;
  at::Tensor shown_;
  std::int64_t shown_version_ = 0;
  c10::Storage lent_;
};

}  // namespace lockstep::detail::libtorch
