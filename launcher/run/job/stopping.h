// A rank may be a script, and the program that trains somewhere below it.
#pragma once

#include <sys/types.h>

#include <vector>

namespace lockstep::launcher {

/// Those of the rank's processes that handle SIGUSR1.
std::vector<pid_t> savers_of(pid_t rank);
/// Sends it to all of the rank's processes.
void signal_rank(pid_t rank, int signal);

}  // namespace lockstep::launcher
