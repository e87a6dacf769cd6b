// The limit on nesting in every JSON file that the library reads.
#pragma once

#include <nlohmann/json.hpp>

#include <string_view>

#include <lockstep/base/fail.h>

namespace lockstep::detail {

/// Copying, comparing and printing a value are recursive, so a deep one could overflow the stack.
constexpr int deepest_json = 64;

/// Call it on entering an array or object that lies inside `depth` others.
inline void require_json_depth(int depth) {
  if (depth >= deepest_json) fail("its JSON is nested deeper than {} levels", deepest_json);
}

/// Throws Error if the text is nested too deeply, and nlohmann's exceptions if it is not JSON.
inline nlohmann::json parse_shallow_json(std::string_view text) {
  using Json = nlohmann::json;
  using Parsed = Json::parse_event_t;
  // This pass keeps nothing, since keeping values through a callback takes quadratic time.
  const Json nothing = Json::parse(text, [](int depth, Parsed event, const Json& /*value*/) {
    if (event == Parsed::array_start || event == Parsed::object_start) require_json_depth(depth);
    return false;
  });
  return Json::parse(text);
}

}  // namespace lockstep::detail
