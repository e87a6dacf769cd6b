#include <numeric>
#include <vector>

#include <lockstep/comm/core/movement.h>

namespace lockstep::detail {
namespace {

std::vector<Array> cut(const Array& rows, const Group::Sizes& sizes) {
  std::vector<Array> parts;
  std::int64_t begin = 0;
  for (const std::int64_t size : sizes) {
    parts.push_back(rows.slice(0, begin, begin + size));
    begin += size;
  }
  return parts;
}

Array room_for(Courier& courier, const Group::Sizes& sizes, const Array& rows) {
  return courier.room(rows.shape().with(0, std::reduce(sizes.begin(), sizes.end())), rows.dtype());
}

/// What a rank must know to receive its part of a scatter.
struct Label {
  Shape shape;
  Dtype dtype{};
  int dim = 0;
};

}  // namespace

Group::Joined gather(Courier courier, int dim, std::optional<int> root) {
  Link& link = courier.link();
  const Array rows = courier.rows(dim);
  const Group::Sizes sizes = all_gather_values(link, rows.size(0));
  if (!root) {
    const Array joined = room_for(courier, sizes, rows);
    courier.deliver_to_all(rows, joined, cut(joined, sizes));
    return {courier.result(joined, dim), sizes};
  }
  std::vector<Array> outgoing(link.size());
  outgoing[*root] = rows;
  if (*root != link.rank()) {
    courier.deliver(outgoing, std::vector<Array>(link.size()));
    return {Array(), sizes};
  }
  const Array joined = room_for(courier, sizes, rows);
  courier.deliver(outgoing, cut(joined, sizes));
  return {courier.result(joined, dim), sizes};
}

Array scatter(Courier courier, int dim, const Group::Sizes& sizes, int root) {
  Link& link = courier.link();
  std::vector<Array> parts(link.size());
  std::vector<Array> labels(link.size());
  if (link.rank() == root) {
    parts = cut(courier.rows(dim), sizes);
    for (int rank = 0; rank < link.size(); ++rank) {
      labels[rank] = pack(Label{parts[rank].shape(), parts[rank].dtype(), dim});
    }
  }
  std::vector<Array> incoming(link.size());
  incoming[root] = pack(Label{});
  deliver_by_mpi(link, labels, incoming);
  const auto label = unpack<Label>(incoming[root]);
  incoming[root] = courier.room(label.shape, label.dtype);
  courier.deliver(parts, incoming);
  return courier.result(incoming[root], label.dim);
}

Array all_to_all(Courier courier, int dim, const Group::Sizes& sizes) {
  const Array rows = courier.rows(dim);
  const Group::Sizes arriving = all_to_all_values(courier.link(), sizes);
  const Array joined = room_for(courier, arriving, rows);
  courier.deliver(cut(rows, sizes), cut(joined, arriving));
  return courier.result(joined, dim);
}

}  // namespace lockstep::detail
