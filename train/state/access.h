// What Run needs of a SavedState beyond its public interface.
#pragma once

#include <functional>
#include <string>

#include <lockstep/train/state/saved_state.h>

namespace lockstep::detail {

struct SavedStateAccess {
  /// For a value that is the same on all ranks. A mark keeps the very array that `get` returns.
  static void add_replicated_value(train::SavedState&, const std::string& name,
                                   std::function<Array()> get,
                                   std::function<void(const Array&)> set);
  /// Whether mark() does anything.
  static bool takes_marks(const train::SavedState&);
  /// The state is unsound, or has just been saved, so no failure is to save it from here on.
  static void cancel_emergency_save(train::SavedState&);
};

}  // namespace lockstep::detail
