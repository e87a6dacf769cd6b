// Gathers the fused updates of one optimizer step, so that a GPU runs them in a few launches.
#pragma once

#include <vector>

#include <lockstep/array/backend/backend.h>
#include <lockstep/nn/optimizer.h>

namespace lockstep::detail {

class UpdateBatch {
 public:
  /// The batch that the optimizer's update() may add to, or null if it must launch at once.
  static UpdateBatch* of(const optim::Optimizer& optimizer) { return optimizer.batch_; }

  void add(const char* op, const SgdJob& job) {
    join(op, prepare_launch(op, job.grad, job.velocity, job.weight));
    sgd_.push_back(job);
  }

  void add(const char* op, const AdamJob& job) {
    join(op, prepare_launch(op, job.grad, job.mean, job.square, job.weight));
    adam_.push_back(job);
  }

  /// Launches what has been added.
  void flush() {
    if (!sgd_.empty()) backend_->op_kernels().foreach_sgd(op_, std::exchange(sgd_, {}));
    if (!adam_.empty()) backend_->op_kernels().foreach_adam(op_, std::exchange(adam_, {}));
  }

 private:
  /// The jobs of one launch are on one device.
  void join(const char* op, Backend& backend) {
    if (&backend != backend_) flush();
    op_ = op;
    backend_ = &backend;
  }

  const char* op_ = nullptr;
  Backend* backend_ = nullptr;
  std::vector<SgdJob> sgd_;
  std::vector<AdamJob> adam_;
};

}  // namespace lockstep::detail
