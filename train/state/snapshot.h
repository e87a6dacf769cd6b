#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include <lockstep/array/array.h>

namespace lockstep::detail {

using NamedArrays = std::map<std::string, Array>;

/// One saved state, in the memory of rank 0.
struct Snapshot {
  std::int64_t step = 0;
  int ranks = 1;
  std::map<std::string, std::string> settings;
  std::set<std::string> parts;
  NamedArrays arrays;       ///< Of rank 0, as "PART/NAME".
  NamedArrays differences;  ///< Of the others, as "RANK/own/PART/NAME" or "RANK/absent/PART/NAME".
};

/// The arrays whose names start with "FOLDER/", without that start.
inline NamedArrays arrays_under(const std::string& folder, const NamedArrays& arrays) {
  const std::string prefix = folder + '/';
  NamedArrays found;
  for (auto entry = arrays.lower_bound(prefix);
       entry != arrays.end() && entry->first.starts_with(prefix); ++entry) {
    found.emplace(entry->first.substr(prefix.size()), entry->second);
  }
  return found;
}

/// The reverse of arrays_under().
inline void put_under(const std::string& folder, const NamedArrays& arrays, NamedArrays& into) {
  const std::string prefix = folder + '/';
  for (const auto& [name, array] : arrays) into.emplace(prefix + name, array);
}

}  // namespace lockstep::detail
