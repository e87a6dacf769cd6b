// Gradient accumulation: this rank's sums over the backward passes since the last synchronisation.
//
// A pass whose loss is a mean over n samples must weigh n in the final mean. To leave a step of
// one pass unscaled, the sums are kept in units of the first pass's weight, and the all-reduce
// multiplies that unit back in.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/comm/core/segments.h>
#include <lockstep/reducer/core/buckets.h>

namespace lockstep::detail {

/// By parameter, the sums that are not in a bucket.
using LateSums = std::map<std::size_t, Array>;

/// A sum lies in its parameter's slot. A gradient that comes after its bucket has been sent, or
/// that has no slot, goes to a side buffer.
class Accumulator {
 public:
  Accumulator(std::span<const NamedArray> parameters, Buckets& buckets)
      : parameters_(parameters), buckets_(buckets), entries_(parameters.size()) {}

  /// `count` is the number of samples that the pass's loss is a mean over.
  void begin_pass(std::optional<double> count);
  /// Memory to compute a gradient straight into, or an undefined array.
  Array destination(std::size_t parameter) const;
  /// The sum for a gradient to be added straight to, or an undefined array. The next add() for that
  /// parameter then has nothing left to add.
  Array lend_sum(std::size_t parameter);
  void add(std::size_t parameter, const Array& gradient);
  /// The sums cannot be trusted, until they are cleared. The first reason stands.
  void mark_failed(const std::string& reason);

  // These three are for the time between passes.
  /// Undefined if the parameter has had no gradient.
  Array sum(std::size_t parameter) const;
  /// An undefined array clears the sum. With the last sum, the counts and any failure go too.
  void replace(std::size_t parameter, const Array& sum);
  /// Keeps later passes from changing any array that shows the parameter's sum or its last mean.
  /// It costs a copy only if such an array is still in use.
  void reclaim(std::size_t parameter);

  bool is_empty() const { return sums_held_ == 0; }
  bool has_sum(std::size_t parameter) const { return entries_[parameter].has_sum(); }
  bool is_late(std::size_t parameter) const { return entries_[parameter].side != nullptr; }
  /// What the all-reduce needs to turn the sums into means.
  Weight weight() const { return {.scale = passes_.unit, .count = has_plain() ? 1 : count()}; }
  double count() const { return passes_.count; }
  bool has_plain() const { return passes_.has_plain; }  ///< Whether a pass came with no count.
  bool has_samples() const { return has_plain() || count() > 0; }
  const std::optional<std::string>& failure() const { return passes_.failure; }

  /// Zeroes the bucket's slots that have had no gradient, and so still hold the last step's.
  void complete(const GradientBucket&) const;
  LateSums late_sums() const;
  void clear();

  /// Whether a gradient since the last call was seen not to be finite. Only a sample of each is
  /// looked at, and only on "cpu", so this can name a culprit but never clear one.
  bool saw_non_finite() { return std::exchange(saw_non_finite_, false); }

 private:
  /// An entry is kept small, since every step goes over all of them several times.
  struct Entry {
    bool has_sum() const { return is_in_slot || side; }

    bool is_in_slot = false;
    bool is_lent = false;
    std::unique_ptr<Array> side;
  };
  struct Passes {
    double unit = 1;   ///< The weight of the first pass.
    double scale = 1;  ///< The weight of the latest pass, in that unit.
    double count = 0;
    bool has_plain = false;
    bool is_partly_cleared = false;
    std::optional<std::string> failure;
  };

  std::span<const NamedArray> parameters_;
  Buckets& buckets_;
  std::vector<Entry> entries_;
  std::size_t sums_held_ = 0;
  Passes passes_;
  bool saw_non_finite_ = false;
};

}  // namespace lockstep::detail
