// The inside of a Module, for what wraps, replicates or evaluates one.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <lockstep/nn/module.h>

namespace lockstep::detail {

/// How a module calls back into the DistributedDataParallel that wraps it.
class ModuleWrapper {
 public:
  virtual ~ModuleWrapper() = default;
  /// The module, or one below it, has loaded a state.
  virtual void state_loaded() = 0;
  /// As DistributedDataParallel::join().
  virtual void join() = 0;
};

struct ModuleAccess {
  /// While `wrapper` lives, nothing can be registered in `module` or below it: the wrapper would
  /// never hear of a later parameter, and leave it unsynchronised.
  static void seal(nn::Module& module, const std::shared_ptr<ModuleWrapper>& wrapper);
  /// For a layer's forward(): refuses to train a member that was assigned after the sealing.
  static void require_wrapped_members(const char* layer, const nn::Module& module);

  /// Joins each wrapper of the module, or of one below it.
  static void join_wrappers(const nn::Module&);

  using ParameterHook = std::function<void(const Tensor&)>;
  /// What register_parameter() calls on this thread. It may be empty.
  static ParameterHook& parameter_hook();

  /// For each of named_buffers(), how the ranks agree on it. Nothing for one that they leave alone.
  static std::vector<std::optional<nn::BufferSync>> buffer_syncs(const nn::Module&);

  /// Whether each module is training: this one, and then those below it, depth first.
  static std::vector<bool> modes(const nn::Module&);
  /// Sets what modes() returned for this module, or for one that is built alike.
  static void set_modes(nn::Module&, const std::vector<bool>&);

 private:
  /// Calls `visit` for `module` and those below it, depth first.
  template <class M, class Visit>
  static void for_each_module(M& module, const Visit& visit) {
    visit(module);
    for (const auto& child : module.children_) for_each_module<M>(*child.module, visit);
  }
};

}  // namespace lockstep::detail
