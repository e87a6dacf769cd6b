#include <algorithm>
#include <optional>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/core/plans.h>
#include <lockstep/comm/group.h>

namespace lockstep {

int Group::rank() const { return state_->link.rank(); }
int Group::size() const { return state_->link.size(); }

int Group::local_rank() const {
  const std::vector<int>& machines = state_->machines;
  return static_cast<int>(
      std::count(machines.begin(), machines.begin() + rank(), machines[rank()]));
}

int Group::local_size() const {
  return static_cast<int>(std::ranges::count(state_->machines, state_->machines[rank()]));
}

Work Group::submit(std::function<void()> job) const {
  return Work(state_->queue->submit(std::move(job)));
}

template <class Result>
WorkFor<Result> Group::submit_for(std::function<Result()> job) const {
  const auto result = std::make_shared<std::optional<Result>>();
  return {submit([result, job = std::move(job)] { *result = job(); }), result};
}

void Group::abort(const std::string& reason) const noexcept { state_->abort(reason); }

Group Group::duplicate() const { return detail::duplicate_with(*this, state_->options); }

Array Group::allocate_shared(const Shape& shape, Dtype dtype, Device device) const {
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    detail::fail("allocate_shared: shape {} has a negative size", shape);
  }
  const std::size_t bytes = detail::checked_bytes(shape, dtype);
  device = detail::resolve(device);
  std::shared_ptr<detail::SharedMemory> memory;
  detail::CallDescriptor card{
      {.kind = detail::Call::Kind::allocate_shared, .dtype = dtype, .shape = shape}};
  if (device.kind() == Device::Kind::cuda) card.gpu = device.index();
  state_->run(card, [&](const detail::Agreement& agreement) {
    if (!agreement.gpus) memory = state_->node.allocate(bytes, state_->options);
  });
  if (!memory || device.kind() != Device::Kind::cpu) return Array::zeros(shape, dtype, device);
  return Array::wrap(memory->part(state_->node.index()), shape, dtype, memory, device);
}

// ---- Blocking ----------------------------------------------------------------------------------

void Group::all_reduce(const Array& array, ReduceOp op) const {
  plan_all_reduce(*state_, array, op)();
}

void Group::broadcast(const Array& array, int root) const {
  plan_broadcast(*state_, array, root)();
}

void Group::reduce(const Array& array, int root, ReduceOp op) const {
  plan_reduce(*state_, array, root, op)();
}

Array Group::all_gather(const Array& array, int dim) const {
  return all_gather_with_sizes(array, dim).array;
}

Group::Joined Group::all_gather_with_sizes(const Array& array, int dim) const {
  return plan_gather(*state_, array, std::nullopt, dim)();
}

Array Group::gather(const Array& array, int root, int dim) const {
  return gather_with_sizes(array, root, dim).array;
}

Group::Joined Group::gather_with_sizes(const Array& array, int root, int dim) const {
  return plan_gather(*state_, array, root, dim)();
}

Array Group::scatter(const Array& array, int root, int dim, const Sizes& sizes) const {
  return plan_scatter(*state_, array, root, dim, sizes)();
}

Array Group::reduce_scatter(const Array& array, ReduceOp op, int dim, const Sizes& sizes) const {
  return plan_reduce_scatter(*state_, array, op, dim, sizes)();
}

Array Group::all_to_all(const Array& array, int dim, const Sizes& sizes) const {
  return plan_all_to_all(*state_, array, dim, sizes)();
}

void Group::barrier() const { std::invoke(plan_barrier(*state_)); }

Group Group::split(int color) const { return plan_split(*state_, color)(); }

// ---- Asynchronous ------------------------------------------------------------------------------

Work Group::all_reduce_async(const Array& array, ReduceOp op) const {
  return submit(plan_all_reduce(*state_, array, op));
}

Work Group::broadcast_async(const Array& array, int root) const {
  return submit(plan_broadcast(*state_, array, root));
}

Work Group::reduce_async(const Array& array, int root, ReduceOp op) const {
  return submit(plan_reduce(*state_, array, root, op));
}

WorkFor<Array> Group::all_gather_async(const Array& array, int dim) const {
  return submit_for<Array>(
      [plan = plan_gather(*state_, array, std::nullopt, dim)] { return plan().array; });
}

WorkFor<Array> Group::gather_async(const Array& array, int root, int dim) const {
  return submit_for<Array>(
      [plan = plan_gather(*state_, array, root, dim)] { return plan().array; });
}

WorkFor<Array> Group::scatter_async(const Array& array, int root, int dim,
                                    const Sizes& sizes) const {
  return submit_for(plan_scatter(*state_, array, root, dim, sizes));
}

WorkFor<Array> Group::reduce_scatter_async(const Array& array, ReduceOp op, int dim,
                                           const Sizes& sizes) const {
  return submit_for(plan_reduce_scatter(*state_, array, op, dim, sizes));
}

WorkFor<Array> Group::all_to_all_async(const Array& array, int dim, const Sizes& sizes) const {
  return submit_for(plan_all_to_all(*state_, array, dim, sizes));
}

Work Group::barrier_async() const { return submit(plan_barrier(*state_)); }

WorkFor<Group> Group::split_async(int color) const {
  return submit_for(plan_split(*state_, color));
}

}  // namespace lockstep
