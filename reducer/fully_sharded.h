// Fully sharded data parallelism, which is also known as ZeRO-3. See docs/sharding.md.
#pragma once

#include <memory>

#include <lockstep/reducer/ddp.h>

namespace lockstep {

/// A DistributedDataParallel under which a rank keeps only its slice of each large parameter, of
/// its gradient, and of an optimizer's state for it. Options that name no sharding get `full`.
///
/// Parameters and gradients keep their shapes, and ops take them as usual. But reading or changing
/// one needs the other ranks, which must do the same, or else wait in backward() or in join().
class FullyShardedDataParallel final : public DistributedDataParallel {
 public:
  [[nodiscard]] explicit FullyShardedDataParallel(nn::Module& module, Group = Group::world(),
                                                  DdpOptions = {});
};

/// While one lives, each parameter that this thread registers is sharded at once, so that no rank
/// ever holds the whole module. Construction is then a collective, which keeps the values of rank
/// 0. Give it the group and the options of the wrapper to come.
class ShardedConstruction {
 public:
  [[nodiscard]] explicit ShardedConstruction(const Group& = Group::world(), const DdpOptions& = {});
  ShardedConstruction(const ShardedConstruction&) = delete;
  ShardedConstruction& operator=(const ShardedConstruction&) = delete;
  ~ShardedConstruction();

 private:
  struct Hook;
  std::unique_ptr<Hook> hook_;
};

}  // namespace lockstep
