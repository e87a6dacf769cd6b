// Writes Chrome's Trace Event Format, with a process for each rank.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include <lockstep/array/core/format.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/base/timeline.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/train/core/collectives.h>
#include <lockstep/train/trace.h>

namespace lockstep::train {
namespace {

using detail::SpanKind;
using detail::SpanRecord;

/// About 100 MB of JSON, which Perfetto still opens in a browser.
constexpr std::size_t most_spans_in_a_trace = 1'000'000;
constexpr std::size_t least_spans_of_a_rank = 2000;

std::int64_t nanoseconds_of(detail::TimelineClock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

/// Time 0 of the trace: when the first rank of this machine left a barrier. Ranks of one machine
/// share a clock and agree exactly, and machines leave a barrier at nearly the same moment.
std::int64_t agree_on_origin(const Group& group) {
  group.barrier();
  const auto all = detail::all_gather_number(group, nanoseconds_of(detail::TimelineClock::now()));
  return all[detail::first_rank_on_machine(group)];
}

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string label_event(const char* what, int process, int thread, const std::string& name) {
  return fmt::format(R"({{"ph":"M","name":"{}_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})",
                     what, process, thread, name);
}

/// One rank's events, to be concatenated in rank order. So all but rank 0's start with a comma.
std::string events_of(int rank, const std::vector<SpanRecord>& spans, std::int64_t origin_ns) {
  // Perfetto takes process 0 for the kernel's, and wants threads numbered apart between processes.
  const int process = rank + 1;
  const auto track = [&](int thread) { return (1000 * process) + thread; };
  const auto microseconds = [](std::int64_t ns) { return static_cast<double>(ns) / 1000; };

  std::string text =
      (rank == 0 ? "" : ",\n") + label_event("process", process, 0, fmt::format("rank {}", rank));
  std::map<int, bool> computes;
  for (const SpanRecord& span : spans) {
    computes[span.thread] |= span.kind == SpanKind::compute;
    const std::int64_t begin = nanoseconds_of(span.begin);
    text += fmt::format(
        ",\n"
        R"({{"ph":"X","name":{},"cat":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f}}})",
        json_string(span.name), span.category, process, track(span.thread),
        microseconds(begin - origin_ns), microseconds(nanoseconds_of(span.end) - begin));
  }
  for (const auto& [thread, does_compute] : computes) {
    const char* name = does_compute ? "training" : "communication";
    text += ",\n" + label_event("thread", process, track(thread), name);
  }
  return text;
}

}  // namespace

Trace::Trace(Group group) : group_(std::move(group)), origin_ns_(agree_on_origin(group_)) {
  if (!detail::start_timeline(
          std::max(least_spans_of_a_rank, most_spans_in_a_trace / group_.size()))) {
    detail::fail("Trace: this process is already recording one");
  }
}

Trace::~Trace() {
  if (is_recording_) detail::stop_timeline();
}

void Trace::save(const std::filesystem::path& path) {
  if (!std::exchange(is_recording_, false)) detail::fail("Trace::save: it was saved already");
  const detail::Timeline timeline = detail::stop_timeline();
  std::string own = events_of(group_.rank(), timeline.spans, origin_ns_);
  const Array all = group_.gather(Array::wrap(own.data(), {std::ssize(own)}, Dtype::uint8), 0);
  detail::on_rank_zero(group_, [&] {
    const std::string_view events(all.data<char>(), all.nbytes());
    detail::save_text(path, fmt::format("{{\"traceEvents\":[\n{}\n]}}\n", events));
    if (!timeline.is_cut_short) return;
    detail::warn(fmt::format("{}: the trace holds only the first {} spans of each rank",
                             path.string(), timeline.spans.size()));
  });
}

}  // namespace lockstep::train
