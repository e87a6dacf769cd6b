#include <exception>
#include <utility>

#include <lockstep/array/backend/backend.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/core/options.h>
#include <lockstep/reducer/core/reducer.h>

namespace lockstep::detail {
namespace {

bool is_on_a_gpu(const std::vector<NamedArray>& parameters) {
  return !parameters.empty() && parameters[0].values.device().kind() != Device::Kind::cpu;
}

}  // namespace

Reducer::Reducer(std::vector<NamedArray> parameters, const std::vector<bool>& trainable,
                 const std::vector<ReplicatedBuffer>& buffers, const Group& group,
                 ReducerOptions options)
    : parameters_(std::move(parameters)),
      group_(duplicate_for_any_thread(group)),
      options_(std::move(options)),
      overlaps_(options_.overlap && environment_number("LOCKSTEP_OVERLAP") != 0),
      all_on_host_(!on_any_rank(group_, {is_on_a_gpu(parameters_)})[0]),
      buckets_(parameters_.size()),
      accumulator_(parameters_, buckets_),
      exchange_(make_exchange(options_.exchange, parameters_, all_on_host_, group_)),
      buffers_(buffers, group_),
      planner_(parameters_, options_.bucket_bytes, exchange_->is_layout_invariant(), !all_on_host_,
               group_),
      guesses_(parameters_.size()),
      replica_check_(parameters_, options_.checksum_interval, group_),
      progress_(parameters_) {
  buckets_ = Buckets(parameters_, planner_.first_layout(on_any_rank(group_, trainable)), group_);
  announce_layout();
}

void Reducer::announce_layout() {
  progress_.set_layout(buckets_.layout());
  exchange_->buckets_rebuilt(buckets_);
}

void Reducer::expect(std::size_t parameter, int gradients) {
  buckets_.expect(parameter, gradients);
  progress_.expect(parameter, gradients);
}

void Reducer::begin(std::optional<double> count) {
  accumulator_.begin_pass(count);
  buckets_.reset();
  progress_.begin_backward();
  for (std::size_t index = 0; index < guesses_.size(); ++index) {
    if (const int guess = guesses_[index].begin_pass(); guess > 0) expect(index, guess);
  }
  stats_ = {.buckets = buckets_.size(), .bucket_bytes = buckets_.bytes()};
  collectives_before_ = handshake_count(group_);
}

void Reducer::announce(std::size_t parameter, bool nested) {
  if (!nested || !guesses_[parameter].covers_another()) expect(parameter, 1);
}

void Reducer::receive(std::size_t parameter, const Array& gradient) {
  expect(parameter, -1);
  if (!gradient.defined()) return;
  planner_.note_arrival(parameter);
  accumulator_.add(parameter, gradient);
}

void Reducer::send_ready_buckets() {
  if (!overlaps_ || !exchange_->overlaps()) return;
  while (buckets_.sent() + 1 < buckets_.size() && buckets_.next_is_ready()) {
    send_next_bucket();
    ++stats_.sent_during_backward;
  }
}

/// Runs work whose failure must not keep a bucket or the ledger back, since other ranks wait.
void Reducer::attempt(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    accumulator_.mark_failed(error.what());
  }
}

BucketJob Reducer::close_next_bucket() {
  BucketJob job{.weight = accumulator_.weight()};
  if (buckets_.sent() == buckets_.size()) return job;
  const GradientBucket& bucket = buckets_.close_next();
  attempt([&] {
    accumulator_.complete(bucket);
    job.ready = backend_of(bucket.flat.device()).record();
  });
  progress_.count_sent(buckets_.sent());
  if (exchange_->defers(bucket)) return job;
  job.bucket = &bucket;
  ++stats_.collectives;
  return job;
}

void Reducer::send_next_bucket() {
  const BucketJob job = close_next_bucket();
  if (job.bucket == nullptr) return;
  submit([job, &exchange = *exchange_] { reduce_bucket(job, {}, exchange); });
}

void Reducer::send_all_but_last() {
  while (buckets_.sent() + 1 < buckets_.size()) send_next_bucket();
}

void Reducer::submit(std::function<void()> job) {
  in_flight_.push_back(group_.submit([&group = group_, job = std::move(job)] {
    const KeepFailuresDeferred for_flush;
    try {
      job();
    } catch (const std::exception& error) {
      group.abort(error.what());  // The other ranks may be waiting in what this one skipped.
      throw;
    }
  }));
}

void Reducer::flush() {
  send_all_but_last();
  if (!parameters_.empty()) synchronize(parameters_[0].values.device());
}

StepJob Reducer::make_step_job(const std::vector<bool>& trainable) {
  using enum Ledger::Figure;
  const BucketJob last_bucket = close_next_bucket();
  Ledger ledger(parameters_.size(), buffers_.size());
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    ledger.set(Ledger::Flag::used, index, accumulator_.has_sum(index));
    ledger.set(Ledger::Flag::late, index, accumulator_.is_late(index));
    ledger.set(Ledger::Flag::trainable, index, trainable[index]);
  }
  buffers_.write_changes(ledger);

  const std::int64_t optimizer_steps = replica_check_.take_optimizer_steps();
  ledger.set(steps, optimizer_steps);
  ledger.set(checksum, 0);
  if (replica_check_.count_synchronisation()) {
    attempt([&] { ledger.set(checksum, checksum_of(parameters_)); });
  }
  ledger.set(failed, accumulator_.failure().has_value());
  ledger.set(plain, accumulator_.has_plain());
  // A rank whose count is 1 weighs what a rank of plain passes does.
  const double count = accumulator_.count();
  ledger.set(weighed, count != 0 && (accumulator_.has_plain() || count != 1));

  return {.parameters = parameters_,
          .buffers = buffers_,
          .planner = planner_,
          .last_bucket = last_bucket,
          .late_sums = accumulator_.late_sums(),
          .ledger = std::move(ledger),
          .has_samples = accumulator_.has_samples(),
          .failure = accumulator_.failure(),
          .optimizer_steps = optimizer_steps};
}

void Reducer::close(const std::vector<bool>& trainable) {
  try {
    for (NestedGuess& guess : guesses_) guess.end_step();
    send_all_but_last();
    // One job does all that is left, so that no Reducer's progress waits on another's.
    const StepJob& job = step_job_.emplace(make_step_job(trainable));
    submit([this, &job] { result_ = finish_step(job, buckets_, *exchange_, group_); });
  } catch (const std::exception& error) {
    // Not even a ledger can be sent, so only an abort can release the other ranks.
    group_.abort(error.what());
    result_.fault = error.what();
  }
}

std::vector<Array> Reducer::wait() {
  progress_.begin_waiting();
  const OnExit start_afresh([this] {
    step_job_.reset();
    result_ = {};
    accumulator_.clear();
    buckets_.reset();
    progress_.end_synchronisation();
  });
  std::exception_ptr failure;
  for (const Work& work : std::exchange(in_flight_, {})) {
    try {
      work.wait();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  stats_.exchanges = handshake_count(group_) - collectives_before_;
  if (failure) std::rethrow_exception(failure);
  if (result_.fault) fail<GroupError>("backward: {}", *result_.fault);
  if (!step_job_) return {};

  stats_.collectives += result_.more_collectives;
  planner_.restore(std::move(result_.planner));
  if (result_.has_rebuilt_buckets) announce_layout();
  buffers_.unpack(step_job_->ledger, result_.buffers);
  return std::move(result_.means);
}

std::map<std::string, Array> Reducer::state_dict() const {
  const History history{buckets_.layout(), planner_.state(), guesses_, buffers_.expectations(),
                        replica_check_.synchronisations()};
  std::map<std::string, Array> state = history.save(parameters_, planner_.measures_link());
  exchange_->save(state);
  return state;
}

void Reducer::load_state_dict(const std::map<std::string, Array>& state) {
  constexpr const char* op = "DistributedDataParallel::load_state_dict";
  History history;
  std::unique_ptr<Exchange> exchange;
  std::string complaint;
  try {
    if (!accumulator_.is_empty()) fail("some gradients have not been synchronised");
    history = History::load(state, parameters_, buffers_.size(), planner_);
    exchange = make_exchange(options_.exchange, parameters_, all_on_host_, group_);
    exchange->load(state);
  } catch (const Error& error) {
    complaint = error.what();
  }
  if (const auto fault = first_complaint(group_, complaint, "cannot load it")) {
    fail("{}: {}", op, *fault);
  }
  require_same_lines(op, "modules", group_, history.describe_layout(parameters_));

  exchange_ = std::move(exchange);
  planner_.restore(std::move(history.planner));
  guesses_ = std::move(history.guesses);
  buffers_.restore(history.buffer_expectations);
  replica_check_.restore(history.synchronisations);
  if (history.layout == buckets_.layout()) return;
  buckets_ = Buckets(parameters_.size());  // The old memory goes first.
  buckets_ = Buckets(parameters_, std::move(history.layout), group_);
  announce_layout();
}

}  // namespace lockstep::detail
