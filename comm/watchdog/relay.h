// Gathers the heartbeats of one machine, so that a coordinator has a connection and a message for
// each machine and not for each rank. The first two ranks of a machine are both its relays, so that
// one which dies or freezes is not mistaken for all.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include <lockstep/comm/control/heartbeat.h>
#include <lockstep/comm/control/rpc.h>
#include <lockstep/comm/watchdog/config.h>

namespace lockstep::detail::watchdog {

class Relay {
 public:
  Relay(const JobConfig& config, int rank, const control::AwakeClock& clock)
      : config_(config), rank_(rank), clock_(clock) {}

  /// A rank of the machine sends JobConfig::local_key, and then its heartbeats.
  void take_call(const std::shared_ptr<control::Stream>&);
  /// How many ranks have done so.
  int callers() const { return callers_; }
  void record(control::Heartbeat);

  /// When the next batch is due.
  double next_batch() const { return next_batch_; }
  /// Puts all news into a batch, and returns its number.
  std::uint64_t close_batch();
  /// What has been in a batch after that one.
  control::HeartbeatBatch news_since(std::uint64_t batch) const;

  /// Tells the ranks whatever has changed. `batch` is the latest that the coordinators have.
  void pass_on_answers(std::uint64_t batch, bool is_dismissed);
  /// The number of the rank's latest heartbeat that the coordinators have.
  std::uint64_t answered(int rank) const;
  void hang_up() const;

 private:
  struct Entry {
    control::Heartbeat latest;
    std::uint64_t batch = 0;  ///< The one that has its latest news.
    std::uint64_t answered = 0;
    bool has_hung_up = false;
    std::shared_ptr<control::Stream> stream;  ///< Null for the relay itself.
  };

  bool take_heartbeat(const std::string& text, const std::shared_ptr<control::Stream>&,
                      std::optional<int>& rank);
  void note_news(Entry&, bool is_urgent);
  void reply(const Entry&) const;

  const JobConfig config_;
  const int rank_;
  const control::AwakeClock& clock_;
  std::map<int, Entry> entries_;
  int callers_ = 0;
  std::uint64_t batches_ = 0;
  double next_batch_ = never;
  // What the ranks were last told.
  std::uint64_t answered_batch_ = 0;
  bool has_told_verdict_ = false;
  bool is_dismissed_ = false;
};

}  // namespace lockstep::detail::watchdog
