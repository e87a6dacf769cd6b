#include <ATen/DLConvertor.h>

#include <random>

#include <lockstep/interop/dlpack.h>

#include "fixture.h"

namespace lockstep::test {
namespace {

using Segment = std::function<torch::Tensor(const torch::Tensor&)>;

/// A checkpoint whose backward runs another, so its weights are in no graph until then.
struct Checkpoint : torch::autograd::Function<Checkpoint> {
  struct Held : torch::CustomClassHolder {
    Segment segment;
  };

  static torch::Tensor forward(torch::autograd::AutogradContext* context, const torch::Tensor& x,
                               const Segment& segment) {
    const auto held = c10::make_intrusive<Held>();
    held->segment = segment;
    context->saved_data["segment"] = c10::IValue::make_capsule(held);
    context->save_for_backward({x});
    return segment(x);
  }
  static torch::autograd::tensor_list backward(torch::autograd::AutogradContext* context,
                                               torch::autograd::tensor_list gradients) {
    const torch::AutoGradMode recording(true);
    const torch::Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    const auto held = context->saved_data["segment"].toCapsule();
    static_cast<Held&>(*held).segment(x).backward(gradients[0]);
    return {x.grad(), {}};
  }
};

torch::Tensor checkpointed(Layers& net, const std::string& path, const torch::Tensor& x) {
  return Checkpoint::apply(x,
                           Segment([&net, path](const auto& y) { return net.through(path, y); }));
}

TEST_F(LibTorch, TrainsAsOneProcessDoesWhileBucketsTravel) {
  const auto options = torch::optim::SGDOptions(0.1).momentum(0.9);
  torch::optim::SGD our_optimizer(ours.parameters(), options);
  torch::optim::SGD its_optimizer(alone.parameters(), options);
  for (int step = 0; step < 60; ++step) {
    our_optimizer.zero_grad();
    its_optimizer.zero_grad();
    backward("abcd", step);
    our_optimizer.step();
    its_optimizer.step();
  }
  EXPECT_TRUE(near(torch::nn::utils::parameters_to_vector(ours.parameters()),
                   torch::nn::utils::parameters_to_vector(alone.parameters())));
  EXPECT_EQ(ddp->last_step().sent_during_backward, 7);
  EXPECT_EQ(ddp->last_step().exchanges, 8);
}

TEST_F(LibTorch, AnUnusedParameterHoldsNoBucketBack) {
  backward("abcd");
  zero_grad();
  backward(ours, alone, [](Layers& net, int own) { return net.loss(own == 1 ? "ac" : "ab", own); });
  EXPECT_TRUE(same_gradients(ours, alone));
  EXPECT_FALSE(ours.weight('d').grad().defined());
  EXPECT_EQ(ddp->last_step().sent_during_backward, 7);
}

TEST_F(LibTorch, UseReuseAndCheckpointsMayDifferByRankAndStep) {
  for (int step = 0; step < 40; ++step) {
    if (step % 3 != 0) zero_grad(step % 4 != 0);
    backward(ours, alone, [&](Layers& net, int own) {
      std::mt19937 random(100 * step + own);
      torch::Tensor x = waves({2, 3}, own).requires_grad_();
      for (auto left = 1 + random() % 4; left > 0; --left) {
        const std::string path(1 + random() % 2, static_cast<char>('a' + random() % 4));
        x = random() % 2 == 0 ? net.through(path, x) : checkpointed(net, path, x);
      }
      return x.square().mean();
    });
    ASSERT_TRUE(same_gradients(ours, alone)) << "step " << step;
  }
}

TEST_F(LibTorch, ParametersFreezeAndThaw) {
  for (int step = 0; step < 6; ++step) {
    for (Layers* net : {&ours, &alone}) net->weight('b').set_requires_grad(step % 4 > 1);
    zero_grad();
    backward("abc", step);
    ASSERT_TRUE(same_gradients(ours, alone)) << "step " << step;
    if (step == 1) {
      EXPECT_EQ(ddp->last_step().buckets, 5);
    }
  }
}

TEST_F(LibTorch, TwoWrappersShareABackwardOrTakeTurns) {
  Layers second(9);
  Layers second_alone(9);
  const DistributedDataParallel other(second);
  for (const bool both : {true, false, true}) {
    const auto run = [&](Layers& front, Layers& back, int own, double scale) {
      const auto loss = scale * back.through("ab", front.through("cd", waves({2, 3}, own))).sum();
      if (both) return loss.backward();
      loss.backward({}, false, false, at::TensorList(back.parameters()));
    };
    run(ours, second, rank, 1);
    for (int own = 0; own < size; ++own) run(alone, second_alone, own, 1.0 / size);
    ASSERT_TRUE(same_gradients(ours, alone));
    ASSERT_TRUE(same_gradients(second, second_alone));
  }
}

TEST_F(LibTorch, AGradientPenaltyIsRight) {
  backward(ours, alone, [](Layers& net, int own) {
    const auto slope =
        torch::autograd::grad({net.loss("ab", own)}, {net.weight('a')}, {}, {}, true);
    return slope[0].square().sum();
  });
  EXPECT_TRUE(same_gradients(ours, alone));
}

struct Mixed : torch::nn::Module {
  explicit Mixed(double seed) {
    initialise(*this, seed);
    head->weight = head->register_parameter("tied", table->weight);
    conv->weight.set_data(conv->weight.contiguous(torch::MemoryFormat::ChannelsLast));
  }

  torch::Tensor loss(int own) {
    const auto images = norm(conv(waves({2, 3, 4, 4}, own)));
    const auto words = head(table(torch::tensor({own, 1}))) + sparse(torch::tensor({own}));
    return (images * waves(images.sizes(), 5)).sum() + words.square().sum() + own * private_bias;
  }

  torch::nn::Conv2d conv = register_module("conv", torch::nn::Conv2d(3, 2, 2));
  torch::nn::BatchNorm2d norm = register_module("norm", torch::nn::BatchNorm2d(2));
  torch::nn::Embedding table = register_module("table", torch::nn::Embedding(4, 3));
  torch::nn::Embedding sparse = register_module(
      "sparse", torch::nn::Embedding(torch::nn::EmbeddingOptions(4, 4).sparse(true)));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(3, 4));
  torch::Tensor private_bias = register_parameter("private_bias", torch::zeros({}));
};

TEST_F(LibTorch, ChannelsLastTiedSparseLocalAndBuffers) {
  Mixed wrapped(rank);
  Mixed reference(0);
  const DistributedDataParallel own(wrapped, world, {.local = {wrapped.private_bias}});
  EXPECT_EQ(wrapped.private_bias.item<double>(), Mixed(rank).private_bias.item<double>());
  for (int step = 0; step < 3; ++step) {
    wrapped.zero_grad();
    reference.zero_grad();
    wrapped.loss(rank).backward();
    torch::Tensor& running = reference.norm->running_mean;
    const torch::Tensor start = running.clone();
    torch::Tensor sum = torch::zeros_like(start);
    for (int other = 0; other < size; ++other) {
      running.copy_(start);
      (reference.loss(other) / size).backward();
      sum += running;
    }
    running.copy_(sum / size);
    reference.private_bias.grad().fill_(rank);
    ASSERT_TRUE(same_gradients(wrapped, reference));
    ASSERT_TRUE(near(wrapped.norm->running_mean, running));
    EXPECT_EQ(wrapped.conv->weight.grad().strides(), wrapped.conv->weight.strides());
  }
}

TEST_F(LibTorch, DtypesMayBeMixed) {
  torch::nn::Module module;
  for (const auto type : {torch::kFloat, torch::kHalf, torch::kBFloat16}) {
    module.register_parameter(c10::str(type), torch::ones({2}, type));
  }
  module.register_parameter("empty", torch::ones({0, 2}));
  const DistributedDataParallel own(module);
  for (int step = 0; step < 3; ++step) {
    torch::Tensor loss = torch::zeros({});
    for (const auto& parameter : module.parameters()) loss = loss + 2 * rank * parameter.sum();
    loss.backward();
  }
  for (const auto& parameter : module.parameters()) {
    EXPECT_TRUE(parameter.grad().equal(3 * last * torch::ones_like(parameter)));
  }
}

TEST_F(LibTorch, TensorsCrossByDlpack) {
  for (const auto type : {torch::kBool, torch::kLong, torch::kBFloat16, torch::kDouble}) {
    const torch::Tensor theirs = torch::arange(6).view({2, 3}).to(type).t().slice(0, 1);
    const Array array = from_dlpack(at::toDLPack(theirs));
    EXPECT_EQ(array.data(), theirs.data_ptr());
    EXPECT_EQ(array.select(0, 1).select(0, 0).item<double>(), theirs[1][0].item<double>());
    const torch::Tensor back = at::fromDLPack(to_dlpack(array));
    EXPECT_EQ(back.data_ptr(), theirs.data_ptr());
    EXPECT_TRUE(back.equal(theirs));
  }
}

}  // namespace
}  // namespace lockstep::test
