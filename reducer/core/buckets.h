// Gradient bucketing. Gradients lie side by side in a few large arrays, so that one all-reduce
// carries many of them and the first can start while backward still computes the rest.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <lockstep/array/core/dispatch.h>
#include <lockstep/reducer/bucket_hook.h>

namespace lockstep::detail {

struct NamedArray {
  std::string name;
  Array values;
};

/// The dtype in which a parameter's gradients are summed. It is float32 for 16-bit parameters,
/// since a sum or a share can overflow or underflow where the mean does not.
inline Dtype sum_dtype(const Array& parameter) { return compute_dtype(parameter.dtype()); }
inline std::size_t slot_bytes(const Array& parameter) {
  return static_cast<std::size_t>(parameter.numel()) * size_of(sum_dtype(parameter));
}

/// For each bucket, the numbers of its parameters.
using Layout = std::vector<std::vector<std::size_t>>;

/// The buckets' memory, with a slot for each parameter of the layout, and for each bucket the count
/// of the gradients that it still waits for. Buckets are sent in order, on every rank.
class Buckets {
 public:
  /// No parameter has a slot.
  explicit Buckets(std::size_t parameters) : slots_(parameters) {}
  /// A collective: it allocates memory that `group` can sum in place.
  Buckets(std::span<const NamedArray> parameters, Layout, const Group& group);
  Buckets(Buckets&&) = default;
  Buckets& operator=(Buckets&&) = default;

  const Layout& layout() const { return layout_; }
  std::size_t size() const { return buckets_.size(); }
  std::size_t bytes() const;

  /// Null for a parameter that has no slot.
  const Array* slot(std::size_t parameter) const { return slots_[parameter].gradient; }
  /// Also null once the slot's bucket has been sent.
  const Array* open_slot(std::size_t parameter) const {
    return slots_[parameter].bucket >= sent_ ? slot(parameter) : nullptr;
  }
  /// Call it before a slot is written to. Arrays that still show the slot, such as an earlier
  /// `.grad` that a graph has saved, move to a copy, and the slot keeps its memory and values.
  void reclaim(std::size_t parameter);

  /// Makes all buckets unsent, and waiting for nothing.
  void reset();
  /// Adds to, or takes from, the gradients that the parameter's bucket waits for.
  void expect(std::size_t parameter, int gradients) {
    if (slot(parameter) != nullptr) pending_[slots_[parameter].bucket] += gradients;
  }
  std::size_t sent() const { return sent_; }
  bool next_is_ready() const { return sent_ < size() && pending_[sent_] == 0; }
  /// Closes the next bucket to further gradients, and returns it for sending.
  const GradientBucket& close_next() { return buckets_[sent_++]; }

 private:
  struct Slot {
    std::size_t bucket = 0;
    Array* gradient = nullptr;  ///< It points into `buckets_`.
  };

  Layout layout_;
  std::vector<GradientBucket> buckets_;
  std::vector<Slot> slots_;   ///< For each parameter.
  std::vector<int> pending_;  ///< For each bucket.
  std::size_t sent_ = 0;
};

}  // namespace lockstep::detail
