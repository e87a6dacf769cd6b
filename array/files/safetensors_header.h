// The header of a safetensors file is JSON, with offsets counted from the start of the data:
//
//   {"__metadata__":{"key":"value"},"bias":{"dtype":"F32","shape":[3],"data_offsets":[0,12]}}
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/array/files/elements.h>

namespace lockstep::detail {

struct SafetensorsHeader {
  struct Entry {
    std::string name;
    StoredType type;
    Shape shape;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
  };

  std::map<std::string, std::string> metadata;
  std::vector<Entry> entries;  ///< In the order of their data, which has no holes.

  std::uint64_t data_bytes() const { return entries.empty() ? 0 : entries.back().end; }
};

SafetensorsHeader parse_safetensors_header(std::string_view json);
/// Checks all that can be wrong with the file, and leaves it at the start of the data.
SafetensorsHeader read_safetensors_header(InputFile&);

/// Orders the arrays as the reference writer does, which keeps each aligned to its element.
SafetensorsHeader lay_out_safetensors(const std::map<std::string, Array>&,
                                      const std::map<std::string, std::string>& metadata);
std::string to_json(const SafetensorsHeader&);

}  // namespace lockstep::detail
