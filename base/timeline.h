// What each thread did and when, for a trace; and how long it has been held up by other ranks.
#pragma once

#include <atomic>
#include <chrono>
#include <concepts>
#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::detail {

enum class SpanKind : std::uint8_t { step, forward, backward, optimizer, bucket, collective, wait };

using TimelineClock = std::chrono::steady_clock;

struct SpanRecord {
  std::string name;
  TimelineClock::time_point begin;
  TimelineClock::time_point end;
  int thread = 0;  ///< Numbered from 0, in the order in which they first ended a span.
  SpanKind kind = SpanKind::step;
};

struct Timeline {
  std::vector<SpanRecord> spans;
  bool is_cut_short = false;
};

/// Records the spans of all threads from now on, until there are `most`. False if it already does.
bool start_timeline(std::size_t most);
Timeline stop_timeline();

/// How long the calling thread has spent in collectives, or waiting for them.
TimelineClock::duration time_held_up();

/// Marks its lifetime on the timeline. While none is recorded, its name is not even made.
class Span {
 public:
  template <std::invocable Name>
  [[nodiscard]] Span(SpanKind kind, const Name& name) : kind_(kind) {
    if (recording.load(std::memory_order_relaxed)) name_ = name();
    if (is_timed()) begin();
  }
  [[nodiscard]] Span(SpanKind kind, const char* name) : Span(kind, [=] { return name; }) {}
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (is_timed()) end();
  }

  static std::atomic<bool> recording;

 private:
  bool holds_up() const { return kind_ == SpanKind::collective || kind_ == SpanKind::wait; }
  bool is_timed() const { return holds_up() || !name_.empty(); }
  void begin();
  void end() noexcept;

  SpanKind kind_;
  std::string name_;
  TimelineClock::time_point begin_;
};

}  // namespace lockstep::detail
