#include <array>
#include <numeric>
#include <vector>

#include <lockstep/comm/movement.h>

namespace lockstep::detail {
namespace {

/// With `dim` in front, each part along it is one run of bytes. A rank alone stages nothing.
Array rows_of(const Link& link, const Payload& payload, int dim) {
  const Array swapped = payload.array.transpose(0, dim);
  return link.size() == 1 ? swapped : HostCopy({swapped, payload.ready}).values();
}

Array from_rows(const Array& rows, int dim, Device device) {
  return rows.transpose(0, dim).contiguous().to(device);
}

std::vector<Array> cut(const Array& rows, const Group::Sizes& sizes) {
  std::vector<Array> parts;
  std::int64_t begin = 0;
  for (const std::int64_t size : sizes) {
    parts.push_back(rows.slice(0, begin, begin + size));
    begin += size;
  }
  return parts;
}

Array room_for(const Group::Sizes& sizes, const Array& rows) {
  const std::int64_t total = std::reduce(sizes.begin(), sizes.end());
  return Array::empty(rows.shape().with(0, total), rows.dtype(), rows.device());
}

/// Sends outgoing[r] to rank r and fills incoming[r] from it, skipping those that are undefined.
void deliver(Link& link, const std::vector<Array>& outgoing, const std::vector<Array>& incoming) {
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

/// What a rank must know to receive its part of a scatter.
struct Label {
  Shape shape;
  Dtype dtype{};
  int dim = 0;
};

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

void broadcast(Link& link, const Payload& payload, int root) {
  if (link.size() == 1) return;
  const HostCopy host(payload);
  pass_down_tree(link, host.values(), root);
  if (link.rank() != root) host.write_back();
}

Group::Joined gather(Link& link, const Payload& payload, int dim, std::optional<int> root) {
  const Array rows = rows_of(link, payload, dim);
  const Group::Sizes sizes = all_gather_values(link, rows.size(0));
  std::vector<Array> outgoing(link.size(), root ? Array() : rows);
  if (root) outgoing[*root] = rows;
  if (root && *root != link.rank()) {
    deliver(link, outgoing, std::vector<Array>(link.size()));
    return {Array(), sizes};
  }
  const Array joined = room_for(sizes, rows);
  deliver(link, outgoing, cut(joined, sizes));
  return {from_rows(joined, dim, payload.array.device()), sizes};
}

Array scatter(Link& link, const Payload& payload, int dim, const Group::Sizes& sizes, int root) {
  std::vector<Array> parts(link.size());
  std::vector<Array> labels(link.size());
  if (link.rank() == root) {
    parts = cut(rows_of(link, payload, dim), sizes);
    for (int rank = 0; rank < link.size(); ++rank) {
      labels[rank] = pack(Label{parts[rank].shape(), payload.array.dtype(), dim});
    }
  }
  std::vector<Array> incoming(link.size());
  incoming[root] = pack(Label{});
  deliver(link, labels, incoming);
  const auto label = unpack<Label>(incoming[root]);
  const Device device = payload.array.defined() ? payload.array.device() : Device();
  incoming[root] = Array::empty(label.shape, label.dtype, link.size() == 1 ? device : Device());
  deliver(link, parts, incoming);
  return from_rows(incoming[root], label.dim, device);
}

Array all_to_all(Link& link, const Payload& payload, int dim, const Group::Sizes& sizes) {
  const Array rows = rows_of(link, payload, dim);
  const Group::Sizes arriving = all_to_all_values(link, sizes);
  const Array joined = room_for(arriving, rows);
  deliver(link, cut(rows, sizes), cut(joined, arriving));
  return from_rows(joined, dim, payload.array.device());
}

}  // namespace lockstep::detail
