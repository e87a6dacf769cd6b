#include <lockstep/array/core/saved_names.h>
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

/// A rank lacks the metrics of batches that it did not see, so the ranks first agree on the names.
MetricSums sum_over_ranks(MetricSums metrics, const Group& group) {
  std::vector<std::string> names;
  for (const auto& [name, metric] : metrics) names.push_back(name);
  for (const std::string& name : detail::unpack_names(group.all_gather(detail::pack_names(names))))
    metrics.try_emplace(name);
  std::vector<MetricSum> sums;
  for (const auto& [name, metric] : metrics) sums.push_back(metric);
  static_assert(sizeof(MetricSum) == 2 * sizeof(double));
  if (!sums.empty())
    group.all_reduce(Array::wrap(sums.data(), {std::ssize(sums), 2}, Dtype::float64));
  for (auto total = sums.begin(); auto& [name, metric] : metrics) metric = *total++;
  return metrics;
}

}  // namespace

MetricSum MetricSum::of(const Tensor& values) {
  return {values.detach().to(Dtype::float64).sum().item<double>(),
          static_cast<double>(values.numel())};
}

MetricSums evaluate_metrics(nn::Module& model, const Measure& measure, Loader& loader,
                            std::int64_t micro_batch_size) {
  const Section section("evaluation");
  const EvaluationMode mode(model);
  const NoGrad no_grad;
  MetricSums own;
  for (std::int64_t step = 0; step < loader.steps_per_epoch(); ++step) {
    for (const Batch& batch : loader.load_micro_batches(step, micro_batch_size)) {
      if (batch.size == 0) continue;
      for (const auto& [name, metric] : measure(batch)) {
        own[name].sum += metric.sum;
        own[name].count += metric.count;
      }
    }
  }
  detail::ModuleAccess::join_wrappers(model);  // Other ranks may have had more batches.
  return sum_over_ranks(std::move(own), loader.group());
}

Measure classification_metrics(Classifier classifier) {
  return [classify = std::move(classifier)](const Batch& batch) {
    const CrossEntropyOptions as_sum{.reduction = Reduction::sum};
    const Tensor targets = batch.targets.reshape({-1});
    const Tensor logits = classify(batch.inputs).reshape({targets.numel(), -1});
    const auto count = (targets != as_sum.ignore_index).sum().item<double>();
    return MetricSums{{"loss", {cross_entropy(logits, targets, as_sum).item<double>(), count}},
                      {"accuracy", {(logits.argmax(1) == targets).sum().item<double>(), count}}};
  };
}

Evaluation evaluate(nn::Module& model, const Classifier& classify, Loader& loader) {
  MetricSums metrics = evaluate_metrics(model, classification_metrics(std::cref(classify)), loader);
  return {metrics["loss"].sum, static_cast<std::int64_t>(metrics["accuracy"].sum),
          static_cast<std::int64_t>(metrics["loss"].count)};
}

}  // namespace lockstep::train
