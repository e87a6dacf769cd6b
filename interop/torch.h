// DistributedDataParallel for LibTorch. It is compiled with the program, against the program's own
// LibTorch, on which the library does not depend.
#pragma once

#include <torch/nn/module.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/comm/group.h>
#include <lockstep/interop/torch/pass.h>
#include <lockstep/interop/torch/synchronizer.h>

namespace lockstep::libtorch {

struct DdpOptions {
  /// A bucket is full once it holds this much, so no parameter is split. 0: chosen by the library.
  std::size_t bucket_bytes = 0;
  /// Parameters and buffers that each rank keeps to itself.
  std::vector<torch::Tensor> local = {};
  /// Every this many synchronisations, and more often at first, check that the replicas are
  /// identical. 0: never.
  std::int64_t checksum_interval = 50;
  /// By name, the buffers that the ranks agree on in another way than a floating-point mean.
  std::map<std::string, nn::BufferSync> buffer_sync = {};
};

/// Keeps a module on the CPU the same on every rank, by the rules of
/// lockstep::DistributedDataParallel: an outermost `loss.backward()` whose graph holds one of its
/// parameters adds to `.grad()` the mean over ranks of the passes since the last synchronisation.
///
/// Construction gives every rank the weights of rank 0. Load and convert the module before that.
class DistributedDataParallel {
  using Synchronizer = detail::libtorch::Synchronizer;

 public:
  [[nodiscard]] explicit DistributedDataParallel(const torch::nn::Module& module,
                                                 const Group& group = Group::world(),
                                                 const DdpOptions& options = {}) {
    detail::libtorch::PassEngine::install();
    synchronizer_ = std::make_shared<Synchronizer>(
        detail::libtorch::Replicated(module, options.local), group,
        GradientReducerOptions{.bucket_bytes = options.bucket_bytes,
                               .checksum_interval = options.checksum_interval,
                               .buffer_sync = options.buffer_sync});
  }
  DistributedDataParallel(const DistributedDataParallel&) = delete;
  DistributedDataParallel& operator=(const DistributedDataParallel&) = delete;

  /// For uneven work: `loss` is a mean over `count` samples or tokens, and the gradient is that of
  /// the mean over all of them, on all ranks and in all passes since the last synchronisation.
  /// With a count of 0 the loss is ignored and may be undefined; a total of 0 adds nothing.
  void backward(const torch::Tensor& loss, double count, bool retain_graph = false) {
    const bool is_valid = std::isfinite(count) && count >= 0;
    // After a mistake in the arguments this rank still takes part, so that the others hear of it.
    detail::libtorch::Pass(is_valid ? count : 0, synchronizer_.get()).run([&] {
      if (!is_valid) throw Error(c10::str("backward: the count must be at least 0, not ", count));
      if (count == 0) return;
      if (!loss.defined()) {
        throw Error(c10::str("backward: the loss is undefined, but its count is ", count));
      }
      if (loss.requires_grad()) loss.backward({}, retain_graph);
    });
  }

  class NoSync {
   public:
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync() {
      if (held_) held_->hold(-1);
    }

   private:
    friend DistributedDataParallel;
    explicit NoSync(std::shared_ptr<Synchronizer> held) : held_(std::move(held)) {
      if (held_) held_->hold(1);
    }
    std::shared_ptr<Synchronizer> held_;
  };
  /// While it lives, gradients stay local.
  [[nodiscard]] NoSync no_sync(bool active = true) {
    return NoSync(active ? synchronizer_ : nullptr);
  }

  /// What the last backward did.
  StepStats last_step() const { return synchronizer_->last_step(); }

 private:
  std::shared_ptr<Synchronizer> synchronizer_;
};

}  // namespace lockstep::libtorch
