#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>

#include <lockstep/nn/optimizer.h>

namespace lockstep::optim {

struct LBFGSOptions {
  double lr = 1;
  int max_iter = 20;                 ///< Iterations in one call of step().
  std::optional<int> max_eval = {};  ///< Calls of the closure in one. By default 1.25 max_iter.
  double tolerance_grad = 1e-7;
  double tolerance_change = 1e-9;
  int history_size = 100;
  bool strong_wolfe = true;  ///< Search each line. Without it, every step has the length `lr`.
};

/// The limited-memory BFGS method, a quasi-Newton one, for a loss without noise.
class LBFGS : public Optimizer {
 public:
  using Options = LBFGSOptions;
  /// Computes the loss, calls backward, and returns the loss. The gradients are cleared before.
  using Closure = std::function<Tensor()>;

  LBFGS(Tensors parameters, LBFGSOptions = {});

  /// Returns the loss before the step. Under DistributedDataParallel it is a collective: the ranks'
  /// losses are averaged as their gradients are, so all take the same path.
  double step(const Closure&);

  std::map<std::string, Array> state_dict() const override;
  void load_state_dict(const std::map<std::string, Array>&) override;

 protected:
  void update(const Update&) override;
  std::string kind() const override { return "LBFGS"; }

 private:
  /// One earlier iteration, with all parameters as one vector.
  struct Curvature {
    Tensor move;
    Tensor grad_change;
    double product;  ///< Their dot product.
  };

  void remember(const Tensor& grad);
  Tensor descent_direction(const Tensor& grad) const;

  LBFGSOptions options_;
  std::deque<Curvature> history_;
  Tensor last_move_;
  Tensor last_grad_;  ///< From before that move.
};

}  // namespace lockstep::optim
