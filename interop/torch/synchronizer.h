#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <lockstep/interop/gradient_reducer.h>
#include <lockstep/interop/torch/gradient.h>
#include <lockstep/interop/torch/replicated.h>

namespace lockstep::detail::libtorch {

/// Follows each backward that reaches one module, and hands its gradients to a GradientReducer.
/// A pass is enter(), begin(), the hooks, and end().
class Synchronizer {
 public:
  struct Hook final : torch::autograd::PostAccumulateGradHook {
    Hook(Synchronizer& synchronizer, std::size_t number) : owner(synchronizer), index(number) {}
    void operator()(const at::Tensor& /*parameter*/) override { owner.receive(index); }

    Synchronizer& owner;
    std::size_t index;
  };

  Synchronizer(Replicated shared, const Group& group, const GradientReducerOptions& options)
      : shared_(std::move(shared)), reducer_(shared_.make_reducer(group, options)) {
    for (const Placement& parameter : shared_.parameters) {
      gradients_.emplace_back(parameter, *reducer_, gradients_.size());
    }
    for (std::size_t index = 0; const Placement& parameter : shared_.parameters) {
      accumulation_hook(parameter.tensor()) = std::make_unique<Hook>(*this, index++);
    }
  }
  Synchronizer(const Synchronizer&) = delete;
  Synchronizer& operator=(const Synchronizer&) = delete;
  ~Synchronizer() {
    for (const Placement& parameter : shared_.parameters) {
      accumulation_hook(parameter.tensor()).reset();
    }
  }

  /// Construction is a collective, so ranks number the Synchronizers that they share in one order.
  std::uint64_t creation_order() const { return creation_order_; }
  /// Adds to, or takes from, the number of reasons to keep gradients local.
  void hold(int change) { holds_ += change; }
  StepStats last_step() const { return reducer_->last_step(); }

  /// If it throws, there is no pass to end.
  void enter() {
    for (const Placement& parameter : shared_.parameters) parameter.require_unmoved();
    for (const Placement& buffer : shared_.buffers) buffer.require_unmoved();
    std::thread::id nobody;
    if (!thread_.compare_exchange_strong(nobody, std::this_thread::get_id())) {
      throw Error("backward: another thread's backward is using the same DistributedDataParallel");
    }
  }

  /// `coming` lists the parameters that are known to get a gradient.
  void begin(std::optional<double> count, const std::vector<std::size_t>& coming) {
    const std::optional<std::string> mistake = withdraw_gradients();
    synchronises_ = holds_ == 0;
    synchronises_ ? reducer_->begin(count) : reducer_->begin_local(count);
    if (mistake) reducer_->fail(*mistake);
    for (const std::size_t index : coming) reducer_->expect(index);
  }

  void end(const std::optional<std::string>& failure) {
    std::exception_ptr group_failure;
    try {
      if (failure) reducer_->fail(*failure);
      synchronises_ ? synchronise() : reducer_->finish_local();
    } catch (...) {
      group_failure = std::current_exception();
    }
    thread_ = std::thread::id();
    for (Gradient& gradient : gradients_) gradient.show();
    if (group_failure) std::rethrow_exception(group_failure);
  }

 private:
  static std::uint64_t next_creation_order() {
    static std::atomic<std::uint64_t> made = 0;
    return made++;
  }

  /// Returns why the step must fail, if it must. It does not throw, since other ranks may wait.
  std::optional<std::string> withdraw_gradients() {
    std::optional<std::string> mistake;
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      try {
        if (gradients_[index].withdraw()) continue;
        mistake = c10::str("the gradient of '", shared_.parameters[index].name(),
                           "' was changed while only partly synchronised. Change it after the ",
                           "last backward, or clear it");
      } catch (const std::exception& error) {
        mistake = error.what();
      }
    }
    return mistake;
  }

  void receive(std::size_t index) {
    const std::string& name = shared_.parameters[index].name();
    if (thread_ != std::this_thread::get_id()) {
      throw Error(c10::str("backward: '", name, "' got a gradient from a backward that ",
                           "DistributedDataParallel did not see begin"));
    }
    // A mean has no history, and must not pass for a constant in a second derivative.
    if (at::GradMode::is_enabled()) {
      throw Error(c10::str("backward: the gradient of '", name, "' is averaged, so it cannot have ",
                           "create_graph; use torch::autograd::grad for that"));
    }
    gradients_[index].hand_over();
  }

  void synchronise() {
    const std::vector<Array> means = reducer_->finish();
    for (std::size_t index = 0; index < means.size(); ++index) {
      gradients_[index].settle(means[index]);
    }
  }

  const Replicated shared_;
  const std::unique_ptr<GradientReducer> reducer_;
  const std::uint64_t creation_order_ = next_creation_order();
  std::vector<Gradient> gradients_;
  int holds_ = 0;

  // These belong to the present pass.
  std::atomic<std::thread::id> thread_;
  bool synchronises_ = false;
};

}  // namespace lockstep::detail::libtorch
