// Tagged sends and receives between two ranks of a group, apart from the order of its collectives.
#pragma once

#include <memory>
#include <optional>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// Messages from one rank to another with one tag arrive in order. Any thread may use it.
class PointToPoint {
  struct State;
  struct Request;

 public:
  /// A transfer in flight. It moves while this process waits for it, or in any group.
  class Transfer {
   public:
    /// Returns the peer. Throws a GroupError if that has gone, or after LOCKSTEP_TIMEOUT.
    int wait() const;

   private:
    friend PointToPoint;
    explicit Transfer(std::shared_ptr<Request> request) : request_(std::move(request)) {}
    std::shared_ptr<Request> request_;
  };

  explicit PointToPoint(const Group&);  ///< A collective.

  // The arrays are contiguous and on the CPU, and both have the same number of bytes.
  Transfer send(const Array&, int peer, int tag) const;
  Transfer receive(const Array&, std::optional<int> peer, int tag) const;  ///< Or from any peer.
  /// Ends the waits of this rank, and those of others for it.
  void abort(const std::string& reason) const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace lockstep::detail
