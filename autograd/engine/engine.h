// The engine: counts dependencies, then runs ready nodes, newest first, on the calling thread.
#pragma once

#include <exception>
#include <optional>
#include <string_view>
#include <vector>

#include <lockstep/autograd/engine/sink.h>
#include <lockstep/autograd/function.h>

namespace lockstep::detail {

/// One call of backward() or grad().
struct Request {
  std::vector<Edge> roots;
  Tensors seeds;  ///< One for each root. From an undefined one, only nodes that communicate run.
  /// For grad(): the gradients to return. Without it they accumulate in the leaves.
  std::optional<std::vector<Edge>> wanted;
  bool retain_graph = false;
  bool create_graph = false;

  /// An undefined `gradient` stands for 1, which only a tensor of one element can start from.
  void add_root(std::string_view op, const Tensor& output, const Tensor& gradient);
};

/// Runs as part of the backward that this thread is in, or else as a pass of its own.
Tensors run_backward(const Request&);
/// Runs as an outermost backward, and so ends by closing and waiting for the pass's listeners.
/// With `failure`, it ends as if a node had thrown that.
Tensors run_pass(const Request&, Pass&, std::exception_ptr failure = nullptr);

std::string message_of(const std::exception_ptr&);

bool is_in_backward();

/// Whether `function` is being run by a grad() that wants nothing from beyond `edge`.
bool is_pruned(const Function& function, const Edge& edge);

/// Contiguous memory for the backward of `function` to compute an input's gradient into. Where it
/// can, it is the very place where the gradient will end, such as a slot in a bucket.
Array gradient_buffer(const Function& function, std::size_t input);

/// For the backward of `function` to pass on an input's finished gradient, so that its bucket can
/// leave while the others are computed. It returns what backward must return for that input:
/// nothing if the gradient has gone on, or else the gradient.
Tensor hand_over(const Function& function, std::size_t input, Tensor gradient);

}  // namespace lockstep::detail
