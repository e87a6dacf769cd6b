// Small RAII guards.
#pragma once

#include <type_traits>
#include <utility>

namespace lockstep::detail {

/// Gives a variable another value until the end of the scope.
template <class T>
class Scoped {
 public:
  [[nodiscard]] Scoped(T& variable, std::type_identity_t<T> value)
      : variable_(variable), previous_(std::exchange(variable, std::move(value))) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { variable_ = std::move(previous_); }

 private:
  T& variable_;
  T previous_;
};

/// Runs `action`, which must not throw, at the end of the scope.
template <class Action>
class OnExit {
 public:
  [[nodiscard]] explicit OnExit(Action action) : action_(std::move(action)) {}
  OnExit(const OnExit&) = delete;
  OnExit& operator=(const OnExit&) = delete;
  ~OnExit() { action_(); }

 private:
  Action action_;
};

/// Holds an object that is never destroyed, since statics of the user's may need it to the end.
template <class T>
union Immortal {
  Immortal() : value() {}
  Immortal(const Immortal&) = delete;
  Immortal& operator=(const Immortal&) = delete;
  ~Immortal() {}  // NOLINT(modernize-use-equals-default): that would delete it.

  T value;
};

}  // namespace lockstep::detail
