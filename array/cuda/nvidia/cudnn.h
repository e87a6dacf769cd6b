// cuDNN's graph API, behind an interface that keeps its large frontend in one source.
#pragma once

#include <memory>
#include <span>
#include <variant>

#include <lockstep/array/cuda/nvidia.h>

namespace lockstep::detail::cuda {

/// A tensor of four dimensions that a graph reads or writes.
struct GraphOperand {
  explicit GraphOperand(const Array& array)
      : data(array.data()), dtype(array.dtype()), shape(array.shape()), strides(array.strides()) {}

  void* data;
  Dtype dtype;
  Shape shape;
  Shape strides;
};

/// The graphs that Lockstep runs, each with its operands in order: first those that it reads.
enum class GraphKind {
  convolution,                  ///< Input and weight; output.
  convolution_backward_input,   ///< The output's gradient and the weight; the input's gradient.
  convolution_backward_weight,  ///< The output's gradient and the input; the weight's gradient.
  attention,                    ///< Query, key and value; output and log-sum-exp.
  /// Query, key, value, output, its gradient and log-sum-exp; the gradients of the first three.
  attention_backward,
};

using GraphParams = std::variant<Window, AttentionParams>;

/// cuDNN on one GPU's stream, with a plan for each graph that it has met. Any thread may call it.
class Cudnn {
 public:
  explicit Cudnn(Queue&);
  Cudnn(const Cudnn&) = delete;
  Cudnn& operator=(const Cudnn&) = delete;
  ~Cudnn();

  /// Enqueues the graph. False if cuDNN has no deterministic plan for it.
  bool run(const char* op, GraphKind, const GraphParams&, std::span<const GraphOperand>);
  const Queue& queue() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Each fills in its family of versions.
void add_attention(NvidiaKernels&, const std::shared_ptr<Cudnn>&);
void add_convolution(NvidiaKernels&, const std::shared_ptr<Cudnn>&);
void add_linear(NvidiaKernels&, Queue&);

}  // namespace lockstep::detail::cuda
