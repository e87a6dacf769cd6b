#pragma once

#include <filesystem>

namespace lockstep::test {

/// Fixtures are found beside the binary, so that the tests can be carried to another machine.
inline std::filesystem::path fixture_path(const std::filesystem::path& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "fixtures" / name;
}

}  // namespace lockstep::test
