// Optional op kernels: the composites, and a backend that offers one kernel of its own.
#include <lockstep/array/backend/backend.h>
#include <lockstep/base/scoped.h>
#include <lockstep/lockstep.h>

#include "ops/close.h"
#include "ops/table.h"

namespace lockstep::test {
namespace {

using detail::AttentionParams;
using detail::ConvolutionParams;

/// A device that has the CPU's primitives, and no op kernels until a test offers some.
class OpKernels : public testing::Test {
 public:
  const Device bare = "cpu:7";
  detail::OpKernels& kernels = detail::backend_of(bare).op_kernels();
  const detail::Scoped<detail::OpKernels> only_composites{kernels, {}};

  /// The output of `op` on `where`, followed by the gradients of its inputs.
  static Tensors evaluate(const std::function<Tensor(const Tensors&)>& op, Tensors inputs,
                          Device where) {
    for (Tensor& input : inputs) input = input.detach().to(where).requires_grad_();
    const Tensor output = op(inputs);
    Tensors results = gradients({output}, inputs);
    results.insert(results.begin(), output);
    return results;
  }
};

TEST_F(OpKernels, TheCompositesAloneComputeEveryOpOfTheTable) {
  for (const Row& row : op_table()) {
    for (const Case& recipes : row.cases) {
      const auto compute = [&](Device where) {
        const Tensors inputs = make_inputs(recipes, Dtype::float64, where);
        Tensors copies = inputs;
        for (Tensor& copy : copies) copy = copy.clone();
        Tensors results = row.call(copies);
        std::ranges::copy(gradients(results, inputs), std::back_inserter(results));
        return results;
      };
      EXPECT_TRUE(are_close(compute(bare), compute(Device()), 1e-11)) << row.name;
    }
  }
}

TEST_F(OpKernels, ABackendOverridesOneKernelAloneAndMayDeclineACall) {
  kernels.convolution.offer([](const char* /*op*/, const ConvolutionParams& params,
                               const Array& input,
                               const Array& /*weight*/) -> std::optional<Array> {
    if (params.weight[2] != 3) return std::nullopt;
    return Array::full(params.output, 42, input.dtype(), input.device());
  });
  const auto convolve = [](const Tensors& in) { return conv2d(in[0], in[1]); };

  const Tensors accepted{randn({2, 3, 5, 5}), randn({4, 3, 3, 3})};
  Tensors expected = evaluate(convolve, accepted, Device());
  EXPECT_NE(expected[0].max().item<float>(), 42);  // No other device is affected.
  expected[0] = full({2, 4, 3, 3}, 42);            // The two gradients are still the composites'.
  EXPECT_TRUE(are_close(evaluate(convolve, accepted, bare), expected, 1e-5));

  const Tensors declined{randn({2, 3, 5, 5}), randn({4, 3, 2, 2})};
  EXPECT_TRUE(
      are_close(evaluate(convolve, declined, bare), evaluate(convolve, declined, Device()), 1e-5));
}

TEST_F(OpKernels, OffersAreAskedLatestFirstUntilOneAccepts) {
  std::string asked;
  for (const char name : {'a', 'b', 'c'}) {
    kernels.add_sum_of_squares.offer([&asked, name](const auto&... /*arguments*/) {
      asked += name;
      return name == 'b';
    });
  }
  const Array total = Array::zeros({}, Dtype::float64, bare);
  detail::dispatch("test", &detail::OpKernels::add_sum_of_squares,
                   Array::full({3}, 1, Dtype::float32, bare), detail::Output(total));
  EXPECT_EQ(asked, "cb");
  EXPECT_EQ(total.item<double>(), 0);
}

TEST_F(OpKernels, BackwardGetsWhatForwardSaved) {
  kernels.attention.offer([](const char* op, const AttentionParams& params, const auto&... arrays) {
    const Array output = detail::composite::attention(op, params, arrays...).output;
    return detail::Forward{output, Array::full({}, 7, Dtype::float32, output.device())};
  });
  float found = 0;
  kernels.attention_backward.offer([&](const auto&... arguments) {
    found = std::get<sizeof...(arguments) - 1>(std::tie(arguments...)).template item<float>();
    return std::nullopt;
  });
  const Tensor x = randn({5, 4}, {.device = bare, .requires_grad = true});
  scaled_dot_product_attention(x, x, x).sum().backward();
  EXPECT_EQ(found, 7);
}

TEST_F(OpKernels, ADeviceThatAsksIsGivenBfloat16AndMayStillDecline) {
  std::vector<Dtype> given;
  const auto decline = [&](const char* /*op*/, const auto& /*params*/, const Array& first,
                           const auto&... /*others*/) {
    given.push_back(first.dtype());
    return std::nullopt;
  };
  kernels.convolution.offer(decline);
  kernels.attention.offer(decline);
  const auto both = [](const Tensors& in) {
    const Tensor x = conv2d(in[0], in[1]);
    return scaled_dot_product_attention(x, x * 0.5, x * 2, {.is_causal = true});
  };
  const Tensors inputs{randn({2, 3, 5, 5}).to(Dtype::bfloat16),
                       randn({4, 3, 3, 3}).to(Dtype::bfloat16)};

  const Tensors widened = evaluate(both, inputs, bare);
  kernels.takes_16_bit = {detail::OpFamily::attention};
  EXPECT_TRUE(are_close(evaluate(both, inputs, bare), widened));
  kernels.takes_16_bit = {detail::OpFamily::convolution};
  EXPECT_TRUE(are_close(evaluate(both, inputs, bare), widened));
  using enum Dtype;
  EXPECT_EQ(given, (std::vector{float32, float32, float32, bfloat16, bfloat16, float32}));
}

TEST(FusedCrossEntropy, NeedsNeitherTheLogitsNorTheLabelsAfterForward) {
  const Tensor x = randn({3, 5}).requires_grad_();
  const Tensor expected = grad({cross_entropy(x, arange(3))}, {x})[0];
  for (const bool create_graph : {false, true}) {
    const Tensor logits = x * 1;
    const Tensor labels = arange(3);
    const Tensor loss = cross_entropy(logits, labels);
    logits.detach().fill_(0);
    labels.fill_(0);
    EXPECT_TRUE(are_close(grad({loss}, {x}, {.create_graph = create_graph})[0], expected, 1e-6));
  }
}

}  // namespace
}  // namespace lockstep::test
