// What must hold for every row of the table of ops.
#include "ops/table.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/gradcheck.h>
#include <lockstep/autograd/ops.h>

#include "ops/close.h"
#include "ops/fixture.h"

namespace lockstep::test {
namespace {

constexpr double rounding = 1e-11;  ///< Between two float64 computations of one thing.

/// Gives the same values in new memory, with their history.
using Layout = Tensor (*)(const Tensor&);

Tensor plain(const Tensor& values) { return values.clone(); }

Tensor column_major(const Tensor& values) {
  Shape reversed;
  for (int dim = values.dim(); dim-- > 0;) reversed.push_back(dim);
  return values.clone().permute(reversed).contiguous().permute(reversed);
}

/// With an offset, and poison between the elements.
Tensor with_gaps(const Tensor& values) {
  const Tensor poison = full(values.shape(), NAN, options_like(values));
  return stack({poison, values}, -1).select(-1, 1);
}

/// The first slice along `dim`, repeated with a stride of 0.
Tensor repeated(const Tensor& values, int dim) {
  return values.dim() == 0 ? values : values.slice(dim, 0, 1).expand(values.shape());
}

Tensors each_of(Tensors tensors, const std::function<Tensor(const Tensor&)>& change) {
  for (Tensor& tensor : tensors) tensor = change(tensor);
  return tensors;
}

Tensors joined(Tensors first, const Tensors& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// The tensors of a row's entry in the fixture, each stored as its dtype, rank, sizes and values.
class Answers {
 public:
  explicit Answers(const Array& entry) : numbers_(entry.to_vector<double>()) {}

  Tensors next(std::size_t count) {
    Tensors tensors(count);
    for (Tensor& answer : tensors) {
      const auto dtype = static_cast<Dtype>(integer());
      Shape shape;
      for (std::int64_t dims = integer(); dims > 0; --dims) shape.push_back(integer());
      std::vector<double> values(shape.numel());
      for (double& value : values) value = numbers_.at(read_++);
      answer = tensor(values, shape, {dtype});
    }
    return tensors;
  }
  bool exhausted() const { return read_ == numbers_.size(); }

 private:
  std::int64_t integer() { return static_cast<std::int64_t>(numbers_.at(read_++)); }

  std::vector<double> numbers_;
  std::size_t read_ = 0;
};

class EveryOp : public testing::TestWithParam<std::size_t> {
 protected:
  static const Row& row() { return op_table()[GetParam()]; }

  static Tensors call(const Tensors& inputs, Layout layout = plain) {
    return row().call(each_of(inputs, layout));
  }

  static void for_each_case(const std::function<void(const Tensors&)>& check,
                            Dtype dtype = Dtype::float64) {
    for (const Case& recipes : row().cases) {
      std::string shapes = to_string(dtype) + " inputs of shapes";
      for (const Recipe& recipe : recipes) shapes += " " + to_string(recipe.shape);
      SCOPED_TRACE(shapes);
      EXPECT_NO_THROW(check(make_inputs(recipes, dtype)));
    }
  }

  static void expect_answers_of_pytorch(Dtype dtype, double tolerance) {
    const auto entry = pytorch_answers().find("op." + row().name);
    ASSERT_NE(entry, pytorch_answers().end()) << "run tests/ops/make_fixture.py";
    Answers answers(entry->second);
    const auto check = [&](const Tensors& inputs) {
      const Tensors outputs = call(inputs);
      const Tensors actual = joined(outputs, gradients(outputs, inputs));
      const Tensors expected = answers.next(actual.size());
      EXPECT_TRUE(are_close(actual, expected, tolerance));
      for (std::size_t i = 0; i < actual.size(); ++i) {
        EXPECT_EQ(actual[i].dtype(),
                  is_floating(expected[i].dtype()) ? dtype : expected[i].dtype());
      }
    };
    for_each_case(check, dtype);
    EXPECT_TRUE(answers.exhausted());
  }

  static void expect_to_pass(decltype(gradcheck)& checker) {
    // A power of two, so that a step is exact even through a cast to float32.
    const GradcheckOptions options{.eps = 0x1p-20, .atol = 1e-6, .rtol = 1e-6};
    for_each_case([&](const Tensors& inputs) {
      const Tensors outputs = call(inputs);
      for (const Tensor& output : outputs) {
        EXPECT_EQ(output.requires_grad(), is_floating(output.dtype()));
      }
      if (std::ranges::none_of(outputs, &Tensor::requires_grad)) return;
      for (const Layout layout : {plain, with_gaps}) {
        checker([&](const Tensors& leaves) { return call(leaves, layout); }, inputs, options);
      }
    });
  }

  /// The outputs, their gradients, and the gradients of those.
  static Tensors up_to_second_order(const Tensors& outputs, const Tensors& inputs) {
    return joined(joined(outputs, gradients(outputs, inputs)),
                  gradients(gradients(outputs, inputs, true), inputs));
  }
};

TEST_P(EveryOp, MatchesPyTorchInFloat64) { expect_answers_of_pytorch(Dtype::float64, rounding); }

TEST_P(EveryOp, MatchesPyTorchInFloat32) { expect_answers_of_pytorch(Dtype::float32, 1e-5); }

TEST_P(EveryOp, PassesGradcheck) { expect_to_pass(gradcheck); }

TEST_P(EveryOp, PassesGradgradcheck) { expect_to_pass(gradgradcheck); }

TEST_P(EveryOp, KeepsA16BitDtype) {
  const auto check = [](const Tensors& inputs) {
    const Tensors wide = each_of(inputs, [](const Tensor& input) {
      if (!is_floating(input.dtype())) return input;
      return input.detach().to(Dtype::float64).requires_grad_(input.requires_grad());
    });
    const Tensors outputs = call(inputs);
    const Tensors exact = call(wide);
    EXPECT_TRUE(are_close(joined(outputs, gradients(outputs, inputs)),
                          joined(exact, gradients(exact, wide)), 1e-2));
    for (const Tensor& output : outputs) {
      EXPECT_TRUE(output.dtype() == Dtype::float16 || !is_floating(output.dtype()));
    }
  };
  for_each_case(check, Dtype::float16);
}

TEST_P(EveryOp, GivesTheSameWhateverIsRecorded) {
  for_each_case([](const Tensors& inputs) {
    const Tensors outputs = call(inputs);
    EXPECT_TRUE(are_close(gradients(outputs, inputs, true), gradients(outputs, inputs), rounding));
    const NoGrad unrecorded;
    EXPECT_TRUE(are_close(call(inputs), outputs, rounding));
  });
}

TEST_P(EveryOp, GivesTheSameInEveryLayout) {
  for_each_case([](const Tensors& inputs) {
    const Tensors outputs = call(inputs);
    const Tensors expected = up_to_second_order(outputs, inputs);
    Tensors seeds;
    for (const Tensor& output : outputs) seeds.push_back(make_seed(output, seeds.size()));
    for (const Layout layout : {column_major, with_gaps}) {
      EXPECT_TRUE(are_close(up_to_second_order(call(inputs, layout), inputs), expected, rounding));
      EXPECT_TRUE(are_close(gradients(outputs, inputs, each_of(seeds, layout)),
                            gradients(outputs, inputs), rounding));
    }
    for (const int dim : {0, -1}) {
      const Tensors expanded =
          each_of(seeds, [&](const Tensor& seed) { return repeated(seed, dim); });
      EXPECT_TRUE(are_close(gradients(outputs, inputs, expanded),
                            gradients(outputs, inputs, each_of(expanded, plain)), rounding));
    }
  });
}

TEST_P(EveryOp, TakesExpandedInputs) {
  for_each_case([](const Tensors& inputs) {
    for (const int dim : {0, -1}) {
      const auto expanded = [&] {
        Tensors views = each_of(inputs, plain);
        for (std::size_t i = row().writes_first_input ? 1 : 0; i < views.size(); ++i) {
          if (views[i].requires_grad()) views[i] = repeated(views[i], dim);
        }
        return views;
      };
      const Tensors outputs = row().call(expanded());
      const Tensors expected = call(expanded());
      EXPECT_TRUE(are_close(joined(outputs, gradients(outputs, inputs)),
                            joined(expected, gradients(expected, inputs)), rounding));
    }
  });
}

TEST_P(EveryOp, GivesEachInputItsGradientAlone) {
  for_each_case([](const Tensors& inputs) {
    const Tensors together = gradients(call(inputs), inputs);
    EXPECT_EQ(std::ssize(together), std::ranges::count_if(inputs, &Tensor::requires_grad));
    auto expected = together.begin();
    for (std::size_t chosen = 0; chosen < inputs.size(); ++chosen) {
      if (!inputs[chosen].requires_grad()) continue;
      Tensors alone = each_of(inputs, &Tensor::detach);
      alone[chosen].requires_grad_();
      for (const bool create_graph : {false, true}) {
        EXPECT_TRUE(are_close(gradients(call(alone), alone, create_graph)[0], *expected, rounding));
      }
      ++expected;
    }
  });
}

// Some ops write straight into the gradient of a leaf, which they see only without the copies.
TEST_P(EveryOp, AccumulatesIntoLeaves) {
  for_each_case([](const Tensors& inputs) {
    const Tensors once = gradients(call(inputs), inputs);
    for (const int passes : {1, 2}) {
      Tensors arguments = inputs;
      if (row().writes_first_input) arguments[0] = arguments[0].clone();
      const Tensors outputs = row().call(arguments);
      Tensor loss = zeros({}, {Dtype::float64});
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        loss = loss + (outputs[i] * make_seed(outputs[i], i)).sum();
      }
      if (loss.requires_grad()) loss.backward();
      Tensors found;
      for (const Tensor& input : inputs) {
        if (!input.requires_grad()) continue;
        found.push_back(input.grad().defined() ? input.grad() / passes : zeros_like(input));
      }
      EXPECT_TRUE(are_close(found, once, rounding));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Table, EveryOp, testing::Range<std::size_t>(0, op_table().size()),
                         [](const auto& row) { return op_table()[row.param].name; });

}  // namespace
}  // namespace lockstep::test
