#include <fcntl.h>
#include <nlohmann/json.hpp>

#include <charconv>

#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/comm/control/failure.h>

namespace lockstep::detail::control {
namespace {

void write_line(const Descriptor& file, const std::string& path, const std::string& line) {
  try {
    write_all(file, line + '\n');
  } catch (const Error& error) {
    warn(fmt::format("{}: {}", path, error.what()));
  }
}

}  // namespace

void record_failure(const Failure& failure) {
  const auto path = environment_text("LOCKSTEP_FAILURE_FILE");
  if (!path) return;
  const Descriptor file(open(path->c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (!file.is_open()) return;
  const nlohmann::json record{
      {"rank", failure.rank}, {"kind", failure.kind}, {"text", failure.text}};
  write_line(file, *path, record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

void record_first_cause(const Failure& failure) {
  const auto path = environment_text("LOCKSTEP_VERDICT_FILE");
  if (!path) return;
  const Descriptor file(open(path->c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file.is_open()) return;
  record_failure(failure);  // First, so that a launcher which finds the text finds the value too.
  write_line(file, *path, failure.text);
}

std::optional<Failure> parse_failure_record(const std::string& line) {
  try {
    const nlohmann::json record = nlohmann::json::parse(line);
    return Failure{record.at("rank").get<int>(), record.at("kind").get<Failure::Kind>(),
                   record.at("text").get<std::string>()};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

Failure parse_script_verdict(const std::string& text) {
  constexpr std::string_view word = "rank ";
  Failure failure{.text = text};
  for (std::size_t at = text.find(word); at != text.npos; at = text.find(word, at + 1)) {
    const char* digits = text.data() + at + word.size();
    if (std::from_chars(digits, text.data() + text.size(), failure.rank).ptr != digits) break;
  }
  return failure;
}

}  // namespace lockstep::detail::control
