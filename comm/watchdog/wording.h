// Phrases that the watchdog's messages and `lockstep status` share.
#pragma once

#include <string>
#include <vector>

#include <lockstep/comm/control/heartbeat.h>

namespace lockstep::detail::watchdog {

/// The Reducer that is at work, or else the oldest. Null if there is none.
const ReducerReport* reducer_at_work(const Heartbeat&);
/// "ended", "section", "backward", "synchronising", "collective" or "computing".
std::string phase_of(const Heartbeat&);
/// As in "'fc.weight', 'fc.bias' and 3 more".
std::string name_parameters(const ReducerReport&);
/// As in "host a, pid 12, step 7, last collective barrier() as collective 3".
std::string whereabouts_of(const Heartbeat&);
/// As in "rank 1, rank 4 and 30 more".
std::string name_ranks(const std::vector<int>&);
/// The first few sentences on one line, and the number of the others.
std::string join_sentences(const std::vector<std::string>&);
/// With control characters replaced, so that a name cannot steer a terminal or forge a line.
std::string for_terminal(std::string text);

}  // namespace lockstep::detail::watchdog
