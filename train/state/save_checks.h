// What a run must know before it saves: whether the weights are finite, and whether gradients are
// waiting for an optimizer step.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/comm/group.h>
#include <lockstep/nn/module.h>
#include <lockstep/nn/optimizer.h>

namespace lockstep::detail {

/// Finds out that a model's weights are no longer finite, since when, and through which rank.
///
/// Looking at all the weights after every step would cost several percent of it. So a rank looks
/// only after an alarm, which is a loss or gradient of its own that was not finite, and when all
/// ranks call find_failure().
/// Infinity is allowed in buffers, and in parameters that start with it, as masks do.
class FiniteCheck {
 public:
  /// `steps` is the number that have ended so far.
  FiniteCheck(const nn::Module&, Group, std::int64_t steps);

  /// `step` is counted from 0.
  void end_step(std::int64_t step, bool has_alarm);
  /// A collective between steps: what went wrong, in the same words on every rank.
  std::optional<std::string> find_failure();

 private:
  struct Watched {
    nn::NamedTensor named;
    bool allows_infinity;
  };
  static constexpr std::int64_t never = INT64_MAX;

  void inspect();
  std::uint64_t count_writes() const;

  Group group_;
  std::vector<Watched> watched_;
  Tensors parameters_;
  std::int64_t last_step_;  ///< The latest step that has ended.

  /// The first alarm since the last update that left the weights finite, and the writes until then.
  std::int64_t alarm_step_ = never;
  std::uint64_t writes_at_alarm_ = 0;

  /// The first tensor that was seen not to be finite, and after which step.
  std::string failed_name_;
  std::int64_t failed_step_ = never;
};

/// Tells a step that only accumulates gradients from one that also applies them, by whether the
/// parameters were written to.
class AccumulationTracker {
 public:
  explicit AccumulationTracker(const optim::Optimizer& optimizer) : optimizer_(optimizer) {}

  void begin_step();
  /// Whether the latest step has written to some parameter, and to each that has a gradient.
  bool has_applied_all() const;
  /// A collective: whether any rank holds a gradient that the latest step did not apply. Gradients
  /// that are not finite belong to a step that was skipped.
  bool is_unfinished(const Group&) const;

 private:
  const optim::Optimizer& optimizer_;
  std::vector<std::pair<Tensor, std::uint64_t>> versions_;  ///< At the start of the latest step.
};

}  // namespace lockstep::detail
