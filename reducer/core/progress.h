// How far a Reducer has got in its step, so that a hang can be traced to a parameter.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include <lockstep/comm/watchdog/activity.h>
#include <lockstep/reducer/core/buckets.h>

namespace lockstep::detail {

/// The Reducer writes it, and the watchdog's threads read it. Only set_layout() takes a lock, so
/// the parts fit together only on a rank that is stuck, which is when they matter.
class ReducerProgress {
 public:
  explicit ReducerProgress(std::span<const NamedArray> parameters)
      : parameters_(parameters), expected_(parameters.size()) {}

  void set_layout(Layout layout) {
    const std::scoped_lock lock(layout_mutex_);
    layout_ = std::move(layout);
  }
  void begin_backward() {
    for (std::atomic<int>& count : expected_) count.store(0, std::memory_order_relaxed);
    sent_ = 0;
    phase_ = backward;
  }
  /// Adds to the number of gradients that are on their way for a parameter.
  void expect(std::size_t parameter, int more) {
    std::atomic<int>& count = expected_[parameter];
    count.store(count.load(std::memory_order_relaxed) + more, std::memory_order_relaxed);
  }
  void count_sent(std::size_t buckets) { sent_ = buckets; }
  void begin_waiting() { phase_ = "synchronising"; }
  void end_synchronisation() {
    ++synchronisations_;
    end_local_backward();
  }
  void end_local_backward() { phase_ = "idle"; }

 private:
  static constexpr const char* backward = "backward";
  static constexpr std::size_t most_parameters_named = 16;

  watchdog::ReducerReport describe() const {
    const std::scoped_lock lock(layout_mutex_);
    watchdog::ReducerReport report{phase_.load(), synchronisations_, layout_.size(), sent_};
    if (report.phase != backward || report.buckets_sent >= report.buckets) return report;
    for (const std::size_t parameter : layout_[report.buckets_sent]) {
      if (expected_[parameter] <= 0 || ++report.awaited_count > most_parameters_named) continue;
      report.awaited_parameters.push_back(parameters_[parameter].name);
    }
    return report;
  }

  std::span<const NamedArray> parameters_;
  mutable std::mutex layout_mutex_;
  Layout layout_;
  std::vector<std::atomic<int>> expected_;
  std::atomic<const char*> phase_ = "idle";
  std::atomic<std::size_t> sent_ = 0;
  std::atomic<std::int64_t> synchronisations_ = 0;
  /// It comes last, so that the watchdog lets go before the rest is destroyed.
  watchdog::ActivitySource source_{[this] { return describe(); }};
};

}  // namespace lockstep::detail
