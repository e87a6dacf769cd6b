#include <algorithm>

#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/core/machines.h>

namespace lockstep::detail {

int first_rank_on_machine(const Group& group) {
  const std::vector<int>& machines = GroupAccess::state(group).machines;
  return static_cast<int>(std::ranges::find(machines, machines[group.rank()]) - machines.begin());
}

}  // namespace lockstep::detail
