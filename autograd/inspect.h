// Looking inside a graph, and at backward while it runs.
#pragma once

#include <functional>
#include <string>

#include <lockstep/autograd/function.h>

namespace lockstep {

/// The graph behind a tensor, for Graphviz, with the shapes and the bytes that each node has saved.
std::string to_dot(const Tensor&);

struct BackwardEvent {
  const Function& function;
  const Tensors& grad_outputs;
  const Tensors* grad_inputs = nullptr;  ///< Null before the node runs, and its results after.
  int depth = 0;                         ///< How many backwards this one is nested in.
};

/// While one lives, `callback` is called before and after each node that this thread runs.
/// LOCKSTEP_TRACE_BACKWARD=1 prints these events, with no change to the program.
class BackwardObserver {
 public:
  [[nodiscard]] explicit BackwardObserver(std::function<void(const BackwardEvent&)> callback);
  BackwardObserver(const BackwardObserver&) = delete;
  BackwardObserver& operator=(const BackwardObserver&) = delete;
  ~BackwardObserver();

 private:
  std::function<void(const BackwardEvent&)> callback_;
};

/// While one lives, the first op on this thread to make a NaN, forward or backward, throws an Error
/// that says where it was called. It is slow. LOCKSTEP_DETECT_ANOMALY=1 turns it on everywhere.
class DetectAnomaly {
 public:
  [[nodiscard]] DetectAnomaly();
  DetectAnomaly(const DetectAnomaly&) = delete;
  DetectAnomaly& operator=(const DetectAnomaly&) = delete;
  ~DetectAnomaly();
};

}  // namespace lockstep
