#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include <lockstep/array/core/geometry.h>
#include <lockstep/array/files/safetensors.h>
#include <lockstep/autograd/autocast.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/watchdog/activity.h>
#include <lockstep/nn/schedule.h>
#include <lockstep/reducer/ddp/synchronizer.h>
#include <lockstep/reducer/deterministic/backward.h>
#include <lockstep/train/cli/checks.h>
#include <lockstep/train/logging/loss_history.h>
#include <lockstep/train/logging/run_log.h>
#include <lockstep/train/run.h>
#include <lockstep/train/state/access.h>
#include <lockstep/train/state/save_checks.h>
#include <lockstep/train/trace.h>

namespace lockstep::train {
namespace {

namespace fs = std::filesystem;

Options checked_options(const Options& options, const Group& group) {
  detail::require_valid_settings(options, group);
  return options;
}

std::int64_t total_steps(const Options& options, std::int64_t steps_per_epoch) {
  constexpr std::int64_t endless = std::numeric_limits<std::int64_t>::max();
  const std::int64_t epochs = options.epochs.value_or(options.steps ? endless : 1);
  const std::int64_t steps = options.steps.value_or(endless);
  if (epochs < 0 || steps < 0) {
    detail::fail("Run: {} is not a number of epochs or steps", std::min(epochs, steps));
  }
  return epochs > steps / steps_per_epoch ? steps : epochs * steps_per_epoch;
}

optim::Schedule schedule_for(const Options& options, std::int64_t steps) {
  if (options.schedule == ScheduleKind::constant) {
    return optim::with_warmup(optim::constant_schedule(options.lr),
                              options.warmup_steps.value_or(0));
  }
  return optim::cosine_schedule(
      options.lr, std::max<std::int64_t>(steps, 1),
      {options.warmup_steps.value_or(optim::CosineOptions().warmup_steps)});
}

/// With both options, each shard is cut again, and each piece counts as a shard. The pieces depend
/// on the options alone, so the bits still do not depend on the number of ranks.
int shard_count(const Options& options) {
  const std::int64_t longest = detail::divide_up(options.batch_size, *options.shards);
  const std::int64_t passes = (longest - 1) / options.micro_batch_size.value_or(longest) + 1;
  return static_cast<int>(std::min<std::int64_t>(*options.shards * passes, INT32_MAX));
}

void load_weights(nn::Module& model, const fs::path& path) {
  const auto weights = open_safetensors(path);
  detail::naming_file(path, [&] { model.load_state_dict(weights); });
}

}  // namespace

class Run::State {
 public:
  State(const Options& options, nn::Module& model, DistributedDataParallel& wrapper,
        optim::Optimizer& optimizer, const std::shared_ptr<const Dataset>& data, const Group& group)
      : options_(checked_options(options, group)),
        model_(model),
        wrapper_(wrapper),
        optimizer_(optimizer),
        group_(group),
        loader_(data, {options.batch_size, options.shuffle, options.seed, options.drop_last},
                options.devices.at(0), group, options.loader_threads),
        has_empty_batches_(data->has_empty_batches()),
        length_{total_steps(options, loader_.steps_per_epoch()), loader_.steps_per_epoch(),
                loader_.samples_per_epoch()},
        schedule_(schedule_for(options, length_.steps)),
        saved_(options.checkpoint_dir, {.keep = options.checkpoint_keep}, group),
        accumulation_(optimizer) {
    if (optimizer.reference_lr() != options.lr) {
      warn_once(fmt::format(
          "Run replaces the optimizer's learning rate of {} by a schedule that peaks at {}. Set "
          "Options::lr, or --lr, to the rate that you mean",
          optimizer.reference_lr(), options.lr));
    }
    if (options.sharding != ParameterSharding::none &&
        synchronizer().sharding() != options.sharding) {
      detail::fail(
          "Run: the sharding is to be {}, but this program did not give its wrapper "
          "DdpOptions::sharding",
          to_string(options.sharding));
    }
    detail::on_rank_zero(group, [&] { detail::require_writable_outputs(options, model); });
    const bool state_has_all_weights = saved_.has_state() && !options.checkpoint_skip_frozen;
    if (!options.init.empty() && !state_has_all_weights) load_weights(model, options.init);

    options.checkpoint_skip_frozen ? saved_.add_without_frozen("model", model)
                                   : saved_.add("model", model);
    saved_.add("optimizer", optimizer);
    saved_.add("reducer", wrapper);
    detail::SavedStateAccess::add_replicated_value(
        saved_, "losses", [this] { return losses_.as_array(); },
        [this](const Array& saved) { losses_.restore(saved); });
    // These settings turn a step number into a position in the data.
    saved_.require_same("seed", std::to_string(options.seed));
    saved_.require_same("batch size", std::to_string(options.batch_size));
    saved_.require_same("shuffling", options.shuffle ? "on" : "off");
    saved_.require_same("number of samples", std::to_string(data->size()));
    if (options.drop_last) saved_.require_same("drop_last", "on");
  }

  void evaluate_on(std::shared_ptr<const Dataset> data, Measure measure) {
    const SamplerOptions in_order{.batch_size = options_.batch_size, .shuffle = false};
    test_loader_.emplace(std::move(data), in_order, options_.devices[0], group_,
                         options_.loader_threads);
    measure_ = std::move(measure);
  }

  void after_evaluation(std::function<void(const MetricSums&)> action) {
    after_evaluation_ = std::move(action);
  }

  void set_schedule(optim::Schedule schedule) {
    if (!schedule) detail::fail("Run::set_schedule: the schedule is an empty function");
    schedule_ = std::move(schedule);
  }

  void set_saved_weights(std::function<StateDict()> weights) {
    saved_weights_ = std::move(weights);
  }

  SavedState& saved_state() { return saved_; }
  std::int64_t step() const { return log_ ? log_->step() : 0; }

  bool next_step() {
    end_step();
    detail::watchdog::publish_step(step());
    if (step() == length_.steps) return false;
    save_or_stop_if_due();
    if (has_just_ended(steps_between_finite_checks)) require_finite_weights();
    if (has_just_ended(length_.steps_per_epoch)) test();
    if (!options_.checkpoint_dir.empty()) accumulation_.begin_step();
    log().begin_step();
    optimizer_.set_lr(schedule_(step()));
    return true;
  }

  void backward(const std::function<ShardLoss(const Batch&)>& loss_of) {
    require_step("backward");
    if (options_.shards) return backward_in_shards(shard_count(options_), loss_of);
    const std::vector<Batch> passes = loader_.load_micro_batches(step(), micro_batch_size());
    // Reading a loss waits for its device, which is idle anyway once the gradients are
    // synchronised.
    std::vector<ShardLoss> parts;
    for (const Batch& pass : passes) {
      const auto until_the_last = wrapper_.no_sync(&pass != &passes.back());
      const ShardLoss part =
          pass.size > 0 || has_empty_batches_ ? forward(loss_of, pass) : ShardLoss{Tensor(), 0};
      wrapper_.backward(part.loss, part.count);
      if (part.count > 0) parts.push_back({part.loss.detach(), part.count});
    }
    for (const ShardLoss& part : parts) record(part.loss, part.count);
    // The log reduces losses later, and by then a rank may be gone.
    if (takes_marks()) step_loss_ = log().loss_log().present_mean();
  }

  Batch batch() {
    require_step("batch");
    if (options_.shards || options_.micro_batch_size) {
      detail::fail("Run::batch: with {}, only backward() gets the batches",
                   options_.shards ? "shards" : "a micro-batch size");
    }
    return loader_.load(step());
  }

  void record(const Tensor& loss, double count) {
    require_step("record");
    if (options_.shards) detail::fail("Run::record: with shards, backward() records the loss");
    if (count > 0) log().add_loss(checked_value(loss), count);
  }

  void finish() {
    end_step();
    log().all_losses();  // Brings the metrics up to date, whatever fails below.
    require_sound_weights();
    if (!options_.checkpoint_dir.empty() && accumulation_.is_unfinished(group_)) {
      warn_once(fmt::format(
          "the run ends after step {} with gradients that no optimizer step has applied, and the "
          "saved state does not hold them",
          step()));
    }
    try {
      save_state();
      saved_.wait();
    } catch (const Error&) {
      save_weights();  // The weights may be bound for a disk that still works.
      throw;
    }
    save_weights();
    detail::SavedStateAccess::cancel_emergency_save(saved_);
    save_trace();
    // On a device with a stream, waiting for the device would count as communication.
    const auto time = options_.devices[0] == Device() ? log().summarise_time() : std::nullopt;
    const MetricSums result = test();
    log().summarise_restarts();
    if (!options_.report.empty())
      log().write_report(options_.report, time, result, model_.parameters());
  }

 private:
  static constexpr std::int64_t steps_between_finite_checks = 20;

  /// The first call resumes, which is as late as can be, so that the user may add to the state.
  detail::RunLog& log() {
    if (log_) return *log_;
    saved_step_ = saved_.resume();
    length_.first_step = saved_step_.value_or(0);
    if (length_.first_step > length_.steps) {
      detail::fail("{}: the state is of step {}, but this run is to end after step {}",
                   options_.checkpoint_dir.string(), length_.first_step, length_.steps);
    }
    finite_.emplace(model_, group_, length_.first_step);
    if (!options_.trace.empty()) trace_.emplace(group_);
    log_.emplace(group_, length_, losses_.losses(), options_.metrics, options_.checkpoint_dir);
    saved_.mark(length_.first_step);
    return *log_;
  }

  /// Every rank calls it, and rank 0 prints.
  void warn_once(const std::string& message) const {
    if (group_.rank() == 0) detail::warn(message);
  }

  detail::Synchronizer& synchronizer() const { return detail::Synchronizer::of(wrapper_); }

  bool takes_marks() const { return detail::SavedStateAccess::takes_marks(saved_); }

  std::int64_t micro_batch_size() const { return options_.micro_batch_size.value_or(INT64_MAX); }

  /// Calls the user's function of a batch, in the run's precision.
  template <class Result>
  Result forward(const std::function<Result(const Batch&)>& function, const Batch& batch) const {
    const Autocast mixed(options_.precision == Dtype::bfloat16 || is_autocast_enabled());
    return function(batch);
  }

  void end_step() {
    const bool saw_gradient = synchronizer().reducer().accumulator().saw_non_finite();
    const bool has_alarm = std::exchange(saw_non_finite_loss_, false) || saw_gradient;
    if (!log().is_in_step()) return;
    if (has_alarm) synchronizer().rollback().skip_step_if_nan();
    losses_.append(std::exchange(step_loss_, NAN));
    // The mark comes before any collective, since the weights have moved on from the last one.
    if (takes_marks() && accumulation_.has_applied_all()) saved_.mark(step() + 1);
    log().end_step(optimizer_.lr());
    // Metrics that wait for their losses would be lost with rank 0.
    if (takes_marks() && !options_.metrics.empty()) log().all_losses();
    losses_.correct(log().loss_log().losses());
    finite_->end_step(step() - 1, has_alarm);
  }

  double checked_value(const Tensor& loss) {
    const auto value = loss.item<double>();
    saw_non_finite_loss_ = saw_non_finite_loss_ || !std::isfinite(value);
    return value;
  }

  void require_finite_weights() {
    synchronizer().rollback().skip_step_if_nan();
    const std::optional<std::string> failure = finite_->find_failure();
    if (!failure) return;
    detail::SavedStateAccess::cancel_emergency_save(saved_);
    log().all_losses();  // The metrics then show how it came about.
    if (!saved_step_) detail::fail("Run: {}", *failure);
    saved_.wait();
    detail::fail("Run: {}. The state after {} steps is kept in {}", *failure, *saved_step_,
                 options_.checkpoint_dir.string());
  }

  /// This runs before any save, since saving a bad state would prune a good one.
  void require_sound_weights() {
    require_finite_weights();
    if (synchronizer().reducer().options().checksum_interval > 0) {
      synchronizer().check_replicas("Run");
    }
  }

  /// A state holds no gradients, so a save or a stop waits for gradient accumulation to end.
  void save_or_stop_if_due() {
    if (options_.checkpoint_dir.empty()) return;
    const bool was_asked_now = saved_.should_stop() && !std::exchange(stop_is_due_, true);
    save_is_due_ =
        save_is_due_ || has_just_ended(options_.checkpoint_every.value_or(length_.steps_per_epoch));
    if (!stop_is_due_ && !save_is_due_) return;
    if (accumulation_.is_unfinished(group_)) {
      if (was_asked_now) warn_once("stopping once the accumulated gradients have been applied");
      return;
    }
    save_is_due_ = false;
    require_sound_weights();
    if (std::exchange(stop_is_due_, false)) stop();
    save_state();
  }

  bool has_just_ended(std::int64_t period) const { return step() > 0 && step() % period == 0; }

  void require_step(const char* op) const {
    if (log_ && log_->is_in_step()) return;
    detail::fail("Run::{}: no step has begun; call next_step() first", op);
  }

  void backward_in_shards(int count, const std::function<ShardLoss(const Batch&)>& loss_of) {
    const std::vector<Batch> shards = loader_.load_shards(step(), count);
    const int first = detail::shards_of_rank(count, group_.rank(), group_.size()).begin;
    const double loss =
        wrapper_.backward_in_shards({count, options_.seed, step()}, [&](int number) {
          const Batch& shard = shards.at(number - first);
          ShardLoss part = shard.size > 0 ? forward(loss_of, shard) : ShardLoss{Tensor(), 0};
          if (part.count > 0) checked_value(part.loss);
          return part;
        });
    // `loss` is the mean over all ranks already. Other ranks add zeros, which leave its bits alone.
    if (group_.rank() == 0) log().add_loss(loss, 1);
    step_loss_ = loss;
  }

  void save_state() {
    if (options_.checkpoint_dir.empty() || saved_step_ == step()) return;
    losses_.correct(log().all_losses());
    saved_.save(step());
    saved_step_ = step();
  }

  [[noreturn]] void stop() {
    save_state();
    saved_.wait();
    detail::SavedStateAccess::cancel_emergency_save(saved_);
    save_trace();
    log().summarise_restarts();
    throw Stopped(fmt::format("stopped on request after step {}, which is saved in {}", step(),
                              options_.checkpoint_dir.string()));
  }

  void save_weights() const {
    if (options_.save.empty()) return;
    // Rank 0 gathers sharded weights one unit at a time, as it comes to write them.
    const auto join = [this] { detail::ModuleAccess::join_wrappers(model_); };
    if (group_.rank() != 0) join();
    detail::on_rank_zero(group_, [&] {
      try {
        save_safetensors(options_.save, saved_weights_());
      } catch (const std::exception&) {
        join();
        throw;
      }
      join();
    });
  }

  void save_trace() {
    if (!trace_) return;
    trace_->save(options_.trace);
    trace_.reset();
  }

  MetricSums test() {
    if (!test_loader_) return {};
    const Measure measure = [&](const Batch& batch) { return forward(measure_, batch); };
    MetricSums result = evaluate_metrics(model_, measure, *test_loader_, micro_batch_size());
    log().add_test(result);
    if (after_evaluation_) after_evaluation_(result);
    return result;
  }

  Options options_;
  nn::Module& model_;
  DistributedDataParallel& wrapper_;
  optim::Optimizer& optimizer_;
  Group group_;
  Loader loader_;
  bool has_empty_batches_;
  detail::RunLength length_;
  optim::Schedule schedule_;

  std::optional<Loader> test_loader_;
  Measure measure_;
  std::function<StateDict()> saved_weights_ = [this] { return model_.state_dict(); };
  std::function<void(const MetricSums&)> after_evaluation_;

  SavedState saved_;
  std::optional<std::int64_t> saved_step_;
  detail::LossHistory losses_;
  double step_loss_ = NAN;  ///< The mean over all ranks, if that is known yet.
  detail::AccumulationTracker accumulation_;
  bool save_is_due_ = false;
  bool stop_is_due_ = false;

  std::optional<detail::FiniteCheck> finite_;
  bool saw_non_finite_loss_ = false;
  std::optional<Trace> trace_;
  std::optional<detail::RunLog> log_;
};

Run::Run(const Options& options, nn::Module& model, DistributedDataParallel& wrapper,
         optim::Optimizer& optimizer, std::shared_ptr<const Dataset> data, Group group)
    : state_(std::make_unique<State>(options, model, wrapper, optimizer, data, group)) {}

Run::~Run() = default;

void Run::evaluate_on(std::shared_ptr<const Dataset> data, Classifier classifier) {
  state_->evaluate_on(std::move(data), classification_metrics(std::move(classifier)));
}

void Run::evaluate_metrics_on(std::shared_ptr<const Dataset> data, Measure measure) {
  state_->evaluate_on(std::move(data), std::move(measure));
}

void Run::after_evaluation(std::function<void(const MetricSums&)> action) {
  state_->after_evaluation(std::move(action));
}

void Run::set_saved_weights(std::function<StateDict()> weights) {
  state_->set_saved_weights(std::move(weights));
}

void Run::set_schedule(optim::Schedule schedule) { state_->set_schedule(std::move(schedule)); }

void Run::backward(const std::function<Tensor(const Batch&)>& loss_of) {
  state_->backward(
      [&](const Batch& part) { return ShardLoss{loss_of(part), static_cast<double>(part.size)}; });
}

void Run::backward(const std::function<ShardLoss(const Batch&)>& loss_of) {
  state_->backward(loss_of);
}

SavedState& Run::saved_state() { return state_->saved_state(); }
bool Run::next_step() { return state_->next_step(); }
std::int64_t Run::step() const { return state_->step(); }
Batch Run::batch() { return state_->batch(); }
void Run::record(const Tensor& loss, double count) { state_->record(loss, count); }
void Run::finish() { state_->finish(); }

}  // namespace lockstep::train
