// A hierarchical all-reduce serves every layout of ranks:
//
// 1. A reduce-scatter within each node, through shared memory, leaves local rank i with the
//    node's sum of slice i (comm/shm/node_group.cpp).
// 2. The local ranks i of all nodes, called a rail, all-reduce that slice by MPI
//    (tree_reduction.cpp, or on request rail_communicator.cpp).
// 3. An all-gather within each node shares the slices.
//
// On one node, steps 1 and 3 are fused and step 2 is left out. Each element is computed by one rank
// and copied to the others, so all ranks get the same bits. Arrays on devices are staged in host
// memory.

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <numeric>
#include <vector>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/mpi/broadcast.h>
#include <lockstep/comm/mpi/link.h>
#include <lockstep/comm/mpi/link_tuning.h>
#include <lockstep/comm/mpi/rail_communicator.h>
#include <lockstep/comm/mpi/transport.h>
#include <lockstep/comm/mpi/tree_reduction.h>
#include <lockstep/comm/shm/node_group.h>

namespace lockstep::detail {
namespace {

/// A segment whose array is contiguous and on "cpu". It has a placement only if its array lies at
/// the same place in shared memory on all local ranks.
struct HostSegment : Segment {
  std::optional<Placement> placement;
};

Array flattened(const Array& contiguous) { return contiguous.reshape({contiguous.numel()}); }

bool adds(const Segment& segment) {
  return segment.op == ReduceOp::sum || segment.op == ReduceOp::mean;
}

NodeReduction within_node(NodeGroup& node, const HostSegment& segment, const Agreement& agreement,
                          double divisor) {
  std::vector<double> scales;
  scales.reserve(agreement.local.size());
  for (const CallDescriptor& other : agreement.local) {
    scales.push_back(segment.weighted ? other.weight.scale : 1);
  }
  return {node,
          flattened(segment.array),
          segment.placement,
          std::move(scales),
          {segment.array.dtype(), segment.op, divisor}};
}

/// A copy in float32, if a partial sum would be stored between nodes where 16 bits would round it.
HostSegment wide_enough(const Link& link, int nodes, const HostSegment& segment) {
  const bool stores_sums = segment.weighted || nodes < link.size() || nodes > link.options().fan_in;
  if (!adds(segment) || size_of(segment.array.dtype()) != 2 || !stores_sums) return segment;
  HostSegment wide = segment;
  wide.array = segment.array.to(Dtype::float32);
  wide.placement.reset();
  return wide;
}

/// Steps 1 and 3 for one segment. If its array lies in shared memory, they run chunk by chunk
/// inside the pipeline of step 2, and so overlap with the network.
class IntraNodeSteps {
 public:
  IntraNodeSteps(const Link& link, NodeGroup& node, const HostSegment& segment,
                 const Agreement& agreement)
      : segment_(wide_enough(link, node.node_count(), segment)),
        formula_{segment_.array.dtype(), segment.op, divisor_of(segment, agreement, link.size())},
        local_(within_node(node, segment_, agreement, 1)),
        slices_(local_.even_slices(node.rail_count())),
        own_(slices_[node.index()]) {}

  /// The segment's array, or a wider copy of it.
  const Array& values() const { return segment_.array; }
  Array own_slice() const { return flattened(values()).slice(0, own_.begin, own_.end); }

  /// Puts the node's sum of this rank's slice in `sums`: now, or as the pipeline comes to need it.
  RailSlice reduce_into(const Array& sums) const {
    RailSlice slice{sums, formula_};
    if (adds(segment_) && formula_.dtype == Dtype::float32) slice.travels_as = segment_.travels_as;
    if (!local_.is_direct()) {
      local_.reduce_scatter(slices_, sums.data<std::byte>());
      return slice;
    }
    slice.before_sending = [this, sums](IndexRange part) {
      std::byte* result = sums.data<std::byte>() + (part.begin * size_of(sums.dtype()));
      local_.reduce_directly(within(own_, part), {&result, 1});
    };
    return slice;
  }

  /// As reduce_into(), in place, for an all-reduce. Call finish_all_gather() after step 2.
  RailSlice reduce_and_share() const {
    RailSlice slice = reduce_into(own_slice());
    if (local_.is_direct()) {
      slice.on_arrival = [this](IndexRange part) { local_.share_directly(within(own_, part)); };
    }
    return slice;
  }

  void finish_all_gather() const {
    if (!local_.is_direct()) local_.all_gather(slices_);
  }

 private:
  HostSegment segment_;
  Formula formula_;
  NodeReduction local_;
  std::vector<IndexRange> slices_;
  IndexRange own_;
};

/// What each rank of a group tells the others, to make a new group.
struct NewMember {
  Address address{};
  int color = 0;
  int machine = 0;
  bool shares_memory = false;

  bool shares_node_with(const NewMember& other) const {
    return shares_memory && other.shares_memory && color == other.color && machine == other.machine;
  }
};

/// Every call blocks until its work is done, so the events that it returns are null.
class MpiTransport final : public HostTransport {
 public:
  /// `leaders` and `control_block` are as for NodeGroup.
  static GroupConfig make_config(std::unique_ptr<MpiLink> link, std::span<const int> leaders,
                                 std::shared_ptr<SharedMemory> control_block) {
    auto host = std::make_unique<MpiTransport>(*link, leaders, std::move(control_block));
    return {std::move(link), std::move(host)};
  }

  MpiTransport(MpiLink& link, std::span<const int> leaders,
               std::shared_ptr<SharedMemory> control_block)
      : link_(link), node_(link, leaders, std::move(control_block)) {
    if (link.options().uses_mpi_collectives && node_count() > 1 &&
        node_.index() < node_.rail_count()) {
      rail_.emplace(link, node_.rail(node_.index()));
    }
  }

  EventHandle all_reduce(std::span<const Segment> segments, const Agreement& agreement) override {
    std::vector<HostCopy> copies;
    std::vector<HostSegment> staged;
    for (const Segment& segment : segments) {
      const HostCopy& copy = copies.emplace_back(Payload{segment.array, segment.ready});
      staged.push_back(on_host(segment, copy, agreement));
    }
    if (node_count() > 1) {
      all_reduce_across_nodes(staged, agreement);
    } else {
      for (const HostSegment& segment : staged) {
        on_one_node(segment, agreement).reduce_in_place(std::nullopt);
      }
    }
    // Other ranks may still be writing to an array in shared memory.
    const auto is_placed = [](const HostSegment& segment) { return segment.placement.has_value(); };
    if (std::ranges::any_of(staged, is_placed)) node_.barrier();
    for (const HostCopy& copy : copies) copy.write_back();
    return nullptr;
  }

  EventHandle reduce(const Segment& segment, int root, const Agreement& agreement) override {
    const HostCopy copy({segment.array, segment.ready});
    const HostSegment staged = on_host(segment, copy, agreement);
    if (node_count() > 1) {
      std::vector<IndexRange> parts(link_.size());
      parts[root] = {0, staged.array.numel()};
      const Array result = flattened(staged.array).slice(0, 0, parts[link_.rank()].end);
      reduce_scatter_across_nodes(staged, agreement, parts, result);
    } else {
      on_one_node(staged, agreement).reduce_in_place(root);
      if (staged.placement) node_.barrier();
    }
    if (link_.rank() == root) copy.write_back();
    return nullptr;
  }

  EventHandle reduce_scatter(const Segment& segment, const Group::Sizes& sizes, const Array& result,
                             const Agreement& agreement) override {
    const std::int64_t row_length = segment.array.shape().with(0, 1).numel();
    std::vector<IndexRange> parts;
    for (const std::int64_t size : sizes) {
      const std::int64_t begin = parts.empty() ? 0 : parts.back().end;
      parts.push_back({begin, begin + (size * row_length)});
    }
    const HostSegment staged =
        on_host(segment, HostCopy({segment.array, segment.ready}), agreement);
    const bool is_on_host = result.device() == Device();
    const Array sums = is_on_host ? result : Array::empty(result.shape(), result.dtype());
    if (node_count() > 1) {
      reduce_scatter_across_nodes(staged, agreement, parts, sums);
    } else {
      on_one_node(staged, agreement).reduce_scatter(parts, sums.data<std::byte>());
      if (staged.placement) node_.barrier();
    }
    if (!is_on_host) fill_from_host(result, sums);
    return nullptr;
  }

  EventHandle broadcast(const Payload& payload, int root) override {
    const HostCopy copy(payload);
    tune_before_moving(copy.values().nbytes());
    pipelined_broadcast(link_, copy.values(), root);
    if (link_.rank() != root) copy.write_back();
    return nullptr;
  }

  Device buffer_device(Device /*home*/) const override { return {}; }
  Payload stage(const Payload& payload) const override { return {HostCopy(payload).values()}; }

  EventHandle send_receive(const MessageBatch& batch, const EventHandle& /*ready*/) override {
    link_.exchange(batch.sends, batch.receives);
    return nullptr;
  }

  EventHandle all_gather(std::span<const GatherBuffers> all, const EventHandle& ready) override {
    for (const GatherBuffers& buffers : all) tune_before_moving(buffers.joined.nbytes());
    if (!node_.is_uniform()) return send_receive(direct_all_gather(all, link_.rank()), ready);
    // Each part crosses the network once for each node, along its rail.
    const std::span<const int> rail = node_.rail(node_.index());
    MessageBatch batch;
    std::vector<std::vector<Array>> held(node_.size());
    for (const auto& [own, joined, sizes] : all) {
      const std::vector<Array> parts = split_rows(joined, sizes);
      if (!own.shares_memory_with(joined)) parts[link_.rank()].copy_(own);
      for (std::size_t distance = 1; distance < rail.size(); ++distance) {
        const int peer = rail[(node_.node_index() + distance) % rail.size()];
        batch.sends.push_back({peer, own});
        batch.receives.push_back({peer, parts[peer]});
      }
      for (std::size_t index = 0; index < held.size(); ++index) {
        for (const int rank : node_.rail(index)) held[index].push_back(parts[rank]);
      }
    }
    link_.exchange(batch.sends, batch.receives);
    node_.all_gather(held);
    return nullptr;
  }

  int node_count() const override { return node_.node_count(); }

  std::uint64_t placement_digest(std::span<const Segment> segments) const override {
    std::uint64_t digest = 0;
    for (std::size_t i = 0; i < segments.size(); ++i) {
      const std::optional<Placement> placement = node_.locate(segments[i].array);
      if (!placement) continue;
      if (segments[i].ready) segments[i].ready->block_until_reached();
      digest = digest_with(digest_with(digest_with(digest, i), placement->allocation),
                           placement->offset);
    }
    return digest;
  }

  std::span<const CallDescriptor> exchange_descriptors(const CallDescriptor& own) override {
    return node_.exchange_descriptors(own);
  }

  Array allocate_shared(const Shape& shape, Dtype dtype, Device device) override {
    const std::shared_ptr<SharedMemory> memory = node_.allocate(checked_bytes(shape, dtype));
    if (!memory || device.kind() != Device::Kind::cpu) return {};
    return Array::wrap(memory->part(node_.index()), shape, dtype,
                       backend_of(device).allocator().count_as_live(memory, memory->part_bytes()),
                       device);
  }

  Array all_parts_of(const Array& shared) const override {
    const std::optional<Placement> placement = node_.locate(shared);
    if (!placement) return {};
    const auto bytes = static_cast<std::int64_t>(node_.size() * placement->memory->part_bytes());
    return Array::wrap(placement->memory->part(0), {bytes}, Dtype::uint8,
                       ArrayAccess::storage(shared));
  }

  // A new group needs no new communicator, only a tag on each rank and a control block on each
  // node.
  GroupConfig split(int color, const GroupOptions& options) override {
    const std::shared_ptr<Network>& network = link_.network();
    const auto channel = network->open_channel();
    const NewMember own{
        .address = {network->rank(), channel->tag, channel->serial},
        .color = color,
        .machine = options.machine.value_or(link_.membership().machines[link_.rank()]),
        .shares_memory = options.share_memory};
    const std::vector<NewMember> all = all_gather_values(link_, own);

    std::vector<int> local_ranks;
    for (int rank = 0; rank < link_.size(); ++rank) {
      if (rank == link_.rank() || own.shares_node_with(all[rank])) local_ranks.push_back(rank);
    }
    const Sharing sharing = share_memory(
        link_, local_ranks, NodeGroup::control_block_bytes(options.chunk_bytes), options);

    std::vector<Address> addresses;
    std::vector<int> machines;
    std::vector<int> leaders;
    std::map<int, int> leader_on_machine;
    for (int rank = 0; rank < link_.size(); ++rank) {
      const NewMember& member = all[rank];
      if (member.color != color) continue;
      int leader = static_cast<int>(addresses.size());
      if (member.shares_memory && !sharing.refused[rank]) {
        leader = leader_on_machine.try_emplace(member.machine, leader).first->second;
      }
      addresses.push_back(member.address);
      machines.push_back(member.machine);
      leaders.push_back(leader);
    }
    network->connect(*channel, std::move(addresses));
    auto link = std::make_unique<MpiLink>(network, channel, std::move(machines), options);
    if (std::ranges::count(leaders, 0) == std::ssize(leaders)) {
      link->tune({.message_bytes = options.chunk_bytes, .is_settled = true});
    } else if (options.message_bytes) {
      link->tune({.message_bytes = *options.message_bytes, .is_settled = true});
    } else if (node_count() > 1) {
      link->tune(link_.tuning());
    }
    return make_config(std::move(link), leaders, sharing.memory);
  }

 private:
  /// A program that never moves much is spared the measuring. `bytes` is the same on all ranks.
  void tune_before_moving(std::size_t bytes) {
    constexpr std::size_t much = 1 << 20;
    if (bytes < much || link_.options().chunk_bytes < much || link_.tuning().is_settled) return;
    measure_and_tune(link_, node_);
  }

  HostSegment on_host(const Segment& segment, const HostCopy& copy,
                      const Agreement& agreement) const {
    HostSegment staged{segment};
    staged.array = copy.values();
    const std::uint64_t own = agreement.local[node_.index()].placement;
    const auto is_alike = [&](const CallDescriptor& other) { return other.placement == own; };
    if (own != 0 && std::ranges::all_of(agreement.local, is_alike)) {
      staged.placement = node_.locate(segment.array);
    }
    return staged;
  }

  NodeReduction on_one_node(const HostSegment& segment, const Agreement& agreement) {
    return within_node(node_, segment, agreement, divisor_of(segment, agreement, link_.size()));
  }

  /// All the segments go through one pipeline, so a small one adds no round trip.
  void all_reduce_across_nodes(std::span<const HostSegment> segments, const Agreement& agreement) {
    std::deque<IntraNodeSteps> steps;
    std::vector<RailSlice> slices;
    slices.reserve(segments.size());
    for (const HostSegment& segment : segments) tune_before_moving(segment.array.nbytes());
    for (const HostSegment& segment : segments) {
      RailSlice slice = steps.emplace_back(link_, node_, segment, agreement).reduce_and_share();
      if (rail_ && RailCommunicator::suits(slice)) {
        rail_->all_reduce(slice);
      } else {
        slices.push_back(std::move(slice));
      }
    }
    tree_all_reduce(link_, node_, slices);
    for (std::size_t i = 0; i < segments.size(); ++i) {
      steps[i].finish_all_gather();
      const Array& array = segments[i].array;
      if (steps[i].values().dtype() != array.dtype()) array.copy_(steps[i].values());
    }
  }

  /// Rank r gets the elements parts[r] in its `result`, which may be the segment's array.
  void reduce_scatter_across_nodes(const HostSegment& segment, const Agreement& agreement,
                                   std::span<const IndexRange> parts, const Array& result) {
    tune_before_moving(segment.array.nbytes());
    const std::int64_t longest = std::ranges::max(parts, {}, &IndexRange::length).length();
    const std::int64_t length = segment.array.numel();
    if (node_.is_uniform() && longest * link_.size() <= length + (length / 4)) {
      return reduce_scatter_even_parts(segment, agreement, parts, longest, flattened(result));
    }
    const IntraNodeSteps steps(link_, node_, segment, agreement);
    const Dtype dtype = steps.values().dtype();
    const Array sums = Array::empty(steps.own_slice().shape(), dtype);
    const Array arrivals = dtype == result.dtype() ? result : Array::empty(result.shape(), dtype);
    tree_reduce_scatter(link_, node_, steps.reduce_into(sums));
    if (segment.placement) node_.barrier();
    deliver_shares(link_, node_, sums, segment.array.numel(), parts, flattened(arrivals));
    if (dtype != result.dtype() && result.numel() > 0) result.copy_(arrivals);
  }

  /// The tree leaves each node with a share of every chunk. This pads the parts to `longest` and
  /// interleaves them, so that those shares are the wanted parts, and need no second journey.
  void reduce_scatter_even_parts(const HostSegment& segment, const Agreement& agreement,
                                 std::span<const IndexRange> parts, std::int64_t longest,
                                 const Array& result) {
    const int nodes = node_count();
    HostSegment interleaved = wide_enough(link_, nodes, segment);
    const Array source = flattened(interleaved.array);
    interleaved.array = Array::empty({std::ssize(parts) / nodes, longest * nodes}, source.dtype());
    interleaved.placement.reset();
    const auto run_of = [](const Array& flat, IndexRange run) {
      return flat.slice(0, run.begin, run.end);
    };
    // Calls `visit` with each of a node's shares of a rail's slice, and the elements of `part` that
    // belong there.
    const auto for_each_share = [&](std::size_t rail, int node, IndexRange part, auto visit) {
      const Array slice = interleaved.array.select(0, static_cast<std::int64_t>(rail));
      for (const IndexRange chunk : chunks_of(link_, node_, slice.numel(), slice.dtype())) {
        const std::int64_t each = chunk.length() / nodes;
        visit(run_of(slice, within(chunk, {node * each, (node + 1) * each})),
              within(part, {chunk.begin / nodes, chunk.end / nodes}));
      }
    };

    for (std::size_t rail = 0; rail < node_.rail_count(); ++rail) {
      for (int node = 0; node < nodes; ++node) {
        const IndexRange part = parts[node_.rail(rail)[node]];
        for_each_share(rail, node, part, [&](const Array& share, IndexRange run) {
          share.slice(0, 0, run.length()).copy_(run_of(source, run));
          share.slice(0, run.length(), share.numel()).fill_(0);
        });
      }
    }
    const IntraNodeSteps steps(link_, node_, interleaved, agreement);
    tree_reduce_scatter(link_, node_, steps.reduce_into(steps.own_slice()));
    for_each_share(node_.index(), node_.node_index(), {0, result.numel()},
                   [&](const Array& share, IndexRange run) {
                     run_of(result, run).copy_(share.slice(0, 0, run.length()));
                   });
  }

  MpiLink& link_;
  NodeGroup node_;
  std::optional<RailCommunicator> rail_;
};

}  // namespace

Group make_group_on(const std::shared_ptr<Network>& network, std::shared_ptr<Channel> channel,
                    const GroupOptions& options) {
  std::vector<int> machines;
  for (const Address& member : channel->members)
    machines.push_back(network->topology().machines[member.rank]);
  // Setting up shared memory takes messages, so a group that shares none comes first.
  std::vector<int> everyone_alone(machines.size());
  std::iota(everyone_alone.begin(), everyone_alone.end(), 0);
  GroupOptions plain = options;
  plain.uses_mpi_collectives = false;
  auto link = std::make_unique<MpiLink>(network, std::move(channel), std::move(machines), plain);
  GroupState bootstrap(MpiTransport::make_config(std::move(link), everyone_alone, nullptr));
  return bootstrap.split(Call::Kind::start, 0, options);
}

}  // namespace lockstep::detail
