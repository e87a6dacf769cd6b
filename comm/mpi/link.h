// Point-to-point messages between the ranks of a group, by MPI_Isend and MPI_Irecv.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include <lockstep/comm/core/link.h>
#include <lockstep/comm/mpi/network.h>

namespace lockstep::detail {

class MpiLink final : public Link {
 public:
  /// The channel is connected already. `machines` has the machine of each of its members.
  MpiLink(std::shared_ptr<Network>, std::shared_ptr<Channel>, std::vector<int> machines,
          const GroupOptions&);

  const std::shared_ptr<Network>& network() const { return network_; }
  const Channel& channel() const { return *channel_; }
  std::vector<Notice> collect_notices() { return network_->collect(*channel_); }

  std::string name_of(int rank) const override;
  void finish_collective() override;
  void exchange(std::span<const Message> sends, std::span<const Message> receives) override;
  bool notices_are_sent() override { return network_->notices_are_sent(); }

 private:
  void read_notices() override;
  void notify_peers(const std::string& reason, watchdog::ProgressStamp left) override;
  bool is_exiting() const override { return network_->exiting(); }

  std::shared_ptr<Network> network_;
  std::shared_ptr<Channel> channel_;
  /// The notice of the departed peer that had finished the fewest collectives.
  std::optional<Notice> departure_;
};

/// About how many messages a pipeline keeps in flight.
inline constexpr int messages_ahead = 16;

/// Sends and receives that are in flight together. Destroying them early abandons them.
class Transfers {
 public:
  explicit Transfers(const MpiLink& link) : network_(*link.network()), channel_(link.channel()) {}
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers();

  // Each moves `bytes` bytes of a contiguous array, from byte `offset` on.
  void send(int peer, const Array&, std::size_t offset, std::size_t bytes);
  void receive(int peer, const Array&, std::size_t offset, std::size_t bytes);

  /// An MPI_Iallreduce, which sums floating-point `terms` into `sums`.
  void sum(const Array& terms, const Array& sums, MPI_Comm);

  std::size_t started() const { return finished_ + requests_.size(); }
  /// Whether the first `count` that were started have ended. It also drives them all, since MPI
  /// makes no progress unless it is called.
  bool done(std::size_t count);
  bool done() { return done(started()); }

 private:
  struct PendingBuffer {
    enum class Kind : std::uint8_t { send, receive, collective };

    Kind kind;
    Array array;
    Array result = {};
  };

  MPI_Request& add_request(PendingBuffer);
  int test(std::size_t count);

  Network& network_;
  const Channel& channel_;
  std::size_t finished_ = 0;
  // These hold the transfers that have not finished, oldest first.
  std::vector<MPI_Request> requests_;
  std::deque<PendingBuffer> buffers_;
};

}  // namespace lockstep::detail
