// What the handles to one tensor share.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include <lockstep/autograd/engine/hook_list.h>
#include <lockstep/autograd/function.h>

namespace lockstep::detail {

class GradientSink;

/// Ties a tensor to the one whose memory it shows, since a write to either changes both.
struct Alias {
  Tensor base;  ///< Undefined for a tensor that is no view.
  std::uint64_t base_writes_seen = 0;
  /// Whether the gradient of the view is simply part of the base's. That is unknown for the output
  /// of a user's Function, and untrue for a view made under NoGrad.
  bool transparent = false;
};

struct TensorImpl {
  Array array;   ///< First, where scripts/lockstep_gdb.py looks for it.
  Edge history;  ///< Null for a leaf. Read it through history_of().
  Alias alias;
  std::uint64_t recorded_writes = 0;
  bool retains_grad = false;

  // For leaves
  bool wants_grad = false;
  bool is_known_local = false;  ///< The user knows that no wrapper synchronises it.
  TensorHooks hooks;
  std::weak_ptr<GradientSink> sink;
  /// Set when a wrapper that spanned several ranks was destroyed. All its leaves share one warning.
  std::shared_ptr<std::once_flag> lost_wrapper;

  // For threads whose graphs share a leaf. No op runs while `mutex` is held, since recording one
  // takes the `mutex` of its inputs.
  std::mutex accumulating;  ///< Held for the whole of an addition to `grad`.
  std::mutex mutex;         ///< Guards the next two.
  std::weak_ptr<Function> accumulator;
  Tensor grad;
};

struct TensorAccess {
  static TensorImpl& impl(const Tensor&);
  static std::weak_ptr<TensorImpl> weak(const Tensor& tensor) { return tensor.impl_; }
  static const TensorImpl* address(const Tensor& tensor) { return tensor.impl_.get(); }
  static bool is_only_handle(const Tensor& tensor) { return tensor.impl_.use_count() == 1; }
};

inline TensorImpl& impl_of(const Tensor& tensor) { return TensorAccess::impl(tensor); }
inline const Array& array_of(const Tensor& tensor) { return impl_of(tensor).array; }

/// Calls `visit` on each of `holders` in order. Thousands of leaves do not fit in the caches, so it
/// meanwhile fetches the sink and `.grad` of one a little further on.
template <class Holders, class LeafOf, class Visit>
void for_each_with_leaf(Holders& holders, LeafOf leaf_of, Visit visit) {
  constexpr std::size_t distance = 8;
  for (std::size_t index = 0; index < holders.size(); ++index) {
    if (index + distance < holders.size()) {
      const TensorImpl* leaf =
          TensorAccess::address(std::invoke(leaf_of, holders[index + distance]));
      __builtin_prefetch(&leaf->wants_grad);
      __builtin_prefetch(&leaf->mutex);
      __builtin_prefetch(&leaf->grad);
    }
    visit(holders[index]);
  }
}

/// The Function that made the tensor's present values, after any write to its base.
const Edge& history_of(const Tensor&);
void set_history(const Tensor&, Edge);

/// Where the tensor's gradient goes: its history, its AccumulateGrad, or nowhere.
Edge gradient_edge(const Tensor&);

/// Whether the tensor may be overwritten or kept without anyone noticing.
bool is_expendable(const Tensor&);

/// Replaces `.grad`, with no checks and without telling the sink.
void store_grad(TensorImpl&, Tensor gradient);
/// Adds to `.grad`, as a leaf does that has no sink.
void accumulate_grad(TensorImpl&, const Tensor& gradient);

/// Gives a leaf other memory, of another device or dtype. Its handles and its gradient follow.
void move_leaf(const Tensor&, Device, Dtype);

}  // namespace lockstep::detail
