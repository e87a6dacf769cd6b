// What the handles to one tensor share: its array, its history, and for a leaf its gradient.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include <lockstep/autograd/function.h>

namespace lockstep::detail {

class GradientSink;

/// Hooks in the order of registration. A hook may add or remove hooks while it runs.
template <class Signature>
class HookList {
 public:
  HookHandle add(std::function<Signature> hook) {
    std::erase_if(entries_, [](const auto& entry) { return entry->removed.load(); });
    const auto& entry = entries_.emplace_back(std::make_shared<Entry>());
    entry->hook = std::move(hook);
    return HookHandle([weak = std::weak_ptr(entry)] {
      if (const auto alive = weak.lock()) alive->removed = true;
    });
  }

  bool empty() const { return entries_.empty(); }

  template <class Call>
  void for_each(Call call) const {
    for (const auto& entry : std::vector(entries_)) {
      if (!entry->removed) call(entry->hook);
    }
  }

 private:
  struct Entry {
    std::function<Signature> hook;
    std::atomic<bool> removed = false;
  };
  std::vector<std::shared_ptr<Entry>> entries_;
};

using TensorHooks = HookList<Tensor(const Tensor&)>;

/// Links a view to its base, the tensor whose memory it shows. A write to either changes both.
struct Alias {
  Tensor base;                         ///< Undefined for a tensor that is no view.
  std::uint64_t base_writes_seen = 0;  ///< The base's recorded_writes, as of the view's history.
  /// Whether the gradient of the view is simply part of the base's. That is unknown for the output
  /// of a user's Function, and untrue for a view made under NoGrad.
  bool transparent = false;
};

struct TensorImpl {
  Array array;   ///< First, where scripts/lockstep_gdb.py looks for it.
  Edge history;  ///< Null for a leaf. Read it through history_of().
  Alias alias;
  std::uint64_t recorded_writes = 0;  ///< In-place ops that have given it a new history.
  bool retains_grad = false;

  // For leaves
  bool wants_grad = false;      ///< Its requires_grad flag.
  bool is_known_local = false;  ///< No wrapper synchronises it, and that needs no warning.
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
/// prefetches the sink and `.grad` of a leaf a little further on.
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

/// Whether nothing else refers to the tensor or its memory, so that it may be overwritten or kept.
bool is_expendable(const Tensor&);

/// Replaces `.grad`, with no checks and without telling the sink.
void store_grad(TensorImpl&, Tensor gradient);
/// Adds to `.grad`, as a leaf does that has no sink.
void accumulate_grad(TensorImpl&, const Tensor& gradient);

/// Gives a leaf other memory, of another device or dtype. Its handles and its gradient follow.
void move_leaf(const Tensor&, Device, Dtype);

// In-place ops and views, in aliasing.cpp

/// Whether a write to `target` alone would have to be recorded.
bool write_needs_history(const Tensor& target);

/// Refuses a target whose history cannot take a recorded write.
void require_rewritable(std::string_view op, const Tensor& target);

/// Gives `target` the values and the history of `value`, and its base the matching history.
void overwrite(const Tensor& target, const Tensor& value);
/// The same for a target that has those values already.
void take_history(const Tensor& target, const Tensor& value);

/// Derives a view's history anew, after a recorded write to its base.
void follow_base(const Tensor& view);

}  // namespace lockstep::detail
