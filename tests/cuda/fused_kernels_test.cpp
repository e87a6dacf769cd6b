// The vectorised and fused kernels of a GPU, at the sizes where their paths part: whole and partial
// packs, odd offsets, several blocks of queries, and several tables of tensors.
#include <cmath>

#include <lockstep/lockstep.h>

#include "cuda/like_cpu.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

using Inputs = const Tensors&;

/// The result and the gradients, which in `dtype` on the device must be near those in float64 on
/// the CPU. The error is measured against each tensor's length.
void expect_near_exact(Dtype dtype, const std::vector<Shape>& shapes,
                       const std::function<Tensor(Inputs)>& op) {
  const auto compute = [&](Dtype computed, Device where) {
    const Generator generator(3);
    const auto noise = [&](Shape shape) {
      return randn(shape, generator).to(dtype).to(computed).to(where);
    };
    Tensors inputs;
    for (const Shape& shape : shapes) inputs.push_back(noise(shape).requires_grad_());
    const Tensor output = op(inputs);
    Tensors results = grad({output}, inputs, {.grad_outputs = {noise(output.shape())}});
    results.push_back(output.detach());
    return results;
  };
  const Tensors exact = compute(Dtype::float64, Device());
  const Tensors found = compute(dtype, device(0));
  for (std::size_t index = 0; index < exact.size(); ++index) {
    EXPECT_EQ(found[index].dtype(), dtype);
    const Tensor error = found[index].to(Device()).to(Dtype::float64) - exact[index];
    EXPECT_LT((error.norm() / exact[index].norm()).item<double>(),
              dtype == Dtype::float32 ? 2e-6 : 8e-3)
        << "tensor " << index << " from " << shapes[0] << ", as " << to_string(dtype);
  }
}

void expect_near_exact(const std::vector<Shape>& shapes, const std::function<Tensor(Inputs)>& op) {
  for (const Dtype dtype : {Dtype::float32, Dtype::bfloat16}) expect_near_exact(dtype, shapes, op);
}

TEST(DeviceFused, MapWholePartialAndMisalignedPacks) {
  for (const std::int64_t length : {7, 8, 24, 29}) {
    for (const std::int64_t offset : {0, 1, 8}) {
      expect_near_exact({{2, 3, 40}, {length}, {3, 1}}, [&](Inputs x) {
        return x[0].slice(2, offset, offset + length) * x[1] + x[2];
      });
    }
  }
  expect_near_exact({{2, 3, 4, 5, 16}},
                    [](Inputs x) { return x[0].permute({3, 1, 0, 2, 4}).contiguous(); });
}

TEST(DeviceFused, MixDtypesAndTakeAScalarFromTheCpu) {
  EXPECT_TRUE(is_like_cpu(
      [](Device where) {
        const Tensor x = randn({5, 19}, Generator(1)).to(where);
        const Tensor scalar = full({}, 3.0).requires_grad_();
        const Tensor y = (x.to(Dtype::bfloat16) + x) * scalar;
        const Tensor slope = grad({y.sum()}, {scalar})[0];
        EXPECT_EQ(slope.device(), Device());
        return Tensors{y, slope.to(where), scalar - x[0][0]};
      },
      1e-5));
}

TEST(DeviceFused, AttendInSeveralBlocksAndUnderMasks) {
  const auto attend = [](bool causal) {
    return [=](Inputs x) {
      return scaled_dot_product_attention(x[0], x[1], x[2], {.is_causal = causal});
    };
  };
  expect_near_exact({{1, 2, 300, 8}, {1, 2, 300, 8}, {1, 2, 300, 5}}, attend(true));
  expect_near_exact({{2, 13, 4}, {2, 41, 4}, {2, 41, 4}}, attend(true));
  expect_near_exact({{3, 4}, {2100, 4}, {2100, 3}}, attend(false));
  for (const bool is_added : {false, true}) {
    expect_near_exact({{2, 3, 9, 8}, {2, 3, 19, 8}, {2, 3, 19, 8}}, [=](Inputs x) {
      const Tensor noise = randn({2, 1, 9, 19}, Generator(5));
      noise[0][0][4].fill_(-INFINITY);
      const Tensor mask = (is_added ? noise : noise > -0.5).to(x[0].device());
      return scaled_dot_product_attention(x[0], x[1], x[2], {.mask = mask});
    });
  }
}

TEST(DeviceFused, CrossEntropyOverOddAndLargeVocabularies) {
  for (const std::int64_t classes : {5, 64, 2501}) {
    expect_near_exact({{6, classes}}, [=](Inputs x) {
      const Tensor labels = randint(0, classes, {6}, Generator(1));
      labels[2].fill_(-100);
      return cross_entropy(x[0] * 4, labels.to(x[0].device()), {.reduction = Reduction::none});
    });
  }
}

TEST(DeviceFused, CrossEntropyKeepsItsOwnCopyOfTheLogits) {
  EXPECT_TRUE(is_like_cpu(
      [](Device where) {
        const Tensor x = randn({3, 9}, Generator(1)).to(where).requires_grad_();
        const Tensor logits = x + 1000;
        const Tensor loss = cross_entropy(logits, arange(3, where));
        logits.detach().fill_(0);
        return Tensors{loss, grad({loss}, {x})[0]};
      },
      1e-6));
}

TEST(DeviceFused, MultiplyWithOddSizesThatArePadded) {
  expect_near_exact({{65, 67}, {69, 67}, {69}}, [](Inputs x) { return linear(x[0], x[1], x[2]); });
}

TEST(DeviceFused, ConvolveWithVectorsOfChannelsAndWithout) {
  for (const std::int64_t channels : {3, 16}) {
    for (const std::int64_t size : {1, 3}) {
      expect_near_exact({{3, channels, 9, 7}, {8, channels, size, size}},
                        [=](Inputs x) { return conv2d(x[0], x[1], {}, {.padding = size / 2}); });
    }
  }
}

TEST(DeviceFused, NormaliseABatchThatLiesFarFromZero) {
  EXPECT_TRUE(is_like_cpu(
      [](Device where) {
        const Tensor x = (randn({700, 11}, Generator(1)) + 300).to(where).requires_grad_();
        const Tensor y = batch_norm(x, {}, {}, {}, {}, {.training = true});
        return Tensors{y, grad({y.pow(3).sum()}, {x})[0]};
      },
      2e-3));
}

TEST(DeviceFused, NormaliseA16BitBatchIntoFloat32UnderAutocast) {
  for (const Dtype dtype : {Dtype::bfloat16, Dtype::float16}) {
    const auto compute = [=](Device where) {
      const Generator generator(1);
      const Tensors x{randn({9, 11}, generator).to(dtype).to(where).requires_grad_(),
                      randn({11}, generator).to(where).requires_grad_()};
      const Autocast mixed;
      const Tensor y = batch_norm(x[0], {}, {}, x[1], {}, {.training = true});
      Tensors results = grad({y.pow(3).sum()}, x, {.retain_graph = true});
      const Tensor slope = grad({y.pow(3).sum()}, {x[0]}, {.create_graph = true})[0];
      results.insert(results.end(), {y, grad({slope[0].sum()}, {x[1]})[0]});
      return results;
    };
    EXPECT_TRUE(is_like_cpu(compute, 0x1p-6));
  }
}

TEST(DeviceFused, MixedPrecisionLinearGivesFloat32GradientsOfAnyOrder) {
  const auto compute = [](Device where) {
    // bfloat16 holds all these sums of small integers exactly.
    const Generator generator(2);
    Tensors x;
    for (const Shape& shape : {Shape{3, 4}, Shape{2, 4}, Shape{2}}) {
      x.push_back(randint(-1, 2, shape, generator).to(Dtype::float32).to(where).requires_grad_());
    }
    const auto loss = [&] {
      const Autocast mixed;
      return linear(x[0], x[1], x[2]).to(Dtype::float32).pow(2).sum();
    };
    Tensors results = grad({loss()}, x);
    const Tensors first = grad({loss()}, x, {.create_graph = true});
    std::ranges::copy(grad({first[0].sum() + first[1].sum() + first[2].sum()}, x),
                      std::back_inserter(results));
    return results;
  };
  EXPECT_TRUE(is_like_cpu(compute));
}

template <class Optimizer>
void expect_many_tensors_like_cpu(const typename Optimizer::Options& options) {
  const auto compute = [&](Device where) {
    const Generator generator(4);
    Tensors parameters;
    for (std::int64_t index = 0; index < 110; ++index) {
      const std::int64_t size = index == 50 ? 20001 : index % 11;
      parameters.push_back(randn({size}, generator).to(where).requires_grad_());
    }
    // Two leaves over one memory take their updates in turn.
    parameters.push_back(parameters[109].detach().requires_grad_());
    Optimizer optimizer(parameters, options);
    Tensors results = parameters;
    for (const double limit : {1.0, 1e6, 20.0}) {
      for (const Tensor& each : parameters) each.set_grad(randn(each.shape(), generator).to(where));
      results.push_back(nn::clip_grad_norm_(parameters, limit));
      optimizer.step();
    }
    return results;
  };
  EXPECT_TRUE(is_like_cpu(compute, 1e-5));
}

TEST(DeviceFused, ClipAndUpdateMoreTensorsThanOneTableHolds) {
  expect_many_tensors_like_cpu<optim::AdamW>({.lr = 0.1});
  expect_many_tensors_like_cpu<optim::Sgd>({.lr = 0.1, .weight_decay = 0.1});
  expect_many_tensors_like_cpu<optim::Sgd>({.lr = 0.1, .momentum = 0.9});
}

TEST(DeviceFused, ADerivedOptimizerSeesEachUpdateAtOnce) {
  struct Halving : optim::Sgd {
    using Sgd::Sgd;
    void update(const Update& u) override {
      Sgd::update(u);
      u.parameter.mul_(0.5);
    }
  };
  const Tensor weight = full({1}, 5.0, {.device = device(0)}).requires_grad_();
  weight.set_grad(ones_like(weight));
  Halving({weight}, {.lr = 1}).step();
  EXPECT_EQ(weight.item<float>(), 2);
}

}  // namespace
}  // namespace lockstep::test
