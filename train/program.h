#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include <lockstep/train/options.h>

namespace lockstep::train {

/// A flag of the program's own. It takes the place of a standard flag of the same name.
struct Flag {
  std::string name;  ///< As in "--layers".
  /// Holds the default, and gets the value. A bool takes no value: the flag makes it true.
  std::variant<bool*, std::int64_t*, double*, std::string*, std::filesystem::path*> variable;
  std::string help;
};

struct Program {
  std::string description;  ///< The first line of --help.
  Options defaults;
  std::function<void(const Options&)> body;
  std::vector<Flag> flags = {};
};

/// All that main() has to do: reads the flags, applies the seed and the number of threads, and
/// calls the body. A failure is printed once for the whole job. Returns the exit code: 0, 1 for a
/// failure, 2 for a bad flag, or Stopped::exit_code.
[[nodiscard]] int run_program(int argc, const char* const* argv, const Program&);

/// A path, and the flag by which the user gave it.
struct FlagPath {
  std::string flag;
  std::filesystem::path path;
};

/// Throws if an output would overwrite an input or another output, among those of the options and
/// these further ones. run_program() and Run check the flags, so only a program that derives more
/// paths from them need call it. An input may be a folder.
void require_separate_files(const Options&, const std::vector<FlagPath>& inputs,
                            const std::vector<FlagPath>& outputs = {});

}  // namespace lockstep::train
