#pragma once

#include <optional>
#include <utility>
#include <vector>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// The mean loss of each step over all ranks. The ranks add up many steps at once, so that most
/// steps cost no collective.
class LossLog {
 public:
  explicit LossLog(Group group, std::vector<double> earlier_losses = {})
      : group_(std::move(group)), losses_(std::move(earlier_losses)) {}

  /// Adds to the present step a mean over `count` samples.
  void add(double loss, double count);
  /// Every rank calls it once for each step. Now and then it calls reduce().
  void end_step();
  /// A collective, which brings losses() up to the last step that has ended.
  void reduce();

  const std::vector<double>& losses() const { return losses_; }
  /// The mean over the samples of the latest reduction.
  double recent_loss() const { return recent_loss_.value_or(0); }

 private:
  struct Tally {
    double loss_sum = 0;
    double count = 0;
  };

  Group group_;
  Tally present_;
  std::vector<Tally> pending_;
  std::vector<double> losses_;
  std::optional<double> recent_loss_;
};

}  // namespace lockstep::detail
