#pragma once

#include <lockstep/base/scoped.h>

namespace lockstep::detail {

/// While one lives, a sharded optimizer's state_dict() on this thread returns sharded arrays. So a
/// save can write each rank's slices, and need not gather them all first.
class SlicedStateView {
 public:
  static bool is_active() { return is_active_; }

 private:
  static inline thread_local bool is_active_ = false;
  Scoped<bool> active_{is_active_, true};
};

}  // namespace lockstep::detail
