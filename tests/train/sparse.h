#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string_view>

namespace lockstep::test {

/// Adds `hole` zeros, which take no room on the disk, and then `bytes`.
inline void append_after_hole(const std::filesystem::path& path, std::uint64_t hole,
                              std::string_view bytes) {
  std::filesystem::resize_file(path, std::filesystem::file_size(path) + hole);
  std::ofstream(path, std::ios::binary | std::ios::app) << bytes;
}

}  // namespace lockstep::test
