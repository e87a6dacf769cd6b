#include <algorithm>
#include <array>

#include <lockstep/comm/core/courier.h>

namespace lockstep::detail {
namespace {

using Errand = nccl::Operation::Kind;

// A binomial tree: in each step, every rank that has the array passes it to one that has not.
void pass_down_tree(Link& link, const Array& contiguous, int root) {
  const int place = (link.rank() - root + link.size()) % link.size();
  const auto message_for = [&](int other_place) {
    return std::array{Message{(other_place + root) % link.size(), contiguous}};
  };
  for (int holders = 1; holders < link.size(); holders *= 2) {
    if (place < holders) {
      if (place + holders < link.size()) link.exchange(message_for(place + holders), {});
    } else if (place < 2 * holders) {
      link.exchange({}, message_for(place - holders));
    }
  }
}

}  // namespace

void deliver_by_mpi(Link& link, const std::vector<Array>& outgoing,
                    const std::vector<Array>& incoming) {
  const int rank = link.rank();
  std::vector<Message> sends;
  std::vector<Message> receives;
  // Each rank starts with the next one up, so that they do not all crowd the same receiver.
  for (int distance = 1; distance < link.size(); ++distance) {
    const int peer = (rank + distance) % link.size();
    if (outgoing[peer].defined()) sends.push_back({peer, outgoing[peer]});
    if (incoming[peer].defined()) receives.push_back({peer, incoming[peer]});
  }
  link.exchange(sends, receives);
  if (incoming[rank].defined() && outgoing[rank].defined()) incoming[rank].copy_(outgoing[rank]);
}

Array Courier::rows(int dim) {
  const Payload swapped{payload_.array.transpose(0, dim), payload_.ready};
  if (link_.size() == 1) return swapped.array;
  if (team_ == nullptr) return HostCopy(swapped).values();
  const DeviceCopy packed(swapped, swapped.array.dtype());
  payload_.ready = packed.ready();
  return packed.values();
}

Array Courier::room(const Shape& shape, Dtype dtype) {
  if (team_ == nullptr) return Array::empty(shape, dtype, link_.size() == 1 ? home() : Device());
  if (spare_.defined() && spare_.shape() == shape) return spare_;
  Array fresh = Array::empty(shape, dtype, home());
  payload_.ready = record_beside(fresh);  // Any work so far may be using that memory.
  return fresh;
}

Array Courier::result(const Array& rows, int dim) const {
  return rows.transpose(0, dim).contiguous().to(home());
}

void Courier::deliver(const std::vector<Array>& outgoing,
                      const std::vector<Array>& incoming) const {
  if (team_ == nullptr) return deliver_by_mpi(link_, outgoing, incoming);
  // This rank's own part goes the same way, which keeps it off the device's stream.
  std::vector<nccl::Operation> operations;
  for (int peer = 0; peer < link_.size(); ++peer) {
    if (outgoing[peer].defined())
      operations.push_back({Errand::send, outgoing[peer], {}, payload_.ready, peer});
    if (incoming[peer].defined())
      operations.push_back({Errand::receive, {}, incoming[peer], payload_.ready, peer});
  }
  team_->run(std::move(operations));
}

void Courier::deliver_to_all(const Array& rows, const Array& joined,
                             const std::vector<Array>& parts) const {
  const auto is_as_long = [&](const Array& part) { return part.size(0) == rows.size(0); };
  if (team_ != nullptr && std::ranges::all_of(parts, is_as_long)) {
    team_->run({{Errand::all_gather, rows, joined, payload_.ready}});
  } else {
    deliver(std::vector<Array>(parts.size(), rows), parts);
  }
}

void Courier::broadcast(int root) const {
  if (link_.size() == 1) return;
  const bool receives = link_.rank() != root;
  if (team_ != nullptr) {
    const DeviceCopy packed(payload_, payload_.array.dtype());
    team_->run({{Errand::broadcast, packed.values(), packed.values(), packed.ready(), root}});
    if (receives) packed.write_back();
  } else {
    const HostCopy staged(payload_);
    pass_down_tree(link_, staged.values(), root);
    if (receives) staged.write_back();
  }
}

}  // namespace lockstep::detail
