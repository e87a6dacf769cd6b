#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/group.h>
#include <lockstep/nn/module.h>

namespace lockstep::detail {

/// Finds out that a model's weights are no longer finite, since when, and through which rank.
///
/// Looking at all the weights after every step would cost several percent of it. So a rank looks
/// only once its own loss or gradient was not finite, and when all ranks call find_failure().
/// Infinity is allowed in buffers, and in parameters that start with it, as masks do.
class FiniteCheck {
 public:
  /// `steps` have ended so far.
  FiniteCheck(const nn::Module&, Group, std::int64_t steps);

  /// The step `step`, counted from 0, has ended. With `has_alarm`, this rank's loss or gradient in
  /// it was not finite.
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
  std::int64_t last_step_;  ///< The latest that has ended.

  /// The first alarm since the last update that left the weights finite, and the writes until then.
  std::int64_t alarm_step_ = never;
  std::uint64_t writes_at_alarm_ = 0;

  std::int64_t failed_step_ = never;  ///< After it, `failed_name_` was first seen not to be finite.
  std::string failed_name_;
};

}  // namespace lockstep::detail
