// L-BFGS with a strong Wolfe line search: algorithms 7.4, 3.5 and 3.6 of Nocedal and Wright's
// Numerical Optimization. Constants and stopping rules are PyTorch's, so the two take the same
// path.
#include <algorithm>
#include <cmath>
#include <ranges>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/sink.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/nn/core/optimizer_state.h>
#include <lockstep/nn/core/option_checks.h>
#include <lockstep/nn/lbfgs.h>

namespace lockstep::optim {
namespace {

/// Not dot(), whose bits may depend on the number of threads. The ranks must decide alike.
double inner(const Tensor& a, const Tensor& b) { return (a * b).sum().item<double>(); }
double largest_magnitude(const Tensor& x) { return abs(x).max().item<double>(); }

/// The loss as a function of one vector, which holds all the parameters.
class Objective {
 public:
  struct Value {
    double loss;
    Tensor grad;
  };

  Objective(Tensors parameters, const LBFGS::Closure& closure)
      : parameters_(std::move(parameters)), closure_(closure) {
    std::erase_if(parameters_, std::not_fn(&Tensor::requires_grad));
    if (parameters_.empty()) detail::fail("LBFGS: none of its parameters requires grad");
    const auto sink_of = [](const Tensor& parameter) {
      const auto sink = detail::impl_of(parameter).sink.lock();
      return sink && sink->spans_ranks() ? sink : nullptr;
    };
    sink_ = sink_of(parameters_[0]);
    for (const Tensor& parameter : parameters_) {
      if ((sink_of(parameter) == nullptr) != (sink_ == nullptr)) {
        detail::fail(
            "LBFGS: only some of its parameters are the same on all ranks, so the ranks would take "
            "different paths");
      }
      if (detail::has_master_weights(parameter.dtype())) {
        detail::fail("LBFGS: needs parameters of float32 or float64, not {}", parameter.dtype());
      }
    }
  }

  Tensor position() const { return joined(std::identity()); }

  void move_to(const Tensor& position) const {
    std::int64_t first = 0;
    for (const Tensor& parameter : parameters_) {
      parameter.copy_(position.narrow(0, first, parameter.numel()).reshape_as(parameter));
      first += parameter.numel();
    }
  }

  Value evaluate() {
    ++evaluations;
    for (const Tensor& parameter : parameters_) parameter.set_grad({});
    const Tensor own_loss = [&] {
      const EnableGrad recording;
      return closure_();
    }();
    if (std::ranges::none_of(parameters_,
                             [](const Tensor& each) { return each.grad().defined(); })) {
      detail::fail("LBFGS: the closure gave no parameter a gradient; it must call backward");
    }
    for (const Tensor& parameter : parameters_) {
      const auto sink = detail::impl_of(parameter).sink.lock();
      if (!sink) continue;
      sink->require_complete();
      sink->count_step();
    }
    // A rank with no samples may have no loss, and has no weight in the mean.
    const double loss = own_loss.defined() ? own_loss.item<double>() : NAN;
    return {sink_ ? sink_->mean_like_gradients(loss) : loss, joined([](const Tensor& each) {
              return each.grad().defined() ? each.grad() : zeros_like(each);
            })};
  }

  int evaluations = 0;

 private:
  template <class PartOf>
  Tensor joined(PartOf part_of) const {
    Tensors parts;
    for (const Tensor& parameter : parameters_) parts.push_back(part_of(parameter).flatten());
    return cat(parts);
  }

  Tensors parameters_;
  const LBFGS::Closure& closure_;
  std::shared_ptr<detail::GradientSink> sink_;
};

/// A point on the line of a search.
struct Trial : Objective::Value {
  double length;
  double slope;
};

/// The minimum of the cubic that has the loss and the slope of both trials, within the bounds.
double cubic_minimum(const Trial& a, const Trial& b, double low, double high) {
  if (a.length > b.length) return cubic_minimum(b, a, low, high);
  const double d1 = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length);
  const double d2 = std::sqrt(d1 * d1 - a.slope * b.slope);
  const double minimum =
      b.length - (b.length - a.length) * (b.slope + d2 - d1) / (b.slope - a.slope + 2 * d2);
  return std::isnan(minimum) ? (low + high) / 2 : std::clamp(minimum, low, high);
}

class WolfeSearch {
 public:
  WolfeSearch(Objective& objective, const Objective::Value& start, const Tensor& direction,
              int retries)
      : objective_(objective),
        origin_(objective.position()),
        direction_(direction),
        start_{start, 0, inner(start.grad, direction)},
        retries_(retries) {}

  /// Leaves the parameters at the point that it returns.
  Trial run(double first_length) {
    Trial found = bracket(first_length);
    objective_.move_to(origin_ + found.length * direction_);
    return found;
  }

 private:
  Trial at(double length) const {
    objective_.move_to(origin_ + length * direction_);
    const Objective::Value value = objective_.evaluate();
    return {value, length, inner(value.grad, direction_)};
  }

  /// The Armijo condition. A loss that is NaN fails it, so the search steps back.
  bool decreases_enough(const Trial& trial) const {
    return trial.loss <= start_.loss + 1e-4 * trial.length * start_.slope;
  }
  bool is_flat_enough(const Trial& trial) const {
    return std::abs(trial.slope) <= -0.9 * start_.slope;
  }

  /// Takes longer steps until an acceptable length must lie between the last two.
  Trial bracket(double first_length) {
    Trial previous = start_;
    Trial trial = at(first_length);
    for (int tried = 0; retries_ > 0; ++tried, --retries_) {
      if (!decreases_enough(trial) || (tried > 1 && trial.loss >= previous.loss))
        return zoom(previous, trial);
      if (is_flat_enough(trial)) return trial;
      if (trial.slope >= 0) return zoom(previous, trial);
      const double next =
          cubic_minimum(previous, trial, trial.length + 0.01 * (trial.length - previous.length),
                        10 * trial.length);
      previous = std::exchange(trial, at(next));
    }
    return zoom(start_, trial);
  }

  /// Narrows the bracket between two trials.
  Trial zoom(Trial best, Trial other) {
    const double reach = largest_magnitude(direction_);
    bool was_at_an_end = false;
    if (other.loss < best.loss) std::swap(best, other);
    for (; retries_ > 0; --retries_) {
      const double low = std::min(best.length, other.length);
      const double high = std::max(best.length, other.length);
      if ((high - low) * reach < 1e-9) break;
      // Trials that keep to an end of the bracket would hardly shrink it.
      const double margin = 0.1 * (high - low);
      double length = cubic_minimum(best, other, low, high);
      const bool is_at_an_end = std::min(high - length, length - low) < margin;
      const bool is_moved = is_at_an_end && (was_at_an_end || length == low || length == high);
      if (is_moved) length = std::clamp(length, low + margin, high - margin);
      was_at_an_end = is_at_an_end && !is_moved;

      Trial trial = at(length);
      if (!decreases_enough(trial) || trial.loss >= best.loss) {
        other = trial;
        if (other.loss < best.loss) std::swap(best, other);
        continue;
      }
      if (is_flat_enough(trial)) return trial;
      if (trial.slope * (other.length - best.length) >= 0) other = best;
      best = trial;
    }
    return best;
  }

  Objective& objective_;
  Tensor origin_;
  Tensor direction_;
  Trial start_;
  int retries_;
};

}  // namespace

LBFGS::LBFGS(Tensors parameters, LBFGSOptions options)
    : Optimizer(std::move(parameters), options.lr), options_(options) {
  detail::require_range("LBFGS", "tolerance_grad", options.tolerance_grad);
  detail::require_range("LBFGS", "tolerance_change", options.tolerance_change);
  if (std::min({options.max_iter, options.max_eval.value_or(1), options.history_size}) < 1) {
    detail::fail("LBFGS: max_iter, max_eval and history_size must be positive");
  }
}

void LBFGS::update(const Update& /*update*/) {
  detail::fail("LBFGS: step() needs a closure that computes the loss");
}

void LBFGS::remember(const Tensor& grad) {
  if (!last_move_.defined()) return;
  const Tensor change = grad - last_grad_;
  const double product = inner(change, last_move_);
  if (!(product > 1e-10)) return;  // The estimate of the Hessian would not stay positive definite.
  history_.push_back({last_move_, change, product});
  while (std::ssize(history_) > options_.history_size) history_.pop_front();
}

/// The two-loop recursion, which multiplies by the estimate of the inverse Hessian.
Tensor LBFGS::descent_direction(const Tensor& grad) const {
  Tensor direction = -grad;
  if (history_.empty()) return direction;
  std::vector<double> shares;
  for (const Curvature& each : history_ | std::views::reverse) {
    direction.add_(each.grad_change,
                   -shares.emplace_back(inner(each.move, direction) / each.product));
  }
  const Curvature& newest = history_.back();
  direction *= newest.product / inner(newest.grad_change, newest.grad_change);
  for (const Curvature& each : history_) {
    direction.add_(each.move, shares.back() - inner(each.grad_change, direction) / each.product);
    shares.pop_back();
  }
  return direction;
}

double LBFGS::step(const Closure& closure) {
  const NoGrad unrecorded;
  Objective objective(parameters(), closure);
  Objective::Value value = objective.evaluate();
  const double first_loss = value.loss;
  if (!std::isfinite(first_loss)) detail::fail("LBFGS: the loss is {}", first_loss);
  const int most_evaluations = options_.max_eval.value_or(options_.max_iter * 5 / 4);
  const double tolerance = options_.tolerance_change;
  for (int left = options_.max_iter;
       left > 0 && largest_magnitude(value.grad) > options_.tolerance_grad; --left) {
    double length = lr();
    if (!last_move_.defined()) length *= std::min(1.0, 1 / value.grad.norm(1).item<double>());
    remember(value.grad);
    const Tensor direction = descent_direction(value.grad);
    const Objective::Value before = value;
    if (inner(value.grad, direction) > -tolerance) {
      length = 0;
    } else if (options_.strong_wolfe) {
      const Trial found =
          WolfeSearch(objective, value, direction, most_evaluations - objective.evaluations)
              .run(length);
      length = found.length;
      value = {found.loss, found.grad};
    } else {
      objective.move_to(objective.position() + length * direction);
      if (left > 1) value = objective.evaluate();
    }
    last_move_ = length * direction;
    last_grad_ = before.grad;
    if (objective.evaluations >= most_evaluations || largest_magnitude(last_move_) <= tolerance ||
        std::abs(value.loss - before.loss) < tolerance) {
      break;
    }
  }
  return first_loss;
}

std::map<std::string, Array> LBFGS::state_dict() const {
  std::map<std::string, Array> arrays = Optimizer::state_dict();
  if (!last_move_.defined()) return arrays;
  Tensors pairs;
  for (const Curvature& each : history_) pairs.push_back(stack({each.move, each.grad_change}));
  pairs.push_back(stack({last_move_, last_grad_}));
  arrays["history"] = stack(pairs);
  return arrays;
}

void LBFGS::load_state_dict(const std::map<std::string, Array>& arrays) {
  const auto saved = arrays.find("history");
  if (saved != arrays.end() &&
      (saved->second.dim() != 3 || saved->second.size(0) == 0 || saved->second.size(1) != 2)) {
    detail::fail("load_state_dict: the history of LBFGS has shape {}", saved->second.shape());
  }
  Optimizer::load_state_dict(arrays);
  history_.clear();
  last_move_ = last_grad_ = {};
  if (saved == arrays.end()) return;
  for (const Tensor& pair : Tensor(saved->second).to(parameters().at(0).device()).unbind()) {
    const Tensor move = pair[0].clone();
    const Tensor change = pair[1].clone();
    history_.push_back({move, change, inner(change, move)});
  }
  last_move_ = history_.back().move;
  last_grad_ = history_.back().grad_change;
  history_.pop_back();
}

}  // namespace lockstep::optim
