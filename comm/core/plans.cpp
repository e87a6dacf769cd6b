#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/index_range.h>
#include <lockstep/comm/core/movement.h>
#include <lockstep/comm/core/plans.h>
#include <lockstep/comm/core/reduction.h>

namespace lockstep::detail {
namespace {

using Kind = Call::Kind;

int checked_root(Kind kind, const GroupState& group, int root) {
  if (root < 0 || root >= group.link.size()) {
    fail("{}: root {} is not in a group of {}", name_of(kind), root, group.link.size());
  }
  return root;
}

int checked_dim(Kind kind, const Array& array, int dim) {
  if (dim < -array.dim() || dim >= array.dim()) {
    fail("{}: shape {} has no dimension {}", name_of(kind), array.shape(), dim);
  }
  return dim < 0 ? dim + array.dim() : dim;
}

Group::Sizes checked_sizes(Kind kind, const GroupState& group, std::int64_t length,
                           Group::Sizes sizes) {
  const auto ranks = static_cast<std::size_t>(group.link.size());
  if (sizes.empty()) {
    for (std::size_t i = 0; i < ranks; ++i) sizes.push_back(even_part(length, ranks, i).length());
  }
  if (sizes.size() != ranks || std::ranges::min(sizes) < 0 ||
      std::reduce(sizes.begin(), sizes.end()) != length) {
    fail("{}: sizes [{}] do not cut a length of {} into {} parts", name_of(kind),
         fmt::format("{}", fmt::join(sizes, ", ")), length, ranks);
  }
  return sizes;
}

/// A call on arrays that may differ in length along `dim`.
Call call_along(Kind kind, const Array& array, int dim) {
  Call call = call_on(kind, array);
  call.dim = dim;
  call.shape[dim] = Call::any_length;
  return call;
}

void claim_for_writing(Kind kind, const Array& array) {
  require_writable(name_of(kind), array);
  array.mark_changed();
}

Payload payload_of(const Array& array) {
  return {array, array.defined() ? record_beside(array) : nullptr};
}

/// Memory for NCCL to join parts of `length` in. Made later, it would have to wait for later work.
Array spare_for(const GroupState& group, const Array& array, int dim, std::int64_t length) {
  const int ranks = group.link.size();
  if (ranks == 1 || array.device().kind() != Device::Kind::cuda) return {};
  return Array::empty(array.transpose(0, dim).shape().with(0, length * ranks), array.dtype(),
                      array.device());
}

/// Plans a collective that only moves bytes.
template <class Move>
auto plan_movement(GroupState& group, const Call& call, const Array& array, const Array& spare,
                   Move move) {
  return [=, &group, payload = payload_of(array)] {
    std::invoke_result_t<Move, Courier> result;
    group.run(card_for(call, array), [&](const Agreement& agreement) {
      result = move(Courier(group.link, group.teams.find(agreement), payload, spare));
    });
    return result;
  };
}

Segment segment_of(const Array& array, ReduceOp op) {
  return {.array = array, .op = op, .ready = record_beside(array)};
}

}  // namespace

Call call_on(Kind kind, const Array& array, std::optional<ReduceOp> op) {
  if (!array.defined()) fail("{}: the array is undefined", name_of(kind));
  if (op == ReduceOp::mean && !is_floating(array.dtype())) {
    fail("{}: a mean needs floating-point values, not {}", name_of(kind), array.dtype());
  }
  return {.kind = kind, .op = op, .dtype = array.dtype(), .shape = array.shape()};
}

Plan<> plan_all_reduce(GroupState& group, const Array& array, ReduceOp op) {
  const Call call = call_on(Kind::all_reduce, array, op);
  claim_for_writing(call.kind, array);
  return [call, &group, segment = segment_of(array, op)] {
    reduce_segments(group, call, {&segment, 1});
  };
}

Plan<> plan_broadcast(GroupState& group, const Array& array, int root) {
  Call call = call_on(Kind::broadcast, array);
  call.root = checked_root(call.kind, group, root);
  // Root refuses what the others do, or it would be left waiting for them.
  require_writable(name_of(call.kind), array);
  if (group.link.rank() != root) array.mark_changed();
  return [=, &group, payload = payload_of(array)] {
    group.run(card_for(call, array), [&](const Agreement& agreement) {
      Courier(group.link, group.teams.find(agreement), payload).broadcast(root);
    });
  };
}

Plan<> plan_reduce(GroupState& group, const Array& array, int root, ReduceOp op) {
  Call call = call_on(Kind::reduce, array, op);
  call.root = checked_root(call.kind, group, root);
  require_writable(name_of(call.kind), array);
  if (group.link.rank() == root) array.mark_changed();
  return
      [=, &group, segment = segment_of(array, op)] { reduce_to_root(group, call, segment, root); };
}

Plan<Group::Joined> plan_gather(GroupState& group, const Array& array, std::optional<int> root,
                                int dim) {
  const Kind kind = root ? Kind::gather : Kind::all_gather;
  const Array part = call_on(kind, array).shape.empty() ? array.unsqueeze(0) : array;
  dim = checked_dim(kind, part, dim);
  Call call = call_along(kind, part, dim);
  if (root) call.root = checked_root(kind, group, *root);
  const bool receives = !root || root == group.link.rank();
  const Array spare = receives ? spare_for(group, part, dim, part.size(dim)) : Array();
  return plan_movement(group, call, part, spare,
                       [=](const Courier& courier) { return gather(courier, dim, root); });
}

Plan<Array> plan_scatter(GroupState& group, const Array& array, int root, int dim,
                         const Group::Sizes& sizes) {
  const Call call{.kind = Kind::scatter, .root = checked_root(Kind::scatter, group, root)};
  Group::Sizes lengths;
  if (group.link.rank() == root) {
    const Shape shape = call_on(call.kind, array).shape;
    dim = checked_dim(call.kind, array, dim);
    lengths = checked_sizes(call.kind, group, shape[dim], sizes);
  }
  return plan_movement(group, call, array, {}, [=](const Courier& courier) {
    return scatter(courier, dim, lengths, root);
  });
}

Plan<Array> plan_reduce_scatter(GroupState& group, const Array& array, ReduceOp op, int dim,
                                const Group::Sizes& sizes) {
  Call call = call_on(Kind::reduce_scatter, array, op);
  call.dim = dim = checked_dim(call.kind, array, dim);
  const Group::Sizes lengths = checked_sizes(call.kind, group, array.size(dim), sizes);
  call.layout = std::accumulate(lengths.begin(), lengths.end(), std::uint64_t{0}, digest_with);
  const Array rows = array.transpose(0, dim);
  // Made before the event, since earlier work may still be using its memory.
  const Array part =
      Array::empty(rows.shape().with(0, lengths[group.link.rank()]), rows.dtype(), rows.device());
  return [=, &group, segment = segment_of(rows, op)] {
    reduce_into_parts(group, call, segment, lengths, part);
    return part.transpose(0, dim).contiguous();
  };
}

Plan<Array> plan_all_to_all(GroupState& group, const Array& array, int dim,
                            const Group::Sizes& sizes) {
  const Shape shape = call_on(Kind::all_to_all, array).shape;
  dim = checked_dim(Kind::all_to_all, array, dim);
  const Call call = call_along(Kind::all_to_all, array, dim);
  const Group::Sizes lengths = checked_sizes(call.kind, group, shape[dim], sizes);
  const Array spare = spare_for(group, array, dim, lengths[group.link.rank()]);
  return plan_movement(group, call, array, spare,
                       [=](const Courier& courier) { return all_to_all(courier, dim, lengths); });
}

Plan<> plan_barrier(GroupState& group) {
  return
      [&group] { group.run(Call{Kind::barrier}, [] {}); };  // The handshake is all there is to it.
}

Plan<Group> plan_split(GroupState& group, int color) {
  return [color, &group] { return form_group(group, Kind::split, color, group.options); };
}

}  // namespace lockstep::detail
