#pragma once

#include <lockstep/base/scoped.h>

namespace lockstep::detail {

/// While one lives, a sharded optimizer's state_dict() on this thread returns sharded arrays. So a
/// save can write each rank's slices, and need not gather them all first.
class SlicedStateView {
 public:
  static bool is_active() { return active_on_this_thread; }

 private:
  static inline thread_local bool active_on_this_thread = false;
  Scoped<bool> active_{active_on_this_thread, true};
};

}  // namespace lockstep::detail
