#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/base/polling.h>
#include <lockstep/comm/core/call.h>
#include <lockstep/comm/core/options.h>
#include <lockstep/comm/mpi/network.h>
#include <lockstep/comm/watchdog/rank_state.h>

namespace lockstep::detail {

/// A contiguous array on its way to or from another rank of the group.
struct Message {
  int peer;
  Array array;
};

/// One rank's connection to the others of a group: it moves bytes, waits, and knows when the group
/// is broken. It serves one collective at a time, but any thread may break it.
class Link {
 public:
  /// Network and channel are null in a world of one with no MPI.
  Link(std::shared_ptr<Network>, std::shared_ptr<Channel>, const GroupOptions&);

  int rank() const { return rank_; }
  int size() const { return size_; }
  std::string name_of(int rank) const;
  const std::shared_ptr<Network>& network() const { return network_; }
  const Channel& channel() const { return *channel_; }  ///< Only where there is a network.

  /// Numbers the call, whose name starts the errors from here on. Throws if the group is broken.
  void begin_collective(Call&);
  void finish_collective();
  std::uint64_t sequence() const { return sequence_; }  ///< Of the latest collective, from 1.

  /// Polls until `ready()`. Throws when the group breaks, or the watchdog gives a verdict.
  void wait_until(const std::function<bool()>& ready);
  /// At most one message goes each way between two ranks. Empty ones are left out.
  void exchange(std::span<const Message> sends, std::span<const Message> receives);

  /// Makes this rank's waits throw, and those of others that it has not seen through. The first
  /// reason stands.
  void break_group(const std::string& reason, watchdog::ProgressStamp left = {});
  /// The same, for a reason such as "has left the group" that is this rank's own doing.
  void withdraw(const std::string& deed, watchdog::ProgressStamp left = {});
  [[noreturn]] void break_and_throw(const std::string& reason);
  bool broken() const;
  /// Whether it is broken because a rank went away.
  bool has_lost_a_rank() const;
  /// From now on, a wait that lasts longer than `limit` aborts the group with `reason`.
  void limit_waits(Seconds limit, std::string reason);

 private:
  void abort_if_past_limit(Seconds waited);
  void throw_if_broken() const;
  void throw_if_mpi_has_ended() const;
  void read_notices();

  std::shared_ptr<Network> network_;
  std::shared_ptr<Channel> channel_;
  int rank_ = 0;
  int size_ = 1;
  std::size_t chunk_bytes_;
  Seconds timeout_;
  watchdog::GroupProgress progress_;

  const char* op_ = "";
  std::atomic<std::uint64_t> sequence_ = 0;
  std::optional<Notice> departure_;  ///< Of the peer that saw the fewest collectives through.

  mutable std::mutex reason_mutex_;
  std::optional<std::string> reason_;
  watchdog::ProgressStamp left_;  ///< Of the rank whose mere going is the reason, if any.
  Seconds wait_limit_ = Seconds::max();
  std::string reason_for_limit_;
};

/// A copy of the bytes of `value`, which a transfer that is given up can keep.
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

/// Sends values[r] to rank r, and returns what each rank sent here.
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

template <class T>
std::vector<T> all_gather_values(Link& link, const T& value) {
  return all_to_all_values(link, std::vector<T>(link.size(), value));
}

}  // namespace lockstep::detail
