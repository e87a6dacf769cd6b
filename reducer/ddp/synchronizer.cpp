#include <exception>
#include <mutex>
#include <utility>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>
#include <lockstep/reducer/ddp/synchronizer.h>

namespace lockstep::detail {
namespace {

Reducer make_reducer(const std::vector<nn::NamedTensor>& parameters,
                     const std::vector<ReplicatedBuffer>& buffers, const Group& group,
                     ReducerOptions options) {
  std::vector<NamedArray> arrays;
  std::vector<bool> trainable;
  for (const auto& [name, tensor] : parameters) {
    arrays.push_back({name, array_of(tensor)});
    trainable.push_back(tensor.requires_grad());
  }
  return {std::move(arrays), trainable, buffers, group, std::move(options)};
}

/// Construction is a collective, so ranks number the Synchronizers that they share in one order.
std::uint64_t next_creation_order() {
  static std::atomic<std::uint64_t> made = 0;
  return made++;
}

}  // namespace

ParameterSink::ParameterSink(Synchronizer& owner, std::size_t index, nn::NamedTensor named)
    : owner_(owner), index_(index), name_(std::move(named.name)), parameter_(named.tensor) {}

Accumulator& ParameterSink::accumulator() const { return owner_.reducer().accumulator(); }

void ParameterSink::announce(Pass& pass, bool nested) {
  owner_.enlist(pass);
  owner_.reducer().announce(index_, nested);
}

Array ParameterSink::destination() { return accumulator().destination(index_); }
Array ParameterSink::lend_sum() { return accumulator().lend_sum(index_); }

void ParameterSink::receive(const Tensor& gradient) {
  if (!owner_.is_in_pass()) fail("AccumulateGrad: '{}' got a gradient outside backward", name_);
  has_history_ = has_history_ || gradient.requires_grad();
  owner_.reducer().receive(index_, gradient);
  owner_.proceed();
}

void ParameterSink::gradient_replaced() {
  if (owner_.is_in_pass()) {
    if (!accumulator().sum(index_).defined()) return;
    fail("set_grad: the gradient of '{}' is being synchronised; change it after backward", name_);
  }
  if (parameter_.grad().defined()) return;  // withdraw() will see the change.
  accumulator().replace(index_, {});
  settled_ = shown_ = {};
  has_history_ = false;
  owner_.rollback().gradient_cleared();
}

void ParameterSink::require_complete() const {
  require_no_local_sum();
  if (parameter_.grad().defined()) owner_.reducer().replica_check().before_optimizer_step(index_);
}

void ParameterSink::require_no_local_sum() const {
  if (!owner_.is_in_pass() && !accumulator().sum(index_).defined()) return;
  fail(
      "step: the gradient of '{}' has not been synchronised. Run the last backward before a step "
      "outside no_sync(), or clear the gradient with zero_grad()",
      name_);
}

void ParameterSink::count_step() {
  owner_.reducer().replica_check().count_optimizer_step(index_);
  owner_.rollback().accept_step();
}

bool ParameterSink::spans_ranks() const { return owner_.group().size() > 1; }

double ParameterSink::mean_like_gradients(double own) const {
  const double weight = owner_.last_weight();
  std::array sums{weight > 0 ? weight * own : 0, weight};
  owner_.group().all_reduce(Array::wrap(sums.data(), {2}, Dtype::float64));
  return sums[0] / sums[1];
}

void ParameterSink::set_grad(Tensor grad) { store_grad(impl_of(parameter_), std::move(grad)); }

/// Makes `values` the whole of `.grad`. As with no wrapper, a handle that the user took during an
/// accumulation follows the sum.
void ParameterSink::show(const Array& values) {
  Array narrow = values.to(parameter_.dtype());
  if (!held_by_user_.defined()) return set_grad(Tensor(std::move(narrow)));
  impl_of(held_by_user_).array = std::move(narrow);
  impl_of(held_by_user_).alias = {};
  set_grad(std::exchange(held_by_user_, {}));
}

void ParameterSink::take_grad_as_local() {
  shown_ = parameter_.grad();
  accumulator().replace(index_, shown_);
  shown_version_ = array_of(shown_).version();
}

/// There is no telling what a change means for a settled part, which must not be averaged again.
void ParameterSink::accept_users_change() {
  if (settled_.defined()) {
    accumulator().mark_failed(fmt::format(
        "the gradient of '{}' was changed while only partly synchronised. Change it after the "
        "last backward, or clear it with zero_grad()",
        name_));
  } else {
    take_grad_as_local();
  }
}

bool ParameterSink::withdraw() {
  const bool has_gradient = parameter_.grad().defined();
  if (shown_.defined()) {
    const bool is_ours = parameter_.grad().is_same(shown_);
    if (!is_ours || array_of(shown_).version() != shown_version_) accept_users_change();
    const bool shows_sum_alone = is_ours && made_shown_ && !settled_.defined() && !has_history_;
    Tensor shown = std::exchange(shown_, {});
    set_grad(std::exchange(settled_, {}));
    if (shows_sum_alone && !TensorAccess::is_only_handle(shown)) held_by_user_ = std::move(shown);
  }
  // An earlier `.grad` may be an operand of this very backward.
  accumulator().reclaim(index_);
  return has_gradient;
}

void ParameterSink::show_local_sum() {
  const Array sum = accumulator().sum(index_);
  if (!sum.defined()) return;
  const NoGrad unrecorded;
  settled_ = parameter_.grad();
  show(settled_.defined() ? Array(settled_ + Tensor(sum)) : sum);
  keep_undifferentiable();
  shown_ = parameter_.grad();
  shown_version_ = array_of(shown_).version();
  made_shown_ = true;
}

Array ParameterSink::take_local_sum() {
  if (shown_.defined()) withdraw();
  held_by_user_ = {};
  Array sum = accumulator().sum(index_);
  accumulator().replace(index_, {});
  return sum;
}

void ParameterSink::settle(const Array& mean) {
  if (!mean.defined()) {
    held_by_user_ = {};
    return;
  }
  if (parameter_.grad().defined()) {
    const NoGrad unrecorded;
    accumulate_grad(impl_of(parameter_), Tensor(mean.to(parameter_.dtype())));
  } else {
    show(mean);
  }
  keep_undifferentiable();
}

void ParameterSink::keep_undifferentiable() const {
  if (has_history_) refuse_to_differentiate_grad(parameter_, name_);
}

void refuse_to_differentiate_grad(const Tensor& parameter, const std::string& name) {
  const std::string message = fmt::format(
      "DistributedDataParallel: the .grad of '{}' cannot be differentiated; use grad() with "
      "create_graph instead",
      name);
  store_grad(impl_of(parameter),
             refuse_differentiation({parameter.grad()}, {parameter}, message)[0]);
}

Synchronizer::Synchronizer(const std::vector<nn::NamedTensor>& parameters,
                           std::vector<ReplicatedBuffer> buffers, const Tensors& all_buffers,
                           const Group& group, ReducerOptions options)
    : group_(group),
      buffers_(std::move(buffers)),
      reducer_(make_reducer(parameters, buffers_, group, std::move(options))),
      creation_order_(next_creation_order()),
      rollback_(all_buffers) {
  for (const nn::NamedTensor& named : parameters) sinks_.emplace_back(*this, sinks_.size(), named);
}

Synchronizer::~Synchronizer() {
  const auto warning = group_.size() > 1 ? std::make_shared<std::once_flag>() : nullptr;
  for (const ParameterSink& sink : sinks_) impl_of(sink.parameter()).lost_wrapper = warning;
}

void Synchronizer::attach(ParameterSharding sharding, std::unique_ptr<ShardedHalf> sharded) {
  sharding_ = sharding;
  sharded_ = std::move(sharded);
  if (sharded_) sharded_->attach(shared_from_this());
  for (ParameterSink& sink : sinks_) {
    impl_of(sink.parameter()).sink = std::shared_ptr<GradientSink>(shared_from_this(), &sink);
    if (sink.parameter().grad().defined()) sink.take_grad_as_local();  // It was never synchronised.
  }
}

void Synchronizer::check_replicas(std::string_view op) {
  reducer_.replica_check().compare(op);
  if (sharded_) sharded_->check_replicas(op);
}

void Synchronizer::join() {
  if (is_in_backward()) fail("join: it cannot be called inside a backward");
  if (sharded_) sharded_->join();
}

void Synchronizer::enlist(Pass& pass) {
  Pass* present = nullptr;
  if (!pass_.compare_exchange_strong(present, &pass)) {
    if (present == &pass) return;
    fail("backward: another thread's backward is using the same DistributedDataParallel");
  }
  pass.listeners.push_back(shared_from_this());
  synchronises_ = holds_ == 0;
  bool accumulates = false;
  try {
    for_each_with_leaf(sinks_, &ParameterSink::parameter,
                       [&](ParameterSink& sink) { accumulates = sink.withdraw() || accumulates; });
  } catch (const std::exception& error) {
    reducer_.accumulator().mark_failed(
        error.what());  // This rank has joined, so the others must hear of it.
  }
  if (sharded_) sharded_->begin_pass(pass);
  reducer_.begin(pass.count);
  rollback_.begin_pass(accumulates);
}

void Synchronizer::proceed() {
  // Ranks might not agree on whether a bucket comes before or after the model's own collectives.
  if (synchronises_ && pass_.load()->collectives_ahead == 0) reducer_.send_ready_buckets();
}

std::vector<bool> Synchronizer::trainable() const {
  std::vector<bool> flags;
  flags.reserve(sinks_.size());
  for_each_with_leaf(sinks_, &ParameterSink::parameter, [&](const ParameterSink& sink) {
    flags.push_back(sink.parameter().requires_grad());
  });
  return flags;
}

void Synchronizer::flush() {
  if (!synchronises_) return;
  if (prepare_) prepare_();
  reducer_.flush();
}

void Synchronizer::close(const std::optional<std::string>& failure) {
  failure_ = failure;
  if (failure) reducer_.accumulator().mark_failed(*failure);
  if (!synchronises_) return;
  last_weight_ = reducer_.accumulator().weight().count;
  reducer_.close(trainable());
}

/// A backward that fails before one of the model's own collectives may leave the other ranks inside
/// it, where the ledger cannot reach them. Unless they soon show up, the groups must be broken.
std::optional<std::string> Synchronizer::reason_to_abort() const {
  if (!failure_ || pass_.load()->collectives_ahead == 0) return std::nullopt;
  return "backward failed: " + *failure_;
}

void Synchronizer::serve_other_ranks() {
  if (!sharded_) return;
  try {
    sharded_->end_pass(synchronises_, reason_to_abort());
  } catch (const std::exception& error) {
    // The other ranks may be in a collective of the model's own, or waiting for this one's ledger.
    for (const Group& group : {group_, reducer_.group()}) group.abort(error.what());
    throw;
  }
}

std::vector<Array> Synchronizer::wait_for_means() {
  const std::string reason = reason_to_abort().value_or("");
  if (reason.empty()) return reducer_.wait();
  const OnExit release_the_others([&] {
    if (is_broken(reducer_.group())) group_.abort(reason);
  });
  const WaitLimit limit(reducer_.group(), seconds_to_show_up, reason);
  return reducer_.wait();
}

void Synchronizer::wait() {
  const OnExit leave([this] { pass_ = nullptr; });
  if (!synchronises_) {
    for (ParameterSink& sink : sinks_) sink.show_local_sum();
    reducer_.end_locally();
    if (sharded_) sharded_->show_sums();
    return;
  }
  std::vector<Array> means;
  try {
    means = wait_for_means();
  } catch (...) {
    for (ParameterSink& sink : sinks_) sink.settle({});
    if (sharded_) sharded_->discard_sums();
    rollback_.undo_passes();
    throw;
  }
  auto mean = means.begin();
  for_each_with_leaf(sinks_, &ParameterSink::parameter,
                     [&](ParameterSink& sink) { sink.settle(*mean++); });
  rollback_.commit();
  if (sharded_)
    sharded_->settle(all_reduce_segments(reducer_.group(), {}, {.count = last_weight_}));
}

}  // namespace lockstep::detail
