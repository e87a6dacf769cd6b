// Finding out whether ranks agree, and if not, saying how they differ.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <lockstep/reducer/core/buckets.h>

namespace lockstep::detail {

/// A collective: each rank's numbers, one after another.
std::vector<std::int64_t> all_gather_numbers(const Group&, const std::vector<std::int64_t>& own);
/// A collective: for each flag, whether any rank has set it.
std::vector<bool> on_any_rank(const Group&, const std::vector<bool>& own);

/// A collective: "rank N VERB: TEXT" for the first rank whose text is not empty.
std::optional<std::string> first_complaint(const Group&, const std::string& own,
                                           std::string_view verb);

/// A collective. Unless all ranks give the same lines, it throws on every rank a plain Error that
/// says that their `what` differ, and shows the first difference.
void require_same_lines(std::string_view op, std::string_view what, const Group&,
                        const std::vector<std::string>& lines);
/// The same for lines that describe a module. It also throws if any rank has a problem.
void require_same_model(std::string_view op, const Group&, const std::vector<std::string>& lines,
                        const std::string& problem);

/// A hash of the bits of all the arrays.
std::int64_t checksum_of(std::span<const NamedArray>);

/// A collective: names the first parameter whose bits differ between the ranks, if any does.
std::optional<std::string> find_divergence(const Group&, std::span<const NamedArray> parameters);
/// How often that has found a difference in this process.
std::uint64_t divergences_found();

/// Decides when to compare the replicas, which drift apart in silence if a program treats them
/// differently. A synchronisation carries a checksum in its ledger. Where there is none, comparing
/// is a collective of its own, which throws a GroupError on every rank if the replicas differ.
class ReplicaCheck {
 public:
  ReplicaCheck(std::span<const NamedArray> parameters, std::int64_t interval, Group group)
      : parameters_(parameters),
        interval_(interval),
        group_(std::move(group)),
        optimizer_steps_(parameters.size()) {}

  void count_optimizer_step(std::size_t parameter) { ++optimizer_steps_[parameter]; }
  /// The most that any parameter has had since the last call.
  std::int64_t take_optimizer_steps();
  /// Returns whether this one's ledger is to carry a checksum.
  bool count_synchronisation() { return advance(synchronisations_); }

  void compare(std::string_view op) const;
  /// An optimizer is about to use the gradient of `parameter`. If nothing has been synchronised
  /// since its last step, the gradient was set by hand, and now and then this compares.
  void before_optimizer_step(std::size_t parameter);
  /// The gradients of a step are being summed without a ledger. Now and then this compares.
  void before_other_synchronisation(std::string_view op);

  std::int64_t synchronisations() const { return synchronisations_; }
  void restore(std::int64_t synchronisations) { synchronisations_ = synchronisations; }

 private:
  bool advance(std::int64_t& counter) const;

  std::span<const NamedArray> parameters_;
  std::int64_t interval_;
  Group group_;
  std::vector<std::int64_t> optimizer_steps_;  ///< For each parameter.
  std::int64_t synchronisations_ = 0;
  std::int64_t other_synchronisations_ = 0;
  std::int64_t steps_by_hand_ = 0;
  std::int64_t steps_by_hand_in_a_row_ = 0;
};

}  // namespace lockstep::detail
