#include <lockstep/launcher/run/job/restart_policy.h>

namespace lockstep::launcher {

void RestartPolicy::note_training(const std::vector<Machine>& machines) {
  for (const Machine& machine : machines) proven_.insert(machine.id);
}

std::optional<std::size_t> RestartPolicy::newcomer_at_fault(
    const Outcome& outcome, const std::vector<Machine>& machines) const {
  if (outcome.was_killed || proven_.empty()) return std::nullopt;
  std::optional<std::size_t> latest;
  int first_rank = 0;
  for (std::size_t place = 0; place < machines.size(); first_rank += machines[place++].ranks) {
    // The first is the coordinator's, which cannot leave.
    if (place == 0 || proven_.contains(machines[place].id)) continue;
    if (outcome.rank >= first_rank && outcome.rank < first_rank + machines[place].ranks)
      return place;
    latest = place;
  }
  return latest;
}

bool RestartPolicy::forgives(const Outcome& outcome) {
  constexpr int most_forgiven = 10;
  return outcome.may_be_network && forgiven_++ < most_forgiven;
}

}  // namespace lockstep::launcher
