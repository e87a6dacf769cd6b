#include <algorithm>
#include <functional>
#include <sstream>
#include <string_view>

#include <lockstep/array/core/format.h>
#include <lockstep/comm/watchdog/rank_state.h>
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

/// Each rank's numbers, one after another.
std::vector<std::int64_t> gather_numbers(const Group& group, const std::vector<std::int64_t>& own) {
  return group.all_gather(Array::from_vector(own, {std::ssize(own)})).to_vector<std::int64_t>();
}

std::string describe_steps(const Group& group, std::int64_t own) {
  const std::vector<std::int64_t> steps = gather_numbers(group, {own});
  const auto ahead = std::ranges::max_element(steps);
  const auto behind = std::ranges::min_element(steps);
  return fmt::format(
      "the ranks are out of step: since the last synchronisation, rank {} has taken {} optimizer "
      "steps and rank {} has taken {}. A rank whose loss may reach no parameter must call "
      "DistributedDataParallel::backward",
      ahead - steps.begin(), *ahead, behind - steps.begin(), *behind);
}

}  // namespace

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
  const std::vector<std::int64_t> hashes = gather_numbers(group, {hash_of(text)});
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

std::int64_t checksum(std::span<const NamedArray> arrays) {
  const std::vector<std::int64_t> hashes = hashes_of(arrays);
  return hash_of({reinterpret_cast<const char*>(hashes.data()), std::span(hashes).size_bytes()});
}

std::optional<std::string> find_divergence(const Group& group,
                                           std::span<const NamedArray> parameters) {
  const std::vector<std::int64_t> hashes = gather_numbers(group, hashes_of(parameters));
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    for (int rank = 1; rank < group.size(); ++rank) {
      if (hashes[rank * parameters.size() + index] == hashes[index]) continue;
      return fmt::format(
          "the replicas differ, first in '{}', between rank 0 and rank {}. Change a parameter or "
          "its gradient alike on every rank, or list it in DdpOptions::local",
          parameters[index].name, rank);
    }
  }
  return std::nullopt;
}

std::optional<std::string> find_fault(const Group& group, const Ledger& ledger,
                                      const Testimony& own,
                                      std::span<const NamedArray> parameters) {
  using enum Ledger::Figure;
  const auto on_any_rank = [&](Ledger::Figure figure) { return ledger.get(figure).highest > 0; };
  const auto differs = [&](Ledger::Figure figure) {
    return ledger.get(figure).lowest != ledger.get(figure).highest;
  };
  if (on_any_rank(failed)) {
    const std::string complaint =
        own.failure ? fmt::format("'{}' ({})", *own.failure, watchdog::whereabouts()) : "";
    return first_complaint(group, complaint, "failed");
  }
  if (differs(steps)) return describe_steps(group, own.steps);
  if (differs(checksum)) {
    return find_divergence(group, parameters)
        .value_or("the replicas differ: a parameter was being changed during backward");
  }
  if (on_any_rank(plain) && on_any_rank(weighed)) {
    return "some passes since the last synchronisation came with a count and some with none, so "
           "they cannot be weighed against each other. Use DistributedDataParallel::backward for "
           "all";
  }
  return std::nullopt;
}

}  // namespace lockstep::detail
