#pragma once

#include <functional>
#include <string>

#include <lockstep/train/options.h>

namespace lockstep::train {

struct Program {
  std::string description;  ///< The first line of --help.
  Options defaults;
  std::function<void(const Options&)> body;
};

/// All that main() has to do: reads the flags, applies the seed and the number of threads, and
/// calls the body. A failure is printed once for the whole job. Returns the exit code: 0, 1 for a
/// failure, 2 for a bad flag, or Stopped::exit_code.
[[nodiscard]] int run_program(int argc, const char* const* argv, const Program&);

}  // namespace lockstep::train
