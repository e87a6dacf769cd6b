// What the table of ops is too small or too tame to reach: several blocks, both stages of a
// reduction, special values, and the kernels that are no op.
#include <cmath>

#include <lockstep/array/backend/compute.h>
#include <lockstep/lockstep.h>

#include "cuda/like_cpu.h"
#include "ops/table.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

using Inputs = const Tensors&;

/// The output and the gradients, from random inputs of these shapes.
void expect_op_like_cpu(const std::vector<Shape>& shapes, const std::function<Tensor(Inputs)>& op) {
  for (const Dtype dtype : {Dtype::float64, Dtype::float32}) {
    const auto compute = [&](Device where) {
      const Generator generator(7);
      const auto noise = [&](Shape shape) { return randn(shape, generator, {dtype}).to(where); };
      Tensors inputs;
      for (const Shape& shape : shapes) inputs.push_back(noise(shape).requires_grad_());
      const Tensor output = op(inputs);
      Tensors results = gradients({output}, inputs, {noise(output.shape())});
      results.push_back(output);
      return results;
    };
    EXPECT_TRUE(is_like_cpu(compute, dtype == Dtype::float64 ? 1e-11 : 1e-4))
        << "from " << shapes[0] << ", as " << to_string(dtype);
  }
}

Tensor ids_beside(const Tensor& other, Shape shape, std::int64_t limit) {
  return randint(0, limit, shape, Generator(1), other.device());
}

TEST(DeviceKernels, ReachEveryElementOfALargeArray) {
  expect_op_like_cpu({{37, 131}, {131}}, [](Inputs x) { return gelu(x[0]) * x[1]; });
  // More elements than the largest grid has threads.
  constexpr std::int64_t count = 2'200'000;
  EXPECT_EQ(arange(count, device(0)).sum().item<std::int64_t>(), count * (count - 1) / 2);
}

TEST(DeviceKernels, ReduceLongAndManyRowsAndColumns) {
  for (const Shape& shape : {Shape{2, 9001, 1}, {70, 531, 1}, {2, 131, 67}, {2, 4500, 3}}) {
    expect_op_like_cpu({shape}, [](Inputs x) { return x[0].sum(1); });
    expect_op_like_cpu({shape}, [](Inputs x) { return x[0].max(1) - x[0].min(1); });
  }
}

TEST(DeviceKernels, FindTheFirstOfEqualsAndTheFirstNan) {
  EXPECT_TRUE(is_like_cpu([](Device where) -> Tensors {
    const Tensor ties = randint(-3, 3, {3, 5000}, Generator(2), where);
    const Tensor reals = ties.to(Dtype::float32);
    reals.select(0, 1).slice(0, 700, 5000, 301).fill_(NAN);
    reals.select(0, 2).fill_(-INFINITY);
    return {ties.argmax(1),  ties.argmin(1), ties.max(1),  ties.sum(1),    reals.argmax(1),
            reals.argmin(1), reals.max(1),   reals.min(1), reals.argmax(0)};
  }));
}

TEST(DeviceKernels, SoftmaxAndLayerNormRowsOfEveryLength) {
  for (const Shape& shape : {Shape{40, 33}, {3, 256}, {35, 257}, {2, 1031}}) {
    const Shape row{shape[1]};
    expect_op_like_cpu({shape}, [](Inputs x) { return softmax(x[0], 1); });
    expect_op_like_cpu({shape}, [](Inputs x) { return log_softmax(x[0] * 30, 1); });
    expect_op_like_cpu({shape, row, row},
                       [&](Inputs x) { return layer_norm(x[0], row, x[1], x[2]); });
    expect_op_like_cpu({shape, row}, [&](Inputs x) { return rms_norm(x[0], row, x[1]); });
  }
  // More rows than the largest grid has blocks.
  expect_op_like_cpu({{8200, 2}}, [](Inputs x) { return softmax(x[0], 1); });
  expect_op_like_cpu({{259, 19}, {19}, {19}},
                     [](Inputs x) { return batch_norm(x[0], {}, {}, x[1], x[2]); });
}

TEST(DeviceKernels, ConvolveAndPoolLargerImages) {
  const Shape images{3, 4, 13, 11};
  expect_op_like_cpu({images}, [](Inputs x) { return max_pool2d(x[0], 3, {2, 1}); });
  expect_op_like_cpu({images}, [](Inputs x) { return avg_pool2d(x[0], 2, {3, 1}); });
  expect_op_like_cpu({images}, [](Inputs x) { return adaptive_avg_pool2d(x[0], {5, 17}); });
  expect_op_like_cpu({images, {6, 2, 3, 2}}, [](Inputs x) {
    return conv2d(x[0], x[1], {}, {.stride = {2, 3}, .padding = 2, .dilation = 2, .groups = 2});
  });
}

TEST(DeviceKernels, MultiplyBatchesThatNoOneStrideCovers) {
  expect_op_like_cpu({{2, 1, 4, 5, 7}, {3, 1, 7, 6}}, [](Inputs x) { return matmul(x[0], x[1]); });
  expect_op_like_cpu({{2, 9, 3, 8}, {2, 9, 3, 8}}, [](Inputs x) {
    return matmul(x[0].slice(3, 1, 6).transpose(1, 2), x[1].slice(3, 2, 7).permute({0, 2, 3, 1}));
  });
  expect_op_like_cpu({{2, 70, 3, 4}}, [](Inputs x) {
    const Tensor heads = x[0].transpose(1, 2);
    return scaled_dot_product_attention(heads, heads, heads, {.is_causal = true});
  });
}

TEST(DeviceKernels, AddScatteredValuesInTheCpusOrder) {
  EXPECT_TRUE(is_like_cpu([](Device where) -> Tensors {
    const Tensor rows = randn({300, 37}, Generator(3)).to(where);
    const Tensor ids = ids_beside(rows, {300}, 11);
    const Tensor table = ones({11, 37}, options_like(rows));
    return {index_add(table, 0, ids, rows),
            index_add(table.transpose(0, 1), 1, ids, rows.transpose(0, 1)),
            index_add(table.select(1, 0), 0, ids, rows.select(1, 5))};
  }));
}

TEST(DeviceKernels, ReportABadIndexOnceAndTouchNothing) {
  const Array table = Array::zeros({40}, Dtype::float32, device(0));
  const Array ones = Array::full({100}, 1, Dtype::float32, device(0));
  for (const int bad : {-1, 40}) {
    const Array ids = Array::full({100}, bad, Dtype::int64, device(0));
    detail::scatter_add_into("spread", table, ones, 0, ids);
    EXPECT_ERROR(synchronize(device(0)), "spread: index " + std::to_string(bad),
                 "is out of range for a dimension of size 40");
    EXPECT_EQ(table.to_vector<float>(), std::vector<float>(40, 0));
  }
}

TEST(DeviceKernels, ConvertBetweenAllDtypes) {
  using enum Dtype;
  const std::vector dtypes{boolean, uint8, int32, int64, float16, bfloat16, float32, float64};
  EXPECT_TRUE(is_like_cpu([&](Device where) {
    const Tensor values =
        tensor({0, 1, -1, 2.5, -0.3, 257, 65519, 1e-7, 3e9, 1e300, NAN}, {11}, {float64, where});
    Tensors results;
    for (const Dtype from : dtypes) {
      results.push_back(full({2}, -2.5, {from, where}));
      for (const Dtype to : dtypes) results.push_back(values.to(from).to(to));
    }
    return results;
  }));
}

TEST(DeviceKernels, KeepIntegersExact) {
  EXPECT_TRUE(is_like_cpu([](Device where) -> Tensors {
    const Tensor small = randint(-9, 9, {50}, Generator(4), where);
    const Tensor huge = pow(small * 0 + 3, abs(small) + 30);
    return {huge + 1 - huge, sign(small), relu(small), maximum(small, -small).to(Dtype::uint8)};
  }));
}

TEST(DeviceKernels, DrawTheCpusRandomNumbers) {
  for (const Dtype dtype : {Dtype::float32, Dtype::float64}) {
    EXPECT_TRUE(is_like_cpu([&](Device where) -> Tensors {
      manual_seed(5);
      return {rand({1031}, {dtype, where}), dropout(ones({1031}, {dtype, where}), 0.25),
              randint(-5, 1'000'000'000'000, {1031}, default_generator(), where),
              randperm(50, default_generator(), where)};
    }));
    // Logarithms and sines differ in their last bits.
    EXPECT_TRUE(is_like_cpu(
        [&](Device where) { return Tensors{randn({1031}, Generator(6), {dtype, where})}; },
        dtype == Dtype::float64 ? 1e-14 : 1e-5));
  }
}

template <class Optimizer, class Options>
void expect_steps_like_cpu(const Options& options) {
  for (const Dtype dtype : {Dtype::float64, Dtype::float32}) {
    const auto train = [&](Device where) {
      const Generator generator(8);
      const auto noise = [&] { return randn({7, 43}, generator, {dtype}).to(where); };
      const Tensors weights{noise().requires_grad_()};
      Optimizer optimizer(weights, options);
      for (int step = 0; step < 4; ++step) {
        optimizer.zero_grad();
        (weights[0].pow(2) * noise()).sum().backward();
        nn::clip_grad_norm_(weights, 20);
        optimizer.step();
      }
      return Tensors{weights[0]};
    };
    EXPECT_TRUE(is_like_cpu(train, dtype == Dtype::float64 ? 1e-12 : 1e-5));
  }
}

TEST(DeviceKernels, StepAsTheCpusOptimizersDo) {
  using namespace optim;
  expect_steps_like_cpu<Sgd>(SgdOptions{.lr = 0.1, .weight_decay = 0.1});
  expect_steps_like_cpu<Sgd>(SgdOptions{.lr = 0.1, .momentum = 0.9});
  expect_steps_like_cpu<Sgd>(SgdOptions{.lr = 0.1, .momentum = 0.9, .nesterov = true});
  expect_steps_like_cpu<Adam>(AdamOptions{.lr = 0.1, .weight_decay = 0.1});
  expect_steps_like_cpu<AdamW>(AdamWOptions{.lr = 0.1, .weight_decay = 0.1});
}

}  // namespace
}  // namespace lockstep::test
