#pragma once

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// The lowest rank of the group that is on this rank's machine.
int first_rank_on_machine(const Group&);

}  // namespace lockstep::detail
