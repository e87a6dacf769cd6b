// The part of a wrapper that shards parameters, and reduce-scatters their gradients.
//
// Small parameters and buffers stay replicated, and the Reducer deals with them as usual. For each
// sharded parameter it gets an empty stand-in, which follows the real one through every pass. So
// counts, no_sync(), failures and ranks that are out of step are all still the Reducer's business.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/reducer/ddp/synchronizer.h>
#include <lockstep/reducer/fully_sharded/gatherer.h>

namespace lockstep::detail {

/// A collective. Null if the options leave a rank nobody to share with.
std::shared_ptr<Gatherer> make_gatherer(const Group&, const DdpOptions&, bool is_on_gpu = false);
/// Whether the array is large enough, and all of a memory that the library owns.
bool can_shard(const Array&, std::int64_t smallest);
/// For each parameter, whether to shard it. It sets `problem` if one cannot be wrapped so.
std::vector<bool> choose_sharded(const nn::Module&, const std::vector<nn::NamedTensor>& parameters,
                                 const Group&, const DdpOptions&, std::string& problem);

class ShardedParameters final : public ShardedHalf {
 public:
  /// A collective. It shards the chosen parameters, and replaces each in the list by its stand-in.
  ShardedParameters(std::shared_ptr<Gatherer>, std::vector<nn::NamedTensor>& parameters,
                    const std::vector<bool>& chosen, const Group&, const DdpOptions&);
  ~ShardedParameters() override;

  void attach(const std::shared_ptr<Synchronizer>&) override;
  void begin_pass(const Pass&) override;
  void end_pass(bool synchronises, const std::optional<std::string>& reason_to_abort) override;
  void show_sums() override;
  void settle(double total_count) override;
  void discard_sums() override;
  void join() override { gatherer_->serve(ShardRequest::Kind::join); }
  void check_replicas(std::string_view op) const override;

 private:
  class Sink;

  void add_gradient(ShardKey, const Array&);
  void send_gradients();
  void sum_over_machines(ArraysByKey& sums, double scale) const;

  std::shared_ptr<Gatherer> gatherer_;
  std::vector<std::unique_ptr<Sink>> sinks_;  ///< A parameter's key is its place here.
  std::size_t unit_bytes_;
  std::uint64_t synchronisations_ = 0;

  // With hybrid sharding: the ranks of the other machines that hold the same slices.
  std::optional<Group> replicas_;
  std::vector<NamedArray> slices_;
  std::optional<ReplicaCheck> replica_check_;

  // These belong to the present pass.
  double pass_weight_ = 1;
  ArraysByKey unsent_;
  std::size_t unsent_bytes_ = 0;
  bool has_ended_well_ = true;
};

}  // namespace lockstep::detail
