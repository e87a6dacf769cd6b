#include <chrono>
#include <thread>

#include <lockstep/array/fail.h>
#include <lockstep/array/scoped.h>
#include <lockstep/autograd/tensor_impl.h>
#include <lockstep/reducer/synchronizer.h>

namespace lockstep::detail {
namespace {

Reducer make_reducer(const std::vector<nn::NamedTensor>& parameters,
                     const std::vector<Array>& buffers, const Group& group,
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
std::uint64_t next_seniority() {
  static std::atomic<std::uint64_t> made = 0;
  return made++;
}

}  // namespace

Synchronizer::Synchronizer(const std::vector<nn::NamedTensor>& parameters,
                           const std::vector<Array>& buffers, const Group& group,
                           ReducerOptions options)
    : group_(group),
      reducer_(make_reducer(parameters, buffers, group, std::move(options))),
      seniority_(next_seniority()) {
  for (const nn::NamedTensor& named : parameters) sinks_.emplace_back(*this, sinks_.size(), named);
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
  for_each_with_leaf(sinks_, &ParameterSink::parameter,
                     [](ParameterSink& sink) { sink.withdraw(); });
  reducer_.begin(pass.count);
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

void Synchronizer::close(const std::optional<std::string>& failure) {
  failure_ = failure;
  if (failure) reducer_.spoil(*failure);
  if (!synchronises_) return;
  if (prepare_) prepare_();
  reducer_.close(trainable());
}

/// A backward that fails before one of the model's own collectives may leave the other ranks inside
/// it, where the ledger cannot reach them. Unless they soon show up, the groups must be broken.
void Synchronizer::release_blocked_ranks() {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (!reducer_.is_done()) {
    if (std::chrono::steady_clock::now() > deadline) {
      group_.abort("backward failed: " + *failure_);
      reducer_.group().abort("backward failed: " + *failure_);
      return;
    }
    std::this_thread::sleep_for(1ms);
  }
}

void Synchronizer::wait() {
  const OnExit leave([this] { pass_ = nullptr; });
  if (!synchronises_) {
    for (ParameterSink& sink : sinks_) sink.show_local_sum();
    reducer_.leave_local();
    return;
  }
  if (failure_ && pass_.load()->collectives_ahead > 0) release_blocked_ranks();
  const std::vector<Array> means = reducer_.wait();
  auto mean = means.begin();
  for_each_with_leaf(sinks_, &ParameterSink::parameter,
                     [&](ParameterSink& sink) { sink.settle(*mean++); });
}

}  // namespace lockstep::detail
