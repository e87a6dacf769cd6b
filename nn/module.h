#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep {

namespace detail {
struct ModuleAccess;
}  // namespace detail

namespace nn {

struct NamedTensor {
  std::string name;  ///< With the names of the children on the way, as in "blocks.0.qkv.weight".
  Tensor tensor;
};

/// A plain class: derive from it, and give forward() whatever signature fits. It needs no backward,
/// since the ops that forward() calls record their own.
class Module {
 public:
  Module();
  Module(const Module&) = delete;
  Module(Module&&) noexcept;
  Module& operator=(const Module&) = delete;
  virtual ~Module();

  /// Turns requires_grad on. Registering one tensor in two places ties them.
  Tensor register_parameter(std::string name, Tensor);
  /// State that is saved but not trained. Change it in place, so that the module sees the change.
  Tensor register_buffer(std::string name, Tensor);
  /// Constructs a child that this module owns.
  template <class M, class... Arguments>
  M& add(std::string name, Arguments&&... arguments) {
    auto child = std::make_unique<M>(std::forward<Arguments>(arguments)...);
    M& added = *child;
    adopt(std::move(name), std::move(child));
    return added;
  }

  // A module's own come first, then its children's. A tied tensor appears once.
  Tensors parameters() const;
  Tensors buffers() const;
  std::vector<NamedTensor> named_parameters() const;
  std::vector<NamedTensor> named_buffers() const;

  /// With PyTorch's names and layouts. The arrays share the module's memory.
  std::map<std::string, Array> state_dict() const;
  /// Copies in. If anything does not fit, it changes nothing, and the error lists what differs.
  /// Unless `strict`, names may be missing or unknown.
  void load_state_dict(const std::map<std::string, Array>&, bool strict = true);

  void to(Device);  ///< Handles to parameters and buffers stay valid and follow.
  void to(Dtype);   ///< The same, for those that are floating-point.
  void zero_grad();
  void train(bool = true);
  void eval();
  bool is_training() const { return training_; }

 private:
  friend detail::ModuleAccess;
  using Registry = std::vector<NamedTensor> Module::*;
  struct Child {
    std::string name;
    std::unique_ptr<Module> module;
  };

  void adopt(std::string name, std::unique_ptr<Module>);
  void require_free(const char* op, const std::string& name) const;
  void collect(Registry, const std::string& prefix, std::vector<NamedTensor>&) const;
  std::vector<NamedTensor> distinct(Registry) const;
  std::map<std::string, Tensor> state() const;

  std::vector<NamedTensor> parameters_;
  std::vector<NamedTensor> buffers_;
  std::vector<Child> children_;
  std::set<std::string> names_;  ///< Of all three.
  std::weak_ptr<const void> seal_;
  bool training_ = true;
};

}  // namespace nn
}  // namespace lockstep
