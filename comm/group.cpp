// The life of a collective. It has two halves. On the calling thread, prepare_*() checks the
// arguments, records an event on the array's device, and returns the second half as a function. A
// blocking call runs that function at once, and an asynchronous one queues it for the group's
// thread. The function goes through GroupState::run(), which waits for the group's earlier calls
// and does the handshake. It then hands the data to a Transport, and waits for the event that this
// returns.

#include <fmt/format.h>

#include <algorithm>
#include <exception>
#include <numeric>
#include <optional>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/base/hash.h>
#include <lockstep/base/timeline.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/core/index_range.h>
#include <lockstep/comm/core/movement.h>
#include <lockstep/comm/group.h>
#include <lockstep/comm/nccl/transport.h>

namespace lockstep {
namespace detail {

GroupState::GroupState(GroupConfig config, ThreadIdentity creator)
    : link(std::move(config.link)),
      host(std::move(config.host)),
      queue(std::make_shared<JobQueue>(
          link->options().use_thread && link->membership().allows_threads,
          link->membership().uses_mpi, [this] { link->interrupt(); })),
      threads(creator) {}

GroupState::~GroupState() {
  // This ends a collective in flight here, and any in which a peer waits for this rank in vain.
  link->withdraw("has left the group", watchdog::current_stamp());
  queue->close();
}

void GroupState::run(CallDescriptor descriptor, const std::function<void(const Agreement&)>& body,
                     std::span<const Segment> reduced) {
  const Span span(SpanKind::blocked, "collective", name_of(descriptor.call.kind));
  run_untimed(descriptor, body, reduced);
}

void GroupState::run_untimed(CallDescriptor descriptor,
                             const std::function<void(const Agreement&)>& body,
                             std::span<const Segment> reduced) {
  const watchdog::BusyScope waiting(watchdog::BusyScope::By::waiting_for_a_group);
  queue->run_in_order([&] {
    // This cannot be done sooner, since a job ahead of this call may yet allocate shared memory.
    descriptor.placement = host->placement_digest(reduced);
    describe_gpu_segments(descriptor, reduced);
    try {
      link->begin_collective(descriptor.call);
    } catch (const GroupError&) {
      gpu_transports.clear();  // An earlier call may have left work in NCCL's stream.
      throw;
    }
    try {
      if (link->options().check_threads && link->size() > 1) {
        descriptor.call.thread = threads.label_caller(*queue);
      }
      body(handshake(*link, *host, descriptor));
    } catch (const std::exception& failure) {
      link->withdraw(fmt::format("failed: {}", failure.what()));
      gpu_transports.clear();  // This aborts what NCCL has in flight.
      throw;
    }
    link->finish_collective();
  });
}

Transport& GroupState::transport_for(const Agreement& agreement) {
  if (link->size() == 1) return local_transport();
  if (!agreement.gpus) return *host;
  const auto [entry, is_new] = gpu_transports.try_emplace(agreement.gpus->digest);
  if (is_new) entry->second = connect_nccl(*link, *host, agreement.gpus->own);
  return entry->second ? *entry->second : *host;
}

double GroupState::all_reduce(const CallDescriptor& descriptor, std::span<const Segment> segments) {
  double total_count = 0;
  const auto body = [&](const Agreement& agreement) {
    total_count = agreement.total_count;
    wait(transport_for(agreement).all_reduce(segments, agreement));
  };
  run(descriptor, std::cref(body), segments);
  return total_count;
}

Group GroupState::split(Call::Kind kind, int color, const GroupOptions& options) {
  GroupConfig config;
  ThreadIdentity creator;
  run({Call{kind}}, [&](const Agreement&) {
    config = host->split(color, options);
    creator = queue->caller();
  });
  return GroupAccess::make(std::move(config), creator);
}

Group duplicate_with(const Group& group, const GroupOptions& options) {
  return GroupAccess::state(group).split(Call::Kind::duplicate, 0, options);
}

Group duplicate_for_any_thread(const Group& group, bool jobs_are_awaited) {
  GroupOptions options = GroupAccess::state(group).link->options();
  options.check_threads = false;
  options.jobs_are_awaited = jobs_are_awaited;
  return duplicate_with(group, options);
}

// ---- Preparing a collective --------------------------------------------------------------------

namespace {

using Kind = Call::Kind;

int checked_root(Kind kind, const GroupState& group, int root) {
  if (root < 0 || root >= group.link->size()) {
    fail("{}: root {} is not in a group of {}", name_of(kind), root, group.link->size());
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
  const auto ranks = static_cast<std::size_t>(group.link->size());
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

Segment segment_of(const Array& array, ReduceOp op) {
  return {.array = array, .op = op, .ready = record_beside(array)};
}

auto prepare_all_reduce(GroupState& group, const Array& array, ReduceOp op) {
  const Call call = call_on(Kind::all_reduce, array, op);
  require_writable(name_of(call.kind), array);
  array.mark_changed();
  return
      [call, &group, segment = segment_of(array, op)] { group.all_reduce({call}, {&segment, 1}); };
}

auto prepare_reduce(GroupState& group, const Array& array, int root, ReduceOp op) {
  Call call = call_on(Kind::reduce, array, op);
  call.root = checked_root(call.kind, group, root);
  require_writable(name_of(call.kind), array);
  if (group.link->rank() == root) array.mark_changed();
  return [=, &group, segment = segment_of(array, op)] {
    const auto body = [&](const Agreement& agreement) {
      wait(group.transport_for(agreement).reduce(segment, root, agreement));
    };
    group.run({call}, body, {&segment, 1});
  };
}

auto prepare_reduce_scatter(GroupState& group, const Array& array, ReduceOp op, int dim,
                            const Group::Sizes& sizes) {
  Call call = call_on(Kind::reduce_scatter, array, op);
  call.dim = dim = checked_dim(call.kind, array, dim);
  const Group::Sizes lengths = checked_sizes(call.kind, group, array.size(dim), sizes);
  call.layout = std::accumulate(lengths.begin(), lengths.end(), std::uint64_t{0}, digest_with);
  const Array rows = array.transpose(0, dim);
  // The result is allocated before the event, since earlier work may still be using its memory.
  const Array part =
      Array::empty(rows.shape().with(0, lengths[group.link->rank()]), rows.dtype(), rows.device());
  return [=, &group, segment = segment_of(rows, op)] {
    const auto body = [&](const Agreement& agreement) {
      wait(group.transport_for(agreement).reduce_scatter(segment, lengths, part, agreement));
    };
    group.run({call}, body, {&segment, 1});
    return part.transpose(0, dim).contiguous();
  };
}

auto prepare_broadcast(GroupState& group, const Array& array, int root) {
  Call call = call_on(Kind::broadcast, array);
  call.root = checked_root(call.kind, group, root);
  // Root refuses a read-only array too, or it would be left waiting for the ranks that do.
  require_writable(name_of(call.kind), array);
  if (group.link->rank() != root) array.mark_changed();
  return [=, &group, payload = Payload{array, record_beside(array)}] {
    group.run(describe(call, array.device()), [&](const Agreement& agreement) {
      wait(group.transport_for(agreement).broadcast(payload, root));
    });
  };
}

/// A MoveContext::spare for joining one part of `length` from each rank. Only NCCL needs one.
Array spare_for(const GroupState& group, const Array& array, int dim, std::int64_t length) {
  const int ranks = group.link->size();
  if (ranks == 1 || array.device().kind() != Device::Kind::cuda) return {};
  return Array::empty(array.transpose(0, dim).shape().with(0, length * ranks), array.dtype(),
                      array.device());
}

/// Prepares a collective of movement.h, which `move` calls. The array may be undefined.
template <class Move>
auto prepare_movement(GroupState& group, const Call& call, const Array& array, const Array& spare,
                      Move move) {
  const Payload input{array, array.defined() ? record_beside(array) : nullptr};
  const CallDescriptor descriptor = describe(call, array.defined() ? array.device() : Device());
  return [=, &group] {
    std::invoke_result_t<Move, MoveContext> result;
    group.run(descriptor, [&](const Agreement& agreement) {
      result = move(MoveContext{*group.link, group.transport_for(agreement), input, spare});
    });
    return result;
  };
}

/// With no root, it prepares an all-gather.
auto prepare_gather(GroupState& group, const Array& array, std::optional<int> root, int dim) {
  const Kind kind = root ? Kind::gather : Kind::all_gather;
  const Array part = call_on(kind, array).shape.empty() ? array.unsqueeze(0) : array;
  dim = checked_dim(kind, part, dim);
  Call call = call_along(kind, part, dim);
  if (root) call.root = checked_root(kind, group, *root);
  const bool receives = !root || root == group.link->rank();
  const Array spare = receives ? spare_for(group, part, dim, part.size(dim)) : Array();
  return prepare_movement(group, call, part, spare,
                          [=](const MoveContext& move) { return gather(move, dim, root); });
}

auto prepare_scatter(GroupState& group, const Array& array, int root, int dim,
                     const Group::Sizes& sizes) {
  const Call call{.kind = Kind::scatter, .root = checked_root(Kind::scatter, group, root)};
  Group::Sizes lengths;
  if (group.link->rank() == root) {
    const Shape shape = call_on(call.kind, array).shape;
    dim = checked_dim(call.kind, array, dim);
    lengths = checked_sizes(call.kind, group, shape[dim], sizes);
  }
  return prepare_movement(group, call, array, {}, [=](const MoveContext& move) {
    return scatter(move, dim, lengths, root);
  });
}

auto prepare_all_to_all(GroupState& group, const Array& array, int dim, const Group::Sizes& sizes) {
  const Shape shape = call_on(Kind::all_to_all, array).shape;
  dim = checked_dim(Kind::all_to_all, array, dim);
  const Call call = call_along(Kind::all_to_all, array, dim);
  const Group::Sizes lengths = checked_sizes(call.kind, group, shape[dim], sizes);
  const Array spare = spare_for(group, array, dim, lengths[group.link->rank()]);
  return prepare_movement(group, call, array, spare,
                          [=](const MoveContext& move) { return all_to_all(move, dim, lengths); });
}

/// The handshake is all that a barrier needs.
auto prepare_barrier(GroupState& group) {
  return [&group] { group.run({Call{Kind::barrier}}, [](const Agreement&) {}); };
}

auto prepare_split(GroupState& group, int color) {
  return [color, &group] { return group.split(Kind::split, color, group.link->options()); };
}

}  // namespace
}  // namespace detail

int Group::rank() const { return state_->link->rank(); }
int Group::size() const { return state_->link->size(); }

int Group::local_rank() const {
  const std::vector<int>& machines = state_->link->membership().machines;
  return static_cast<int>(
      std::count(machines.begin(), machines.begin() + rank(), machines[rank()]));
}

int Group::local_size() const {
  const std::vector<int>& machines = state_->link->membership().machines;
  return static_cast<int>(std::ranges::count(machines, machines[rank()]));
}

Work Group::submit(std::function<void()> job) const {
  return Work(state_->queue->submit(std::move(job)));
}

template <class Result>
WorkFor<Result> Group::submit_for(std::function<Result()> job) const {
  const auto result = std::make_shared<std::optional<Result>>();
  return {submit([result, job = std::move(job)] { *result = job(); }), result};
}

void Group::abort(const std::string& reason) const noexcept {
  if (state_->queue->is_inherited()) return;
  state_->link->withdraw("aborted: " + reason);
  // This rank may not call MPI again for a long time, and a message moves only while it does.
  detail::poll_for(detail::Seconds(0.1), [&] { return state_->link->notices_are_sent(); });
}

Group Group::duplicate() const { return detail::duplicate_with(*this, state_->link->options()); }

Array Group::allocate_shared(const Shape& shape, Dtype dtype, Device device) const {
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    detail::fail("allocate_shared: shape {} has a negative size", shape);
  }
  detail::checked_bytes(shape, dtype);  // A size that overflows must not break the group.
  device = detail::resolve(device);
  const detail::Call call{.kind = detail::Kind::allocate_shared, .dtype = dtype, .shape = shape};
  Array shared;
  state_->run(describe(call, device), [&](const detail::Agreement& agreement) {
    if (!agreement.gpus) shared = state_->host->allocate_shared(shape, dtype, device);
  });
  if (shared.defined()) return shared;
  Array ordinary = detail::empty_once(shape, dtype, device);
  ordinary.fill_(0);
  return ordinary;
}

// ---- Blocking ----------------------------------------------------------------------------------

void Group::all_reduce(const Array& array, ReduceOp op) const {
  detail::prepare_all_reduce(*state_, array, op)();
}

void Group::broadcast(const Array& array, int root) const {
  detail::prepare_broadcast(*state_, array, root)();
}

void Group::reduce(const Array& array, int root, ReduceOp op) const {
  detail::prepare_reduce(*state_, array, root, op)();
}

Array Group::all_gather(const Array& array, int dim) const {
  return all_gather_with_sizes(array, dim).array;
}

Group::Joined Group::all_gather_with_sizes(const Array& array, int dim) const {
  return detail::prepare_gather(*state_, array, std::nullopt, dim)();
}

Array Group::gather(const Array& array, int root, int dim) const {
  return gather_with_sizes(array, root, dim).array;
}

Group::Joined Group::gather_with_sizes(const Array& array, int root, int dim) const {
  return detail::prepare_gather(*state_, array, root, dim)();
}

Array Group::scatter(const Array& array, int root, int dim, const Sizes& sizes) const {
  return detail::prepare_scatter(*state_, array, root, dim, sizes)();
}

Array Group::reduce_scatter(const Array& array, ReduceOp op, int dim, const Sizes& sizes) const {
  return detail::prepare_reduce_scatter(*state_, array, op, dim, sizes)();
}

Array Group::all_to_all(const Array& array, int dim, const Sizes& sizes) const {
  return detail::prepare_all_to_all(*state_, array, dim, sizes)();
}

void Group::barrier() const { std::invoke(detail::prepare_barrier(*state_)); }

Group Group::split(int color) const { return detail::prepare_split(*state_, color)(); }

// ---- Asynchronous ------------------------------------------------------------------------------

Work Group::all_reduce_async(const Array& array, ReduceOp op) const {
  return submit(detail::prepare_all_reduce(*state_, array, op));
}

Work Group::broadcast_async(const Array& array, int root) const {
  return submit(detail::prepare_broadcast(*state_, array, root));
}

Work Group::reduce_async(const Array& array, int root, ReduceOp op) const {
  return submit(detail::prepare_reduce(*state_, array, root, op));
}

WorkFor<Array> Group::all_gather_async(const Array& array, int dim) const {
  return submit_for<Array>(
      [run = detail::prepare_gather(*state_, array, std::nullopt, dim)] { return run().array; });
}

WorkFor<Array> Group::gather_async(const Array& array, int root, int dim) const {
  return submit_for<Array>(
      [run = detail::prepare_gather(*state_, array, root, dim)] { return run().array; });
}

WorkFor<Array> Group::scatter_async(const Array& array, int root, int dim,
                                    const Sizes& sizes) const {
  return submit_for<Array>(detail::prepare_scatter(*state_, array, root, dim, sizes));
}

WorkFor<Array> Group::reduce_scatter_async(const Array& array, ReduceOp op, int dim,
                                           const Sizes& sizes) const {
  return submit_for<Array>(detail::prepare_reduce_scatter(*state_, array, op, dim, sizes));
}

WorkFor<Array> Group::all_to_all_async(const Array& array, int dim, const Sizes& sizes) const {
  return submit_for<Array>(detail::prepare_all_to_all(*state_, array, dim, sizes));
}

Work Group::barrier_async() const { return submit(detail::prepare_barrier(*state_)); }

WorkFor<Group> Group::split_async(int color) const {
  return submit_for<Group>(detail::prepare_split(*state_, color));
}

}  // namespace lockstep
