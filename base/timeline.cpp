#include <mutex>
#include <utility>

#include <lockstep/base/fork.h>
#include <lockstep/base/scoped.h>
#include <lockstep/base/timeline.h>

namespace lockstep::detail {
namespace {

struct Recorder {
  ForkSafeMutex mutex;
  Timeline timeline;
  std::size_t most = 0;
  int threads = 0;
};

Recorder& recorder() {
  static Immortal<Recorder> instance;
  return instance.value;
}

thread_local int timeline_thread = -1;
thread_local int open_blocked_spans = 0;
thread_local TimelineClock::duration blocked_so_far{};

}  // namespace

std::atomic<bool> Span::recording = false;

bool start_timeline(std::size_t most) {
  const std::scoped_lock lock(recorder().mutex);
  if (recorder().most > 0) return false;
  recorder().most = most;
  Span::recording = true;
  return true;
}

Timeline stop_timeline() {
  const std::scoped_lock lock(recorder().mutex);
  Span::recording = false;
  recorder().most = 0;
  return std::exchange(recorder().timeline, {});
}

TimelineClock::duration time_blocked() { return blocked_so_far; }

void Span::begin() {
  if (kind_ == SpanKind::blocked) ++open_blocked_spans;
  begin_ = TimelineClock::now();
}

void Span::end() noexcept {
  const TimelineClock::time_point now = TimelineClock::now();
  if (kind_ == SpanKind::blocked && --open_blocked_spans == 0) blocked_so_far += now - begin_;
  if (name_.empty()) return;

  Recorder& all = recorder();
  const std::scoped_lock lock(all.mutex);
  if (!recording) return;
  if (timeline_thread < 0) timeline_thread = all.threads++;
  all.timeline.spans.push_back({category_, std::move(name_), begin_, now, timeline_thread, kind_});
  if (all.timeline.spans.size() < all.most) return;
  all.timeline.is_cut_short = true;
  recording = false;
}

}  // namespace lockstep::detail
