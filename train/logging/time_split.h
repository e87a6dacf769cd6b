#pragma once

#include <span>
#include <string>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// Where the seconds of a mean step of a mean rank went. The rank that is held up least in a step
/// is its slowest: all that holds that one up is communication, and the others also wait for it.
struct TimeSplit {
  double compute = 0;
  double communication = 0;
  double waiting = 0;
  int slowest_rank = 0;
};

/// A collective. For each of one or more steps: how long it took here, and for how much of that
/// this rank was held up.
TimeSplit split_time(const Group&, std::span<const double> seconds,
                     std::span<const double> held_up);

std::string to_string(const TimeSplit&);

}  // namespace lockstep::detail
