#include <lockstep/array/backend/compute.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/core/transport.h>

namespace lockstep::detail {
namespace {

class LocalTransport final : public HostTransport {
 public:
  Device buffer_device(Device home) const override { return home; }
  Payload stage(const Payload& payload) const override { return payload; }

  EventHandle send_receive(const MessageBatch& batch, const EventHandle& /*ready*/) override {
    for (std::size_t i = 0; i < batch.sends.size(); ++i) {
      batch.receives[i].array.copy_(batch.sends[i].array);
    }
    return nullptr;
  }

  EventHandle all_gather(std::span<const GatherBuffers> all,
                         const EventHandle& /*ready*/) override {
    for (const auto& [own, joined, sizes] : all) {
      if (!own.shares_memory_with(joined)) joined.copy_(own);
    }
    return nullptr;
  }

  EventHandle broadcast(const Payload&, int /*root*/) override { return nullptr; }
  EventHandle reduce(const Segment&, int /*root*/, const Agreement&) override { return nullptr; }

  EventHandle all_reduce(std::span<const Segment> segments, const Agreement& agreement) override {
    const Weight weight = agreement.own_weight;
    for (const Segment& segment : segments) {
      if (segment.weighted && weight.scale != weight.count) apply(weight, segment.array);
    }
    return nullptr;
  }

  EventHandle reduce_scatter(const Segment& segment, const Group::Sizes&, const Array& result,
                             const Agreement&) override {
    result.copy_(segment.array);
    return nullptr;
  }

  int node_count() const override { return 1; }
  std::uint64_t placement_digest(std::span<const Segment>) const override { return 0; }
  std::span<const CallDescriptor> exchange_descriptors(const CallDescriptor& own) override {
    return {&own, 1};
  }
  Array allocate_shared(const Shape&, Dtype, Device) override { return {}; }
  Array all_parts_of(const Array&) const override { return {}; }
  GroupConfig split(int /*color*/, const GroupOptions& options) override {
    return world_of_one(options);
  }

 private:
  static void apply(Weight weight, const Array& array) {
    if (weight.scale == 0) return array.fill_(0);
    const Array scaled = array.to(promote(array.dtype(), Dtype::float32));
    map_into("all_reduce", scaled, functor::Mul{}, scaled, constant_beside(scaled, weight.scale));
    map_into("all_reduce", array, functor::Div{}, scaled,
             constant_beside(scaled, weight.count != 0 ? weight.count : 1));
  }
};

}  // namespace

Transport& local_transport() {
  static Immortal<LocalTransport> transport;
  return transport.value;
}

GroupConfig world_of_one(const GroupOptions& options) {
  return {std::make_unique<Link>(options), std::make_unique<LocalTransport>()};
}

std::vector<Array> split_rows(const Array& array, const Group::Sizes& sizes) {
  std::vector<Array> parts;
  std::int64_t begin = 0;
  for (const std::int64_t size : sizes) {
    parts.push_back(array.slice(0, begin, begin + size));
    begin += size;
  }
  return parts;
}

MessageBatch direct_all_gather(std::span<const GatherBuffers> all, int rank) {
  MessageBatch batch;
  for (const auto& [own, joined, sizes] : all) {
    const std::vector<Array> parts = split_rows(joined, sizes);
    const auto ranks = static_cast<int>(parts.size());
    for (int distance = 1; distance <= ranks; ++distance) {
      const int peer = (rank + distance) % ranks;
      if (peer == rank && own.shares_memory_with(joined)) continue;
      batch.sends.push_back({peer, own});
      batch.receives.push_back({peer, parts[peer]});
    }
  }
  return batch;
}

double divisor_of(const Segment& segment, const Agreement& agreement, int ranks) {
  if (segment.op == ReduceOp::mean) return ranks;
  return segment.weighted && agreement.total_count != 0 ? agreement.total_count : 1;
}

}  // namespace lockstep::detail
