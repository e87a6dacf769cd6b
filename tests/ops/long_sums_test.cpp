// Sums of very many float32 terms, against the same op in float64. Most terms are equal, since
// rounding errors then add up rather than cancel.
#include <functional>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/memory.h>
#include <lockstep/array/threads.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/base/scoped.h>

#include "ops/close.h"
#include "ops/table.h"
#include "support/devices.h"

namespace lockstep::test {
namespace {

using OpOfMany = std::function<Tensor(const Tensors&)>;
using Filler = Tensor (*)(const Shape&);

Tensor tenths_after_a_one(const Shape& shape) {
  Tensor values = full(shape, 0.1);
  values.view({-1}).select(0, 0).fill_(1);
  return values;
}

/// Shows a term that is lost or out of place, which equal terms would hide.
Tensor seeded_noise(const Shape& shape) { return randn(shape, Generator(shape.numel())); }

/// The output, and then the gradient of each input.
Tensors results_of(const std::vector<Shape>& shapes, const OpOfMany& op, Filler fill, Dtype dtype,
                   Device where) {
  Tensors inputs;
  for (const Shape& shape : shapes) {
    inputs.push_back(fill(shape).to(dtype).to(where).requires_grad_());
  }
  const Tensor output = op(inputs);
  Tensors results = gradients({output}, inputs, {fill(output.shape()).to(dtype).to(where)});
  results.insert(results.begin(), output);
  return results;
}

/// Whether each result's error is within `tolerance` of its largest element.
testing::AssertionResult is_accurate(Device where, const std::vector<Shape>& shapes,
                                     const OpOfMany& op, double tolerance,
                                     Filler fill = tenths_after_a_one) {
  const Tensors found = results_of(shapes, op, fill, Dtype::float32, where);
  const Tensors exact = results_of(shapes, op, fill, Dtype::float64, Device());
  for (std::size_t i = 0; i < found.size(); ++i) {
    const auto error =
        (abs(found[i].to(Device()) - exact[i]).max() / abs(exact[i]).max()).item<double>();
    if (!(error <= tolerance) || found[i].dtype() != Dtype::float32) {
      return testing::AssertionFailure() << "result " << i << ", of " << to_string(found[i].dtype())
                                         << ", has a relative error of " << error;
    }
  }
  return testing::AssertionSuccess();
}

Tensor product_of(const Tensors& x) { return matmul(x[0], x[1]); }
Tensor attention_of(const Tensors& x) { return scaled_dot_product_attention(x[0], x[1], x[2]); }

TEST(DeviceLongSums, InPooling) {
  const auto to_one = [](const Tensors& x) { return adaptive_avg_pool2d(x[0], 1); };
  const auto halves = [](const Tensors& x) { return avg_pool2d(x[0], {128, 256}, {.padding = 1}); };
  EXPECT_TRUE(is_accurate(device(0), {{1, 1, 256, 256}}, to_one, 2e-7));
  EXPECT_TRUE(is_accurate(device(0), {{1, 2, 256, 256}}, halves, 2e-7));
  EXPECT_TRUE(is_accurate(device(0), {{2, 300, 9, 9}}, to_one, 2e-7, seeded_noise));
}

TEST(DeviceLongSums, InTheGradientOfAPixelUnderManyWindows) {
  for (const auto pool : {adaptive_avg_pool2d, adaptive_max_pool2d}) {
    const auto enlarged = [&](const Tensors& x) { return pool(x[0], 128); };
    EXPECT_TRUE(is_accurate(device(0), {{1, 1, 1, 1}}, enlarged, 2e-7));
  }
}

TEST(DeviceLongSums, InProducts) {
  constexpr std::int64_t k = 200'003;
  EXPECT_TRUE(is_accurate(device(0), {{k}, {k}}, product_of, 1.5e-5));
  EXPECT_TRUE(is_accurate(device(0), {{2, k}, {k, 2}}, product_of, 1.5e-5));
}

TEST(DeviceLongSums, ProductsInPiecesLoseNoTerm) {
  constexpr std::int64_t k = 17'001;
  const auto layer = [](const Tensors& x) { return linear(x[0], x[1], x[2]); };
  for (const std::int64_t m : {1, 3, 5}) {
    EXPECT_TRUE(is_accurate(device(0), {{m, k}, {4, k}, {4}}, layer, 1e-5, seeded_noise)) << m;
  }
  EXPECT_TRUE(is_accurate(device(0), {{k, 5}, {4, 5}, {4}}, layer, 1e-5, seeded_noise));
  EXPECT_TRUE(is_accurate(device(0), {{2, 1, 2, k}, {2, k, 2}}, product_of, 1e-5, seeded_noise));
  const Tensor narrow = ones({3 << 13}, {Dtype::bfloat16, device(0)});
  EXPECT_TRUE(holds(matmul(narrow, narrow), {3 << 13}));
}

TEST(DeviceLongSums, InTheGradientOfARowThatIsPickedOften) {
  const auto padding = [](const Tensors& x) {
    return embedding(ones({50'000}, {Dtype::int64, x[0].device()}), x[0]);
  };
  const auto into_one = [](const Tensors& x) {
    return index_add(x[0], 0, ones({50'000}, {Dtype::int64, x[0].device()}), x[1]);
  };
  EXPECT_TRUE(is_accurate(device(0), {{2, 3}}, padding, 2e-7));
  EXPECT_TRUE(is_accurate(device(0), {{2}, {50'000}}, into_one, 2e-7));
}

TEST(DeviceLongSums, InRowsThatAreNormalised) {
  constexpr std::int64_t n = 1 << 19;
  const auto accurate = [](const OpOfMany& op) {
    return is_accurate(device(0), {{1, n}}, op, 2e-6);
  };
  EXPECT_TRUE(accurate([](const Tensors& x) { return softmax(x[0], 1); }));
  EXPECT_TRUE(accurate([](const Tensors& x) { return log_softmax(x[0], 1); }));
  EXPECT_TRUE(accurate([](const Tensors& x) { return rms_norm(x[0] - 0.3, {n}, {}, 1e-6); }));
}

TEST(DeviceLongSums, AttentionInChunksLosesNoTerm) {
  EXPECT_TRUE(
      is_accurate(device(0), {{8300, 2}, {3, 2}, {3, 2}}, attention_of, 1e-5, seeded_noise));
  EXPECT_TRUE(
      is_accurate(device(0), {{3, 2}, {700, 2}, {700, 2}}, attention_of, 1e-5, seeded_noise));
}

TEST(DeviceReductions, ReadNarrowDtypesWithNoWideCopy) {
  using enum Dtype;
  constexpr std::int64_t rows = 512;
  constexpr std::int64_t columns = 128;
  for (const Dtype dtype : {boolean, uint8, int32, float16, bfloat16}) {
    const Tensor x = zeros({rows, columns}, {dtype, device(0)});
    x.slice(0, 3, 8).select(1, 5).fill_(1);
    synchronize(device(0));
    reset_peak_memory(device(0));
    const std::size_t before = memory_stats(device(0)).live_bytes;
    EXPECT_TRUE(holds(x.sum(), {5}));
    EXPECT_TRUE(holds(x.sum(0).slice(0, 4, 7), {0, 5, 0}));
    EXPECT_TRUE(holds(x.max(), {1}));
    EXPECT_TRUE(holds(x.argmax(), {3 * columns + 5}));
    if (is_floating(dtype)) {
      EXPECT_TRUE(holds(x.mean(), {5.0 / (rows * columns)}));
      EXPECT_TRUE(holds(x.var() * 1024, {5120.0 / (rows * columns)}, 1e-3));
    }
    // A GPU needs some scratch memory for partial results. A wide copy would be at least twice
    // this.
    const std::size_t copy_bytes = x.numel() * (is_floating(dtype) ? 4 : 8);
    EXPECT_LT(memory_stats(device(0)).peak_bytes - before, copy_bytes / 2) << to_string(dtype);
  }
}

TEST(DeviceReductions, SquaresOfLargeValuesDoNotOverflow) {
  for (const Dtype dtype : {Dtype::float32, Dtype::bfloat16}) {
    const Tensor x = tensor({0x1p63, -0x1p63, 0x1p63, -0x1p63, 0x1p127, 0x1p127, 0x1p127, 0x1p127},
                            {2, 4}, {dtype, device(0)});
    EXPECT_TRUE(holds(x.var(1, false, 0), {0x1p126, 0}));
    EXPECT_TRUE(holds(x.transpose(0, 1).contiguous().var(0, false, 0), {0x1p126, 0}));
    const Tensor squares = zeros({}, {Dtype::float64, device(0)});
    detail::add_sum_of_squares("test", squares, x.select(0, 1));
    EXPECT_TRUE(holds(squares, {0x1p256}));
  }
  // The mean is no float32, and rounding it would double the variance.
  EXPECT_TRUE(holds(tensor({0x1p27, 0x1p27 + 16}, {2}, {.device = device(0)}).var(), {128}));
}

TEST(LongSums, InProductsOfTiles) {
  constexpr std::int64_t k = 1 << 19;
  EXPECT_TRUE(is_accurate({}, {{4, k}, {k, 2}}, product_of, 5e-6));
}

TEST(LongSums, InAttention) {
  constexpr std::int64_t many = 1 << 16;
  const auto of_values = [](const Tensors& x) {
    const Tensor query = ones({x[0].size(0) == 2 ? many : 2, 1}, options_like(x[0]));
    return scaled_dot_product_attention(query, x[0].detach(), x[0]);
  };
  EXPECT_TRUE(is_accurate({}, {{many, 1}}, of_values, 1e-5));  // Many keys.
  EXPECT_TRUE(is_accurate({}, {{2, 1}}, of_values, 3e-6));     // Many queries.
}

TEST(LongSums, InDepthwiseConvolution) {
  const auto depthwise = [](const Tensors& x) { return conv2d(x[0], x[1], {}, {.groups = 2}); };
  EXPECT_TRUE(is_accurate({}, {{2, 2, 250, 250}, {2, 1, 2, 2}}, depthwise, 5e-6));
  EXPECT_TRUE(is_accurate({}, {{2, 2, 20, 20}, {2, 1, 2, 2}}, depthwise, 2e-6, seeded_noise));
  EXPECT_TRUE(is_accurate({}, {{1, 2, 200, 200}, {2, 1, 200, 200}}, depthwise, 2e-7));
}

TEST(LongSums, GradientsOfFiltersLoseNoTerm) {
  const auto convolved = [](const Tensors& x) { return conv2d(x[0], x[1]); };
  // im2col takes one image at a time, and there are more than a RunningSum adds in float32.
  EXPECT_TRUE(is_accurate({}, {{130, 1, 39, 39}, {1, 1, 18, 18}}, convolved, 1e-5, seeded_noise));
  // Winograd's kernel sums these in halves.
  EXPECT_TRUE(is_accurate({}, {{40, 8, 102, 102}, {8, 8, 3, 3}}, convolved, 1e-5, seeded_noise));
}

TEST(LongSums, ARunningSumDoesNotDrift) {
  const Tensor sum = ones({2});
  detail::RunningSum running("test", sum);
  for (int term = 0; term < 10'000; ++term) {
    sum.add_(0.1);
    running.count_addition();
  }
  running.finish();
  EXPECT_TRUE(holds(sum, {1000, 1000}, 2e-6));
}

TEST(LongSums, ALargeTableIsSummedSliceBySlice) {
  const auto looked_up = [](const Tensors& x) {
    return embedding(randint(0, 100, {4100}, Generator(1)), x[0]);
  };
  EXPECT_TRUE(is_accurate({}, {{100, 1001}}, looked_up, 2e-7, seeded_noise));
}

TEST(LongSums, HaveTheSameBitsOnAnyNumberOfThreads) {
  const detail::OnExit restore([before = num_threads()] { set_num_threads(before); });
  const detail::cpu::FixedSums fixed;
  const auto on_threads = [](int threads) {
    set_num_threads(threads);
    const Tensor a = seeded_noise({8, 40'000});
    const Tensor b = a.transpose(0, 1);
    return Tensors{matmul(a, b), matmul(a.select(0, 0), b), a.var(1), b.contiguous().var(0),
                   a.to(Dtype::bfloat16).mean(1)};
  };
  EXPECT_TRUE(are_close(on_threads(3), on_threads(1)));
}

}  // namespace
}  // namespace lockstep::test
