#pragma once

#include <mpi.h>

#include <cstddef>
#include <deque>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/comm/mpi/network.h>

namespace lockstep::detail {

/// Sends and receives that are in flight together. Destroying them early gives them up.
class Transfers {
 public:
  explicit Transfers(Network& network) : network_(network) {}
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers();

  // Each moves `bytes` bytes of a contiguous array, from byte `offset` on.
  void send(Address receiver, const Array&, std::size_t offset, std::size_t bytes);
  void receive(int sender, int tag, const Array&, std::size_t offset, std::size_t bytes);

  std::size_t started() const { return finished_ + requests_.size(); }
  /// Whether the first `count` that were started have ended. It also moves them all along: MPI
  /// makes no progress unless it is called.
  bool done(std::size_t count);
  bool done() { return done(started()); }

 private:
  struct Cargo {
    Array array;
    bool arrives;
  };

  MPI_Request& add_request(Cargo);
  int test(std::size_t count);

  Network& network_;
  std::size_t finished_ = 0;
  // Of the rest, oldest first
  std::vector<MPI_Request> requests_;
  std::deque<Cargo> cargoes_;
};

}  // namespace lockstep::detail
