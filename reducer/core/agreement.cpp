#include <algorithm>
#include <atomic>
#include <bit>
#include <functional>
#include <sstream>
#include <string_view>

#include <lockstep/array/core/format.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/reducer/core/agreement.h>

namespace lockstep::detail {
namespace {

std::int64_t hash_of(std::string_view bytes) {
  return static_cast<std::int64_t>(std::hash<std::string_view>()(bytes));
}

std::vector<std::int64_t> hashes_of(std::span<const NamedArray> arrays) {
  std::vector<std::int64_t> hashes;
  for (const auto& [name, values] : arrays) {
    const Array plain = values.to(Device()).contiguous();
    hashes.push_back(hash_of({plain.data<const char>(), plain.nbytes()}));
  }
  return hashes;
}

}  // namespace

std::vector<std::int64_t> all_gather_numbers(const Group& group,
                                             const std::vector<std::int64_t>& own) {
  return group.all_gather(Array::from_vector(own, {std::ssize(own)})).to_vector<std::int64_t>();
}

std::vector<bool> on_any_rank(const Group& group, const std::vector<bool>& own) {
  const Array flags = Array::from_vector(own, {std::ssize(own)});
  group.all_reduce(flags, ReduceOp::max);
  return flags.to_vector<bool>();
}

std::optional<std::string> first_complaint(const Group& group, const std::string& own,
                                           std::string_view verb) {
  const std::vector<std::string> texts = all_gather_text(group, own);
  const auto found = std::ranges::find_if_not(texts, &std::string::empty);
  if (found == texts.end()) return std::nullopt;
  return fmt::format("rank {} {}: {}", found - texts.begin(), verb, *found);
}

void require_same_lines(std::string_view op, std::string_view what, const Group& group,
                        const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text += line + '\0';
  const std::vector<std::int64_t> hashes = all_gather_numbers(group, {hash_of(text)});
  const auto other = std::ranges::find_if(hashes, [&](auto hash) { return hash != hashes[0]; });
  if (other == hashes.end()) return;

  const auto rank = other - hashes.begin();
  const auto texts = all_gather_text(group, group.rank() == 0 || group.rank() == rank ? text : "");
  std::istringstream ours(texts[0]);
  std::istringstream theirs(texts[rank]);
  const auto next_line = [](std::istream& in) {
    std::string line;
    return std::getline(in, line, '\0') ? line : "nothing more";
  };
  while (ours || theirs) {
    const std::string expected = next_line(ours);
    const std::string found = next_line(theirs);
    if (expected == found) continue;
    fail("{}: the ranks' {} differ: where rank 0 has {}, rank {} has {}", op, what, expected, rank,
         found);
  }
}

void require_same_model(std::string_view op, const Group& group,
                        const std::vector<std::string>& lines, const std::string& problem) {
  if (const auto complaint = first_complaint(group, problem, "cannot wrap its module")) {
    fail("{}: {}", op, *complaint);
  }
  require_same_lines(op, "modules", group, lines);
}

std::int64_t checksum_of(std::span<const NamedArray> arrays) {
  const std::vector<std::int64_t> hashes = hashes_of(arrays);
  return hash_of({reinterpret_cast<const char*>(hashes.data()), std::span(hashes).size_bytes()});
}

namespace {
std::atomic<std::uint64_t> divergence_count = 0;
}  // namespace

std::uint64_t divergences_found() { return divergence_count; }

std::optional<std::string> find_divergence(const Group& group,
                                           std::span<const NamedArray> parameters) {
  const std::vector<std::int64_t> hashes = all_gather_numbers(group, hashes_of(parameters));
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    for (int rank = 1; rank < group.size(); ++rank) {
      if (hashes[rank * parameters.size() + index] == hashes[index]) continue;
      ++divergence_count;
      return fmt::format(
          "the replicas differ, first in '{}', between rank 0 and rank {}. Change a parameter or "
          "its gradient alike on every rank, or list it in DdpOptions::local",
          parameters[index].name, rank);
    }
  }
  return std::nullopt;
}

/// Adds one to `counter`, and says whether the replicas are then due to be compared. Before the
/// first interval that is at 2, 4, 8 and so on, so that a short run is checked too.
bool ReplicaCheck::advance(std::int64_t& counter) const {
  if (interval_ <= 0 || group_.size() == 1) return false;
  if (++counter % interval_ == 0) return true;
  return counter > 1 && counter < interval_ &&
         std::has_single_bit(static_cast<std::uint64_t>(counter));
}

std::int64_t ReplicaCheck::take_optimizer_steps() {
  std::int64_t most = 0;
  for (std::int64_t& steps : optimizer_steps_) most = std::max(most, std::exchange(steps, 0));
  steps_by_hand_in_a_row_ = 0;
  return most;
}

void ReplicaCheck::compare(std::string_view op) const {
  if (group_.size() == 1) return;
  const KeepFailuresDeferred since_others_wait;
  if (const auto fault = find_divergence(group_, parameters_)) {
    fail<GroupError>("{}: {}", op, *fault);
  }
}

void ReplicaCheck::before_optimizer_step(std::size_t parameter) {
  // An optimizer calls this for each of its parameters, and only the first call counts.
  if (optimizer_steps_[parameter] <= steps_by_hand_in_a_row_) return;
  steps_by_hand_in_a_row_ = optimizer_steps_[parameter];
  if (advance(steps_by_hand_)) compare("step");
}

void ReplicaCheck::before_other_synchronisation(std::string_view op) {
  take_optimizer_steps();
  if (advance(other_synchronisations_)) compare(op);
}

}  // namespace lockstep::detail
