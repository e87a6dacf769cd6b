// What a job under `lockstep run` remembers of its saved states from one restart to the next. It is
// kept in the launcher's folder on each machine, so it is still there when the states are not.
#pragma once

#include <cstdint>
#include <filesystem>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// Notes that `folder` holds a state of `step`. It does nothing under another launcher.
void record_saved_step(const std::filesystem::path& folder, std::int64_t step);

/// A collective, for a folder with no state. Throws if any rank's machine noted one there before
/// the latest restart.
void refuse_lost_states(const std::filesystem::path& folder, const Group&);

}  // namespace lockstep::detail
