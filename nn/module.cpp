#include <algorithm>
#include <cstring>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/base/environment.h>
#include <lockstep/nn/core/module_access.h>
#include <lockstep/nn/module.h>

namespace lockstep::nn {
namespace {

using detail::fail;
using detail::impl_of;

void require_leaf(const char* op, const std::string& name, const Tensor& tensor) {
  if (!tensor.defined()) fail("{}: '{}' is an undefined tensor", op, name);
  if (!tensor.is_leaf()) {
    fail("{}: '{}' is the result of {}, not a leaf; use detach()", op, name,
         tensor.grad_fn()->name());
  }
}

Tensors without_names(const std::vector<NamedTensor>& named) {
  Tensors tensors(named.size());
  std::ranges::transform(named, tensors.begin(), &NamedTensor::tensor);
  return tensors;
}

/// Parameters come first, so that a wrapped module refuses to move before any buffer has.
Tensors parameters_then_buffers(const Module& module) {
  Tensors tensors = module.parameters();
  std::ranges::copy(module.buffers(), std::back_inserter(tensors));
  return tensors;
}

/// Lists the first few differences, so that the weights of another model do not fill the screen.
std::string listed(const std::vector<std::string>& differences) {
  constexpr std::size_t most = 8;
  std::string text;
  for (std::size_t index = 0; index < std::min(differences.size(), most); ++index) {
    text += (index > 0 ? "; " : "") + differences[index];
  }
  if (differences.size() > most) text += fmt::format("; and {} more", differences.size() - most);
  return text;
}

std::vector<std::string> describe(const IncompatibleKeys& skipped) {
  std::vector<std::string> lines;
  lines.reserve(skipped.unexpected_keys.size() + skipped.missing_keys.size());
  for (const std::string& name : skipped.unexpected_keys) {
    lines.push_back(fmt::format("'{}' is not in the model", name));
  }
  for (const std::string& name : skipped.missing_keys) {
    lines.push_back(fmt::format("'{}' is missing", name));
  }
  return lines;
}

/// Why `array` cannot be loaded into `tensor`, or nothing if it can.
std::optional<std::string> find_misfit(const std::string& name, const Array& array,
                                       const Tensor& tensor) {
  if (!array.defined()) return fmt::format("'{}' is undefined", name);
  if (array.shape() != tensor.shape()) {
    return fmt::format("'{}' has shape {}, but the model's has {}", name, array.shape(),
                       tensor.shape());
  }
  if (is_floating(array.dtype()) != is_floating(tensor.dtype())) {
    return fmt::format("'{}' is {}, but the model's is {}", name, array.dtype(), tensor.dtype());
  }
  return std::nullopt;
}

/// The values of `source` for the part of `tensor` that this rank holds.
Array part_to_load(const Array& source, const Tensor& tensor) {
  const detail::Shard* shard = detail::shard_of(tensor);
  return shard != nullptr ? shard->own_part_of(source) : detail::peek_whole(source);
}

/// Whether either array would leave the same bits in `tensor`.
bool load_alike(const Array& one, const Array& other, const Tensor& tensor) {
  const auto loaded = [&](const Array& source) {
    return part_to_load(source, tensor).to(Device()).to(tensor.dtype()).contiguous();
  };
  const Array first = loaded(one);
  const Array second = loaded(other);
  return first.numel() == 0 || std::memcmp(first.data(), second.data(), first.nbytes()) == 0;
}

/// Sources that share the module's memory are cloned first, or one copy could overwrite the source
/// of the next.
void copy_by_name(const std::map<std::string, Array>& sources,
                  const std::map<std::string, Tensor>& own) {
  using detail::ArrayAccess;
  std::unordered_set<std::shared_ptr<detail::Storage>> written;
  for (const auto& [name, tensor] : own) written.insert(ArrayAccess::storage(tensor));
  std::map<std::string, Array> clones;
  for (const auto& [name, source] : sources) {
    if (own.contains(name) && written.contains(ArrayAccess::storage(source))) {
      clones[name] = part_to_load(source, own.at(name)).clone();
    }
  }
  for (const auto& [name, source] : sources) {
    if (!own.contains(name)) continue;
    const Tensor& tensor = own.at(name);
    const Array part = clones.contains(name) ? clones[name] : part_to_load(source, tensor);
    // The part is fetched first, since the slice counts as changed from the next call on.
    detail::make_resident(part);
    detail::local_part_to_write(detail::array_of(tensor)).copy_(part.to(tensor.device()));
  }
}

template <class Value>
std::map<std::string, Value> by_name(std::vector<NamedTensor> state, auto value_of) {
  std::map<std::string, Value> values;
  for (auto& [name, tensor] : state) {
    const auto [entry, is_new] = values.try_emplace(std::move(name), value_of(tensor));
    if (!is_new) fail("state_dict: two tensors are named '{}'", entry->first);
  }
  return values;
}

}  // namespace

Module::Module() = default;
Module::Module(Module&&) noexcept = default;
Module::~Module() = default;

void Module::require_free(const char* op, const std::string& name) const {
  if (name.empty()) fail("{}: the name is empty", op);
  if (!wrapper_.expired()) {
    fail("{}: '{}' comes too late, since DistributedDataParallel already wraps the module", op,
         name);
  }
  if (names_.contains(name)) fail("{}: the module already has a '{}'", op, name);
}

Tensor Module::register_parameter(std::string name, Tensor tensor) {
  require_free("register_parameter", name);
  require_leaf("register_parameter", name, tensor);
  if (!is_floating(tensor.dtype())) {
    fail("register_parameter: '{}' is {}, not floating-point", name, tensor.dtype());
  }
  names_.insert(name);
  parameters_.push_back({std::move(name), tensor.requires_grad_()});
  if (const auto& hook = detail::ModuleAccess::parameter_hook()) hook(tensor);
  return tensor;
}

Tensor Module::register_buffer(std::string name, Tensor tensor) {
  require_free("register_buffer", name);
  require_leaf("register_buffer", name, tensor);
  names_.insert(name);
  buffers_.push_back({std::move(name), tensor});
  return tensor;
}

Tensor Module::register_buffer(std::string name, Tensor tensor, BufferSync sync) {
  if (sync == BufferSync::mean && tensor.defined() && !is_floating(tensor.dtype())) {
    fail("register_buffer: '{}' is {}, which has no mean", name, tensor.dtype());
  }
  register_buffer(name, tensor);
  buffer_syncs_.emplace(std::move(name), sync);
  return tensor;
}

void Module::adopt(std::string name, std::unique_ptr<Module> child) {
  require_free("add", name);
  names_.insert(name);
  children_.push_back({std::move(name), std::move(child)});
}

std::vector<detail::LayerMember> Module::assignable_layer_members() const { return {}; }

/// This module's registry, with what has been assigned to a layer's members. A member that is
/// computed from other tensors, as in weight normalisation, leaves the registered one in place.
std::vector<NamedTensor> Module::own(Registry registry) const {
  std::vector<NamedTensor> tensors = this->*registry;
  for (const detail::LayerMember& member : assignable_layer_members()) {
    const Tensor& tensor = member.tensor;
    if (member.is_buffer != (registry == &Module::buffers_)) continue;
    if (tensor.defined() && !tensor.is_leaf()) continue;
    const auto is_member = [&](const NamedTensor& named) { return named.tensor.is_same(tensor); };
    const auto entry = std::ranges::find(tensors, member.name, &NamedTensor::name);
    if (entry == tensors.end()) {
      // A class that derives from the layer may have registered the member in another way.
      const bool is_new = tensor.defined() && std::ranges::none_of(parameters_, is_member) &&
                          std::ranges::none_of(buffers_, is_member);
      if (is_new) tensors.push_back({member.name, tensor});
    } else if (tensor.defined()) {
      entry->tensor = tensor;
    } else {
      tensors.erase(entry);
    }
  }
  return tensors;
}

void Module::collect(Registry registry, const std::string& prefix,
                     std::vector<NamedTensor>& found) const {
  for (const auto& [name, tensor] : own(registry)) found.push_back({prefix + name, tensor});
  for (const auto& [name, child] : children_) child->collect(registry, prefix + name + ".", found);
}

std::vector<NamedTensor> Module::distinct(Registry registry) const {
  std::vector<NamedTensor> found;
  collect(registry, "", found);
  std::unordered_set<const void*> seen;
  std::vector<NamedTensor> firsts;
  for (NamedTensor& entry : found) {
    if (seen.insert(&impl_of(entry.tensor)).second) firsts.push_back(std::move(entry));
  }
  return firsts;
}

std::vector<NamedTensor> Module::named_parameters() const { return distinct(&Module::parameters_); }
std::vector<NamedTensor> Module::named_buffers() const { return distinct(&Module::buffers_); }
Tensors Module::parameters() const { return without_names(named_parameters()); }
Tensors Module::buffers() const { return without_names(named_buffers()); }

std::vector<std::reference_wrapper<Module>> Module::children() const {
  std::vector<std::reference_wrapper<Module>> found;
  found.reserve(children_.size());
  for (const Child& child : children_) found.emplace_back(*child.module);
  return found;
}

std::vector<NamedModule> Module::named_children() const {
  std::vector<NamedModule> found;
  found.reserve(children_.size());
  for (const auto& [name, child] : children_) found.push_back({name, *child});
  return found;
}

std::vector<NamedModule> Module::named_modules() {
  std::vector<NamedModule> found{{"", *this}};
  for (const auto& [name, child] : children_) {
    for (const auto& [below, module] : child->named_modules()) {
      found.push_back({below.empty() ? name : fmt::format("{}.{}", name, below), module});
    }
  }
  return found;
}

std::vector<NamedTensor> Module::state() const {
  std::vector<NamedTensor> found;
  collect(&Module::parameters_, "", found);
  collect(&Module::buffers_, "", found);
  return found;
}

std::map<std::string, Array> Module::state_dict() const {
  return by_name<Array>(state(), [](const Tensor& tensor) { return detail::array_of(tensor); });
}

IncompatibleKeys Module::copy_in(const std::map<std::string, Array>& arrays, bool strict) {
  const std::map<std::string, Tensor> tensors = by_name<Tensor>(state(), std::identity());
  IncompatibleKeys skipped;
  std::vector<std::string> differences;
  // For each tensor, the first of its names that was given. One is enough for tied tensors.
  std::unordered_map<const void*, std::string> given_as;
  for (const auto& [name, array] : arrays) {
    const auto entry = tensors.find(name);
    if (entry == tensors.end()) {
      skipped.unexpected_keys.push_back(name);
      continue;
    }
    const Tensor& tensor = entry->second;
    const std::string& first = given_as.try_emplace(&impl_of(tensor), name).first->second;
    if (const auto misfit = find_misfit(name, array, tensor)) {
      differences.push_back(*misfit);
    } else if (first != name && !find_misfit(first, arrays.at(first), tensor) &&
               !load_alike(arrays.at(first), array, tensor)) {
      differences.push_back(
          fmt::format("'{}' and '{}' have different values, but the model ties them", first, name));
    }
  }
  for (const auto& [name, tensor] : tensors) {
    if (!given_as.contains(&impl_of(tensor))) skipped.missing_keys.push_back(name);
  }
  if (strict) std::ranges::copy(describe(skipped), std::back_inserter(differences));
  if (!differences.empty()) fail("load_state_dict: {}", listed(differences));

  copy_by_name(arrays, tensors);
  if (const auto wrapper = wrapper_.lock()) wrapper->state_loaded();
  return skipped;
}

void Module::load_state_dict(const std::map<std::string, Array>& arrays, bool strict) {
  const std::vector<std::string> skipped = describe(copy_in(arrays, strict));
  if (!skipped.empty()) detail::warn("load_state_dict skipped some names: " + listed(skipped));
}

IncompatibleKeys Module::load_matching(const std::map<std::string, Array>& arrays) {
  return copy_in(arrays, /*strict=*/false);
}

void Module::to(Device device) {
  for (const Tensor& tensor : parameters_then_buffers(*this))
    detail::move_leaf(tensor, device, tensor.dtype());
}

void Module::to(Dtype dtype) {
  if (!is_floating(dtype)) fail("to: a module can take only a floating-point dtype, not {}", dtype);
  for (const Tensor& tensor : parameters_then_buffers(*this)) {
    if (is_floating(tensor.dtype())) detail::move_leaf(tensor, tensor.device(), dtype);
  }
}

void Module::zero_grad() {
  for (const auto& [name, parameter] : parameters_) parameter.set_grad({});
  for (const auto& [name, tensor, is_buffer] : assignable_layer_members()) {
    if (tensor.defined() && !is_buffer && tensor.is_leaf()) tensor.set_grad({});
  }
  for (const auto& [name, child] : children_) child->zero_grad();
}

void Module::train(bool training) {
  training_ = training;
  for (const auto& [name, child] : children_) child->train(training);
}

void Module::eval() { train(false); }

}  // namespace lockstep::nn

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

void ModuleAccess::join_wrappers(const Module& module) {
  std::unordered_set<std::shared_ptr<ModuleWrapper>> joined;
  for_each_module(module, [&](const Module& each) {
    const auto wrapper = each.wrapper_.lock();
    if (wrapper && joined.insert(wrapper).second) wrapper->join();
  });
}

ModuleAccess::ParameterHook& ModuleAccess::parameter_hook() {
  thread_local ParameterHook hook;
  return hook;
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
