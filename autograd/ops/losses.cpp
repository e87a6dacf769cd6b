// Softmax and the losses. Most losses are composed of other ops, and so need no backward.
#include <limits>

#include <lockstep/array/backend/backend.h>
#include <lockstep/autograd/ops/pointwise.h>

namespace lockstep {

using namespace detail;

namespace {

Tensor softmax_backward_formula(Softmax kind, const Tensor& grad, const Tensor& result) {
  if (kind == Softmax::log) return grad - exp(result) * grad.sum(-1, true);
  return result * (grad - (grad * result).sum(-1, true));
}

class SoftmaxRows final : public Builtin {
 public:
  SoftmaxRows(const char* op, Softmax kind) : Builtin(op), kind_(kind) {}

  Tensors forward(const Tensors& inputs) override {
    const Tensor result(empty_beside(inputs[0], inputs[0].shape()));
    launch(op(), &Kernels::softmax, kind_, contiguous_array(inputs[0]), Output(result));
    save_for_backward({result});
    return {result};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensor& grad = grads[0];
    const Tensor result = saved_tensors()[0];
    if (is_grad_enabled()) return {softmax_backward_formula(kind_, grad, result)};
    const Array input_grad = empty_beside(grad, grad.shape());
    launch(op(), &Kernels::softmax_backward, kind_, contiguous_array(grad), array_of(result),
           Output(input_grad));
    return {Tensor(input_grad)};
  }

 private:
  Softmax kind_;
};

Tensor softmax_along(const char* op, Softmax kind, const Tensor& given_input, int dim) {
  const Tensor input = autocast_up(given_input);
  require_same_float(op, input);
  if (wrap_dim(op, dim, input.shape()) == input.dim() - 1) return softmax_rows(op, kind, input);
  return softmax_rows(op, kind, input.transpose(dim, -1)).transpose(dim, -1);
}

}  // namespace

Tensor detail::softmax_rows(const char* op, Softmax kind, const Tensor& input) {
  return apply<SoftmaxRows>({kernel_operand(OpFamily::softmax, input)}, op, kind)[0].to(
      input.dtype());
}

Tensor softmax(const Tensor& input, int dim) {
  return softmax_along("softmax", Softmax::plain, input, dim);
}

Tensor log_softmax(const Tensor& input, int dim) {
  return softmax_along("log_softmax", Softmax::log, input, dim);
}

namespace {

/// Log-softmax and negative log-likelihood in one node. Takes {logits [..., classes], labels
/// [..., 1]}, and keeps the kernel's scores rather than the logits.
struct CrossEntropy final : Builtin {
  CrossEntropy() : Builtin("cross_entropy") {}

  Tensors forward(const Tensors& inputs) override {
    const CrossEntropyForward result =
        dispatch(op(), &OpKernels::cross_entropy, inputs[0], inputs[1]);
    save_for_backward({Tensor(result.scores), inputs[1], Tensor(result.normalizers)});
    return {Tensor(result.losses)};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    const Dtype dtype = input_spec(0).dtype;
    if (!is_grad_enabled()) {
      const Array found = dispatch(op(), &OpKernels::cross_entropy_backward, grads[0], saved[0],
                                   saved[2], saved[1]);
      return {Tensor(found.to(dtype)), {}};
    }
    // The scores differ from the logits by a constant in each row, so with the logits' history they
    // give the same log-probabilities and the same higher derivatives.
    const Tensor scores(array_of(saved[0]));
    impl_of(scores).history = node_of(*this).edges[0];
    const Tensor result = softmax_rows(op(), Softmax::log, widened(scores));
    const Tensor picked =
        scatter_add_along(op(), -grads[0], result.dim() - 1, saved[1], result.size(-1));
    return {softmax_backward_formula(Softmax::log, picked, result).to(dtype), {}};
  }
};

Tensor reduced(const Tensor& losses, Reduction reduction) {
  if (reduction == Reduction::none) return losses;
  if (reduction == Reduction::mean) return losses.mean();
  const bool is_per_sample = reduction == Reduction::batchmean && losses.dim() > 0;
  return is_per_sample ? losses.sum() / losses.size(0) : losses.sum();
}

/// Integer targets, of which some may be ignored, with a weight for each class or none.
class ClassLabels {
 public:
  ClassLabels(const char* op, const Tensor& targets, std::int64_t ignore_index,
              const Tensor& weight)
      : ignored_(as_indices(op, targets.dtype() == Dtype::boolean ? targets.to(Dtype::int64)
                                                                  : targets) == ignore_index),
        numbers_(masked_fill(targets.to(Dtype::int64), ignored_, 0)) {
    if (weight.defined())
      weights_ = take_along(op, widened(weight), 0, numbers_.flatten()).reshape_as(numbers_);
  }

  /// The class numbers, with 0 for those that are ignored.
  const Tensor& numbers() const { return numbers_; }
  Tensor times_weight(const Tensor& losses) const {
    return weights_.defined() ? losses * weights_ : losses;
  }

  Tensor reduce(const Tensor& all_losses, Reduction reduction) const {
    const Tensor losses = masked_fill(all_losses, ignored_, 0);
    if (reduction != Reduction::mean) return reduced(losses, reduction);
    const Tensor counted =
        weights_.defined() ? masked_fill(weights_, ignored_, 0) : logical_not(ignored_);
    return losses.sum() / counted.sum();
  }

 private:
  Tensor ignored_;
  Tensor numbers_;
  Tensor weights_;
};

/// A target that merely broadcasts, as [n] does against [n, 1], is nearly always a mistake.
void require_pair(std::string_view op, const Tensor& input, const Tensor& target) {
  require_same_float(op, input);
  require_defined(op, target);
  require_shape(op, "target", target, input.shape());
}

/// `weights` times `values`, where a weight of 0 also cancels an infinite value. In an entropy,
/// 0 log 0 is 0.
Tensor weighted(const Tensor& weights, const Tensor& values) {
  const Tensor infinite = abs(values.detach()) == std::numeric_limits<double>::infinity();
  return weights * masked_fill(values, logical_and(weights == 0, infinite), 0);
}

Tensor huber(const char* op, const Tensor& input, const Tensor& target, Reduction reduction,
             double delta, double divisor) {
  const Tensor error = autocast_up(input) - target;
  const Tensor x = widened(error);
  constexpr Partial slope{reads_a | reads_b, [](const At& at) {
                            if (!is_grad_enabled())
                              return fused_slope(functor::HuberGrad{}, at, at.a, at.b);
                            return at.grad * where(abs(at.a) <= at.b, at.a, sign(at.a) * at.b);
                          }};
  const Tensor losses = pointwise({op, functor::Huber{}, slope}, {x, constant(op, x, delta)});
  return (reduced(losses, reduction) / divisor).to(error.dtype());
}

/// -log(p), up to 100. As in PyTorch, its slope is bounded but not cut off, so that a prediction
/// that is certain and wrong still learns.
struct BoundedSurprise final : Builtin {
  BoundedSurprise() : Builtin("binary_cross_entropy") {}

  Tensors forward(const Tensors& inputs) override {
    save_for_backward(inputs);
    return {clamp_max(-log(inputs[0]), 100)};
  }
  Tensors backward(const Tensors& grads) override {
    return {-grads[0] / clamp_min(saved_tensors()[0], 1e-12)};
  }
};

/// Mixes the losses that a target of 1 and a target of 0 would have.
Tensor binary_entropy(const char* op, const Tensor& targets, const Tensor& if_one,
                      const Tensor& if_zero, const BinaryCrossEntropyOptions& options) {
  const auto scaled = [&](const Tensor& losses, const Tensor& weight) {
    if (!weight.defined()) return losses;
    if (!broadcasts_to(weight.shape(), losses.shape())) {
      fail("{}: a weight of shape {} does not broadcast to {}", op, weight.shape(), losses.shape());
    }
    return losses * weight;
  };
  const Tensor losses =
      scaled(weighted(targets, if_one), options.pos_weight) + weighted(1 - targets, if_zero);
  return reduced(scaled(losses, options.weight), options.reduction);
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, CrossEntropyOptions options) {
  constexpr const char* op = "cross_entropy";
  require_same_float(op, logits);
  const Dtype dtype = autocast_up_dtype(logits);
  require_defined(op, targets);
  const double smoothing = options.label_smoothing;
  require_fraction(op, "label_smoothing", smoothing);
  const int classes = logits.dim() == 1 ? 0 : 1;
  const bool are_probabilities = is_floating(targets.dtype());
  if (logits.dim() == 0 ||
      targets.shape() != (are_probabilities ? logits.shape() : logits.shape().erased(classes))) {
    fail(
        "{}: logits of shape {} do not fit {} targets of shape {}. Classes lie along dimension 1, "
        "and class numbers are integers",
        op, logits.shape(), targets.dtype(), targets.shape());
  }

  require_shape(op, "weight", options.weight, {logits.size(classes)});

  // The kernel takes class numbers with no smoothing. Other cases are composed of ops.
  const bool has_kernel = !are_probabilities && smoothing == 0;
  Tensor log_probabilities = has_kernel ? Tensor() : log_softmax(widened(logits), classes);
  if (!has_kernel && options.weight.defined()) {
    log_probabilities =
        weighted(along(widened(options.weight), classes, logits.dim()), log_probabilities);
  }
  const auto smoothed_loss = [&](const Tensor& log_probability) {
    if (smoothing == 0) return -log_probability;
    // lerp() would subtract one term from the other, which gives NaN if a logit is minus infinity.
    const Tensor share = full({}, 1 - smoothing, options_like(log_probabilities));
    return -(weighted(share, log_probability) + smoothing * log_probabilities.mean(classes));
  };
  if (are_probabilities) {
    const Tensor losses = smoothed_loss(weighted(targets, log_probabilities).sum(classes));
    return reduced(losses, options.reduction).to(dtype);
  }

  const ClassLabels labels(op, targets, options.ignore_index, options.weight);
  const Tensor index = labels.numbers().unsqueeze(classes);
  Tensor losses;
  if (has_kernel) {
    const auto swapped = [&](const Tensor& x) {
      return classes == x.dim() - 1 ? x : x.transpose(classes, -1);
    };
    const Tensors inputs{swapped(kernel_operand(OpFamily::cross_entropy, logits)), swapped(index)};
    losses = labels.times_weight(swapped(apply<CrossEntropy>(inputs)[0]).squeeze(classes));
  } else {
    losses = smoothed_loss(take_along(op, log_probabilities, classes, index).squeeze(classes));
  }
  return labels.reduce(losses, options.reduction).to(dtype);
}

Tensor nll_loss(const args::Operand& log_probabilities, const Tensor& targets,
                const NllLossOptions& options) {
  constexpr const char* op = "nll_loss";
  const Tensor input = autocast_up(log_probabilities);
  require_same_float(op, input);
  require_defined(op, targets);
  const int classes = input.dim() == 1 ? 0 : 1;
  if (input.dim() == 0 || targets.shape() != input.shape().erased(classes)) {
    fail("{}: an input of shape {} does not fit targets of shape {}", op, input.shape(),
         targets.shape());
  }
  require_shape(op, "weight", options.weight, {input.size(classes)});
  const ClassLabels labels(op, targets, options.ignore_index, options.weight);
  const Tensor picked =
      take_along(op, input, classes, labels.numbers().unsqueeze(classes)).squeeze(classes);
  return labels.reduce(labels.times_weight(-widened(picked)), options.reduction).to(input.dtype());
}

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  require_pair("mse_loss", input, target);
  return reduced((autocast_up(input) - target).pow(2), reduction);
}

Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  require_pair("l1_loss", input, target);
  return reduced(abs(autocast_up(input) - target), reduction);
}

Tensor huber_loss(const args::Operand& input, const Tensor& target, Reduction reduction,
                  double delta) {
  require_pair("huber_loss", input, target);
  if (!(delta > 0)) fail("huber_loss: delta must be positive, not {}", delta);
  return huber("huber_loss", input, target, reduction, delta, 1);
}

Tensor smooth_l1_loss(const args::Operand& input, const Tensor& target, Reduction reduction,
                      double beta) {
  require_pair("smooth_l1_loss", input, target);
  if (!(beta >= 0)) fail("smooth_l1_loss: beta must not be negative, but is {}", beta);
  return beta == 0 ? l1_loss(input, target, reduction)
                   : huber("smooth_l1_loss", input, target, reduction, beta, beta);
}

Tensor kl_div(const args::Operand& log_probabilities, const Tensor& target, Reduction reduction,
              bool log_target) {
  require_pair("kl_div", log_probabilities, target);
  const Tensor input = autocast_up(log_probabilities);
  const Tensor x = widened(input);
  const Tensor y = widened(target);
  return reduced(log_target ? exp(y) * (y - x) : xlogy(y, y) - y * x, reduction).to(input.dtype());
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        Reduction reduction) {
  return binary_cross_entropy_with_logits(logits, targets, BinaryCrossEntropyOptions{reduction});
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        const BinaryCrossEntropyOptions& options) {
  constexpr const char* op = "binary_cross_entropy_with_logits";
  require_pair(op, logits, targets);
  const Tensor x = autocast_up(logits);
  if (options.weight.defined() || options.pos_weight.defined())
    return binary_entropy(op, targets, softplus(-x), softplus(x), options);
  constexpr Partial by_logit{reads_a | reads_b, [](const At& at) {
                               if (!is_grad_enabled())
                                 return fused_slope(functor::LogitEntropyGrad{}, at, at.a, at.b);
                               return at.grad * (sigmoid(at.a) - at.b.to(at.grad.dtype()));
                             }};
  constexpr Partial by_target{reads_a, [](const At& at) { return -at.grad * at.a; }};
  return reduced(pointwise({op, functor::LogitEntropy{}, by_logit, by_target}, {x, targets}),
                 options.reduction);
}

Tensor binary_cross_entropy(const args::Operand& probabilities, const Tensor& targets,
                            const BinaryCrossEntropyOptions& options) {
  constexpr const char* op = "binary_cross_entropy";
  require_pair(op, probabilities, targets);
  const Tensor input = autocast_up(probabilities);
  const Tensor p = widened(input);
  if (!logical_and(p >= 0, p <= 1).all().item<bool>()) {
    fail("{}: probabilities must be from 0 to 1, but go from {} to {}", op, p.min().item<double>(),
         p.max().item<double>());
  }
  const auto surprise = [](const Tensor& chance) { return apply<BoundedSurprise>({chance})[0]; };
  return binary_entropy(op, targets, surprise(p), surprise(1 - p), options).to(input.dtype());
}

}  // namespace lockstep
