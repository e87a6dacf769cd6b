#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/autograd/tensor.h>
#include <lockstep/nn/buffer_sync.h>

namespace lockstep {

namespace detail {
struct ModuleAccess;
class ModuleWrapper;

/// A public member of a standard layer, such as `weight`, that the user may assign to.
struct LayerMember {
  const char* name;
  const Tensor& tensor;
  bool is_buffer = false;
};
}  // namespace detail

namespace nn {

struct NamedTensor {
  std::string name;  ///< With the names of the children on the way, as in "blocks.0.qkv.weight".
  Tensor tensor;
};

class Module;

struct NamedModule {
  std::string name;
  Module& module;
};

/// The names that load_matching() skipped.
struct IncompatibleKeys {
  std::vector<std::string> missing_keys;     ///< The module has them, and they were not given.
  std::vector<std::string> unexpected_keys;  ///< They were given, and the module lacks them.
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
  /// The ranks average a floating-point buffer, and leave any other alone.
  Tensor register_buffer(std::string name, Tensor);
  /// A buffer that the ranks agree on in another way.
  Tensor register_buffer(std::string name, Tensor, BufferSync);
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

  std::vector<std::reference_wrapper<Module>> children() const;
  std::vector<NamedModule> named_children() const;
  /// This module, with an empty name, and then all that are below it, depth first.
  std::vector<NamedModule> named_modules();

  /// With PyTorch's names and layouts. The arrays share the module's memory.
  std::map<std::string, Array> state_dict() const;
  /// Copies in. If anything does not fit, it changes nothing, and the error lists what differs.
  /// Unless `strict`, names may be missing or unknown, and a warning lists them.
  void load_state_dict(const std::map<std::string, Array>&, bool strict = true);
  /// As load_state_dict() without `strict`, but it returns those names and prints nothing.
  IncompatibleKeys load_matching(const std::map<std::string, Array>&);

  void to(Device);  ///< Handles to parameters and buffers stay valid and follow.
  void to(Dtype);   ///< The same, for those that are floating-point.
  void zero_grad();
  void train(bool = true);
  void eval();
  bool is_training() const { return training_; }

 protected:
  /// A leaf that is assigned to one of these members takes the place of the registered tensor.
  virtual std::vector<detail::LayerMember> assignable_layer_members() const;

 private:
  friend detail::ModuleAccess;
  using Registry = std::vector<NamedTensor> Module::*;
  struct Child {
    std::string name;
    std::unique_ptr<Module> module;
  };

  void adopt(std::string name, std::unique_ptr<Module>);
  void require_free(const char* op, const std::string& name) const;
  std::vector<NamedTensor> own(Registry) const;
  void collect(Registry, const std::string& prefix, std::vector<NamedTensor>&) const;
  std::vector<NamedTensor> distinct(Registry) const;
  std::vector<NamedTensor> state() const;
  IncompatibleKeys copy_in(const std::map<std::string, Array>&, bool strict);

  std::vector<NamedTensor> parameters_;
  std::vector<NamedTensor> buffers_;
  std::vector<Child> children_;
  std::set<std::string> names_;                     ///< The names in all three lists.
  std::map<std::string, BufferSync> buffer_syncs_;  ///< Only those that the user chose.
  std::weak_ptr<detail::ModuleWrapper> wrapper_;
  bool training_ = true;
};

}  // namespace nn
}  // namespace lockstep
