#pragma once

#include <memory>
#include <optional>

#include <lockstep/nn/optimizer.h>
#include <lockstep/train/evaluation.h>
#include <lockstep/train/options.h>

namespace lockstep::train {

/// What surrounds a training loop: batches, the schedule, progress, evaluation, the weights' files
/// and the report. The loop stays the caller's. Every rank makes the same calls.
///
///   while (const auto batch = run.next()) {
///     ...
///     run.record(loss, batch->size);
///   }
///   run.finish();
class Run {
 public:
  /// Loads `init` into the model, and refuses a `save` or `report` that could not be written. The
  /// model and the optimizer must outlive the run.
  Run(const Options&, nn::Module& model, optim::Optimizer&, std::shared_ptr<const Dataset>,
      Group = Group::world());
  Run(const Run&) = delete;
  ~Run();

  /// Has the model evaluated on this data after each epoch, and by finish().
  void evaluate_on(std::shared_ptr<const Dataset>, Classifier);

  /// Begins a step: sets the learning rate and gives this rank's part of the batch, which may be
  /// empty. Nothing once the run is over.
  std::optional<Batch> next();
  /// `loss` is a mean over `count` samples or tokens. With a count of 0 it is ignored.
  void record(const Tensor& loss, double count);
  /// Saves the weights, evaluates, and writes the report.
  void finish();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::train
