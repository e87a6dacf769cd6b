// Trace spans: what each thread did and when, and how long it has been blocked.
#pragma once

#include <atomic>
#include <chrono>
#include <concepts>
#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::detail {

enum class SpanKind : std::uint8_t {
  compute,     ///< Work of the program's own thread.
  background,  ///< Work that a helper thread may do.
  blocked,     ///< Waiting for others. It counts in time_blocked(), even with no trace.
};

using TimelineClock = std::chrono::steady_clock;

struct SpanRecord {
  const char* category;
  std::string name;
  TimelineClock::time_point begin;
  TimelineClock::time_point end;
  int thread = 0;  ///< Numbered from 0, in the order in which they first ended a span.
  SpanKind kind = SpanKind::compute;
};

struct Timeline {
  std::vector<SpanRecord> spans;
  bool is_cut_short = false;
};

/// Records the spans of all threads from now on, until there are `most`. False if it already does.
bool start_timeline(std::size_t most);
Timeline stop_timeline();

/// How long the calling thread has spent in spans of the kind `blocked`.
TimelineClock::duration time_blocked();

/// Marks its lifetime on the timeline. `category` is a literal, by which a trace viewer can filter.
/// While no timeline is recorded, `name` is not even called.
class Span {
 public:
  template <std::invocable Name>
  [[nodiscard]] Span(SpanKind kind, const char* category, const Name& name)
      : kind_(kind), category_(category) {
    if (recording.load(std::memory_order_relaxed)) name_ = name();
    if (is_timed()) begin();
  }
  [[nodiscard]] Span(SpanKind kind, const char* category, const char* name)
      : Span(kind, category, [=] { return name; }) {}
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (is_timed()) end();
  }

  static std::atomic<bool> recording;

 private:
  bool is_timed() const { return kind_ == SpanKind::blocked || !name_.empty(); }
  void begin();
  void end() noexcept;

  SpanKind kind_;
  const char* category_;
  std::string name_;
  TimelineClock::time_point begin_;
};

}  // namespace lockstep::detail
