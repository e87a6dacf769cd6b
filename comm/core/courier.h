#pragma once

#include <vector>

#include <lockstep/comm/core/link.h>
#include <lockstep/comm/core/staging.h>
#include <lockstep/comm/nccl/transport.h>

namespace lockstep::detail {

/// Sends outgoing[r] to rank r and fills incoming[r] from it, skipping those that are undefined.
void deliver_by_mpi(Link&, const std::vector<Array>& outgoing, const std::vector<Array>& incoming);

/// Moves the bytes of one collective: between GPUs where there is a team, and otherwise between
/// hosts. A rank alone leaves its arrays on their device.
class Courier {
 public:
  /// `spare` was made before the payload's event, in the shape that room() will likely be asked
  /// for.
  Courier(Link& link, NcclTeam* team, Payload payload, Array spare = {})
      : link_(link), team_(team), payload_(std::move(payload)), spare_(std::move(spare)) {}

  Link& link() const { return link_; }

  /// The payload with `dim` in front, so that each part along it is one run of bytes.
  Array rows(int dim);
  /// Where parts can arrive.
  Array room(const Shape&, Dtype);
  /// Undoes rows(), onto the payload's device.
  Array result(const Array& rows, int dim) const;

  /// As deliver_by_mpi(), for parts of rows() and room().
  void deliver(const std::vector<Array>& outgoing, const std::vector<Array>& incoming) const;
  /// Fills `parts`, which make up `joined`, with the rows of each rank.
  void deliver_to_all(const Array& rows, const Array& joined,
                      const std::vector<Array>& parts) const;
  /// Overwrites the payload with root's.
  void broadcast(int root) const;

 private:
  Device home() const { return payload_.array.defined() ? payload_.array.device() : Device(); }

  Link& link_;
  NcclTeam* team_;
  Payload payload_;  ///< Its event moves on when the device's stream is given something to prepare.
  Array spare_;
};

}  // namespace lockstep::detail
