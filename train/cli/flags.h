#pragma once

#include <string>
#include <variant>
#include <vector>

#include <lockstep/train/program.h>

namespace lockstep::detail {

struct Help {
  std::string text;
};

/// The defaults as the command line changes them. A bad flag is an Error that names it.
std::variant<train::Options, Help> parse_flags(int argc, const char* const* argv,
                                               const std::string& description,
                                               const train::Options& defaults,
                                               const std::vector<train::Flag>& own = {});

}  // namespace lockstep::detail
