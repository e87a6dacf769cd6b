// How something outside the engine, such as a Reducer, takes charge of a leaf's gradient.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep::detail {

/// Follows a Pass, from the moment that a sink adds it to Pass::listeners.
class PassListener {
 public:
  virtual ~PassListener() = default;
  /// Listeners are told in the order of this number, which is the same on every rank.
  virtual std::uint64_t creation_order() const = 0;
  /// A task has announced all its leaves, or a node that communicates has run.
  virtual void proceed() = 0;
  /// The engine has stopped. The listener completes its own work on the device, and throws any
  /// error that shows only now, so that the pass fails for every listener.
  virtual void flush() = 0;
  /// The pass is over, or has failed with `failure`. It must not wait for other ranks.
  virtual void close(const std::optional<std::string>& failure) = 0;
  /// Called once every listener has been closed. The listener helps other ranks, whose backward
  /// may still run, and so must do that before any listener waits for them.
  virtual void serve_other_ranks() {}
  /// Called last.
  virtual void wait() = 0;
};

/// An outermost backward, with all the backwards nested in it.
struct Pass {
  /// The number of samples that the loss is a mean over, if the caller said.
  std::optional<double> count;
  std::vector<std::shared_ptr<PassListener>> listeners;
  /// Announced nodes that communicate and have yet to run.
  std::size_t collectives_ahead = 0;

  /// The weight of this pass's gradients in the mean over all passes and ranks.
  double weight() const { return count.value_or(0) > 0 ? *count : 1; }
};

/// The gradient-ready hook of one leaf. It stands in for plain accumulation into `.grad`.
class GradientSink {
 public:
  virtual ~GradientSink() = default;
  /// A task of `pass` will reach the leaf, and call receive() once.
  virtual void announce(Pass& pass, bool nested) = 0;
  /// Memory that the gradient may be computed straight into, or an undefined array.
  virtual Array destination() = 0;
  /// The sum of earlier passes for the gradient to be added straight to, or an undefined array. The
  /// next receive() is then given that sum.
  virtual Array lend_sum() { return {}; }
  /// The task's whole gradient; undefined if nothing flowed.
  virtual void receive(const Tensor& gradient) = 0;
  /// The user has set or cleared `.grad`.
  virtual void gradient_replaced() = 0;
  /// Throws if an optimizer must not use `.grad` as it is.
  virtual void require_complete() const = 0;
  /// An optimizer takes a step, whether or not this leaf has a gradient.
  virtual void count_step() = 0;
  /// Whether other ranks have a replica of the leaf.
  virtual bool spans_ranks() const { return false; }
  /// A collective: the mean of a number of each rank, weighted as their last gradients were.
  virtual double mean_like_gradients(double own) const { return own; }
};

}  // namespace lockstep::detail
