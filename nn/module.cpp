#include <algorithm>
#include <unordered_set>

#include <lockstep/array/access.h>
#include <lockstep/array/fail.h>
#include <lockstep/autograd/tensor_impl.h>
#include <lockstep/nn/module.h>
#include <lockstep/nn/module_access.h>

namespace lockstep {

void detail::ModuleAccess::seal(nn::Module& module, const std::shared_ptr<const void>& token) {
  if (module.seal_.expired()) module.seal_ = token;
  for (const auto& child : module.children_) seal(*child.module, token);
}

void detail::ModuleAccess::copy_modes(const nn::Module& from, nn::Module& to) {
  to.training_ = from.training_;
  for (std::size_t child = 0; child < std::min(from.children_.size(), to.children_.size());
       ++child) {
    copy_modes(*from.children_[child].module, *to.children_[child].module);
  }
}

namespace nn {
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

/// In this order, a module that may not move refuses before any of it has.
Tensors parameters_then_buffers(const Module& module) {
  Tensors tensors = module.parameters();
  std::ranges::copy(module.buffers(), std::back_inserter(tensors));
  return tensors;
}

/// The first few, so that the weights of another model do not fill the screen.
std::string listed(const std::vector<std::string>& differences) {
  constexpr std::size_t most = 8;
  std::string text;
  for (std::size_t index = 0; index < std::min(differences.size(), most); ++index) {
    text += (index > 0 ? "; " : "") + differences[index];
  }
  if (differences.size() > most) text += fmt::format("; and {} more", differences.size() - most);
  return text;
}

/// Arrays that are the module's own memory are set aside first, or one copy could spoil the next.
void copy_by_name(std::map<std::string, Array> sources, const std::map<std::string, Tensor>& own) {
  using detail::ArrayAccess;
  std::unordered_set<std::shared_ptr<detail::Storage>> written;
  for (const auto& [name, tensor] : own) written.insert(ArrayAccess::storage(tensor));
  for (auto& [name, source] : sources) {
    if (written.contains(ArrayAccess::storage(source))) source = source.clone();
  }
  for (const auto& [name, tensor] : own) {
    const auto entry = sources.find(name);
    if (entry != sources.end()) detail::array_of(tensor).copy_(entry->second.to(tensor.device()));
  }
}

}  // namespace

Module::Module() = default;
Module::Module(Module&&) noexcept = default;
Module::~Module() = default;

void Module::require_free(const char* op, const std::string& name) const {
  if (name.empty()) fail("{}: the name is empty", op);
  if (!seal_.expired()) {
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
  return tensor;
}

Tensor Module::register_buffer(std::string name, Tensor tensor) {
  require_free("register_buffer", name);
  require_leaf("register_buffer", name, tensor);
  names_.insert(name);
  buffers_.push_back({std::move(name), tensor});
  return tensor;
}

void Module::adopt(std::string name, std::unique_ptr<Module> child) {
  require_free("add", name);
  names_.insert(name);
  children_.push_back({std::move(name), std::move(child)});
}

void Module::collect(Registry registry, const std::string& prefix,
                     std::vector<NamedTensor>& found) const {
  for (const auto& [name, tensor] : this->*registry) found.push_back({prefix + name, tensor});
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

std::map<std::string, Tensor> Module::state() const {
  std::vector<NamedTensor> found;
  collect(&Module::parameters_, "", found);
  collect(&Module::buffers_, "", found);
  std::map<std::string, Tensor> by_name;
  for (const auto& [name, tensor] : found) {
    if (!by_name.emplace(name, tensor).second) fail("state_dict: two tensors are named '{}'", name);
  }
  return by_name;
}

std::map<std::string, Array> Module::state_dict() const {
  std::map<std::string, Array> arrays;
  for (const auto& [name, tensor] : state()) arrays.emplace(name, detail::array_of(tensor));
  return arrays;
}

void Module::load_state_dict(const std::map<std::string, Array>& arrays, bool strict) {
  const std::map<std::string, Tensor> own = state();
  std::vector<std::string> differences;
  std::unordered_set<const void*> given;  // One name is enough for tied tensors.
  for (const auto& [name, array] : arrays) {
    const auto entry = own.find(name);
    if (entry == own.end()) {
      if (strict) differences.push_back(fmt::format("'{}' is not in the model", name));
      continue;
    }
    const Tensor& tensor = entry->second;
    given.insert(&impl_of(tensor));
    if (!array.defined()) {
      differences.push_back(fmt::format("'{}' is undefined", name));
    } else if (array.shape() != tensor.shape()) {
      differences.push_back(fmt::format("'{}' has shape {}, but the model's has {}", name,
                                        array.shape(), tensor.shape()));
    } else if (is_floating(array.dtype()) != is_floating(tensor.dtype())) {
      differences.push_back(
          fmt::format("'{}' is {}, but the model's is {}", name, array.dtype(), tensor.dtype()));
    }
  }
  for (const auto& [name, tensor] : own) {
    if (strict && !given.contains(&impl_of(tensor)))
      differences.push_back("'" + name + "' is missing");
  }
  if (!differences.empty()) fail("load_state_dict: {}", listed(differences));

  copy_by_name(arrays, own);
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
  for (const auto& [name, child] : children_) child->zero_grad();
}

void Module::train(bool training) {
  training_ = training;
  for (const auto& [name, child] : children_) child->train(training);
}

void Module::eval() { train(false); }

}  // namespace nn
}  // namespace lockstep
