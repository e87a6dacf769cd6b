#pragma once

#include <memory>

#include <lockstep/nn/module.h>

namespace lockstep::detail {

struct ModuleAccess {
  /// While `token` lives, nothing can be registered in `module` or below it: what wraps a module
  /// would never hear of a later parameter, and leave it unsynchronised.
  static void seal(nn::Module& module, const std::shared_ptr<const void>& token);
  /// Gives `to` and its children the training modes of `from` and its, which are built alike.
  static void copy_modes(const nn::Module& from, nn::Module& to);
};

}  // namespace lockstep::detail
