// Lets the host of the library, such as Python on Ctrl-C, end a wait for other ranks.
#pragma once

#include <lockstep/base/polling.h>

namespace lockstep::detail {

inline constexpr Seconds between_interruption_checks{0.05};

/// A thread that waits in a group calls `check` now and then, with no lock held. If that returns
/// true, the group is aborted, since the other ranks may be in the middle of the collective.
void set_interruption_check(bool (*check)());
/// The answer of the check, or false if this thread has asked only a moment ago.
bool is_interrupted();

}  // namespace lockstep::detail
