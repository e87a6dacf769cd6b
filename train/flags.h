#pragma once

#include <string>
#include <variant>

#include <lockstep/train/options.h>

namespace lockstep::detail {

struct Help {
  std::string text;
};

/// The defaults as the command line changes them. A bad flag is an Error that names it.
std::variant<train::Options, Help> parse_flags(int argc, const char* const* argv,
                                               const std::string& description,
                                               const train::Options& defaults);

}  // namespace lockstep::detail
