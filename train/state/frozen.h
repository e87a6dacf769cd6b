#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <lockstep/nn/module.h>

namespace lockstep::detail {

/// A module's state, with a checksum in place of each parameter that was frozen when this object
/// was made, and has not changed since.
class StateWithoutFrozen {
 public:
  explicit StateWithoutFrozen(nn::Module&);

  std::map<std::string, Array> state_dict();
  /// Refuses a state that was saved beside other frozen values than the module has.
  void load_state_dict(std::map<std::string, Array>);

 private:
  struct Frozen {
    Tensor parameter;
    std::uint64_t version;
    std::optional<std::int64_t> checksum = {};  ///< Computed when it is first needed.
  };

  nn::Module& module_;
  std::map<const void*, Frozen> frozen_;  ///< By the address of the values, so that ties are seen.
};

}  // namespace lockstep::detail
