// The bridge between autograd and the Reducer.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include <lockstep/autograd/sink.h>
#include <lockstep/nn/module.h>
#include <lockstep/reducer/reducer.h>

namespace lockstep::detail {

class Synchronizer;

/// The gradient-ready hook of one parameter. It hands gradients to the Reducer, and keeps `.grad`
/// equal to what was settled before plus this rank's sum since.
class ParameterSink final : public GradientSink {
 public:
  ParameterSink(Synchronizer& owner, std::size_t index, nn::NamedTensor);

  void announce(Pass&, bool nested) override;
  Array destination() override;
  bool may_overwrite(const Array&) override;
  void receive(const Tensor& gradient) override;
  void gradient_replaced() override;
  void require_complete() const override;
  void count_step() override;

  const Tensor& parameter() const { return parameter_; }
  /// Counts `.grad`, as it is, as this rank's own sum.
  void take_grad_as_local();
  /// Before a pass: leaves in `.grad` only what is settled, in memory that the pass will not touch.
  void withdraw();
  void show_local_sum();
  /// Between passes: removes this rank's sum and returns it. It is valid until the next pass.
  Array take_local_sum();
  void settle(const Array& mean);

 private:
  void accept_users_change();
  void set_grad(Tensor);
  void keep_undifferentiable();

  Synchronizer& owner_;
  std::size_t index_;
  std::string name_;
  Tensor parameter_;
  Tensor settled_;  ///< While `.grad` shows a local sum too.
  Tensor shown_;
  std::uint64_t shown_version_ = 0;
  bool has_history_ = false;  ///< Whether a gradient came from a backward with create_graph.
};

/// Follows each backward that reaches its parameters, and synchronises them when it ends.
class Synchronizer final : public PassListener, public std::enable_shared_from_this<Synchronizer> {
 public:
  /// A collective. Call attach() next.
  Synchronizer(const std::vector<nn::NamedTensor>& parameters, const std::vector<Array>& buffers,
               const Group&, ReducerOptions);
  void attach();

  /// Joins `pass`, unless it has already.
  void enlist(Pass& pass);
  bool is_in_pass() const { return pass_ != nullptr; }
  /// Adds to, or takes from, the number of reasons to keep gradients local.
  void hold(int change) { holds_ += change; }
  void before_synchronising(std::function<void()> action) { prepare_ = std::move(action); }
  bool is_held() const { return holds_ > 0; }
  std::deque<ParameterSink>& sinks() { return sinks_; }
  std::vector<bool> trainable() const;
  Reducer& reducer() { return reducer_; }
  const Group& group() const { return group_; }

  std::uint64_t seniority() const override { return seniority_; }
  void proceed() override;
  void close(const std::optional<std::string>& failure) override;
  void wait() override;

 private:
  void release_blocked_ranks();

  Group group_;
  Reducer reducer_;
  std::deque<ParameterSink> sinks_;
  std::uint64_t seniority_;
  std::function<void()> prepare_;
  int holds_ = 0;

  std::atomic<Pass*> pass_ = nullptr;
  bool synchronises_ = false;
  std::optional<std::string> failure_;
};

}  // namespace lockstep::detail
