// The losses. Names and meanings follow PyTorch.
#pragma once

#include <cstdint>

#include <lockstep/autograd/tensor.h>

namespace lockstep {

/// batchmean divides the sum by the size of the first dimension.
enum class Reduction { none, mean, sum, batchmean };

struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;
  /// One for each class. A mean over class numbers is then divided by the sum of their weights.
  Tensor weight = {};
};

/// `logits` is [classes], [n, classes] or [n, classes, ...]. `targets` holds class numbers, in that
/// shape without the classes, or probabilities, in that very shape.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, CrossEntropyOptions = {});
Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction = Reduction::mean);
Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction = Reduction::mean);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        Reduction = Reduction::mean);

struct BinaryCrossEntropyOptions {
  Reduction reduction = Reduction::mean;
  Tensor weight = {};      ///< It broadcasts to the losses, and scales them.
  Tensor pos_weight = {};  ///< The same, for the part of each loss that a target of 1 causes.
};

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        const BinaryCrossEntropyOptions&);
/// Each logarithm is at least -100.
Tensor binary_cross_entropy(const args::Operand& probabilities, const Tensor& targets,
                            const BinaryCrossEntropyOptions& = {});

struct NllLossOptions {
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
  Tensor weight = {};
};

/// As cross_entropy() with class numbers, but after the log_softmax().
Tensor nll_loss(const args::Operand& log_probabilities, const Tensor& targets,
                const NllLossOptions& = {});

/// Squared up to a distance of `delta`, and linear beyond.
Tensor huber_loss(const args::Operand& input, const Tensor& target, Reduction = Reduction::mean,
                  double delta = 1);
/// The Huber loss, divided by `beta`.
Tensor smooth_l1_loss(const args::Operand& input, const Tensor& target, Reduction = Reduction::mean,
                      double beta = 1);

/// The Kullback-Leibler divergence is what Reduction::batchmean gives.
Tensor kl_div(const args::Operand& log_probabilities, const Tensor& target,
              Reduction = Reduction::mean, bool log_target = false);

}  // namespace lockstep
