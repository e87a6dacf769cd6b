#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/comm/group.h>
#include <lockstep/nn/module.h>
#include <lockstep/reducer/bucket_hook.h>
#include <lockstep/reducer/parameter_sharding.h>
#include <lockstep/reducer/shards.h>
#include <lockstep/reducer/step_stats.h>
#include <lockstep/reducer/wire.h>

namespace lockstep {

namespace detail {
class OptimizerSlices;
class Replicas;
class Synchronizer;
}  // namespace detail

struct DdpOptions {
  /// A bucket is full once it holds this much, so no parameter is split. 0: chosen by the library.
  std::size_t bucket_bytes = 0;
  Tensors local = {};  ///< Parameters and buffers that each rank keeps to itself.
  /// Every this many steps, and more often at first, check that the replicas are identical.
  /// 0: never.
  std::int64_t checksum_interval = 50;
  BucketHook bucket_hook = {};
  Wire wire = Wire::float32;
  /// With Wire::powersgd, the rank of the approximations. More is closer, and slower.
  int powersgd_rank = 4;
  /// Whether buckets may leave while backward runs. LOCKSTEP_OVERLAP=0 also turns it off.
  bool overlap = true;
  /// See FullyShardedDataParallel. With it, `bucket_bytes` is also the size of a unit of weights.
  ParameterSharding sharding = ParameterSharding::none;
  std::int64_t smallest_sharded = 4096;  ///< A parameter of fewer elements stays replicated.
};

/// Keeps `module` the same on every rank. Call the module itself for the forward pass.
///
/// An outermost `loss.backward()` that reaches one of its parameters, through a nested backward
/// too, synchronises: it adds to `.grad` the mean over ranks of the passes since the last
/// synchronisation, and makes the ranks agree on the buffers that changed. What was already
/// synchronised is never rescaled. If a rank may reach no parameter at all, use backward() below;
/// ranks that fall out of step get a GroupError.
///
/// Construction gives every rank the weights of rank 0. If the ranks' parameters differ in name,
/// order, shape or dtype, it throws a plain Error on every rank, and the group stays usable.
class DistributedDataParallel {
 public:
  [[nodiscard]] explicit DistributedDataParallel(nn::Module& module, Group = Group::world(),
                                                 DdpOptions = {});
  DistributedDataParallel(const DistributedDataParallel&) = delete;
  DistributedDataParallel& operator=(const DistributedDataParallel&) = delete;
  ~DistributedDataParallel();

  /// For uneven work: `loss` is a mean over `count` samples or tokens, and the gradient is that of
  /// the mean over all of them, on all ranks and in all passes since the last synchronisation.
  /// With a count of 0 the loss is ignored and may be undefined; a total of 0 adds nothing.
  void backward(const Tensor& loss, double count, BackwardOptions = {});

  /// A whole step's backward, with the same bits on any number of ranks up to `step.shards`. Calls
  /// `forward` for each of this rank's shards, from shards * rank / size up to those of the next
  /// rank, and adds to `.grad` the gradient of the mean over all. Returns that mean loss.
  double backward_in_shards(const ShardedStep& step, const ShardForward& forward);

  class NoSync {
   public:
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync();

   private:
    friend DistributedDataParallel;
    explicit NoSync(std::shared_ptr<detail::Synchronizer>);
    std::shared_ptr<detail::Synchronizer> held_;
  };
  [[nodiscard]] NoSync no_sync(bool active = true);  ///< While it lives, gradients stay local.

  /// A collective: whether every gradient of every rank, local ones too, is free of NaN and
  /// infinity. All ranks get the same answer, so all skip a step or none does. If it is
  /// false, the buffers go back to what they were before the step.
  bool gradients_are_finite() const;
  /// A collective: throws a GroupError on every rank unless all have the same parameters, bit for
  /// bit. Call it before you save the result of a loop of your own.
  void check_replicas() const;

  /// With sharding, a collective: lends this rank's slices to the others until all have called it.
  /// Call it after work with the weights that only some ranks do. Without sharding it does nothing.
  void join() const;

  StepStats last_step() const;

  /// This rank's bucket layout, and what it has learnt from earlier steps. A resumed run needs them
  /// to sum in the same order, and for what Wire::powersgd has yet to send. Call these between
  /// steps; loading is a collective.
  std::map<std::string, Array> state_dict() const;
  void load_state_dict(const std::map<std::string, Array>&);

 private:
  friend detail::OptimizerSlices;
  friend detail::Replicas;
  friend detail::Synchronizer;

  Tensors parameters_;
  std::shared_ptr<detail::Synchronizer> synchronizer_;
};

}  // namespace lockstep
