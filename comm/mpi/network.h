// The library's own MPI communicator, on which all groups send their data and their notices.
#pragma once

#include <mpi.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/comm/watchdog/watch.h>

namespace lockstep::detail {

/// Held for each MPI call that polls or starts a transfer; none of them blocks. It lets one thread
/// shut the others out before MPI ends, and it shows ThreadSanitizer what MPI's own atomics hide.
[[nodiscard]] std::unique_lock<std::mutex> lock_mpi();
/// Throws a GroupError unless `code` is MPI_SUCCESS.
void check_mpi(const char* function, int code);

/// Where the ranks of a communicator run.
struct Topology {
  int rank = 0;
  std::vector<int> machines;  ///< For each rank, the lowest rank on its machine.
  int local_size = 1;         ///< The ranks on this machine.
  int local_cores = 1;        ///< The cores that they may use between them.
};

/// A short message that may arrive at any time, apart from the order of collectives.
struct Notice {
  enum class Kind {
    departure,  ///< The sender takes no further part, for the reason in `text`.
    failure,    ///< The sender would like `text` printed.
    echo,       ///< The same, for a failure that only follows from another rank's.
    printed,    ///< The sender has printed its failure, or rank 0 every rank's.
  };
  Kind kind;
  std::string text;
  std::uint64_t finished = 0;    ///< How many of the group's collectives the sender has finished.
  watchdog::ProgressStamp left;  ///< Set if the group broke only because a rank went away.
  int sender = 0;                ///< A rank of the network.
};

/// Where one rank receives one group's messages.
struct Address {
  int rank;
  int tag;
  std::uint64_t serial;  ///< Unlike the tag, the rank never uses it for another group.
};

/// As in "rank 1", or "rank 1 (rank 3 of the job)" where the group numbers its ranks anew.
std::string name_member(const std::vector<Address>& members, int network_rank);

/// One group's share of a network. Each rank picks the tag that it receives on, so groups are made
/// and dropped without MPI's blocking calls for communicators.
struct Channel {
  int tag = 0;
  std::uint64_t serial = 0;
  std::atomic<std::uint64_t> finished = 0;

  // The network writes these, under its lock.
  std::vector<Address> members;
  std::vector<Notice> inbox;
  bool departed = false;
  /// The least Notice::finished of the departures that this rank has sent or passed on.
  std::uint64_t least_told = UINT64_MAX;
};

/// No channel has this tag, so MPI may use it to make a communicator.
inline constexpr int communicator_tag = 1;

/// A private duplicate of an MPI communicator, which carries a group and all that derive from it.
class Network {
 public:
  explicit Network(MPI_Comm);  ///< A blocking collective.

  int rank() const { return topology_.rank; }
  int size() const { return static_cast<int>(topology_.machines.size()); }
  const Topology& topology() const { return topology_; }
  const watchdog::Watch& watch() const { return watch_; }

  /// Two channels of all ranks exist from the start: for the processes, and for their first group.
  Channel& process_channel() { return *process_channel_; }
  const std::shared_ptr<Channel>& founding_channel() const { return founding_channel_; }
  std::shared_ptr<Channel> open_channel();
  void connect(Channel&, std::vector<Address> members);

  // None of these four waits for another rank.
  void post(Address, const Notice&);
  std::vector<Notice> collect(Channel&);
  /// Tells the other members that this rank takes no further part. Only the first call does so. In
  /// a large group it tells O(log N) of them, and each that polls passes the news on.
  void depart(Channel&, const std::string& reason, watchdog::ProgressStamp left);
  bool notices_are_sent();

  /// Departs from every channel.
  void announce_exit(const std::string& how);
  bool exiting() const { return exiting_; }
  bool has_a_peer_exited();
  /// After announce_exit(): whether all ranks have called it, and no notice is on its way.
  bool have_all_exited();
  /// From here on, nothing calls MPI.
  void close();

 private:
  friend class PointToPoint;
  friend class Subcommunicator;
  friend class Transfers;
  struct Outgoing {
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  // These need the lock.
  int free_tag();
  void discard_messages(int tag);
  void send(Address, const Notice&, bool awaits_receipt = false);
  void spread(Channel&, const Notice& departure);
  void send_departure(Channel&, const std::string& reason, watchdog::ProgressStamp left);
  void pass_on(Channel&, const Notice&);
  void deliver_notices();

  MPI_Comm communicator_ = MPI_COMM_NULL;
  Topology topology_;
  watchdog::Watch watch_;
  std::atomic<bool> exiting_ = false;
  bool closed_ = false;
  bool has_a_peer_exited_ = false;
  std::set<int> notified_;  ///< The ranks that have been sent a notice.
  std::optional<MPI_Request> exit_barrier_;
  int last_tag_ = 0;  ///< MPI_TAG_UB.
  std::uint64_t tags_taken_ = 0;
  std::uint64_t next_serial_ = 0;
  std::map<std::uint64_t, std::weak_ptr<Channel>> channels_;  ///< By serial number.
  std::shared_ptr<Channel> process_channel_;
  std::shared_ptr<Channel> founding_channel_;
  std::list<Outgoing> outgoing_;
  std::vector<Array> abandoned_;  ///< The buffers of abandoned transfers, which MPI may yet use.
};

}  // namespace lockstep::detail
