// Special values, dtypes and bad input. The expected values are PyTorch's, but for the differences
// that docs/pytorch.md lists.
#include <cmath>
#include <limits>
#include <numbers>

#include <lockstep/array/memory.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/grad.h>
#include <lockstep/autograd/ops.h>

#include "ops/close.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

using enum Dtype;

constexpr double inf = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

Tensor list(const std::vector<double>& values, Dtype dtype = float32) {
  return tensor(values, {std::ssize(values)}, {dtype}).requires_grad_(is_floating(dtype));
}

Tensor slope(const Tensor& output, const Tensor& input) {
  return grad({output.sum()}, {input}, {.retain_graph = true})[0];
}

TEST(SpecialValues, PassThroughActivations) {
  const Tensor x = list({-inf, -200, 0, 200, inf, nan});
  EXPECT_TRUE(holds(exp(x), {0, 0, 1, inf, inf, nan}));
  EXPECT_TRUE(holds(tanh(x), {-1, -1, 0, 1, 1, nan}));
  EXPECT_TRUE(holds(sigmoid(x), {0, 0, 0.5, 1, 1, nan}));
  EXPECT_TRUE(holds(softplus(x), {0, 0, std::numbers::ln2, 200, inf, nan}, 1e-7));
  EXPECT_TRUE(holds(relu(x), {0, 0, 0, 200, inf, nan}));
  EXPECT_TRUE(holds(clamp(x, -1, 1), {-1, -1, 0, 1, 1, nan}));
  EXPECT_TRUE(holds(isfinite(x), {0, 1, 1, 1, 0, 0}));
  EXPECT_TRUE(holds(slope(relu(x), x), {0, 0, 0, 1, 1, 1}));
  EXPECT_TRUE(holds(slope(abs(x), x), {-1, -1, 0, 1, 1, 0}));
  EXPECT_TRUE(holds(slope(softplus(x), x), {0, 0, 0.5, 1, 1, nan}));

  const Tensor far = list({-1e4, 1e4});
  for (const Tensor& y : {silu(far), gelu(far), gelu(far, GeluApproximation::tanh)}) {
    EXPECT_TRUE(holds(y, {0, 1e4}));
    EXPECT_TRUE(holds(slope(y, far), {0, 1}));
  }
}

TEST(SpecialValues, LinspaceOfIntegersHitsEveryWholeValue) {
  const Tensor falling = linspace(50, 1, 50, {.dtype = Dtype::int64});
  EXPECT_EQ(falling.to_vector<int>(), (50 - arange(50)).to_vector<int>());
}

TEST(SpecialValues, FastFloatFunctionsAreAccurate) {
  const auto relative_error = [](Tensor (*function)(const Tensor&), double low, double high) {
    const Tensor x = linspace(low, high, 100000);
    return abs(function(x) / function(x.to(float64)) - 1).max().item<double>();
  };
  EXPECT_LT(relative_error(exp, -87, 88.7), 2e-7);
  EXPECT_LT(relative_error(sigmoid, -87, 30), 3e-7);
  EXPECT_LT(relative_error(tanh, -10, 10), 5e-7);
  EXPECT_LT(relative_error(tanh, 1e-30, 1e-3), 2e-7);

  const Tensor x = linspace(-12, 12, 100000).requires_grad_();
  const Tensor wide = x.to(float64);
  for (const GeluApproximation kind : {GeluApproximation::none, GeluApproximation::tanh}) {
    EXPECT_TRUE(are_close(gelu(x, kind), gelu(wide, kind), 5e-7));
    EXPECT_TRUE(are_close(slope(gelu(x, kind), x), slope(gelu(wide, kind), wide), 2e-6));
  }
}

TEST(SpecialValues, TiesShareOrTakeTheFirst) {
  const Tensor x = list({1, 3, 3, 1});
  EXPECT_TRUE(holds(slope(x.max(), x), {0, 0.5, 0.5, 0}));
  EXPECT_TRUE(holds(slope(x.min(), x), {0.5, 0, 0, 0.5}));
  EXPECT_TRUE(holds(stack({x.argmax(), x.argmin()}), {1, 0}));
  EXPECT_TRUE(holds(slope(maximum(x, list({1, 4, 2, 1})), x), {0.5, 0, 1, 0.5}));
  EXPECT_TRUE(holds(slope(clamp(x, 1, 2), x), {1, 0, 0, 1}));
  EXPECT_TRUE(holds(slope(max_pool2d(x.reshape({1, 1, 2, 2}), 2), x), {0, 1, 0, 0}));
  EXPECT_TRUE(holds(round(list({-1.5, 0.5, 1.5, 2.5})), {-2, 0, 2, 2}));
}

TEST(SpecialValues, NanWinsEveryExtreme) {
  const Tensor x = list({1, nan, 3, -inf});
  EXPECT_TRUE(holds(stack({x.max(), x.min(), x.argmax(), x.argmin()}), {nan, nan, 1, 1}));
  EXPECT_TRUE(holds(maximum(x, list({nan, 0, 0, 0})), {nan, nan, 3, 0}));
  EXPECT_TRUE(holds(minimum(x, list({nan, 0, 0, 0})), {nan, nan, 0, -inf}));
  EXPECT_TRUE(holds(max_pool2d(x.reshape({1, 1, 2, 2}), 2), {nan}));
}

TEST(SpecialValues, PowersOfZeroHaveFiniteSlopes) {
  const Tensor base = list({0, 0, 0, 2});
  const Tensor exponent = list({0, 1, 2, 0});
  const Tensor power = pow(base, exponent);
  EXPECT_TRUE(holds(power, {1, 0, 0, 1}));
  EXPECT_TRUE(holds(slope(power, base), {0, 1, 0, 0}));
  EXPECT_TRUE(holds(slope(power, exponent), {0, 0, 0, std::numbers::ln2}, 1e-7));
  EXPECT_TRUE(holds(slope(base.pow(0), base), {0, 0, 0, 0}));
  EXPECT_TRUE(holds(slope(pow(base, exponent.to(uint8)), base), {0, 1, 0, 0}));
}

TEST(SpecialValues, ThePowerZeroIsConstantEverywhere) {
  const Tensor x = list({0, 1e-42, -1e-30, inf, nan});
  const std::vector<double> none(5, 0);
  EXPECT_TRUE(holds(x.pow(0), {1, 1, 1, 1, 1}));
  EXPECT_TRUE(holds(slope(x.pow(0), x), none));
  EXPECT_TRUE(holds(slope(pow(x, zeros({5})), x), none));
  EXPECT_TRUE(holds(slope(grad({x.pow(0).sum()}, {x}, {.create_graph = true})[0], x), none));
  const Tensor exponent = list({-1});
  EXPECT_TRUE(holds(slope(pow(zeros({1}), exponent), exponent), {-inf}));
}

TEST(SpecialValues, AClassThatCannotOccurAddsNoLoss) {
  constexpr double ln2 = std::numbers::ln2;
  const Tensor logits = list({-inf, 0, 0});
  const Tensor loss = cross_entropy(logits, tensor({0, 0.25, 0.75}, {3}));
  EXPECT_TRUE(holds(loss, {ln2}, 1e-7));  // PyTorch gives NaN.
  EXPECT_TRUE(holds(slope(loss, logits), {0, 0.25, -0.25}, 1e-7));
  EXPECT_TRUE(holds(cross_entropy(logits, tensor({0.5, 0.5, 0}, {3})), {inf}));
  for (const double smoothing : {0.1, 0.5, 1.0}) {
    for (const int label : {0, 1}) {
      const Tensor target = full({}, label, {int64});
      EXPECT_TRUE(holds(cross_entropy(logits, target, {.label_smoothing = smoothing}), {inf}));
    }
  }

  const Tensor certain = list({-inf, inf, -inf, inf});
  const Tensor losses =
      binary_cross_entropy_with_logits(certain, tensor({0, 1, 1, 0}, {4}), Reduction::none);
  EXPECT_TRUE(holds(losses, {0, 0, inf, inf}));
  EXPECT_TRUE(holds(slope(losses, certain), {0, 0, -1, 1}));
}

TEST(SpecialValues, ATensorMayChangeInPlaceAfterItsVariance) {
  const Tensor x = list({1, 3});
  const Tensor y = x.clone();
  const Tensor variance = y.var();
  y.mul_(5);
  EXPECT_TRUE(holds(slope(variance, x), {-2, 2}));
}

TEST(SpecialValues, ExponentialsDoNotOverflow) {
  const Tensor x = list({1000, -inf, 1000});
  EXPECT_TRUE(holds(softmax(x, 0), {0.5, 0, 0.5}));
  EXPECT_TRUE(holds(x.logsumexp(0), {1000 + std::numbers::ln2}, 1e-7));
  EXPECT_TRUE(holds(slope(x.logsumexp(0), x), {0.5, 0, 0.5}));
  EXPECT_TRUE(holds(slope(cross_entropy(x, zeros({}, {int64})), x), {-0.5, 0, 0.5}, 1e-7));
  EXPECT_TRUE(holds(stack({list({-inf}).logsumexp(0), list({inf, 1}).logsumexp(0)}), {-inf, inf}));
  EXPECT_TRUE(
      holds(binary_cross_entropy_with_logits(list({200, -200}), list({0, 0}), Reduction::none),
            {200, 0}));
}

TEST(SpecialValues, NothingToAverageGivesNanButNoNanGradient) {
  const Tensor logits = ones({2, 3}).requires_grad_();
  const Tensor loss = cross_entropy(logits, list({-100, -100}, int64));
  EXPECT_TRUE(holds(loss, {nan}));
  EXPECT_TRUE(are_close(slope(loss, logits), zeros({2, 3})));
  EXPECT_TRUE(
      holds(stack({list({}).mean(), list({1}).var(), list({}).logsumexp(0)}), {nan, nan, -inf}));
}

TEST(SpecialValues, LongSumsKeepTheirDigits) {
  const Tensor tenths = full({1 << 21, 2}, 0.1);
  EXPECT_TRUE(holds(tenths.sum(), {0.1 * (1 << 22)}, 1e-6));
  EXPECT_TRUE(holds(tenths.mean(0), {0.1, 0.1}, 1e-6));
  const Tensor many = ones({100000}, {float16});
  EXPECT_TRUE(holds(many.mean(), {1}));
  EXPECT_TRUE(holds(many.logsumexp(0), {1 + std::log(1e5)}, 1e-3));
  const Tensor offset = list({10000, 10002}).reshape({2, 1});
  EXPECT_TRUE(holds(offset.var(), {2}));
  EXPECT_TRUE(holds(batch_norm(offset, {}, {}, {}, {}), {-1, 1}, 1e-5));
}

TEST(Dropout, DropsItsShareAndScalesTheRest) {
  manual_seed(1);
  const Tensor x = ones({100000}).requires_grad_();
  const Tensor y = dropout(x, 0.75);
  EXPECT_TRUE(are_close(y, 4 * (y != 0)));
  EXPECT_NEAR(y.mean().item<double>(), 1, 0.02);
  EXPECT_TRUE(are_close(slope(y, x), y));
  EXPECT_FALSE(are_close(dropout(x, 0.75), y));
}

TEST(Attention, MemoryGrowsLinearlyWithLength) {
  const auto peak_bytes = [](std::int64_t length) {
    const Tensor x = randn({length, 4}).requires_grad_();
    reset_peak_memory();
    const std::size_t before = memory_stats().live_bytes;
    scaled_dot_product_attention(x, x, x, {.is_causal = true}).sum().backward();
    return static_cast<double>(memory_stats().peak_bytes - before);
  };
  EXPECT_LT(peak_bytes(2048), 5 * peak_bytes(512));
}

TEST(Promotion, FollowsPyTorch) {
  const auto many = [](Dtype dtype) { return ones({2}, {dtype}); };
  const auto lone = [](Dtype dtype) { return ones({}, {dtype}); };
  const std::vector<std::pair<Tensor, Dtype>> results = {
      {many(boolean) + many(uint8), uint8},
      {many(uint8) + many(int32), int32},
      {many(int64) + many(float16), float16},
      {many(float16) + many(bfloat16), float32},
      {many(float32) + many(float64), float64},
      {many(float32) + lone(float64), float32},
      {many(int32) + lone(int64), int32},
      {many(int32) + lone(float64), float64},
      {lone(float32) + lone(float64), float64},
      {many(uint8) + 1, uint8},
      {lone(int32) + 1, int32},
      {many(boolean) + 1, int64},
      {many(int64) * 0.5, float32},
      {many(float16) * 0.5, float16},
      {lone(float16) * 0.5, float16},
      {many(int64) / many(int64), float32},
      {exp(many(int32)), float32},
      {floor(many(int32)), int32},
      {many(int32).pow(4), int32},
      {many(int32).pow(0.5), float32},
      {many(int32).pow(2.0), float32},
      {many(boolean).pow(true), boolean},
      {many(boolean) + true, boolean},
      {false * lone(boolean), boolean},
      {many(boolean) - true, int64},
      {many(uint8) + true, uint8},
      {lone(float16).pow(0.1), float16},
      {lerp(lone(float16), lone(float16), 0.1), float16},
      {many(bfloat16).sum(), bfloat16},
      {pow(many(uint8), many(int64)), int64},
      {many(boolean).sum(), int64},
      {many(uint8).max(), uint8},
      {where(many(boolean), many(int32), many(float64)), float64},
      {masked_fill(many(int32), many(boolean), 2.0), int32},
      {cat({many(int64), many(float16)}), float16},
      {many(float32).add_(many(float64)), float32}};
  for (std::size_t row = 0; row < results.size(); ++row) {
    EXPECT_EQ(to_string(results[row].first.dtype()), to_string(results[row].second)) << row;
  }
}

TEST(Promotion, IntegersStayExact) {
  constexpr std::int64_t large = (std::int64_t{1} << 60) + 1;
  const Tensor x = zeros({1}, {int64}) + large;
  for (const Tensor& same : {x.sum(), x.max(), floor(x), ceil(x), round(x), x.pow(1), abs(-x)}) {
    EXPECT_EQ(same.item<std::int64_t>(), large);
  }
  EXPECT_EQ(list({3}, int64).pow(39).item<std::int64_t>(), 4052555153018976267);
  EXPECT_TRUE(holds(pow(list({2, 1, -1, -1, 0}, int64), list({-1, -3, -3, -2, 0}, int64)),
                    {0, 1, -1, 1, 1}));
  EXPECT_TRUE(holds(masked_fill(x, x > 0, 16777217.0), {16777217}));
  EXPECT_TRUE(holds(full({}, 200, {uint8}) < 300, {1}));
}

TEST(Promotion, IntegersStayExactInPlaceAndAsFillers) {
  constexpr std::int64_t large = (std::int64_t{1} << 53) + 1;
  const auto one = [](std::int64_t value) { return full({1}, value, {int64}); };
  const Tensors results{one(large),
                        one(0).add_(large),
                        one(0).add_(one(1), large),
                        one(1).mul_(large),
                        one(0).fill_(large),
                        one(0).clamp_(large, large + 2),
                        one(large + 2).clamp_(0, large),
                        masked_fill(one(0), one(0) == 0, large),
                        pad(one(0), {1, -1}, large)};
  for (std::size_t row = 0; row < results.size(); ++row) {
    EXPECT_EQ(results[row].item<std::int64_t>(), large) << row;
  }
  EXPECT_TRUE(holds(one(3).mul_(2.0), {6}));
  EXPECT_TRUE(holds(ones({1}) * std::numeric_limits<std::uint64_t>::max(), {0x1p64}));
}

TEST(Promotion, BooleansStayBooleanInPlace) {
  EXPECT_TRUE(holds(list({0, 1}, boolean).add_(true), {1, 1}));
  EXPECT_TRUE(holds(list({0, 1}, boolean).mul_(true), {0, 1}));
  EXPECT_TRUE(holds(list({0, 1}, boolean).mul_(false), {0, 0}));
}

TEST(Promotion, AComparisonRoundsTheNumberAsTheTensorWas) {
  for (const Dtype dtype : {float16, bfloat16, float32}) {
    const Tensor x = list({0.1}, dtype);
    EXPECT_TRUE(holds(cat({x == 0.1, x <= 0.1, x >= 0.1, x == full({}, 0.1)}), {1, 1, 1, 1}));
    EXPECT_TRUE(holds(cat({x != 0.1, x < 0.1, x > 0.1}), {0, 0, 0}));
  }
}

TEST(Promotion, ArithmeticDoesNotRoundTheNumber) {
  const auto scalar = [](double value) { return full({}, value, {float16}); };
  EXPECT_TRUE(holds(scalar(0x1p12).mul_(0x1p-26) * 0x1p14, {1}));
  EXPECT_TRUE(holds(scalar(0).add_(scalar(0x1p-10), 0x1p20), {0x1p10}));
  EXPECT_TRUE(holds(scalar(0).lerp_(scalar(0x1p12), 0x1p-26) * 0x1p14, {1}));
  EXPECT_TRUE(holds(lerp(scalar(0), ones({1}, {float64}), 0.1), {0.1}));
  EXPECT_TRUE(holds(scalar(-1).pow(2049), {-1}));
}

TEST(View, SharesMemoryOrFails) {
  const Tensor x = list({1, 2, 3, 4, 5, 6});
  const Tensor y = x.clone();
  y.view({2, -1}).select(0, 1).mul_(2);
  EXPECT_TRUE(holds(y, {1, 2, 3, 8, 10, 12}));
  EXPECT_TRUE(holds(slope(y, x), {1, 1, 1, 2, 2, 2}));
  EXPECT_ERROR(y.view({4}), "view:", "[6]", "[4]");
  EXPECT_ERROR(y.view({2, 3}).transpose(0, 1).view({6}), "view:", "[3, 2]", "[1, 3]", "reshape()");

  // A convolution leaves the channels last in memory, where reshape() would copy.
  const Tensor images = conv2d(ones({1, 1, 2, 2}), ones({2, 1, 1, 1}));
  EXPECT_ERROR(images.view({-1}), "view:", "contiguous()");
  images.view({2, 4}).select(0, 1).fill_(3);
  EXPECT_TRUE(holds(images, {1, 1, 1, 1, 3, 3, 3, 3}));
}

TEST(Gather, HasTheShapeOfItsIndex) {
  const Tensor x = list({1, 2, 3, 4, 5, 6, 7, 8, 9});
  const Tensor square = x.view({3, 3});
  const Tensor one_row = gather(square, 1, tensor({2, 0, 2, 2}, {1, 4}, {int64}));
  EXPECT_TRUE(are_close(one_row, tensor({3, 1, 3, 3}, {1, 4})));
  EXPECT_TRUE(holds(slope(one_row, x), {1, 0, 3, 0, 0, 0, 0, 0, 0}));
  EXPECT_TRUE(are_close(gather(square, -2, tensor({2, 0, 1, 1}, {2, 2}, {int32})),
                        tensor({7, 2, 4, 5}, {2, 2})));
  EXPECT_ERROR(gather(square, 1, zeros({4, 1}, {int64})), "gather:", "[4, 1]", "[3, 3]");
  EXPECT_ERROR(gather(square, 1, arange(2)), "gather:", "[3, 3]", "[2]");
  EXPECT_ERROR(gather(x, 0, arange(10)), "gather:", "index 9");
}

TEST(Promotion, EachGradientHasTheDtypeOfItsInput) {
  const Tensor narrow = list({2, 3});
  const Tensor wide = list({5}, float64);
  (cat({narrow * wide, narrow}).sum() + wide.select(0, 0) * narrow.sum()).backward();
  EXPECT_EQ(narrow.grad().dtype(), float32);
  EXPECT_EQ(wide.grad().dtype(), float64);
  EXPECT_TRUE(holds(narrow.grad(), {11, 11}));
  EXPECT_TRUE(holds(wide.grad(), {10}));
}

TEST(BadInput, ToElementWiseOps) {
  const Tensor x = ones({2, 3});
  EXPECT_ERROR(x + ones({2}), "add:", "[2, 3]", "[2]");
  EXPECT_ERROR(x < ones({2}), "lt:", "[2, 3]", "[2]");
  EXPECT_ERROR(x * Tensor(), "mul:", "undefined");
  EXPECT_ERROR(-(x > 0), "neg:", "boolean");
  EXPECT_ERROR((x > 0) - (x > 1), "sub:", "boolean");
  EXPECT_ERROR(where(x, x, x), "where:", "float32");
  EXPECT_ERROR(masked_fill(x, ones({2}) > 0, 0), "masked_fill:", "[2, 3]", "[2]");
  EXPECT_ERROR(dropout(x, 1.5), "dropout:", "1.5");
  EXPECT_ERROR(ones({3}).add_(x), "add_:", "[2, 3]", "[3]");
  EXPECT_ERROR(arange(3).mul_(0.5), "mul_:", "float32", "int64");
  EXPECT_ERROR(arange(3).fill_(nan), "fill_:", "nan", "int64");
  EXPECT_ERROR(zeros({1}, {uint8}).fill_(256), "fill_:", "256", "uint8");
  EXPECT_ERROR(masked_fill(x.to(int32), x > 0, -inf), "masked_fill:", "-inf", "int32");
  EXPECT_ERROR(ones({1}).expand({3}).add_(1), "add_:", "expanded");
}

TEST(BadInput, ToViewsAndReductions) {
  const Tensor x = ones({2, 3});
  EXPECT_ERROR(x.flatten(1, 0), "flatten:", "[2, 3]");
  EXPECT_ERROR(x.split(0), "split:", "not 0");
  EXPECT_ERROR(x.split_with_sizes({1, 1}, 1), "split:", "add up to 2", "[2, 3]");
  EXPECT_ERROR(x.sum(2), "sum:", "[2, 3]", "dimension 2");
  EXPECT_ERROR(x.sum({1, -1}), "sum:", "[1, -1]");
  EXPECT_ERROR(ones({0, 3}).max(0), "max:", "[0, 3]");
  EXPECT_ERROR(arange(3).mean(), "mean:", "int64");
  EXPECT_ERROR(softmax(x, -3), "softmax:", "dimension -3");
  EXPECT_ERROR(cat({}), "cat:", "at least one");
  EXPECT_ERROR(cat({x, ones({2, 2})}), "cat:", "[2, 3]", "[2, 2]");
  EXPECT_ERROR(stack({x, ones({3})}), "stack:", "[2, 3]", "[3]");
  EXPECT_ERROR(stack({x, x}, 3), "stack:", "[2, 3]", "3");
  EXPECT_ERROR(pad(x, {1}), "pad:", "[2, 3]");
  EXPECT_ERROR(pad(x, {-2, -2}), "pad:", "-2", "[2, 3]");
}

TEST(BadInput, ToIndexingAndLosses) {
  const Tensor x = ones({2, 3});
  EXPECT_ERROR(index_select(x, 0, arange(3)), "index_select:", "index 2", "size 2");
  EXPECT_ERROR(index_select(x, 0, ones({1})), "index_select:", "float32");
  EXPECT_ERROR(index_add(x, 0, arange(1), x), "index_add:", "[2, 3]", "[1, 3]");
  EXPECT_ERROR(index_add(x, 0, arange(2) + 1, x), "index_add:", "index 2");
  EXPECT_ERROR(take_along_dim(x, arange(2), 0), "take_along_dim:", "[2, 3]", "[2]");
  EXPECT_ERROR(embedding(arange(1) - 1, x), "embedding:", "index -1");
  EXPECT_ERROR(cross_entropy(x, arange(2) + 2), "cross_entropy:", "index 3", "size 3");
  EXPECT_ERROR(cross_entropy(x, arange(3)), "cross_entropy:", "[2, 3]", "[3]");
  EXPECT_ERROR(cross_entropy(x, arange(2), {.label_smoothing = 2}), "cross_entropy:", "not 2");
  EXPECT_ERROR(mse_loss(ones({2, 1}), ones({2})), "mse_loss:", "[2, 1]", "[2]");
}

TEST(BadInput, ToLayers) {
  const Tensor x = ones({2, 3});
  const Tensor image = ones({1, 2, 4, 4});
  const Tensor filters = ones({2, 2, 3, 3});
  EXPECT_ERROR(matmul(x, x), "matmul:", "[2, 3] and [2, 3]");
  EXPECT_ERROR(matmul(ones({2, 1, 1}), ones({3, 1, 1})), "matmul:", "[2]", "[3]");
  EXPECT_ERROR(matmul(x, ones({3}, {float64})), "matmul:", "float32", "float64");
  EXPECT_ERROR(linear(x, x, ones({3})), "linear:", "bias", "[3]", "[2]");
  EXPECT_ERROR(conv1d(x, filters), "conv1d:", "[2, 3]");
  EXPECT_ERROR(conv2d(image, filters, {}, {.groups = 2}), "conv2d:", "[2, 2, 3, 3]", "2 groups");
  EXPECT_ERROR(conv2d(image, filters, {}, {.stride = 0}), "conv2d:", "stride", "(0, 0)");
  EXPECT_ERROR(conv2d(image, filters, {}, {.dilation = 2}), "conv2d:", "spans 5", "[1, 2, 4, 4]");
  EXPECT_ERROR(conv_transpose2d(image, filters, {}, {.output_padding = 1}),
               "conv_transpose2d:", "output_padding 1");
  EXPECT_ERROR(max_pool2d(x, 2), "max_pool2d:", "[2, 3]");
  EXPECT_ERROR(avg_pool2d(image, 2, {.padding = 2}), "avg_pool2d:", "(2, 2)");
  EXPECT_ERROR(adaptive_avg_pool2d(image, 0), "adaptive_avg_pool2d:", "(0, 0)");
  EXPECT_ERROR(layer_norm(x, {2}), "layer_norm:", "[2, 3]", "[2]");
  EXPECT_ERROR(group_norm(x, 2), "group_norm:", "[2, 3]", "2 groups");
  EXPECT_ERROR(batch_norm(ones({1, 3}), {}, {}, {}, {}), "batch_norm:", "[1, 3]");
  EXPECT_ERROR(batch_norm(x, {}, {}, {}, {}, {.training = false}), "batch_norm:", "undefined");
  EXPECT_ERROR(scaled_dot_product_attention(x, ones({2, 2}), x), "attention:", "[2, 3]", "[2, 2]");
  EXPECT_ERROR(scaled_dot_product_attention(x, x, x, {.mask = x}), "attention:", "mask", "[2, 3]");
}

TEST(SpecialValues, ANumberIsNotRoundedToAHalfPrecisionScalarsDtype) {
  const Tensor x = full({}, 1024, {.dtype = Dtype::float16, .requires_grad = true});
  const Tensor y = x / 131072;
  y.backward();
  EXPECT_EQ(y.item<double>(), 0x1p-7);
  EXPECT_EQ(x.grad().item<double>(), 0x1p-17);
}

TEST(SpecialValues, ANumberIsAnythingThatConvertsToOne) {
  enum Unscoped { two = 2 };
  EXPECT_EQ((arange(2) * two).dtype(), Dtype::int64);
  EXPECT_EQ((std::integral_constant<int, 3>() * ones({})).item<int>(), 3);
}

}  // namespace
}  // namespace lockstep::test
