// metrics.jsonl is the source of truth. The event file is made anew from it at each start, so the
// two agree wherever a run was killed.
#include <fcntl.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <optional>
#include <utility>

#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/base/json.h>
#include <lockstep/train/logging/event_file.h>
#include <lockstep/train/metrics.h>

namespace lockstep::train {
namespace {

namespace fs = std::filesystem;
using detail::fail;
using detail::MetricPoint;

constexpr std::string_view event_file_prefix = "events.out.tfevents.";
constexpr std::string_view event_file_suffix = ".lockstep";
constexpr std::size_t longest_metric_line = 1 << 20;

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// JSON has no NaN or infinity. Python's float() and JavaScript's Number() read these words.
nlohmann::ordered_json metric_value_to_json(double value) {
  if (std::isfinite(value)) return value;
  if (std::isnan(value)) return "NaN";
  return value > 0 ? "Infinity" : "-Infinity";
}

double metric_value_from_json(const nlohmann::json& json) {
  if (json == "NaN") return NAN;
  if (json == "Infinity") return HUGE_VAL;
  if (json == "-Infinity") return -HUGE_VAL;
  return json.get<double>();
}

std::string metric_line(const MetricPoint& point) {
  const nlohmann::ordered_json json{{"step", point.step},
                                    {"name", point.name},
                                    {"value", metric_value_to_json(point.value)},
                                    {"time", point.time}};
  try {
    return json.dump() + "\n";
  } catch (const nlohmann::json::type_error&) {
    fail("Metrics: the name '{}' is not UTF-8", detail::printable(point.name));
  }
}

std::optional<MetricPoint> parse_metric_line(std::string_view line) {
  if (line.size() > longest_metric_line) return std::nullopt;
  try {
    const auto json = detail::parse_shallow_json(line);
    const auto step = json.at("step").get<std::int64_t>();
    const double value = metric_value_from_json(json.at("value"));
    const auto time = json.at("time").get<double>();
    return MetricPoint{step, json.at("name").get<std::string>(), value, time};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// What each of the two files keeps from earlier runs.
struct MetricHistory {
  std::string lines;
  std::string events;
};

/// Cuts the first line off `text`, with its end: LF, CR LF, CR, or none at the end of the text.
std::string_view take_line(std::string_view& text) {
  const std::size_t end = std::min(text.find_first_of("\r\n"), text.size());
  const std::string_view line = text.substr(0, end + (text.substr(end, 2) == "\r\n" ? 2 : 1));
  text.remove_prefix(line.size());
  return line;
}

/// Whether `line` is an unfinished metric, or the zeros that a power cut can leave of one.
bool is_torn(std::string_view line) {
  constexpr std::string_view start = R"({"step":)";
  if (line.ends_with('\n') || line.ends_with('\r')) return false;
  return start.starts_with(line.substr(0, std::min(line.find('\0'), start.size())));
}

MetricHistory metrics_before(std::int64_t first_step, const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored) || fs::is_empty(path, ignored)) return {};
  const std::string contents =
      detail::naming_file(path, [&] { return detail::file_contents(path); });

  MetricHistory history;
  std::int64_t unknown_lines = 0;
  for (std::string_view rest = contents; !rest.empty();) {
    const std::string_view line = take_line(rest);
    if (const auto point = parse_metric_line(line)) {
      if (point->step >= first_step) continue;
      history.events += detail::event_record(*point);
    } else {
      if (is_torn(line) || line.find_first_not_of(" \t\r\n") == std::string_view::npos) continue;
      ++unknown_lines;
    }
    history.lines += line;
    if (line.ends_with('\r')) history.lines.pop_back();
    if (!line.ends_with('\n')) history.lines += '\n';
  }
  if (unknown_lines > 0) {
    detail::warn(fmt::format(
        "{}: {} of its lines are not metrics, and are left as they are. A metric is one line of "
        "JSON, of at most {} bytes and {} levels",
        path.string(), unknown_lines, longest_metric_line, detail::deepest_json));
  }
  return history;
}

/// Old event files are emptied and not removed, since TensorBoard's Python reader stalls on a file
/// that has vanished.
void empty_own_event_files(const fs::path& folder) {
  for (const fs::path& path : fs::directory_iterator(folder)) {
    const std::string name = path.filename();
    if (name.starts_with(event_file_prefix) && name.ends_with(event_file_suffix)) {
      fs::resize_file(path, 0);
    }
  }
}

/// A file whose start replaces the old one atomically, and which then grows without buffering.
class GrowingFile {
 public:
  GrowingFile(fs::path path, std::string_view start) : path_(std::move(path)) {
    detail::save_text(path_, start);
    descriptor_ = detail::Descriptor(open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
    if (!descriptor_.is_open()) detail::naming_file(path_, [] { detail::fail_with_errno("open"); });
  }

  void append(std::string_view bytes) const {
    detail::naming_file(path_, [&] { detail::write_all(descriptor_, bytes); });
  }

 private:
  fs::path path_;
  detail::Descriptor descriptor_;
};

}  // namespace

struct Metrics::Files {
  GrowingFile lines;
  GrowingFile events;
};

Metrics::Metrics(const fs::path& folder, std::int64_t first_step, const Group& group) {
  if (first_step < 0) fail("Metrics: there is no step {} to start from", first_step);
  if (group.rank() != 0) return;
  try {
    fs::create_directories(folder);
    empty_own_event_files(folder);
  } catch (const fs::filesystem_error& error) {
    fail("{}: cannot keep metrics in this folder: {}", folder.string(), error.code().message());
  }
  const fs::path lines_path = folder / "metrics.jsonl";
  const MetricHistory history = metrics_before(first_step, lines_path);
  const double now = wall_time();
  // TensorBoard moves on to a file whose name sorts after the one that it was reading.
  const std::string name = fmt::format("{}{:.6f}{}", event_file_prefix, now, event_file_suffix);
  GrowingFile lines(lines_path, history.lines);
  GrowingFile events(folder / name, detail::event_file_start(now) + history.events);
  files_ = std::make_unique<Files>(Files{std::move(lines), std::move(events)});
}

Metrics::Metrics(Metrics&&) noexcept = default;
Metrics& Metrics::operator=(Metrics&&) noexcept = default;
Metrics::~Metrics() = default;

void Metrics::write(std::int64_t step, std::string_view name, double value) {
  if (name.empty()) fail("Metrics: the value {} at step {} has no name", value, step);
  if (step < 0) fail("Metrics: there is no step {} for '{}'", step, detail::printable(name));
  const MetricPoint point{step, std::string(name), value, wall_time()};
  const std::string line = metric_line(point);  // On every rank, so that all refuse a bad name.
  if (!files_) return;
  files_->lines.append(line);
  files_->events.append(detail::event_record(point));
}

}  // namespace lockstep::train
