#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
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
/// A pass is enter(), begin(), the hooks, flush() unless it failed, and end().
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
      accumulation_hook(parameter.tensor()) = std::make_unique<Hook>(*this, gradients_.size());
      gradients_.emplace_back(parameter);
    }
    passes_.plain = std::ranges::any_of(gradients_, &Gradient::has_local);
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
    withdraw_gradients();
    weigh(count);
    if (holds_ > 0) return;
    reducer_->begin(passes_.plain ? std::nullopt : std::optional(passes_.count));
    synchronises_ = true;

    std::vector<bool> comes(gradients_.size());
    for (const std::size_t index : coming) comes[index] = true;
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      if (comes[index] || gradients_[index].has_local()) reducer_->expect(index);
    }
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      if (!comes[index]) hand_over(index);
    }
  }

  void flush() {
    for (std::size_t index = 0; index < gradients_.size(); ++index) hand_over(index);
  }

  void end(const std::optional<std::string>& failure) {
    if (failure) spoil(*failure);
    std::exception_ptr group_failure;
    try {
      if (std::exchange(synchronises_, false)) synchronise();
    } catch (...) {
      group_failure = std::current_exception();
    }
    for (Gradient& gradient : gradients_) gradient.show();
    thread_ = std::thread::id();
    if (group_failure) std::rethrow_exception(group_failure);
  }

 private:
  /// The passes since the last synchronisation.
  struct Passes {
    double count = 0;
    bool plain = false;  ///< Whether any came with no count.
    std::optional<std::string> failure;
  };

  static std::uint64_t next_creation_order() {
    static std::atomic<std::uint64_t> made = 0;
    return made++;
  }

  void spoil(const std::string& reason) {
    if (!passes_.failure) passes_.failure = reason;
  }

  void withdraw_gradients() {
    bool any_cleared = false;
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      const Gradient::Change change = gradients_[index].withdraw();
      any_cleared = any_cleared || change == Gradient::Change::cleared;
      if (change != Gradient::Change::muddled) continue;
      spoil(c10::str("the gradient of '", shared_.parameters[index].name(), "' was changed while ",
                     "only partly synchronised. Change it after the last backward, or clear it"));
    }
    if (!any_cleared) return;
    if (std::ranges::none_of(gradients_, &Gradient::has_local)) {
      passes_ = {};  // Nothing is left of them, so their samples no longer count.
    } else if (passes_.count > 0) {
      spoil("only some gradients were cleared between passes that came with counts");
    }
  }

  /// With counts, the local sums are always the mean over this rank's samples so far.
  void weigh(std::optional<double> count) {
    factor_ = 1;
    passes_.plain = passes_.plain || !count;
    if (count > 0) {
      const double before = std::exchange(passes_.count, passes_.count + *count);
      for (Gradient& gradient : gradients_) gradient.scale_local(before / passes_.count);
      factor_ = *count / passes_.count;
    }
    if (passes_.plain && passes_.count > 0) {
      spoil("some passes since the last synchronisation came with a count and some with none");
    }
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
    gradients_[index].accumulate(factor_);
    hand_over(index);
  }

  void hand_over(std::size_t index) {
    Gradient& gradient = gradients_[index];
    if (synchronises_ && gradient.has_local()) reducer_->add(index, gradient.take_local());
  }

  void synchronise() {
    for (Gradient& gradient : gradients_) gradient.drop_local();
    if (const auto failure = std::exchange(passes_, {}).failure) reducer_->fail(*failure);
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
  Passes passes_;

  // Of the present pass
  std::atomic<std::thread::id> thread_;
  bool synchronises_ = false;
  double factor_ = 1;
};

}  // namespace lockstep::detail::libtorch
