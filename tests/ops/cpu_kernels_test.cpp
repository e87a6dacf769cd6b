// The CPU's own op kernels against the composites in float64, at sizes that cross their blocks.
#include <gtest/gtest.h>

#include <functional>
#include <random>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/autograd/ops/support.h>
#include <lockstep/base/scoped.h>
#include <lockstep/lockstep.h>

#include "ops/close.h"
#include "ops/table.h"

namespace lockstep::test {
namespace {

class CpuOpKernels : public testing::Test {
 public:
  using Formula = std::function<Tensor(const Tensors&)>;

  /// Compares the output and the gradients, and their bits on one thread with those on three.
  void expect_like_composites(const Formula& formula, const Tensors& inputs,
                              double tolerance = 2e-5) const {
    const Tensors expected = results_of(formula, inputs, bare_, Dtype::float64);
    EXPECT_TRUE(are_close(results_of(formula, inputs, Device(), Dtype::float64), expected, 1e-10));
    const detail::cpu::FixedSums in_onednn_too;
    set_num_threads(1);
    const Tensors found = results_of(formula, inputs, Device(), Dtype::float32);
    for (std::size_t i = 0; i < found.size(); ++i) {
      const double size =
          expected[i].to(Device()).norm().item<double>() / std::sqrt(expected[i].numel()) + 1e-3;
      EXPECT_TRUE(are_close(found[i] / size, expected[i] / size, tolerance)) << "result " << i;
    }
    set_num_threads(3);
    EXPECT_TRUE(are_close(results_of(formula, inputs, Device(), Dtype::float32), found));
  }

  std::int64_t one_of(std::initializer_list<std::int64_t> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  /// With the channels first or last in memory.
  Tensor fields(const Shape& shape) {
    const Tensor x = randn(shape, generator_);
    return one_of({0, 1}) == 0 ? x : x.movedim(1, -1).contiguous().movedim(-1, 1);
  }

 private:
  static Tensors results_of(const Formula& formula, Tensors inputs, Device where, Dtype dtype) {
    for (Tensor& input : inputs) input = input.detach().to(where).to(dtype).requires_grad_();
    const Tensor output = formula(inputs);
    Tensors results =
        grad({output}, inputs,
             {.grad_outputs = {randn(output.shape(), Generator(1)).to(where).to(dtype)}});
    results.push_back(output.detach());
    return results;
  }

  Device bare_ = "cpu:7";
  detail::Scoped<detail::OpKernels> only_composites_{detail::backend_of(bare_).op_kernels(), {}};
  detail::OnExit<std::function<void()>> restore_threads_{
      [before = num_threads()] { set_num_threads(before); }};
  std::minstd_rand random_{
      7};  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed):
           // a failure must repeat.
  Generator generator_{7};
};

TEST_F(CpuOpKernels, ConvolveImagesWithAnyWindow) {
  for (int round = 0; round < 60; ++round) {
    const Conv2dOptions options{{one_of({1, 2, 3}), one_of({1, 2})},
                                {one_of({0, 1, 3}), one_of({0, 2})},
                                {one_of({1, 2}), one_of({1, 1, 3})},
                                one_of({1, 1, 2, 19})};
    const bool is_depthwise = options.groups == 19;
    const Tensor weight = fields({options.groups * (is_depthwise ? 1 : one_of({1, 5, 16, 70})),
                                  is_depthwise ? 1 : one_of({1, 3, 33, 100}), one_of({1, 2, 3, 5}),
                                  one_of({1, 3, 4})});
    const Tensor x = fields({one_of({1, 3}), weight.size(1) * options.groups, one_of({9, 12}),
                             weight.numel() < 999 ? one_of({10, 300}) : 11});
    SCOPED_TRACE(to_string(x.shape()) + to_string(weight.shape()));
    expect_like_composites([&](const Tensors& in) { return conv2d(in[0], in[1], in[2], options); },
                           {x, weight, randn({weight.size(0)})});
  }
}

TEST_F(CpuOpKernels, ConvolveAnyNumberOfChannelsDepthwise) {
  for (std::int64_t channels = 9; channels < 170; channels += 16) {
    SCOPED_TRACE(channels);
    expect_like_composites(
        [=](const Tensors& in) {
          return conv2d(in[0], in[1], {}, {.padding = 1, .groups = channels});
        },
        {fields({2, channels, 4, 5}), fields({channels, 1, 3, 3})});
  }
}

TEST_F(CpuOpKernels, ConvolveByWinogradsAlgorithm) {
  for (int round = 0; round < 12; ++round) {
    const Tensor weight = round == 0 ? fields({72, 264, 3, 3})
                                     : fields({one_of({8, 16, 72}), one_of({8, 32, 80}), 3, 3});
    const Tensor x = fields({3, weight.size(1), one_of({8, 15}), one_of({13, 30})});
    const Conv2dOptions options{.padding = {one_of({0, 1, 3}), one_of({0, 1})}};
    SCOPED_TRACE(to_string(x.shape()) + to_string(weight.shape()));
    expect_like_composites([&](const Tensors& in) { return conv2d(in[0], in[1], {}, options); },
                           {x, weight}, 1e-4);
  }
}

TEST_F(CpuOpKernels, ConvolveVolumes) {
  for (int round = 0; round < 16; ++round) {
    const std::int64_t groups = one_of({1, 1, 2});
    const args::Size3d stride{one_of({1, 1, 2}), 1, one_of({1, 1, 2})};
    const args::Size3d padding{one_of({0, 1}), 1, one_of({0, 1})};
    const Tensor weight =
        fields({groups * one_of({3, 8, 16}), one_of({8, 24}), one_of({1, 2, 3}), 3, 3});
    const Shape shape{2, weight.size(1) * groups, one_of({3, 18}), 8, 9};
    SCOPED_TRACE(to_string(shape) + to_string(weight.shape()));
    expect_like_composites(
        [&](const Tensors& in) {
          return conv3d(in[0], in[1], {}, {.stride = stride, .padding = padding, .groups = groups});
        },
        {fields(shape), weight}, 1e-4);
    expect_like_composites(
        [&](const Tensors& in) {
          return conv_transpose3d(in[0], in[1], in[2],
                                  {.stride = stride, .padding = padding, .groups = groups});
        },
        {fields(shape.with(1, weight.size(0))), weight, randn({shape[1]})}, 1e-4);
  }
}

TEST_F(CpuOpKernels, TransformSignalsOfAnyLength) {
  for (const std::int64_t length : {2, 3, 8, 30, 31, 64, 74, 77, 360}) {
    SCOPED_TRACE(length);
    expect_like_composites([](const Tensors& in) { return rfft2(in[0]); },
                           {fields({2, 19, 6, length})});
    expect_like_composites([](const Tensors& in) { return ifft(in[0], {.dim = {1}}); },
                           {fields({21, length, 3, 2})});
    expect_like_composites([=](const Tensors& in) { return irfft2(in[0], {.size = {5, length}}); },
                           {fields({3, 7, 4, 12, 2})});
  }
}

TEST_F(CpuOpKernels, NormaliseGroupsInEitherLayout) {
  for (int round = 0; round < 12; ++round) {
    const std::int64_t groups = one_of({1, 3, 4});
    const std::int64_t channels = groups * one_of({1, 4, 70});
    expect_like_composites(
        [=](const Tensors& in) { return group_norm(in[0], groups, in[1], in[2]); },
        {fields({one_of({1, 5}), channels, one_of({3, 16}), one_of({7, 32})}) + 3,
         randn({channels}), randn({channels})},
        1e-4);
  }
}

TEST_F(CpuOpKernels, BlendPickAndMaskElements) {
  using enum InterpolationMode;
  for (int round = 0; round < 3; ++round) {
    const Tensors x{fields({3, 18, 11, 37})};
    for (const InterpolationMode mode : {nearest, linear, cubic}) {
      expect_like_composites(
          [=](const Tensors& in) { return interpolate(in[0], {.size = {25, 9}, .mode = mode}); },
          x);
    }
    expect_like_composites([](const Tensors& in) { return in[0].flip({1, 3}); }, x);
    expect_like_composites(
        [](const Tensors& in) { return pad(in[0], {3, 2, 1, -4}, PaddingMode::reflect); }, x);
    expect_like_composites([](const Tensors& in) { return in[0].tril(20) + in[0].triu(-3); }, x);
  }
}

TEST_F(CpuOpKernels, StepAnLstm) {
  const auto two_steps = [](const Tensors& in) {
    const Tensors first = detail::lstm_cell(in[0], in[1]);
    return stack(detail::lstm_cell(in[0] * first[0].repeat({1, 4}), first[1]));
  };
  expect_like_composites(two_steps, {randn({70, 4 * 37}) * 3, randn({70, 37})});
}

TEST_F(CpuOpKernels, AddManyRowsByIndex) {
  const Tensor places = randint(0, 50, {5000});
  expect_like_composites(
      [&](const Tensors& in) { return index_add(in[0], 0, places.to(in[0].device()), in[1]); },
      {randn({60, 300}), randn({5000, 300})});
}

}  // namespace
}  // namespace lockstep::test
