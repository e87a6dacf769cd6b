// A collective has two halves. Planning it checks the arguments and records the device's event, on
// the calling thread. The plan does the rest, at once for a blocking call and as a job for its
// asynchronous twin.
#pragma once

#include <functional>
#include <optional>

#include <lockstep/comm/core/group_state.h>

namespace lockstep::detail {

template <class Result = void>
using Plan = std::function<Result()>;

Plan<> plan_all_reduce(GroupState&, const Array&, ReduceOp);
Plan<> plan_broadcast(GroupState&, const Array&, int root);
Plan<> plan_reduce(GroupState&, const Array&, int root, ReduceOp);
/// With no root, an all_gather.
Plan<Group::Joined> plan_gather(GroupState&, const Array&, std::optional<int> root, int dim);
Plan<Array> plan_scatter(GroupState&, const Array&, int root, int dim, const Group::Sizes&);
Plan<Array> plan_reduce_scatter(GroupState&, const Array&, ReduceOp, int dim, const Group::Sizes&);
Plan<Array> plan_all_to_all(GroupState&, const Array&, int dim, const Group::Sizes&);
Plan<> plan_barrier(GroupState&);
Plan<Group> plan_split(GroupState&, int color);

/// A call on `array`, which must be defined and fit for `op`.
Call call_on(Call::Kind, const Array& array, std::optional<ReduceOp> op = {});

}  // namespace lockstep::detail
