#include <unistd.h>

#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>

namespace lockstep::detail {

std::optional<std::string> environment_text(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return std::nullopt;
  return text;
}

std::optional<double> environment_number(const char* name) {
  const auto text = environment_text(name);
  if (!text) return std::nullopt;
  double value = 0;
  const char* end = text->data() + text->size();
  const auto [stop, problem] = std::from_chars(text->data(), end, value);
  if (problem != std::errc() || stop != end || !std::isfinite(value) || value < 0) {
    fail("{}: '{}' is not a number of at least 0", name, *text);
  }
  return value;
}

void warn(std::string_view message) {
  std::fputs(fmt::format("lockstep: warning: {}\n", message).c_str(), stderr);
}

std::uint64_t process_status(int pid, std::string_view field, int base) {
  const std::string label = fmt::format("{}:", field);
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(label)) return std::stoull(line.substr(label.size()), nullptr, base);
  }
  return 0;
}

std::int64_t peak_rss_kib() { return static_cast<std::int64_t>(process_status(getpid(), "VmHWM")); }

}  // namespace lockstep::detail
