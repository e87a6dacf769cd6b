#pragma once

#include <string>
#include <vector>

namespace lockstep::detail {

/// The stack at the moment of construction. Names are looked up only if they are asked for.
class CallSite {
 public:
  CallSite();
  /// The innermost frames outside this library, a line each: with file and line where the program
  /// has debug information and addr2line is installed, and otherwise as binary and offset.
  std::string describe() const;

 private:
  std::vector<void*> frames_;
};

}  // namespace lockstep::detail
