// What the table of ops cannot show of the composed ops: refusals, random draws and costs.
#include <lockstep/lockstep.h>

#include "ops/close.h"
#include "support/expect.h"

// A program may have written these itself. Its own must stay the ones that it calls.
namespace with_own_ops {
using namespace lockstep;
int conv3d(const Tensor& /*x*/, const Tensor& /*weight*/, const Tensor& /*bias*/ = {}) { return 1; }
int normalize(const Tensor& /*x*/) { return 2; }
int one_hot(const Tensor& /*ids*/, int /*classes*/) { return 3; }
int operator+=(Tensor& /*x*/, const Tensor& /*y*/) { return 4; }

TEST(OwnOps, StayUnambiguous) {
  Tensor x = ones({1});
  EXPECT_EQ(conv3d(x, x), 1);
  EXPECT_EQ(normalize(x), 2);
  EXPECT_EQ(one_hot(x, 3), 3);
  EXPECT_EQ(x += x, 4);
  EXPECT_EQ(log2(8.0), 3);
}
}  // namespace with_own_ops

namespace lockstep::test {
namespace {

Tensor whole_numbers(const std::vector<double>& values) {
  return tensor(values, {std::ssize(values)}, {Dtype::int64});
}

TEST(ComposedOps, RefuseByNameAndValue) {
  const Tensor x = ones({2, 3});
  EXPECT_ERROR(remainder(arange(3), 0), "remainder", "zero");
  EXPECT_ERROR(einsum("ij,jk->ik", {x, x}), "einsum", "ij,jk->ik", "[2, 3]");
  EXPECT_ERROR(einsum("ij->ii", {x}), "einsum", "'i'");
  EXPECT_ERROR(einsum("i1", {x}), "einsum", "letter");
  EXPECT_ERROR((x[{0, 0, 0}]), "too many", "[2, 3]");
  // Merged with the first, this index would be one of the second row.
  EXPECT_ERROR((x[{whole_numbers({0}), whole_numbers({3})}]), "index 3", "size 3");
  EXPECT_ERROR(x[ones({3}) > 0], "mask", "[3]");
  EXPECT_ERROR(x.index_put_({0}, ones({2})), "index_put_", "[2]", "[3]");
  EXPECT_ERROR(x.scatter(1, whole_numbers({3}).unsqueeze(0), 1), "scatter", "index 3");
  EXPECT_ERROR(x.topk(4), "topk", "4");
  EXPECT_ERROR(pad(x, {3, 0}, PaddingMode::reflect), "pad", "3");
  EXPECT_ERROR(fft(x), "fft", "pairs", "[2, 3]");
  EXPECT_ERROR(interpolate(ones({1, 1, 2}), {}), "interpolate", "scale_factor");
  EXPECT_ERROR(conv1d(ones({1, 1, 4}), ones({1, 1, 3}), {}, {.stride = 2, .same_padding = true}),
               "conv1d", "stride");
  EXPECT_ERROR(multinomial(tensor({1, 0}, {2}), 2), "multinomial", "fewer than 2");
  EXPECT_ERROR(multinomial(tensor({1, -1}, {2}), 1), "multinomial", "-1");
  EXPECT_ERROR(arange(0, 3, -1), "arange", "-1");
}

TEST(ComposedOps, PaddingShowsTheListedElementsInEitherLayout) {
  struct Case {
    PaddingMode mode;
    std::vector<std::int64_t> widths;
    std::vector<double> columns;
    std::vector<double> rows;
  };
  using enum PaddingMode;
  const Tensor planes = randn({2, 5, 3, 4}, {Dtype::float64}).requires_grad_();
  const Tensor pixels = planes.permute({0, 2, 3, 1}).contiguous().permute({0, 3, 1, 2});
  for (const auto& [mode, widths, columns, rows] : std::vector<Case>{
           {reflect, {3, 2, 2, 2}, {3, 2, 1, 0, 1, 2, 3, 2, 1}, {2, 1, 0, 1, 2, 1, 0}},
           {reflect, {-3, 2, 1, -1}, {3, 2, 1}, {1, 0, 1}},
           {replicate, {2, 1, -4, 3}, {0, 0, 0, 1, 2, 3, 3}, {2, 2}},
           {circular, {4, 1, 1, 2}, {0, 1, 2, 3, 0, 1, 2, 3, 0}, {2, 0, 1, 2, 0, 1}},
           {circular, {-1, 2, 2, -1}, {1, 2, 3, 1, 2}, {0, 1, 0, 1}}}) {
    const Tensor expected =
        index_select(index_select(planes, 3, whole_numbers(columns)), 2, whole_numbers(rows));
    const Tensor weights = randn(expected.shape(), {Dtype::float64});
    const auto slope = [&](const Tensor& padded) {
      return grad({(padded * weights).sum()}, {planes}, {.retain_graph = true})[0];
    };
    for (const Tensor& images : {planes, pixels}) {
      const Tensor found = pad(images, widths, mode);
      ASSERT_EQ(found.shape(), expected.shape());
      EXPECT_TRUE(allclose(found, expected, {.rtol = 0, .atol = 0}));
      EXPECT_TRUE(allclose(slope(found), slope(expected), {.rtol = 0, .atol = 1e-12}));
    }
  }
}

TEST(ComposedOps, TheLastOfRepeatedIndicesIsKeptAndGetsTheGradient) {
  const Tensor values = tensor({1, 2, 3}, {3}).requires_grad_();
  const Tensor result = zeros({3}).index_put_({whole_numbers({1, 0, 1})}, values);
  EXPECT_TRUE(holds(result, {2, 3, 0}));
  result.sum().backward();
  EXPECT_TRUE(holds(values.grad(), {0, 1, 1}));
}

TEST(ComposedOps, AScatteredProductWithAZeroHasOnlyAFirstDerivative) {
  const Tensor source = tensor({0, 2, 3, 0, 0}, {5}).requires_grad_();
  const Tensor product =
      ones({2}).scatter_reduce(0, whole_numbers({0, 0, 0, 1, 1}), source, ScatterReduction::prod);
  const Tensor slope = grad({product.sum()}, {source}, {.create_graph = true})[0];
  EXPECT_TRUE(holds(slope, {6, 0, 0, 0, 0}));
  EXPECT_ERROR(slope.sum().backward(), "scatter_reduce", "twice");
}

TEST(ComposedOps, CompoundAssignmentChangesEveryHandle) {
  Tensor x = arange(1.0, 3.0);
  const Tensor same = x;
  ((x += 1) *= x.clone() * 0 + 3) -= 2;
  x /= 2;
  EXPECT_TRUE(holds(same, {2, 3.5}));
}

TEST(ComposedOps, DrawsFollowTheirWeights) {
  const Generator generator(1);
  constexpr std::int64_t draws = 20'000;
  const Tensor weights = tensor({1, 0, 3, 4}, {4});
  const auto shares = [=](const Tensor& places) { return bincount(places, 4) / draws; };
  EXPECT_TRUE(
      holds(shares(multinomial(weights, draws, true, generator)), {0.125, 0, 0.375, 0.5}, 0.01));
  const Tensors picks = multinomial(weights.expand({draws, 4}), 2, false, generator).unbind(1);
  EXPECT_TRUE((picks[0] != picks[1]).all().item<bool>());
  EXPECT_TRUE(holds(shares(picks[0]), {0.125, 0, 0.375, 0.5}, 0.01));
  EXPECT_TRUE(holds(shares(picks[1]), {0.2, 0, 3.0 / 56 + 0.375, 1.0 / 14 + 0.3}, 0.01));
  EXPECT_TRUE(holds(bernoulli((weights / 4).expand({draws, 4}), generator).mean(0),
                    {0.25, 0, 0.75, 1}, 0.01));
}

TEST(ComposedOps, DropoutOfAttentionAndOfChannelsKeepsTheMean) {
  manual_seed(1);
  const Tensor x = ones({4000, 2, 1});
  const Tensor mixed = scaled_dot_product_attention(x, x, x, {.dropout_p = 0.5});
  EXPECT_TRUE(holds(bincount(mixed.flatten().to(Dtype::int64)) / 8000, {0.25, 0.5, 0.25}, 0.02));
  const Tensor channels = dropout2d(ones({100, 40, 2, 2}), 0.25);
  EXPECT_TRUE(equal(channels.max({2, 3}), channels.min({2, 3})));
  EXPECT_TRUE(holds(channels.mean(), {1}, 0.02));
}

TEST(ComposedOps, RotaryAnglesFallWithTheirPlace) {
  EXPECT_TRUE(holds(rotary_angles(whole_numbers({0, 2}), 4, 100), {0, 0, 2, 0.2}, 1e-6));
}

TEST(ComposedOps, StepsOfASequenceShareOneGradient) {
  const Tensor sequence = ones({64, 1024}).requires_grad_();
  Tensor loss = zeros({});
  for (int step = 0; step < 64; ++step) loss = loss + step * sequence.select(0, step).sum();
  // A select that padded its gradient with zeros would need a second whole beside the sum.
  reset_peak_memory();
  const std::size_t before = memory_stats().live_bytes;
  loss.backward();
  EXPECT_LT(memory_stats().peak_bytes - before, Array(sequence).nbytes() * 3 / 2);
  EXPECT_TRUE(are_close(sequence.grad(), arange(64).unsqueeze(1).expand({64, 1024})));
}

}  // namespace
}  // namespace lockstep::test
