#pragma once

namespace lockstep {

/// Whether this thread records history.
bool is_grad_enabled();

/// While one lives, this thread records history or not, as it says.
class GradMode {
 public:
  [[nodiscard]] explicit GradMode(bool enabled);
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode();

 private:
  bool previous_;
};

/// While one lives, this thread records no history.
struct NoGrad : GradMode {
  [[nodiscard]] NoGrad() : GradMode(false) {}
};

/// While one lives, this thread records history, inside a backward too.
struct EnableGrad : GradMode {
  [[nodiscard]] EnableGrad() : GradMode(true) {}
};

}  // namespace lockstep
