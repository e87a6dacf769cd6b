#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/comm/section.h>
#include <lockstep/nn/core/module_access.h>
#include <lockstep/train/evaluation.h>

namespace lockstep::train {
namespace {

/// Puts a model in evaluation mode, and later gives each submodule its own mode back.
class EvaluationMode {
 public:
  explicit EvaluationMode(nn::Module& model)
      : model_(model), modes_(detail::ModuleAccess::modes(model)) {
    model.eval();
  }
  EvaluationMode(const EvaluationMode&) = delete;
  ~EvaluationMode() { detail::ModuleAccess::set_modes(model_, modes_); }

 private:
  nn::Module& model_;
  std::vector<bool> modes_;  ///< They may differ, as with a frozen BatchNorm.
};

Evaluation sum_over_ranks(const Evaluation& own, const Group& group) {
  const Array sums = Array::from_vector<double>(
      {own.loss_sum, static_cast<double>(own.correct), static_cast<double>(own.count)}, {3});
  group.all_reduce(sums);
  const auto* values = sums.data<double>();
  return {values[0], static_cast<std::int64_t>(values[1]), static_cast<std::int64_t>(values[2])};
}

}  // namespace

Evaluation evaluate(nn::Module& model, const Classifier& classify, Loader& loader) {
  const Section section("evaluation");
  const EvaluationMode mode(model);
  const NoGrad no_grad;
  const CrossEntropyOptions as_sum{.reduction = Reduction::sum};
  Evaluation own;
  for (std::int64_t step = 0; step < loader.steps_per_epoch(); ++step) {
    const Batch batch = loader.load(step);
    if (batch.size == 0) continue;
    const Tensor targets = batch.targets.reshape({-1});
    const Tensor logits = classify(batch.inputs).reshape({targets.numel(), -1});
    own.loss_sum += cross_entropy(logits, targets, as_sum).item<double>();
    own.correct += (logits.argmax(1) == targets).sum().item<std::int64_t>();
    own.count += (targets != as_sum.ignore_index).sum().item<std::int64_t>();
  }
  return sum_over_ranks(own, loader.group());
}

}  // namespace lockstep::train
