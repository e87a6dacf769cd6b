#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include <lockstep/nn/optimizer.h>
#include <lockstep/nn/schedule.h>
#include <lockstep/reducer/ddp.h>
#include <lockstep/train/evaluation.h>
#include <lockstep/train/options.h>
#include <lockstep/train/state/saved_state.h>

namespace lockstep::train {

/// What surrounds a training loop: batches, the schedule, saved state, progress, evaluation, the
/// weights' files and the report. The loop stays the caller's. Every rank makes the same calls.
///
///   while (run.next_step()) {
///     optimizer.zero_grad();
///     run.backward([&](const Batch& batch) { return loss_of(batch); });
///     optimizer.step();
///   }
///   run.finish();
class Run {
 public:
  /// Loads `init` into the model unless there is a state to resume from, and refuses outputs that
  /// could not be written. The model, its wrapper and the optimizer must outlive the run.
  Run(const Options&, nn::Module& model, DistributedDataParallel&, optim::Optimizer&,
      std::shared_ptr<const Dataset>, Group = Group::world());
  /// For a DataParallel.
  template <class Parallel>
  Run(const Options& options, Parallel& parallel, optim::Optimizer& optimizer,
      std::shared_ptr<const Dataset> data, Group group = Group::world())
      : Run(options, parallel.module(), parallel.wrapper(), optimizer, std::move(data),
            std::move(group)) {}
  Run(const Run&) = delete;
  ~Run();

  /// Has the model evaluated on this data after each epoch, and by finish().
  void evaluate_on(std::shared_ptr<const Dataset>, Classifier);
  /// The same, with metrics of your own. Their means are printed and reported.
  void evaluate_metrics_on(std::shared_ptr<const Dataset>, Measure);
  /// Has every rank call this with the result of each evaluation.
  void after_evaluation(std::function<void(const MetricSums&)>);
  /// Replaces the schedule that the options describe.
  void set_schedule(optim::Schedule);
  /// What finish() writes to `save`, in place of the model's whole state_dict().
  void set_saved_weights(std::function<StateDict()>);
  /// Add to it, before the first step, whatever else a resumed run needs.
  SavedState& saved_state();

  /// Ends the step before, and begins one with its learning rate set. False once the run is over.
  /// The first call resumes. After a request to stop, it saves and throws Stopped, once no
  /// accumulated gradients wait to be applied. It throws an Error if the weights are not finite.
  bool next_step();
  /// How many steps have ended since the start of the run, which is the number of the present one.
  std::int64_t step() const;

  /// Adds to .grad the gradient of the mean loss over the step's whole batch, and records that
  /// loss. `loss_of` gives the mean over a batch's samples. It is called for this rank's part,
  /// which may be empty, or for each micro-batch of that part. With `shards` none is empty.
  void backward(const std::function<Tensor(const Batch&)>& loss_of);
  /// For a mean over something else than samples, such as tokens that are not padding.
  void backward(const std::function<ShardLoss(const Batch&)>& loss_of);

  // In place of backward(), for a step that is all your own. They do not work with `shards` or
  // `micro_batch_size`, and leave `precision` to you.
  Batch batch();  ///< This rank's part of the step's batch, which may be empty.
  /// `loss` is a mean over `count` samples or tokens. With a count of 0 it is ignored.
  void record(const Tensor& loss, double count);

  /// Saves the state and the weights, evaluates, and writes the report. It first refuses weights
  /// that are not finite, or that differ between the ranks.
  void finish();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::train
