// How a new group is made, inside one collective of its parent.

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>

#include <lockstep/comm/core/group_state.h>

namespace lockstep::detail {
namespace {

/// What each rank of the parent tells the others.
struct Applicant {
  Address address{};
  int color = 0;
  int machine = 0;
  bool shares_memory = false;

  bool is_neighbour_of(const Applicant& other) const {
    return shares_memory && other.shares_memory && color == other.color && machine == other.machine;
  }
};

Charter draw_up_charter(GroupState& parent, int color, const GroupOptions& options) {
  Link& link = parent.link;
  const std::shared_ptr<Network>& network = link.network();
  if (!network) return {.options = options};

  const auto channel = network->open_channel();
  const Applicant own{.address = {network->rank(), channel->tag},
                      .color = color,
                      .machine = options.machine.value_or(parent.machines[link.rank()]),
                      .shares_memory = options.share_memory};
  const std::vector<Applicant> applicants = all_gather_values(link, own);

  std::vector<int> neighbours;
  for (int rank = 0; rank < link.size(); ++rank) {
    if (rank == link.rank() || own.is_neighbour_of(applicants[rank])) neighbours.push_back(rank);
  }
  const Sharing sharing =
      share_memory(link, neighbours, NodeGroup::board_bytes(options.chunk_bytes), options);

  Charter charter{network, channel, {}, {}, sharing.memory, options};
  std::vector<Address> members;
  std::map<int, int> leader_on_machine;
  for (int rank = 0; rank < link.size(); ++rank) {
    const Applicant& member = applicants[rank];
    if (member.color != color) continue;
    int leader = static_cast<int>(members.size());
    if (member.shares_memory && !sharing.refused[rank]) {
      leader = leader_on_machine.try_emplace(member.machine, leader).first->second;
    }
    members.push_back(member.address);
    charter.machines.push_back(member.machine);
    charter.leaders.push_back(leader);
  }
  network->connect(*channel, std::move(members));
  return charter;
}

}  // namespace

Group form_group(GroupState& parent, Call::Kind kind, int color, const GroupOptions& options) {
  Charter charter;
  parent.run(Call{kind}, [&] {
    charter = draw_up_charter(parent, color, options);
    charter.creator = parent.queue->caller();
  });
  return GroupAccess::make(charter);
}

Group found_group(const std::shared_ptr<Network>& network, const GroupOptions& options) {
  // Setting up shared memory takes messages, so a group that shares none comes first.
  std::vector<int> everyone_alone(network->size());
  std::iota(everyone_alone.begin(), everyone_alone.end(), 0);
  GroupState founder({.network = network,
                      .channel = network->founding_channel(),
                      .machines = network->topology().machines,
                      .leaders = everyone_alone,
                      .options = options});
  return form_group(founder, Call::Kind::start, 0, options);
}

Group duplicate_for_any_thread(const Group& group) {
  GroupOptions options = GroupAccess::state(group).options;
  options.check_threads = false;
  return duplicate_with(group, options);
}

Group duplicate_with(const Group& group, const GroupOptions& options) {
  return form_group(GroupAccess::state(group), Call::Kind::duplicate, 0, options);
}

}  // namespace lockstep::detail
