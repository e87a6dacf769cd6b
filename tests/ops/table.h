// The table of ops, and the means to run one of its rows.
#pragma once

#include <string>
#include <vector>

#include <lockstep/autograd/factories.h>

namespace lockstep::test {

/// How to make one input. Its values are spread over a range by a formula.
struct Recipe {
  enum class Kind {
    variable,  ///< Floating-point, and requires grad.
    constant,  ///< Floating-point.
    integer,   ///< From `low` up to but without `high`.
    boolean,
  };
  Kind kind;
  Shape shape;
  double low;
  double high;
};

/// The inputs of one call.
using Case = std::vector<Recipe>;

struct Row {
  std::string name;
  Tensors (*call)(const Tensors& inputs);
  std::string in_pytorch;  ///< A Python expression, in which the inputs are a, b, c, d and e.
  std::vector<Case> cases;
  bool writes_first_input = false;
};

const std::vector<Row>& op_table();

/// Leaves whose values are exact in float32, distinct, and clear of the kinks of every op.
Tensors make_inputs(const Case&, Dtype floating = Dtype::float64, Device = {});

/// The gradient that flows into output number `index`. make_fixture.py has the same formula.
Tensor make_seed(const Tensor& output, std::size_t index);

/// The gradient for each input that requires one, with zeros where none arrives.
Tensors gradients(const Tensors& outputs, const Tensors& inputs, const Tensors& seeds,
                  bool create_graph = false);
/// The same, from the seeds of make_seed().
Tensors gradients(const Tensors& outputs, const Tensors& inputs, bool create_graph = false);

}  // namespace lockstep::test
