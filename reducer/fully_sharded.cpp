#include <array>
#include <utility>

#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/base/scoped.h>
#include <lockstep/nn/core/module_access.h>
#include <lockstep/reducer/fully_sharded.h>
#include <lockstep/reducer/fully_sharded/sharded_parameters.h>

namespace lockstep {
namespace {

DdpOptions sharded_by_default(DdpOptions options) {
  if (options.sharding == ParameterSharding::none) options.sharding = ParameterSharding::full;
  return options;
}

}  // namespace

std::string to_string(ParameterSharding sharding) {
  constexpr std::array names{"none", "gradients", "full", "hybrid"};
  return names.at(static_cast<std::size_t>(sharding));
}

FullyShardedDataParallel::FullyShardedDataParallel(nn::Module& module, Group group,
                                                   DdpOptions options)
    : DistributedDataParallel(module, std::move(group), sharded_by_default(std::move(options))) {}

struct ShardedConstruction::Hook : detail::Scoped<detail::ModuleAccess::ParameterHook> {
  using Scoped::Scoped;
};

ShardedConstruction::ShardedConstruction(const Group& group, const DdpOptions& options) {
  const auto gatherer = detail::make_gatherer(group, sharded_by_default(options));
  if (!gatherer) return;
  gatherer->follow_rank_zero();
  const auto shard = [gatherer, smallest = options.smallest_sharded,
                      registered = std::uint64_t{0}](const Tensor& parameter) mutable {
    if (detail::has_sharded_storage(parameter) || !detail::can_shard(parameter, smallest)) return;
    gatherer->take_over(detail::array_of(parameter), registered++);
  };
  hook_ = std::make_unique<Hook>(detail::ModuleAccess::parameter_hook(), shard);
}

ShardedConstruction::~ShardedConstruction() = default;

}  // namespace lockstep
