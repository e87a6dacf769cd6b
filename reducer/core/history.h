// What a Reducer has learnt from earlier steps. It can change the order of a sum, so a run resumes
// with the same bits only if it is restored. docs/resuming.md gives the format.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <lockstep/reducer/core/layout_planner.h>

namespace lockstep::detail {

/// A nested backward, as in a reentrant checkpoint, announces its gradients only once it starts.
/// So a parameter's bucket waits for as many of those as recent steps had.
struct NestedGuess {
  /// Returns how many to wait for.
  int begin_pass() {
    seen = 0;
    return guess;
  }
  /// Counts one, and says whether the bucket already waits for it.
  bool covers_another() { return seen++ < guess; }
  void end_step() {
    constexpr int steps_remembered = 4;
    if (seen < guess && ++steps_too_high < steps_remembered) return;
    guess = seen;
    steps_too_high = 0;
  }

  int guess = 0;
  int steps_too_high = 0;
  int seen = 0;
};

struct History {
  using State = std::map<std::string, Array>;

  /// The size of a bucket is saved only if it `was_measured`. Otherwise the options give it.
  State save(std::span<const NamedArray> parameters, bool was_measured) const;
  static History load(const State&, std::span<const NamedArray> parameters, std::size_t buffers,
                      const LayoutPlanner& present);
  /// Lines that must be the same on all ranks.
  std::vector<std::string> describe_layout(std::span<const NamedArray> parameters) const;

  Layout layout;
  LayoutPlanner::State planner;
  std::vector<NestedGuess> guesses;
  std::vector<std::int64_t> buffer_expectations;
  std::int64_t synchronisations = 0;
};

}  // namespace lockstep::detail
