// The bridge between autograd and the Reducer. The engine calls a ParameterSink when a gradient is
// ready, and the Synchronizer when a backward begins and ends.
//
// `.grad` has up to two parts: the *settled* one, which earlier synchronisations gave all ranks,
// and this rank's local sum since, which the Accumulator holds. Between passes `.grad` shows both.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <lockstep/autograd/engine/sink.h>
#include <lockstep/nn/core/module_access.h>
#include <lockstep/reducer/core/reducer.h>
#include <lockstep/reducer/ddp.h>
#include <lockstep/reducer/ddp/buffer_rollback.h>

namespace lockstep::detail {

class Synchronizer;

inline std::optional<BufferOp> buffer_op(std::optional<nn::BufferSync> sync) {
  using enum BufferOp;
  if (!sync) return std::nullopt;
  return std::array{mean, min, max, rank_zero}.at(static_cast<std::size_t>(*sync));
}

/// How long a rank whose backward has failed waits for others that may be inside a collective of
/// the model's own.
constexpr double seconds_to_show_up = 2;

/// The Reducer sums values, not histories. This keeps a `.grad` that has lost its history from
/// passing for a constant.
void refuse_to_differentiate_grad(const Tensor& parameter, const std::string& name);

/// What a Synchronizer needs of the parameters that are sharded. See reducer/fully_sharded.
class ShardedHalf {
 public:
  virtual ~ShardedHalf() = default;
  virtual void attach(const std::shared_ptr<Synchronizer>&) = 0;
  virtual void begin_pass(const Pass&) = 0;
  /// Sends the last gradients, and serves the other ranks. With a reason, it waits only briefly.
  virtual void end_pass(bool synchronises, const std::optional<std::string>& reason_to_abort) = 0;
  // One of these three follows: after a local pass, a synchronisation, or one that has failed.
  virtual void show_sums() = 0;
  virtual void settle(double total_count) = 0;
  virtual void discard_sums() = 0;

  virtual void join() = 0;
  virtual void check_replicas(std::string_view op) const = 0;
};

/// The gradient-ready hook of one parameter. It hands gradients to the Reducer, and maintains
/// `.grad`.
class ParameterSink final : public GradientSink {
 public:
  ParameterSink(Synchronizer& owner, std::size_t index, nn::NamedTensor);

  void announce(Pass&, bool nested) override;
  Array destination() override;
  Array lend_sum() override;
  void receive(const Tensor& gradient) override;
  void gradient_replaced() override;
  void require_complete() const override;
  void count_step() override;
  bool spans_ranks() const override;
  double mean_like_gradients(double own) const override;

  const Tensor& parameter() const { return parameter_; }
  /// Counts `.grad`, as it is, as this rank's own sum.
  void take_grad_as_local();
  /// Before a pass: leaves in `.grad` only what is settled, in memory that the pass will not touch.
  /// Returns whether the parameter has a gradient from earlier passes.
  bool withdraw();
  void require_no_local_sum() const;
  void show_local_sum();
  /// Between passes: removes this rank's sum and returns it. It is valid until the next pass.
  Array take_local_sum();
  /// Adds the result of a synchronisation, which may be undefined, to `.grad`.
  void settle(const Array& mean);

 private:
  Accumulator& accumulator() const;
  void accept_users_change();
  void set_grad(Tensor);
  void show(const Array&);
  void keep_undifferentiable() const;

  Synchronizer& owner_;
  std::size_t index_;
  std::string name_;
  Tensor parameter_;
  Tensor settled_;       ///< It is set only while `.grad` shows a local sum too.
  Tensor shown_;         ///< That `.grad`, by which a change of the user's is noticed.
  Tensor held_by_user_;  ///< During a pass: the former `.grad`, if the user has a handle to it.
  std::uint64_t shown_version_ = 0;
  bool made_shown_ = false;   ///< False if `shown_` is a `.grad` from before the wrapping.
  bool has_history_ = false;  ///< Whether a gradient came from a backward with create_graph.
};

/// Follows each backward that reaches its parameters, and synchronises them when it ends.
class Synchronizer final : public PassListener,
                           public ModuleWrapper,
                           public std::enable_shared_from_this<Synchronizer> {
 public:
  /// A collective. Call attach() next. `all_buffers` has the local ones too.
  Synchronizer(const std::vector<nn::NamedTensor>& parameters, std::vector<ReplicatedBuffer>,
               const Tensors& all_buffers, const Group&, ReducerOptions);
  ~Synchronizer() override;
  static Synchronizer& of(const DistributedDataParallel& wrapper) { return *wrapper.synchronizer_; }
  /// `sharded` is null unless some of the parameters stand in for sharded ones.
  void attach(ParameterSharding, std::unique_ptr<ShardedHalf> sharded);
  ParameterSharding sharding() const { return sharding_; }
  /// A collective: throws unless all ranks have the same weights.
  void check_replicas(std::string_view op);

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
  const std::vector<ReplicatedBuffer>& buffers() const { return buffers_; }
  BufferRollback& rollback() { return rollback_; }
  /// This rank's weight in the mean of the last synchronisation.
  double last_weight() const { return last_weight_; }

  void state_loaded() override { rollback_.state_loaded(); }
  void join() override;
  std::uint64_t creation_order() const override { return creation_order_; }
  void proceed() override;
  void flush() override;
  void close(const std::optional<std::string>& failure) override;
  void serve_other_ranks() override;
  void wait() override;

 private:
  std::optional<std::string> reason_to_abort() const;
  std::vector<Array> wait_for_means();

  Group group_;
  std::vector<ReplicatedBuffer> buffers_;
  Reducer reducer_;
  std::deque<ParameterSink> sinks_;
  std::uint64_t creation_order_;
  std::function<void()> prepare_;
  int holds_ = 0;
  double last_weight_ = 1;
  BufferRollback rollback_;
  ParameterSharding sharding_ = ParameterSharding::none;
  std::unique_ptr<ShardedHalf> sharded_;

  // These belong to the present pass.
  std::atomic<Pass*> pass_ = nullptr;
  bool synchronises_ = false;
  std::optional<std::string> failure_;
};

}  // namespace lockstep::detail
