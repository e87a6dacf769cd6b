#include <algorithm>
#include <chrono>
#include <iostream>
#include <limits>
#include <utility>

#include <lockstep/array/files/atomic_file.h>
#include <lockstep/array/files/safetensors.h>
#include <lockstep/nn/schedule.h>
#include <lockstep/train/loss_log.h>
#include <lockstep/train/process_status.h>
#include <lockstep/train/progress.h>
#include <lockstep/train/rank_zero.h>
#include <lockstep/train/report.h>
#include <lockstep/train/run.h>

namespace lockstep::train {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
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
  if (options.schedule == ScheduleKind::constant) return optim::constant_schedule(options.lr);
  return optim::cosine_schedule(options.lr, std::max<std::int64_t>(steps, 1));
}

void require_writable_outputs(const Options& options) {
  for (const fs::path& path : {options.save, options.report}) {
    if (!path.empty()) detail::require_writable(path);
  }
  if (options.report.empty()) return;
  const auto resolved = [](const fs::path& path) {
    std::error_code ignored;
    return fs::weakly_canonical(fs::absolute(path), ignored);
  };
  for (const fs::path& weights : {options.init, options.save}) {
    if (!weights.empty() && resolved(weights) == resolved(options.report)) {
      detail::fail("{}: the report would overwrite the weights", options.report.string());
    }
  }
}

void load_weights(nn::Module& model, const fs::path& path) {
  const auto weights = load_safetensors(path);
  detail::naming_file(path, [&] { model.load_state_dict(weights); });
}

}  // namespace

class Run::State {
 public:
  State(const Options& options, nn::Module& model, optim::Optimizer& optimizer,
        const std::shared_ptr<const Dataset>& data, const Group& group)
      : options_(options),
        model_(model),
        optimizer_(optimizer),
        group_(group),
        loader_(data, {options.batch_size, options.shuffle, options.seed}, options.devices.at(0),
                group),
        steps_(total_steps(options, loader_.steps_per_epoch())),
        schedule_(schedule_for(options, steps_)),
        losses_(group) {
    detail::on_rank_zero(group, [&] { require_writable_outputs(options); });
    if (!options.init.empty()) load_weights(model, options.init);
    if (group.rank() != 0) return;
    progress_.emplace(std::cout, detail::output_reaches_terminal(),
                      detail::Progress::Plan{steps_, loader_.steps_per_epoch(), data->size()});
  }

  void evaluate_on(std::shared_ptr<const Dataset> data, Classifier classifier) {
    const SamplerOptions in_order{.batch_size = options_.batch_size, .shuffle = false};
    test_loader_.emplace(std::move(data), in_order, options_.devices[0], group_);
    classifier_ = std::move(classifier);
  }

  std::optional<Batch> next() {
    end_step();
    if (step() == steps_) return std::nullopt;
    if (step() == 0) {
      run_began_ = Clock::now();
    } else if (step() % loader_.steps_per_epoch() == 0) {
      test();
    }
    step_began_ = Clock::now();
    optimizer_.set_lr(schedule_(step()));
    return loader_.load(step());
  }

  void record(const Tensor& loss, double count) {
    if (!step_began_) detail::fail("Run::record: no step has begun; call next() first");
    if (count > 0) losses_.add(loss.item<double>(), count);
  }

  void finish() {
    end_step();
    losses_.reduce();
    if (!options_.save.empty()) {
      detail::on_rank_zero(group_, [&] { save_safetensors(options_.save, model_.state_dict()); });
    }
    const std::optional<Evaluation> result = test();
    if (!options_.report.empty()) write_report(result);
  }

 private:
  /// How many steps have ended.
  std::int64_t step() const { return std::ssize(step_seconds_); }

  void end_step() {
    if (!step_began_) return;
    losses_.end_step();
    step_seconds_.push_back(seconds_since(*step_began_));
    step_began_.reset();
    if (step() == steps_) losses_.reduce();
    if (progress_) progress_->update(step(), losses_.recent_loss(), seconds_since(run_began_));
  }

  std::optional<Evaluation> test() {
    if (!test_loader_) return std::nullopt;
    const Evaluation result = evaluate(model_, classifier_, *test_loader_);
    if (progress_) {
      const std::int64_t per_epoch = loader_.steps_per_epoch();
      const bool whole_epochs = step() > 0 && step() % per_epoch == 0;
      progress_->say(fmt::format(
          "after {} {}  test loss {:.4f}  test accuracy {:.2f}%", whole_epochs ? "epoch" : "step",
          whole_epochs ? step() / per_epoch : step(), result.loss(), 100 * result.accuracy()));
    }
    return result;
  }

  void write_report(const std::optional<Evaluation>& result) const {
    const auto of_each_rank = [&](std::int64_t own) {
      return group_.all_gather(Array::wrap(&own, {1}, Dtype::int64)).to_vector<std::int64_t>();
    };
    const detail::Report report{
        .losses = losses_.losses(),
        .step_seconds = step_seconds_,
        .test = result,
        .peak_rss_kib = of_each_rank(detail::peak_rss_kib()),
        .parameter_checksums = of_each_rank(detail::checksum(model_.parameters()))};
    detail::on_rank_zero(group_, [&] { detail::save_text(options_.report, to_json(report)); });
  }

  Options options_;
  nn::Module& model_;
  optim::Optimizer& optimizer_;
  Group group_;
  Loader loader_;
  std::int64_t steps_;
  optim::Schedule schedule_;

  std::optional<Loader> test_loader_;
  Classifier classifier_;

  detail::LossLog losses_;
  std::vector<double> step_seconds_;
  Clock::time_point run_began_;
  std::optional<Clock::time_point> step_began_;  ///< Nothing between steps.
  std::optional<detail::Progress> progress_;     ///< On rank 0.
};

Run::Run(const Options& options, nn::Module& model, optim::Optimizer& optimizer,
         std::shared_ptr<const Dataset> data, Group group)
    : state_(std::make_unique<State>(options, model, optimizer, data, group)) {}

Run::~Run() = default;

void Run::evaluate_on(std::shared_ptr<const Dataset> data, Classifier classifier) {
  state_->evaluate_on(std::move(data), std::move(classifier));
}

std::optional<Batch> Run::next() { return state_->next(); }
void Run::record(const Tensor& loss, double count) { state_->record(loss, count); }
void Run::finish() { state_->finish(); }

}  // namespace lockstep::train
