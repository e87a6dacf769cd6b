// What this process is doing, published for the watchdog's threads to read at any time.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

enum class ReducerPhase { idle, backward, synchronising };

/// Its parts are read one after another, so they fit together only on a rank that is stuck.
struct ReducerSnapshot {
  ReducerPhase phase = ReducerPhase::idle;
  std::int64_t synchronisations = 0;
  std::size_t buckets = 0;
  std::size_t sent = 0;
  std::vector<std::string> awaited;  ///< The parameters that the next bucket still waits for.
};

struct Activity {
  std::optional<std::int64_t> step;       ///< If a train::Run counts them.
  std::vector<ReducerSnapshot> reducers;  ///< The oldest first.
};

Activity current_activity();
void publish_step(std::int64_t);

/// One Reducer's entry in current_activity(). Only set_layout() takes a lock.
class ReducerActivity {
 public:
  explicit ReducerActivity(std::vector<std::string> parameter_names);
  ReducerActivity(const ReducerActivity&) = delete;
  ReducerActivity& operator=(const ReducerActivity&) = delete;
  ~ReducerActivity();

  /// For each bucket, its parameters.
  void set_layout(std::vector<std::vector<std::size_t>>);

  void begin_backward();
  /// Adds to the number of gradients that are on their way for a parameter.
  void expect(std::size_t parameter, int more);
  void count_sent(std::size_t buckets) { sent_ = buckets; }
  void begin_waiting() { phase_ = ReducerPhase::synchronising; }
  void end_synchronisation();
  void end_local_backward() { phase_ = ReducerPhase::idle; }

 private:
  friend Activity current_activity();

  ReducerSnapshot snapshot() const;

  std::vector<std::string> names_;
  std::vector<std::vector<std::size_t>> layout_;
  std::vector<std::atomic<int>> expected_;
  std::atomic<ReducerPhase> phase_ = ReducerPhase::idle;
  std::atomic<std::size_t> sent_ = 0;
  std::atomic<std::int64_t> synchronisations_ = 0;
};

}  // namespace lockstep::detail
