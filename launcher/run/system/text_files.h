#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <string>

#include <lockstep/base/file.h>

namespace lockstep::launcher {

/// Children do not inherit it, and it never becomes the controlling terminal.
inline detail::Descriptor open_file(const std::filesystem::path& path, int flags) {
  detail::Descriptor file(open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY, 0666));
  if (!file.is_open()) detail::naming_file(path, [] { detail::fail_with_errno("open"); });
  return file;
}

/// What one read gives. Empty at the end, on an error, or if it would have to wait.
inline std::string read_some(const detail::Descriptor& file) {
  std::array<char, 1 << 16> buffer;
  const ssize_t count = read(file.number(), buffer.data(), buffer.size());
  return count > 0 ? std::string(buffer.data(), static_cast<std::size_t>(count)) : std::string();
}

/// Empty if it cannot be read, as when a process in /proc has gone.
inline std::string read_text(const std::filesystem::path& path) {
  const detail::Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  for (std::string part; !(part = read_some(file)).empty();) text += part;
  return text;
}

inline std::string trimmed(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(blanks) + 1 - first));
}

}  // namespace lockstep::launcher
