#pragma once

#include <mpi.h>

#include <cstddef>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/comm/network.h>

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

  /// Also moves them along: MPI makes no progress unless it is called.
  bool done();

 private:
  MPI_Request& add_request(const Array&);
  int test();

  Network& network_;
  std::vector<MPI_Request> requests_;
  std::vector<std::size_t> receives_;  ///< Indices into requests_.
  std::vector<Array> arrays_;
};

}  // namespace lockstep::detail
