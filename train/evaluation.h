#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include <lockstep/nn/module.h>
#include <lockstep/train/loader.h>

namespace lockstep::train {

/// Sums over all ranks. Unlike means, they add up rightly however the samples were divided.
struct Evaluation {
  double loss_sum = 0;
  std::int64_t correct = 0;
  std::int64_t count = 0;  ///< The number of targets (images or tokens) other than -100.

  double loss() const { return loss_sum / static_cast<double>(count); }
  double accuracy() const { return static_cast<double>(correct) / static_cast<double>(count); }
};

/// From inputs to logits, which have the classes along their last dimension.
using Classifier = std::function<Tensor(const Tensor& inputs)>;

/// A collective: cross-entropy and accuracy over one epoch of the loader. For that time `model` is
/// in evaluation mode and no history is recorded.
Evaluation evaluate(nn::Module& model, const Classifier&, Loader&);

/// A metric, such as the sum of squared errors and their number.
struct MetricSum {
  static MetricSum of(const Tensor& values);  ///< The sum and the number of its elements.
  double mean() const { return sum / count; }

  double sum = 0;
  double count = 0;
};
using MetricSums = std::map<std::string, MetricSum>;
/// Gives the metrics of a batch that is not empty.
using Measure = std::function<MetricSums(const Batch&)>;

/// As evaluate(), for metrics of your own. Each is added up over the batches and ranks that give
/// it.
MetricSums evaluate_metrics(nn::Module& model, const Measure&, Loader&,
                            std::int64_t micro_batch_size = INT64_MAX);

/// The metrics of evaluate(), named "loss" and "accuracy".
Measure classification_metrics(Classifier);

}  // namespace lockstep::train
