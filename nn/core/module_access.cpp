#include <algorithm>
#include <unordered_map>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/nn/core/module_access.h>

namespace lockstep::detail {

using nn::Module;

void ModuleAccess::seal(Module& module, const std::shared_ptr<ModuleWrapper>& wrapper) {
  for_each_module(module, [&](Module& each) {
    if (!each.wrapper_.expired()) return;
    each.wrapper_ = wrapper;
    // The registries now hold what was wrapped, so that a later assignment shows.
    each.parameters_ = each.own(&Module::parameters_);
    each.buffers_ = each.own(&Module::buffers_);
  });
}

void ModuleAccess::require_wrapped_members(const char* layer, const Module& module) {
  if (module.wrapper_.expired() || !is_grad_enabled()) return;
  for (const auto& [name, tensor, is_buffer] : module.assignable_layer_members()) {
    if (!tensor.defined() || !tensor.is_leaf() || !impl_of(tensor).sink.expired()) continue;
    const bool will_change = is_buffer ? module.is_training() : tensor.requires_grad();
    const auto is_member = [member = &tensor](const nn::NamedTensor& registered) {
      return registered.tensor.is_same(*member);
    };
    if (!will_change ||
        std::ranges::any_of(is_buffer ? module.buffers_ : module.parameters_, is_member)) {
      continue;
    }
    fail(
        "{}: '{}' (shape {}) was assigned after DistributedDataParallel wrapped the module, so it "
        "would not be synchronised. Assign it before wrapping, or change the old one with copy_()",
        layer, name, tensor.shape());
  }
}

std::vector<std::optional<nn::BufferSync>> ModuleAccess::buffer_syncs(const Module& module) {
  std::unordered_map<const TensorImpl*, nn::BufferSync> chosen;
  for_each_module(module, [&](const Module& each) {
    for (const auto& [name, tensor] : each.own(&Module::buffers_)) {
      const auto found = each.buffer_syncs_.find(name);
      if (found != each.buffer_syncs_.end()) chosen.emplace(&impl_of(tensor), found->second);
    }
  });
  std::vector<std::optional<nn::BufferSync>> syncs;
  for (const Tensor& buffer : module.buffers()) {
    std::optional<nn::BufferSync>& sync = syncs.emplace_back();
    if (const auto found = chosen.find(&impl_of(buffer)); found != chosen.end()) {
      sync = found->second;
    } else if (is_floating(buffer.dtype())) {
      sync = nn::BufferSync::mean;
    }
  }
  return syncs;
}

std::vector<bool> ModuleAccess::modes(const Module& module) {
  std::vector<bool> training;
  for_each_module(module, [&](const Module& each) { training.push_back(each.training_); });
  return training;
}

void ModuleAccess::set_modes(Module& module, const std::vector<bool>& training) {
  std::size_t next = 0;
  for_each_module(module, [&](Module& each) {
    if (next < training.size()) each.training_ = training[next++];
  });
}

}  // namespace lockstep::detail
