#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_set>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/nn/core/module_access.h>
#include <lockstep/reducer/ddp.h>
#include <lockstep/reducer/ddp/synchronizer.h>
#include <lockstep/reducer/deterministic/backward.h>
#include <lockstep/reducer/fully_sharded/sharded_parameters.h>

namespace lockstep {
namespace {

using detail::array_of;
using detail::fail;
using detail::impl_of;

constexpr const char* sharded_mark = "sharded";

/// What the ranks share of a module: all but what `local` lists.
struct Replicated {
  Replicated(const nn::Module& module, const Tensors& local) {
    std::unordered_set<const void*> unmatched;
    for (const Tensor& tensor : local) {
      unmatched.insert(tensor.defined() ? &impl_of(tensor) : nullptr);
    }
    const auto is_local = [&](const Tensor& tensor) {
      return unmatched.erase(&impl_of(tensor)) > 0;
    };

    for (nn::NamedTensor& named : module.named_parameters()) {
      if (is_local(named.tensor)) continue;
      if (!impl_of(named.tensor).sink.expired()) {
        problem = fmt::format("'{}' is already wrapped; list it in DdpOptions::local", named.name);
      }
      if (!parameters.empty() && named.tensor.device() != parameters[0].tensor.device()) {
        problem = fmt::format(
            "its parameters must share a device, but '{}' is on {} and '{}' on {}",
            parameters[0].name, parameters[0].tensor.device(), named.name, named.tensor.device());
      }
      describe("parameter", named);
      parameters.push_back(std::move(named));
    }
    const auto syncs = detail::ModuleAccess::buffer_syncs(module);
    for (auto next = syncs.begin(); const nn::NamedTensor& named : module.named_buffers()) {
      const std::optional<detail::BufferOp> sync = detail::buffer_op(*next++);
      if (is_local(named.tensor)) continue;
      describe("buffer", named);
      description.back() += detail::describe_sync(sync);
      buffers.push_back({array_of(named.tensor), sync});
    }
    if (!unmatched.empty()) problem = "DdpOptions::local lists a tensor that is not the module's";
  }

  /// For each parameter, whether it is to be sharded. The ranks must agree on that too.
  std::vector<bool> choose_sharded(const nn::Module& module, const Group& group,
                                   const DdpOptions& options) {
    if (options.sharding != ParameterSharding::none) {
      const bool is_hybrid = options.sharding == ParameterSharding::hybrid;
      description.push_back(fmt::format("sharding {} over {} ranks", to_string(options.sharding),
                                        is_hybrid ? group.local_size() : group.size()));
      if (options.bucket_hook || options.wire != Wire::float32) {
        problem = "sharded gradients take no bucket_hook, and no wire but float32";
      }
    }
    std::vector<bool> chosen = detail::choose_sharded(module, parameters, group, options, problem);
    for (std::size_t index = 0; index < chosen.size(); ++index) {
      if (!chosen[index]) continue;
      const bool is_already = detail::has_sharded_storage(parameters[index].tensor);
      description.push_back(fmt::format("'{}' {}", parameters[index].name,
                                        is_already ? "sharded already" : "to be sharded"));
    }
    return chosen;
  }

  void describe(std::string_view kind, const nn::NamedTensor& named) {
    description.push_back(fmt::format("{} '{}' ({} {})", kind, named.name, named.tensor.dtype(),
                                      named.tensor.shape()));
  }

  std::vector<nn::NamedTensor> parameters;
  std::vector<detail::ReplicatedBuffer> buffers;
  std::vector<std::string> description;
  std::string problem;
};

detail::Request counted_request(const Tensor& loss, double count, const BackwardOptions& options) {
  if (!std::isfinite(count) || count < 0) {
    fail("backward: the count must be at least 0, not {}", count);
  }
  if (count > 0 && !loss.defined()) {
    fail("backward: the loss is undefined, but its count is {}", count);
  }
  if (!std::ranges::all_of(options.inputs, &Tensor::is_leaf)) {
    fail("backward: with a count, `inputs` must be leaves");
  }
  detail::Request request = detail::Request::from(options);
  if (!loss.requires_grad()) return request;
  if (count > 0) {
    request.add_root("backward", loss, {});
  } else {  // Nothing flows from it, but its graph may hold collectives that others wait in.
    request.roots.push_back(detail::gradient_edge(loss));
    request.seeds.emplace_back();
  }
  return request;
}

}  // namespace

std::string to_string(Wire wire) {
  constexpr std::array names{"float32", "bfloat16", "float16", "powersgd"};
  return names.at(static_cast<std::size_t>(wire));
}

DistributedDataParallel::DistributedDataParallel(nn::Module& module, Group group,
                                                 DdpOptions options)
    : parameters_(module.parameters()) {
  Replicated shared(module, options.local);
  shared.description.push_back(
      fmt::format("bucket_bytes {}, checksum_interval {} and {} bucket_hook", options.bucket_bytes,
                  options.checksum_interval, options.bucket_hook ? "a" : "no"));
  shared.description.push_back(
      fmt::format("wire {} and powersgd_rank {}", to_string(options.wire), options.powersgd_rank));
  if (options.bucket_hook && options.wire != Wire::float32) {
    shared.problem = "a bucket_hook replaces the wire, so DdpOptions::wire must stay float32";
  }
  if (options.powersgd_rank < 1) {
    shared.problem = fmt::format("powersgd_rank must be at least 1, not {}", options.powersgd_rank);
  }
  const std::vector<bool> chosen = shared.choose_sharded(module, group, options);
  detail::require_same_model("DistributedDataParallel", group, shared.description, shared.problem);
  for (const auto& [name, tensor] : shared.parameters) {
    if (!detail::has_sharded_storage(tensor)) group.broadcast(array_of(tensor), 0);
  }
  for (const auto& [values, sync] : shared.buffers) group.broadcast(values, 0);

  std::unique_ptr<detail::ShardedParameters> sharded;
  const bool is_on_gpu =
      !parameters_.empty() && parameters_[0].device().kind() == Device::Kind::cuda;
  if (auto gatherer = detail::make_gatherer(group, options, is_on_gpu)) {
    sharded = std::make_unique<detail::ShardedParameters>(std::move(gatherer), shared.parameters,
                                                          chosen, group, options);
  }

  synchronizer_ = std::make_shared<detail::Synchronizer>(
      shared.parameters, std::move(shared.buffers), module.buffers(), group,
      detail::ReducerOptions{options.bucket_bytes,
                             options.checksum_interval,
                             {std::move(options.bucket_hook), options.wire, options.powersgd_rank},
                             options.overlap});
  synchronizer_->attach(options.sharding, std::move(sharded));
  for (const Tensor& tensor : options.local) impl_of(tensor).is_known_local = true;
  detail::ModuleAccess::seal(module, synchronizer_);
}

DistributedDataParallel::~DistributedDataParallel() = default;

void DistributedDataParallel::backward(const Tensor& loss, double count, BackwardOptions options) {
  if (detail::is_in_backward()) {
    fail("backward: a count belongs to a whole backward, so it cannot be given inside another");
  }
  // After a mistake in the arguments this rank still takes part, so that the others hear of it.
  detail::Request request;
  std::exception_ptr mistake;
  try {
    request = counted_request(loss, count, options);
  } catch (const Error&) {
    mistake = std::current_exception();
    count = 0;
    options.inputs.clear();
    request = counted_request(loss, count, options);
  }
  detail::Pass pass{.count = count};
  synchronizer_->enlist(pass);
  detail::run_pass(request, pass, mistake);
}

double DistributedDataParallel::backward_in_shards(const ShardedStep& step,
                                                   const ShardForward& forward) {
  return detail::deterministic_backward(*synchronizer_, step, forward);
}

std::map<std::string, Array> DistributedDataParallel::state_dict() const {
  std::map<std::string, Array> state = synchronizer_->reducer().state_dict();
  if (synchronizer_->sharding() != ParameterSharding::none) state[sharded_mark] = Array::empty({0});
  return state;
}

void DistributedDataParallel::load_state_dict(const std::map<std::string, Array>& state) {
  // The buckets of a sharded wrapper hold empty stand-ins, so its layout suits no other.
  if (state.contains(sharded_mark) != (synchronizer_->sharding() != ParameterSharding::none))
    return;
  synchronizer_->reducer().load_state_dict(state);
}

DistributedDataParallel::NoSync::NoSync(std::shared_ptr<detail::Synchronizer> held)
    : held_(std::move(held)) {
  if (held_) held_->hold(1);
}

DistributedDataParallel::NoSync::~NoSync() {
  if (held_) held_->hold(-1);
}

DistributedDataParallel::NoSync DistributedDataParallel::no_sync(bool active) {
  return NoSync(active ? synchronizer_ : nullptr);
}

bool DistributedDataParallel::gradients_are_finite() const {
  // Zero times a number is zero, and times anything else is NaN.
  Tensor verdict = zeros({});
  for (const Tensor& parameter : parameters_) {
    const Tensor grad = parameter.grad();
    if (!grad.defined()) continue;
    verdict =
        verdict.to(grad.device()) + (Tensor(detail::local_part(grad)) * 0).sum().to(Dtype::float32);
  }
  verdict = verdict.to(Device());
  synchronizer_->reducer().group().all_reduce(verdict);
  const bool are_finite = verdict.item<float>() == 0;
  if (are_finite) {
    synchronizer_->rollback().accept_step();
  } else {
    synchronizer_->rollback().skip_step();
  }
  return are_finite;
}

void DistributedDataParallel::check_replicas() const {
  synchronizer_->check_replicas("check_replicas");
}

void DistributedDataParallel::join() const { synchronizer_->join(); }

StepStats DistributedDataParallel::last_step() const {
  return synchronizer_->reducer().last_step();
}

}  // namespace lockstep
