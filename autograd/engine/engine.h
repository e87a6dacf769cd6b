// The backward pass, for the library's own layers. engine.cpp says how it works.
#pragma once

#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/array/backend/kernels.h>
#include <lockstep/autograd/engine/sink.h>
#include <lockstep/autograd/inspect.h>

namespace lockstep::detail {

// ---- starting a backward ------------------------------------------------------------------------

/// One call of backward() or grad().
struct Request {
  std::vector<Edge> roots;
  /// The gradient of each root. Behind an undefined one, only nodes that communicate run.
  Tensors seeds;
  /// For grad(): the gradients to return. Without it they accumulate in the leaves.
  std::optional<std::vector<Edge>> wanted;
  bool retain_graph = false;
  bool create_graph = false;
  /// For backward() with `inputs`: the wanted leaves accumulate their gradients, as without it.
  bool accumulates_wanted = false;

  /// For backward(), with no roots yet.
  static Request from(const BackwardOptions&);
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

// ---- for the backward() of a Function -----------------------------------------------------------

/// Whether `function` is being run by a grad() that wants nothing from beyond `edge`.
bool is_pruned(const Function& function, const Edge& edge);

/// Contiguous memory for the backward of `function` to compute an input's gradient into. Where it
/// can, it is the very place where the gradient will end, such as a slot in a bucket.
Array gradient_buffer(const Function& function, std::size_t input);

struct GradientTarget {
  Array memory;
  Write write;
};

/// As gradient_buffer(), for a kernel that can also add to its output. The memory may then hold the
/// input's gradients so far, which saves a pass over it. Either way, backward returns the memory.
GradientTarget gradient_target(const Function& function, std::size_t input);

/// The sum so far of an input's gradients, for a backward that would return mostly zeros to add its
/// part to, and then return nothing. It is undefined if the gradient must be returned as usual. A
/// sum that begins here has these `strides`, which must leave no gaps.
Array gradient_sum(const Function& function, std::size_t input, const Shape& strides);

/// Takes the matrix product a b as an input's gradient, to compute later along with others like it.
/// If it returns true, backward returns nothing for that input.
bool defer_product(const Function& function, std::size_t input, const Array& a, const Array& b);

/// Passes on an input's finished gradient at once, so that its bucket can be all-reduced while
/// `function` computes the other gradients. It returns what backward() must return for that input:
/// nothing if the gradient has gone on, or else the gradient.
Tensor hand_over(const Function& function, std::size_t input, Tensor gradient);

/// Whether the backward that was given this very `grad_outputs[0]` may compute into its memory,
/// since nothing else can see it. That keeps a chain of element-wise gradients in the cache.
bool may_overwrite(const Tensor& grad_output);

/// `values`, with a history that leads to `sources` and throws `message` if it is followed.
Tensors refuse_differentiation(const Tensors& values, const Tensors& sources, std::string message);

// ---- running one node, in evaluate.cpp ----------------------------------------------------------

/// Passes the gradient of each output through that tensor's hooks and, if `retain`, keeps those
/// that retain_grad() asked for.
void run_tensor_hooks(const Function&, Tensors& grad_outputs, bool retain);

/// Calls backward() with its hooks and observers, and checks what it returns.
/// `depth` is the number of backwards that this one is nested in.
Tensors evaluate(Function&, Tensors& grad_outputs, int depth);

// ---- where inspect.cpp watches ------------------------------------------------------------------

/// Whether an observer or anomaly detection will look at gradients, which rules out shortcuts.
bool is_inspected();
void notify_observers(const BackwardEvent&);

bool detecting_anomalies();
/// Remembers where `function` was called, and throws if it made a NaN out of none.
void inspect_forward(const Function& function, const Tensors& inputs, const Tensors& outputs);
void inspect_backward(const Function& function, const Tensors& grad_outputs,
                      const Tensors& grad_inputs);

}  // namespace lockstep::detail
