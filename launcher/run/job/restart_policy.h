#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include <lockstep/launcher/run/job/exit_analysis.h>

namespace lockstep::launcher {

/// Tells the failures that are the program's, and so count as restarts, from those of a newcomer
/// or of the network.
class RestartPolicy {
 public:
  struct Machine {
    std::uint64_t id;
    int ranks;
  };

  /// The world has finished a step, so its machines have all that the program needs.
  void note_training(const std::vector<Machine>&);

  /// The place of the newcomer that a failure is put down to: the one whose rank failed first, or
  /// else the last. That is for a program that ended by itself, before a step, though it had
  /// trained without the newcomers.
  std::optional<std::size_t> newcomer_at_fault(const Outcome&, const std::vector<Machine>&) const;
  /// Whether to put the failure of a world that had trained down to the network. A program that
  /// only looks like that each time is forgiven a few times, and not for ever.
  bool forgives(const Outcome&);

 private:
  std::set<std::uint64_t> proven_;
  int forgiven_ = 0;
};

}  // namespace lockstep::launcher
