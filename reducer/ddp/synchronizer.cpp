#include <exception>
#include <mutex>
#include <utility>

#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/tensor_impl.h>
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

Synchronizer::Synchronizer(const std::vector<nn::NamedTensor>& parameters,
                           std::vector<ReplicatedBuffer> buffers, const Tensors& all_buffers,
                           const Group& group, ReducerOptions options)
    : group_(group),
      buffers_(std::move(buffers)),
      reducer_(make_reducer(parameters, buffers_, group, std::move(options))),
      creation_order_(next_creation_order()),
      rollback_(all_buffers),
      nodes_at_commit_(nodes_recorded()) {
  for (const nn::NamedTensor& named : parameters) sinks_.emplace_back(*this, sinks_.size(), named);
}

Synchronizer::~Synchronizer() {
  const auto warning = group_.size() > 1 ? std::make_shared<std::once_flag>() : nullptr;
  for (const ParameterSink& sink : sinks_) impl_of(sink.parameter()).lost_wrapper = warning;
}

void Synchronizer::attach() {
  for (ParameterSink& sink : sinks_) {
    impl_of(sink.parameter()).sink = std::shared_ptr<GradientSink>(shared_from_this(), &sink);
    if (!sink.parameter().grad().defined()) continue;
    // It was never synchronised, and nobody knows its count.
    reducer_.begin(std::nullopt);
    sink.take_grad_as_local();
  }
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
    reducer_.spoil(error.what());  // This rank has joined, so the others must hear of it.
  }
  reducer_.begin(pass.count);
  open_step(accumulates);
}

void Synchronizer::open_step(bool accumulates) {
  if (!std::exchange(step_is_open_, true) || !accumulates) rollback_.begin_step();
  nodes_at_commit_.reset();
}

void Synchronizer::commit_buffers() {
  rollback_.commit();
  nodes_at_commit_ = nodes_recorded();
}

void Synchronizer::state_loaded() {
  commit_buffers();
  rollback_.begin_step();
}

void Synchronizer::skip_step() {
  if (std::exchange(step_is_open_, false)) rollback_.undo_step();
}

void Synchronizer::skip_step_if_poisoned() {
  if (step_is_open_ && rollback_.step_left_nan()) skip_step();
}

void Synchronizer::gradient_cleared() {
  // Once a forward pass has been recorded, there is no telling who has changed a buffer.
  if (std::exchange(nodes_at_commit_, {}) != nodes_recorded()) return;
  skip_step_if_poisoned();
  rollback_.commit();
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
  if (failure) reducer_.spoil(*failure);
  if (synchronises_) reducer_.close(trainable());
}

/// A backward that fails before one of the model's own collectives may leave the other ranks inside
/// it, where the ledger cannot reach them. Unless they soon show up, the groups must be broken.
std::vector<Array> Synchronizer::wait_for_means() {
  if (!failure_ || pass_.load()->collectives_ahead == 0) return reducer_.wait();
  constexpr double seconds_to_show_up = 2;
  const std::string reason = "backward failed: " + *failure_;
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
    reducer_.leave_local();
    return;
  }
  std::vector<Array> means;
  try {
    means = wait_for_means();
  } catch (...) {
    for (ParameterSink& sink : sinks_) sink.settle({});
    rollback_.undo_passes();
    commit_buffers();
    throw;
  }
  auto mean = means.begin();
  for_each_with_leaf(sinks_, &ParameterSink::parameter,
                     [&](ParameterSink& sink) { sink.settle(*mean++); });
  commit_buffers();
}

}  // namespace lockstep::detail
