#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include <lockstep/array/access.h>
#include <lockstep/array/fail.h>
#include <lockstep/comm/movement.h>
#include <lockstep/comm/parts.h>
#include <lockstep/comm/plans.h>
#include <lockstep/comm/reduction.h>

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

void write_back(const Array& array, const Array& host) {
  if (!host.shares_memory_with(array)) array.copy_(host);
}

void reduce_in_place(GroupState& group, const Call& call, const Array& array, ReduceOp op) {
  const Array host = on_host(array);
  reduce_segments(group, call, std::array{Segment{host, op}});
  write_back(array, host);
}

Array reduce_into_copy(GroupState& group, const Call& call, const Array& array, ReduceOp op) {
  Array copy = Array::empty(array.shape(), array.dtype());
  copy.copy_(array);
  reduce_in_place(group, call, copy, op);
  return copy;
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
  return [=, &group] { reduce_in_place(group, call, array, op); };
}

Plan<> plan_broadcast(GroupState& group, const Array& array, int root) {
  Call call = call_on(Kind::broadcast, array);
  call.root = checked_root(call.kind, group, root);
  // Root refuses what the others do, or it would be left waiting for them.
  require_writable(name_of(call.kind), array);
  const bool receives = group.link.rank() != root;
  if (receives) array.mark_changed();
  return [=, &group] {
    group.run(call, [&] {
      const Array host = on_host(array);
      broadcast(group.link, host, root);
      if (receives) write_back(array, host);
    });
  };
}

Plan<> plan_reduce(GroupState& group, const Array& array, int root, ReduceOp op) {
  Call call = call_on(Kind::reduce, array, op);
  call.root = checked_root(call.kind, group, root);
  require_writable(name_of(call.kind), array);
  if (group.link.rank() != root) return [=, &group] { reduce_into_copy(group, call, array, op); };
  array.mark_changed();
  return [=, &group] { reduce_in_place(group, call, array, op); };
}

Plan<Group::Joined> plan_gather(GroupState& group, const Array& array, std::optional<int> root,
                                int dim) {
  const Kind kind = root ? Kind::gather : Kind::all_gather;
  const Array part = call_on(kind, array).shape.empty() ? array.unsqueeze(0) : array;
  dim = checked_dim(kind, part, dim);
  Call call = call_along(kind, part, dim);
  if (root) call.root = checked_root(kind, group, *root);
  return [=, &group] {
    Group::Joined joined;
    group.run(call, [&] { joined = gather(group.link, part, dim, root); });
    if (joined.array.defined()) joined.array = joined.array.to(part.device());
    return joined;
  };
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
  return [=, &group] {
    Array part;
    group.run(call, [&] { part = scatter(group.link, array, dim, lengths, root); });
    return array.defined() ? part.to(array.device()) : part;
  };
}

Plan<Array> plan_reduce_scatter(GroupState& group, const Array& array, ReduceOp op, int dim,
                                const Group::Sizes& sizes) {
  Call call = call_on(Kind::reduce_scatter, array, op);
  call.dim = dim = checked_dim(call.kind, array, dim);
  const Group::Sizes lengths = checked_sizes(call.kind, group, array.size(dim), sizes);
  call.layout = std::accumulate(lengths.begin(), lengths.end(), std::uint64_t{0}, digest_with);
  const std::int64_t begin = std::reduce(lengths.begin(), lengths.begin() + group.link.rank());
  const std::int64_t end = begin + lengths[group.link.rank()];
  return [=, &group] {
    const Array whole = reduce_into_copy(group, call, array, op);
    return whole.slice(dim, begin, end).clone().to(array.device());
  };
}

Plan<Array> plan_all_to_all(GroupState& group, const Array& array, int dim,
                            const Group::Sizes& sizes) {
  const Shape shape = call_on(Kind::all_to_all, array).shape;
  dim = checked_dim(Kind::all_to_all, array, dim);
  const Call call = call_along(Kind::all_to_all, array, dim);
  const Group::Sizes lengths = checked_sizes(call.kind, group, shape[dim], sizes);
  return [=, &group] {
    Array joined;
    group.run(call, [&] { joined = all_to_all(group.link, array, dim, lengths); });
    return joined.to(array.device());
  };
}

Plan<> plan_barrier(GroupState& group) {
  return
      [&group] { group.run(Call{Kind::barrier}, [] {}); };  // The handshake is all there is to it.
}

Plan<Group> plan_split(GroupState& group, int color) {
  return [color, &group] { return form_group(group, Kind::split, color, group.options); };
}

}  // namespace lockstep::detail
