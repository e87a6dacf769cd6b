// The hidden subcommands that mpirun starts: one in place of each rank, and one in place of ssh.
#pragma once

#include <string>
#include <vector>

namespace lockstep::launcher {

inline constexpr const char* rank_command = "stand-in-for-rank";
inline constexpr const char* shell_command = "stand-in-for-ssh";

/// Starts the program as the agent has planned, and tells the agent how it ended.
int stand_in_for_rank();
/// Hands HOST COMMAND... to the agent, which has it run on that machine.
int stand_in_for_ssh(const std::vector<std::string>& words);

}  // namespace lockstep::launcher
