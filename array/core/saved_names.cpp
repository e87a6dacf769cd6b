#include <cstdint>
#include <map>
#include <string_view>
#include <utility>

#include <lockstep/array/core/saved_names.h>
#include <lockstep/base/fail.h>

namespace lockstep::detail {

Array pack_names(std::span<const std::string> names) {
  std::vector<std::uint8_t> bytes;
  for (const std::string& name : names) {
    bytes.insert(bytes.end(), name.begin(), name.end());
    bytes.push_back(0);
  }
  return Array::from_vector(bytes, {std::ssize(bytes)});
}

std::vector<std::string> unpack_names(const Array& packed) {
  std::vector<std::string> names;
  std::string name;
  for (const std::uint8_t byte : packed.to_vector<std::uint8_t>()) {
    if (byte == 0) {
      names.push_back(std::exchange(name, {}));
    } else {
      name += static_cast<char>(byte);
    }
  }
  return names;
}

std::vector<std::size_t> saved_positions(std::span<const std::string> saved,
                                         std::span<const std::string> own) {
  if (saved.size() != own.size()) {
    fail("the state names {} parameters, but there are {}", saved.size(), own.size());
  }
  std::multimap<std::string_view, std::size_t> unclaimed;
  for (std::size_t index = 0; index < saved.size(); ++index) unclaimed.emplace(saved[index], index);

  std::vector<std::size_t> positions(own.size());
  std::vector<bool> is_claimed(saved.size());
  std::vector<std::size_t> unmatched;
  for (std::size_t index = 0; index < own.size(); ++index) {
    const auto match = unclaimed.lower_bound(own[index]);
    if (match == unclaimed.end() || match->first != own[index]) {
      unmatched.push_back(index);
      continue;
    }
    positions[index] = match->second;
    is_claimed[match->second] = true;
    unclaimed.erase(match);
  }
  std::size_t next = 0;
  for (const std::size_t index : unmatched) {
    while (is_claimed[next]) ++next;
    positions[index] = next++;
  }
  return positions;
}

}  // namespace lockstep::detail
