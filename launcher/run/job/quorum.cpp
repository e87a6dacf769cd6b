#include <fmt/format.h>

#include <algorithm>

#include <lockstep/launcher/run/job/quorum.h>

namespace lockstep::launcher {

void Quorum::adopt(const launch::Succession& succession) {
  lists_ = {{succession, true}};
  unconfirmed_.clear();
}

void Quorum::propose(const launch::Succession& succession) {
  lists_.push_back({succession, false});
  unconfirmed_.clear();
  for (const auto& machine : succession.machines()) unconfirmed_.insert(machine.id());
}

void Quorum::confirm(std::uint64_t machine, int serial) {
  if (serial != latest().serial() || unconfirmed_.erase(machine) == 0 || !unconfirmed_.empty())
    return;
  lists_.erase(lists_.begin(), lists_.end() - 1);
}

const launch::Succession& Quorum::latest() const {
  return lists_.empty() ? launch::Succession::default_instance() : lists_.back().succession;
}

std::optional<std::string> Quorum::objection_to(
    const std::vector<const launch::Join*>& present) const {
  for (const auto& [succession, is_adopted] : lists_) {
    const auto& machines = succession.machines();
    const auto votes =
        std::ranges::count_if(machines, [&](const launch::Succession::Machine& machine) {
          // A launcher that has been started again is known by its host's name, if no other has
          // that.
          const bool is_unique =
              std::ranges::count(machines, machine.host(), &launch::Succession::Machine::host) == 1;
          return departed_.contains(machine.id()) ||
                 std::ranges::any_of(present, [&](const launch::Join* join) {
                   return join->id() == machine.id() ||
                          (is_unique && join->host() == machine.host());
                 });
        });
    if (2 * votes >= machines.size() + (is_adopted ? 1 : 0)) continue;
    return fmt::format("{} of the {} machines that the job had are here", votes, machines.size());
  }
  return std::nullopt;
}

bool allows_takeover(const launch::Succession& succession, int min_machines) {
  const int others = succession.machines_size() - 1;
  return 2 * others > succession.machines_size() && others >= min_machines;
}

}  // namespace lockstep::launcher
