#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/base/polling.h>
#include <lockstep/comm/core/handshake.h>
#include <lockstep/comm/core/options.h>
#include <lockstep/comm/watchdog/rank_state.h>

namespace lockstep::detail {

/// A contiguous array that is sent to, or received from, a rank of the group.
struct Message {
  int peer;
  Array array;
};

/// Where a rank stands in its group. The defaults describe a world of one that has no MPI.
struct Membership {
  int rank = 0;
  std::vector<int> machines = {0};  ///< The machine of each rank.
  int processes_on_machine = 1;     ///< MPI's processes on this machine, in the group or not.
  std::uint64_t group_id = 0;       ///< How the watchdog knows the group.
  std::uint64_t job_id = 0;         ///< Identifies that watchdog. It is 0 if there is none.
  bool uses_mpi = false;
  bool allows_threads = true;
};

/// How to use the network between nodes. It is the same on all ranks of a group.
struct LinkTuning {
  /// By default just under Open MPI's eager limit on TCP. A longer message takes the rendezvous
  /// protocol, whose answer queues behind the data that is coming the other way.
  std::size_t message_bytes = 63 << 10;
  /// Between two polls of a thread that nobody waits for. MPI moves data only while it is polled.
  Seconds longest_sleep = usual_sleep;
  bool is_settled = false;
};

/// One rank's connection to its group. It numbers the collectives, carries messages in host memory,
/// and knows when the group is broken. Every wait for another rank goes through wait_until(), so
/// every wait can be aborted. It serves one collective at a time, but any thread may break it.
///
/// This class is the link of a process that has no MPI. MpiLink overrides what reaches other ranks.
class Link {
 public:
  explicit Link(const GroupOptions&, Membership = {});
  virtual ~Link() = default;

  int rank() const { return membership_.rank; }
  int size() const { return static_cast<int>(membership_.machines.size()); }
  const Membership& membership() const { return membership_; }
  const GroupOptions& options() const { return options_; }
  const LinkTuning& tuning() const { return tuning_; }
  void tune(const LinkTuning& tuning) { tuning_ = tuning; }
  std::size_t message_bytes() const {
    return std::min(tuning_.message_bytes, options_.chunk_bytes);
  }
  virtual std::string name_of(int /*rank*/) const { return "rank 0"; }

  /// Numbers the call, whose name starts the errors from here on. Throws if the group is broken.
  void begin_collective(Call&);
  virtual void finish_collective() { progress_.finish(); }
  /// The number of the latest collective. The first is 1.
  std::uint64_t sequence() const { return sequence_; }

  /// Polls until `ready()`. Throws when the group breaks, or the watchdog gives a verdict.
  void wait_until(const std::function<bool()>& ready);
  /// Sends and receives all at once, and waits. Messages between two ranks pair up in order, and a
  /// rank may send to itself. Empty messages are left out.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives);

  /// Makes this rank's waits throw, and the peers' waits in any collective that this rank has not
  /// finished. The first reason stands. `left` is set if the reason is only that a rank went away.
  void break_group(const std::string& reason, watchdog::ProgressStamp left = {});
  /// Breaks the group for something that this rank did, such as "has left the group".
  void withdraw(const std::string& action, watchdog::ProgressStamp left = {});
  void interrupt() { withdraw("was interrupted"); }
  [[noreturn]] void break_and_throw(const std::string& reason);
  /// Whether MPI has sent off the messages that tell the peers of a broken group.
  virtual bool notices_are_sent() { return true; }
  bool broken() const;
  /// Whether the group is broken because a rank went away.
  bool has_lost_a_rank() const;
  /// From now on, a wait that lasts longer than `limit` aborts the group with `reason`.
  void limit_waits(Seconds limit, std::string reason);

 private:
  /// Breaks the group if a peer has left it without finishing the current collective.
  virtual void read_notices() {}
  virtual void notify_peers(const std::string& /*reason*/, watchdog::ProgressStamp /*left*/) {}
  virtual bool is_exiting() const { return false; }

  void abort_if_past_limit(Seconds waited);
  void throw_if_broken() const;
  void throw_if_mpi_has_ended() const;

  const GroupOptions options_;
  const Membership membership_;
  const Seconds timeout_;
  LinkTuning tuning_;
  watchdog::GroupProgress progress_;
  const char* op_ = "";
  std::atomic<std::uint64_t> sequence_ = 0;

  mutable std::mutex reason_mutex_;
  std::optional<std::string> reason_;
  watchdog::ProgressStamp left_;
  Seconds wait_limit_ = Seconds::max();
  std::string reason_for_limit_;
};

/// Copies `value` into an array, so that a transfer that is abandoned can keep the bytes alive.
template <class T>
  requires std::is_trivially_copyable_v<T>
Array pack(const T& value) {
  Array bytes = Array::empty({static_cast<std::int64_t>(sizeof(T))}, Dtype::uint8);
  std::memcpy(bytes.data(), &value, sizeof(T));
  return bytes;
}

template <class T>
T unpack(const Array& bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof(T));
  return value;
}

/// Sends values[r] to rank r, and returns what each rank sent here. It is for metadata, such as
/// sizes and addresses, and works before the group has a transport.
template <class T>
std::vector<T> all_to_all_values(Link& link, std::vector<T> values) {
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < link.size(); ++peer) {
    if (peer == link.rank()) continue;
    sends.push_back({peer, pack(values[peer])});
    receives.push_back({peer, pack(T{})});
  }
  link.exchange(sends, receives);
  for (const Message& message : receives) values[message.peer] = unpack<T>(message.array);
  return values;
}

/// Every rank's bytes, one after another. It takes log2(N) messages for each rank.
Array all_gather_bytes(Link&, const Array& own);

template <class T>
std::vector<T> all_gather_values(Link& link, const T& value) {
  std::vector<T> values(link.size());
  const Array bytes = all_gather_bytes(link, pack(value));
  std::memcpy(values.data(), bytes.data(), bytes.nbytes());
  return values;
}

}  // namespace lockstep::detail
