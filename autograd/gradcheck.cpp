// Compares two Jacobians, entry by entry: one built row by row from backward, and one built column
// by column from central finite differences.
#include <algorithm>
#include <cmath>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/grad.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/gradcheck.h>

namespace lockstep {
namespace {

using detail::fail;
using Checked = std::function<Tensors(const Tensors&)>;
using Vector = std::vector<double>;

/// Leaves of their own with the values and the strides of `inputs`, which are then left untouched.
Tensors fresh_leaves(std::string_view op, const Tensors& inputs) {
  Tensors leaves = inputs;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (!inputs[index].requires_grad()) continue;
    if (inputs[index].dtype() != Dtype::float64) {
      fail("{}: input {} is {}, but finite differences need float64", op, index,
           inputs[index].dtype());
    }
    leaves[index] = inputs[index].detach().clone().requires_grad_();
  }
  if (std::ranges::none_of(leaves, &Tensor::requires_grad)) fail("{}: no input requires grad", op);
  return leaves;
}

/// One element of a tensor, by its row-major place, as a view.
Array element(const Tensor& tensor, std::int64_t place) {
  Array view = detail::array_of(tensor);
  while (view.dim() > 0) {
    const std::int64_t size = view.size(-1);
    view = view.select(-1, place % size);
    place /= size;
  }
  return view;
}

/// For each element of `output`, its gradient for `input`, according to backward.
std::vector<Vector> analytic_rows(const Tensor& output, const Tensor& input) {
  std::vector<Vector> rows(output.numel(), Vector(input.numel()));
  if (!output.requires_grad()) return rows;
  // With no elements to check, backward still has to run.
  for (std::int64_t row = 0; row < std::max<std::int64_t>(output.numel(), 1); ++row) {
    const Tensor seed = zeros_like(output);
    if (!rows.empty()) element(seed, row).fill_(1);
    const Tensor gradient = grad(
        {output}, {input}, {.grad_outputs = {seed}, .retain_graph = true, .allow_unused = true})[0];
    if (!rows.empty() && gradient.defined()) rows[row] = gradient.to_vector<double>();
  }
  return rows;
}

/// The slope of every element of every output along one element of an input.
std::vector<Vector> numeric_columns(const Checked& function, const Tensors& inputs,
                                    const Array& nudged, double eps) {
  const auto original = nudged.item<double>();
  const auto evaluate_at = [&](double value) {
    nudged.fill_(value);
    std::vector<Vector> values;
    for (const Tensor& output : function(inputs)) values.push_back(output.to_vector<double>());
    nudged.fill_(original);
    return values;
  };
  std::vector<Vector> slopes = evaluate_at(original + eps);
  const std::vector<Vector> below = evaluate_at(original - eps);
  for (std::size_t output = 0; output < slopes.size(); ++output) {
    for (std::size_t row = 0; row < slopes[output].size(); ++row) {
      slopes[output][row] = (slopes[output][row] - below.at(output).at(row)) / (2 * eps);
    }
  }
  return slopes;
}

void check_input(std::string_view op, const Checked& function, const Tensors& inputs,
                 std::size_t input, const GradcheckOptions& options) {
  std::vector<std::vector<Vector>> jacobians;
  for (const Tensor& output : function(inputs)) {
    jacobians.push_back(is_floating(output.dtype()) ? analytic_rows(output, inputs[input])
                                                    : std::vector<Vector>());
  }
  for (std::int64_t column = 0; column < inputs[input].numel(); ++column) {
    const auto slopes =
        numeric_columns(function, inputs, element(inputs[input], column), options.eps);
    for (std::size_t output = 0; output < jacobians.size(); ++output) {
      for (std::size_t row = 0; row < jacobians[output].size(); ++row) {
        const double analytic = jacobians[output][row][column];
        const double numeric = slopes.at(output).at(row);
        if (std::abs(analytic - numeric) <= options.atol + options.rtol * std::abs(numeric) &&
            std::isfinite(numeric)) {
          continue;
        }
        fail(
            "{}: for element {} of output {} by element {} of input {}, backward gives {} but "
            "finite differences give {}",
            op, row, output, column, input, analytic, numeric);
      }
    }
  }
}

void check(std::string_view op, const Checked& function, const Tensors& leaves,
           const GradcheckOptions& options) {
  for (std::size_t input = 0; input < leaves.size(); ++input) {
    if (leaves[input].requires_grad()) check_input(op, function, leaves, input, options);
  }
}

Tensors requiring_grad(Tensors tensors) {
  std::erase_if(tensors, std::not_fn(&Tensor::requires_grad));
  return tensors;
}

}  // namespace

void gradcheck(const Checked& function, const Tensors& inputs, GradcheckOptions options) {
  const EnableGrad recording;
  check("gradcheck", function, fresh_leaves("gradcheck", inputs), options);
}

void gradgradcheck(const Checked& function, const Tensors& inputs, GradcheckOptions options) {
  const EnableGrad recording;
  Tensors leaves = fresh_leaves("gradgradcheck", inputs);
  const Generator generator(0);
  for (const Tensor& output : requiring_grad(function(leaves))) {
    leaves.push_back(randn(output.shape(), generator, options_like(output)).requires_grad_());
  }

  // The first derivatives, as a function of the inputs and of the gradients that flow in.
  const auto derivatives = [&](const Tensors& all) {
    const auto seeds = all.begin() + static_cast<std::ptrdiff_t>(inputs.size());
    const Tensors arguments(all.begin(), seeds);
    Tensors gradients = grad(
        requiring_grad(function(arguments)), requiring_grad(arguments),
        {.grad_outputs = Tensors(seeds, all.end()), .create_graph = true, .allow_unused = true});
    std::erase_if(gradients, std::not_fn(&Tensor::defined));
    return gradients;
  };
  check("gradgradcheck", derivatives, leaves, options);
}

}  // namespace lockstep
