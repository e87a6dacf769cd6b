#include <cmath>
#include <numbers>

#include <lockstep/autograd/grad.h>

#include "ops/table.h"

namespace lockstep::test {
namespace {

/// Multiples of the golden ratio, taken modulo 1, never come close to each other.
double spread_value(const Recipe& recipe, std::int64_t element, std::size_t input) {
  const double turns = static_cast<double>(element + 1) * std::numbers::phi +
                       static_cast<double>(input) * std::numbers::sqrt2;
  const double value = std::lerp(recipe.low, recipe.high, turns - std::floor(turns));
  constexpr double grid = 4096;
  const bool whole = recipe.kind == Recipe::Kind::integer || recipe.kind == Recipe::Kind::boolean;
  return whole ? std::floor(value) : (std::floor(value * grid) + 0.5) / grid;
}

}  // namespace

Tensors make_inputs(const Case& recipes, Dtype floating, Device device) {
  Tensors inputs;
  for (const Recipe& recipe : recipes) {
    std::vector<double> values(recipe.shape.numel());
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = spread_value(recipe, i, inputs.size());
    }
    TensorOptions options{floating, device, recipe.kind == Recipe::Kind::variable};
    if (recipe.kind == Recipe::Kind::integer) options.dtype = Dtype::int64;
    if (recipe.kind == Recipe::Kind::boolean) options.dtype = Dtype::boolean;
    inputs.push_back(tensor(values, recipe.shape, options));
  }
  return inputs;
}

Tensor make_seed(const Tensor& output, std::size_t index) {
  std::vector<double> values(output.numel());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = std::cos(static_cast<double>(1 + i + 7 * index));
  }
  return tensor(values, output.shape(), options_like(output));
}

Tensors gradients(const Tensors& outputs, const Tensors& inputs, const Tensors& seeds,
                  bool create_graph) {
  Tensors roots;
  GradOptions options{.retain_graph = true, .create_graph = create_graph, .allow_unused = true};
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    if (!outputs[index].requires_grad()) continue;
    roots.push_back(outputs[index]);
    options.grad_outputs.push_back(seeds[index]);
  }
  Tensors variables = inputs;
  std::erase_if(variables, [](const Tensor& input) { return !input.requires_grad(); });
  Tensors found = roots.empty() ? Tensors(variables.size()) : grad(roots, variables, options);
  for (std::size_t index = 0; index < found.size(); ++index) {
    if (!found[index].defined()) found[index] = zeros_like(variables[index]);
  }
  return found;
}

Tensors gradients(const Tensors& outputs, const Tensors& inputs, bool create_graph) {
  Tensors seeds;
  for (const Tensor& output : outputs) seeds.push_back(make_seed(output, seeds.size()));
  return gradients(outputs, inputs, seeds, create_graph);
}

}  // namespace lockstep::test
