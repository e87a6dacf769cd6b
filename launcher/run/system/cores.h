#pragma once

#include <vector>

namespace lockstep::launcher {

/// Cuts the processors that this process may use into one run for each rank, keeping those of a
/// socket and of a core together. Empty if there are more ranks than processors.
std::vector<std::vector<int>> share_out_processors(int ranks);

/// For this process and those that it starts.
void bind_to(const std::vector<int>& processors);

}  // namespace lockstep::launcher
