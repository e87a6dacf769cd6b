#pragma once

#include <c10/core/CPUAllocator.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include <lockstep/interop/gradient_reducer.h>
#include <lockstep/interop/torch/placement.h>

namespace lockstep::detail::libtorch {

/// One parameter's `.grad()`. It has two parts: the *settled* one, which earlier synchronisations
/// gave all ranks, and this rank's local gradient since, which the GradientReducer accumulates.
///
/// Between passes `.grad()` shows both. During one it is undefined, so that LibTorch puts each new
/// gradient there as it is, with no copy and no addition.
class Gradient {
 public:
  Gradient(const Placement& parameter, GradientReducer& reducer, std::size_t index)
      : parameter_(parameter), reducer_(reducer), index_(index) {
    // What `.grad()` holds already was never synchronised.
    if (!parameter.tensor().grad().defined()) return;
    reducer_.set_local_gradient(index_, parameter_.array_like(take_grad()));
    show();
  }

  /// Before a pass: empties `.grad()`, and passes on what the user has done to it. Returns false
  /// for a change to both parts, since the settled one must not be averaged again.
  bool withdraw() {
    const bool has_local = shown_.defined();
    bool is_changed = !parameter_.tensor().grad().is_same(std::exchange(shown_, {}));
    at::Tensor grad = take_grad();
    is_changed = is_changed || (has_local && grad._version() != shown_version_);
    bool is_understood = true;
    if (!has_local) {
      settled_ = grad;
    } else if (!grad.defined() || (is_changed && is_zero(grad))) {
      // This is zero_grad(), with set_to_none or without.
      settled_ = grad;
      reducer_.set_local_gradient(index_, {});
    } else if (is_changed) {
      is_understood = !settled_.defined() || is_zero(settled_);
      if (is_understood) reducer_.set_local_gradient(index_, parameter_.array_like(grad));
    }
    grad.reset();
    reclaim_bucket();
    return is_understood;
  }

  /// Moves what LibTorch has just put in `.grad()` to the reducer.
  void hand_over() { reducer_.add(index_, parameter_.array_like(take_grad())); }

  /// Adds the result of a synchronisation, which may be undefined.
  void settle(const Array& mean) {
    if (!mean.defined()) return;
    if (settled_.defined()) {
      settled_.add_(parameter_.tensor_like(mean));
    } else {
      settled_ = borrow(mean);
    }
  }

  /// After a pass: fills `.grad()` again.
  void show() {
    at::Tensor& grad = parameter_.tensor().mutable_grad();
    const Array local = reducer_.local_gradient(index_);
    if (!local.defined()) {
      grad = std::exchange(settled_, {});
      return;
    }
    const at::Tensor sum = settled_.defined() ? settled_ + borrow(local) : borrow(local);
    grad = shown_ = sum.to(parameter_.tensor().scalar_type());
    shown_version_ = shown_._version();
  }

 private:
  static bool is_zero(const at::Tensor& tensor) { return !tensor.any().item<bool>(); }

  at::Tensor take_grad() const {
    const at::Tensor grad = std::exchange(parameter_.tensor().mutable_grad(), {});
    return grad.defined() && grad.layout() != at::kStrided ? grad.to_dense() : grad;
  }

  /// A view of memory that the reducer will use again in the next pass.
  at::Tensor borrow(const Array& values) {
    at::Tensor view = parameter_.tensor_like(values);
    borrowed_ = view.storage();
    return view;
  }

  /// If any tensor still uses the borrowed memory, all such tensors move to a copy.
  void reclaim_bucket() {
    const c10::Storage borrowed = std::exchange(borrowed_, {});
    if (!borrowed || borrowed.unique() || borrowed.nbytes() == 0) return;
    at::DataPtr copy = c10::GetCPUAllocator()->allocate(borrowed.nbytes());
    std::memcpy(copy.get(), borrowed.data(), borrowed.nbytes());
    borrowed.set_data_ptr_noswap(std::move(copy));
  }

  const Placement& parameter_;
  GradientReducer& reducer_;
  std::size_t index_;
  at::Tensor settled_;
  at::Tensor shown_;  ///< `.grad()`, while it includes a local gradient.
  std::int64_t shown_version_ = 0;
  c10::Storage borrowed_;
};

}  // namespace lockstep::detail::libtorch
