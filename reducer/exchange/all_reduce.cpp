// The exchanges that take one bucket at a time: an all-reduce, and the user's communication hook.
#include <atomic>
#include <optional>
#include <utility>

#include <lockstep/array/backend/compute.h>
#include <lockstep/base/environment.h>
#include <lockstep/reducer/core/exchange.h>

namespace lockstep::detail {
namespace {

/// One all-reduce for each bucket. It also applies the weights, so no pass over memory is spent on
/// dividing. Between machines the values may be compressed to 16 bits.
class AllReduceExchange final : public Exchange {
 public:
  AllReduceExchange(Group group, std::optional<Dtype> compressed_to, bool all_on_host,
                    bool gets_every_bucket)
      : group_(std::move(group)),
        compressed_to_(compressed_to),
        all_on_host_(all_on_host),
        gets_every_bucket_(gets_every_bucket) {}

  /// Only the host's own sums have an order that the layout does not change, unlike NCCL's. And
  /// compression rounds by blocks.
  bool is_layout_invariant() const override {
    return all_on_host_ && !compressed_to_ && has_fixed_order_of_sums(group_);
  }

  Segment segment_for(const Array& sum) const override {
    return {.array = sum, .weighted = true, .travels_as = compressed_to_};
  }

  double reduce(const BucketJob& job, std::vector<Segment> piggybacked) override {
    // The first bucket's handshake shows that the ranks are in step, and gives the total count. The
    // last bucket needs one again, for what is piggybacked on it.
    std::optional<double> known_count;
    const bool is_last = !piggybacked.empty();
    if (all_on_host_ && !is_last && job.bucket->index > 0) known_count = count_;
    if (job.bucket != nullptr) {
      piggybacked.push_back(segment_for(job.bucket->flat));
      piggybacked.back().ready = job.ready;
      piggybacked.back().may_stay_in_flight = !is_last && gets_every_bucket_;
    }
    count_ = all_reduce_segments(group_, piggybacked, job.weight, known_count);
    return count_;
  }

 private:
  Group group_;
  std::optional<Dtype> compressed_to_;
  bool all_on_host_;
  bool gets_every_bucket_;  ///< If so, the end of the last is the end of all.
  double count_ = 0;        ///< Over all ranks, in the present step.
};

/// DdpOptions::bucket_hook. The hook only sums, so each rank first scales its bucket to its share.
class HookExchange final : public Exchange {
 public:
  HookExchange(Group group, BucketHook hook) : group_(std::move(group)), hook_(std::move(hook)) {}

  double reduce(const BucketJob& job, std::vector<Segment> piggybacked) override {
    if (!piggybacked.empty() || job.bucket->index == 0) {
      count_ = all_reduce_segments(group_, piggybacked, job.weight);
    }
    if (job.bucket == nullptr) return count_;
    const Array& flat = job.bucket->flat;
    const double share = count_ > 0 ? job.weight.scale / count_ : 0;
    map_into("Reducer", flat, functor::Mul{}, flat, constant_beside(flat, share));
    hook_(*job.bucket, group_);
    return count_;
  }

 private:
  Group group_;
  BucketHook hook_;
  double count_ = 0;  ///< Over all ranks, in the present step.
};

/// Compression acts only between machines.
Wire effective_wire(Wire wire, const Group& group) {
  if (wire == Wire::float32 || node_count(group) > 1) return wire;
  static std::atomic<bool> has_warned = false;
  if (group.rank() == 0 && !has_warned.exchange(true)) {
    warn(
        "--wire (DdpOptions::wire) has no effect, since all ranks are on one machine; with several "
        "ranks, LOCKSTEP_SHARED_MEMORY=0 makes it act between them");
  }
  return Wire::float32;
}

}  // namespace

std::unique_ptr<Exchange> make_exchange(const ExchangeOptions& options,
                                        std::span<const NamedArray> parameters, bool all_on_host,
                                        const Group& group) {
  if (options.hook) return std::make_unique<HookExchange>(group, options.hook);
  const Wire wire = effective_wire(options.wire, group);
  if (wire == Wire::powersgd) {
    // The first bucket may be deferred, so every other needs its own handshake, as on a GPU.
    auto others = std::make_unique<AllReduceExchange>(group, std::nullopt, false, false);
    return make_power_sgd(std::move(others), parameters, options.powersgd_rank, group);
  }
  std::optional<Dtype> compressed_to;
  if (wire == Wire::bfloat16) compressed_to = Dtype::bfloat16;
  if (wire == Wire::float16) compressed_to = Dtype::float16;
  return std::make_unique<AllReduceExchange>(group, compressed_to, all_on_host, true);
}

}  // namespace lockstep::detail
