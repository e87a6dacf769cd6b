#pragma once

namespace lockstep {

bool is_autocast_enabled();

/// Automatic mixed precision.
/// While one lives, this thread's matmul, linear, convolutions and attention round float32 operands
/// to bfloat16, and softmax, normalisations and losses widen theirs to float32. Weights and their
/// gradients stay float32. It belongs around the forward pass: backward follows what that did.
class Autocast {
 public:
  [[nodiscard]] explicit Autocast(bool enabled = true);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  bool previous_;
};

}  // namespace lockstep
