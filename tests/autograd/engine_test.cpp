#include <pthread.h>

#include <cmath>
#include <thread>

#include "autograd/custom.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

TEST(Engine, SumsOverEveryPath) {
  const Tensor x = scalar(3);
  (x * x + x).backward();
  EXPECT_EQ(x.grad().item<double>(), 7);
}

TEST(Engine, RunsEachNodeOnceNewestFirstAndLeavesAtOnce) {
  const Tensor a = scalar(1);
  const Tensor b = scalar(2);
  const Tensor shared = exp(a);
  const Tensor first = sin(shared);
  const Tensor second = shared * b;
  std::vector<std::string> order;
  const BackwardObserver observer([&](const BackwardEvent& event) {
    if (event.grad_inputs == nullptr) order.push_back(event.function.name());
  });
  (first + second).backward();
  EXPECT_EQ(order, (std::vector<std::string>{"add", "mul", "AccumulateGrad", "sin", "exp",
                                             "AccumulateGrad"}));
}

TEST(Engine, GradientsAccumulateAndShareNoMemory) {
  const Tensor a = leaf({1, 2});
  const Tensor b = leaf({3, 4});
  const Tensor seed = tensor({1, 10}, {2}, {Dtype::float64});
  for (int pass = 0; pass < 2; ++pass) (a + b).backward(seed);
  a.grad().mul_(0);
  EXPECT_EQ(values(b.grad()), (Values{2, 20}));
  EXPECT_EQ(values(seed), (Values{1, 10}));

  const Tensors found = grad({a + b}, {a, b}, {.grad_outputs = {seed}});
  found[0].mul_(0);
  EXPECT_EQ(values(found[1]), (Values{1, 10}));
}

TEST(Engine, RefusesBadStarts) {
  const Tensor x = leaf({1, 2});
  EXPECT_ERROR((x * 2).backward(), "backward", "[2]", "not a scalar");
  EXPECT_ERROR((x * 2).backward(ones({3}, {Dtype::float64})), "backward", "[3]", "[2]");
  EXPECT_ERROR(ones({}).backward(), "does not require grad");
  EXPECT_ERROR(Tensor().backward(), "undefined");
  EXPECT_ERROR(arange(2).requires_grad_(), "int64");
  EXPECT_ERROR(x.set_grad(ones({2})), "set_grad", "float32", "float64");
}

TEST(Engine, AFreedGraphIsRefusedBeforeAnyGradientChanges) {
  const Tensor x = scalar(3);
  const Tensor square = x * x;
  square.backward({.retain_graph = true});
  square.backward();
  const Tensor other = scalar(1);
  EXPECT_ERROR((square + other).backward(), "mul", "retain_graph");
  EXPECT_EQ(x.grad().item<double>(), 12);
  EXPECT_FALSE(other.grad().defined());
}

TEST(Engine, BackwardFreesSavedTensors) {
  const Tensor x = ones({1000}, {.requires_grad = true});
  x.sum().backward();
  const std::size_t before = memory_stats().live_bytes;
  const Tensor loss = exp(exp(x)).sum();
  EXPECT_GT(memory_stats().live_bytes, before + 8000);
  loss.backward();
  EXPECT_LT(memory_stats().live_bytes, before + 1000);
}

TEST(Engine, ModesNest) {
  const Tensor x = scalar(1);
  const NoGrad off;
  EXPECT_FALSE((x * 2).requires_grad());
  {
    const EnableGrad on;
    EXPECT_TRUE((x * 2).requires_grad());
  }
  EXPECT_FALSE(x.reshape({1}).requires_grad());
}

TEST(Engine, ALeafFrozenAfterForwardGetsNothing) {
  const Tensor a = scalar(2);
  const Tensor b = scalar(3);
  const Tensor product = a * b;
  a.requires_grad_(false);
  product.backward();
  EXPECT_FALSE(a.grad().defined());
  EXPECT_EQ(b.grad().item<double>(), 2);
}

TEST(Engine, AnExceptionLeavesItUsable) {
  const Tensor x = scalar(3);
  const Code fails = [](const Tensors&) -> Tensors { throw std::logic_error("mine"); };
  const auto nested = [&](const Tensor& inner) { return with_backward(inner, fails); };
  EXPECT_THROW(apply<Reentrant>({x}, nested)[0].backward(), std::logic_error);
  EXPECT_TRUE(is_grad_enabled());
  (x * x).backward();
  EXPECT_EQ(x.grad().item<double>(), 6);
}

TEST(Grad, TouchesNoGradAndRunsOnlyWhatItNeeds) {
  const Tensor a = scalar(2);
  const Tensor b = scalar(5);
  const Tensor middle = a * 3;
  middle.retain_grad();
  const Tensor aside = with_backward(b, [](const Tensors&) -> Tensors { throw Error("ran"); });
  const Tensors found = grad({middle * middle + aside}, {a, middle, a});
  EXPECT_EQ(found[0].item<double>(), 36);
  EXPECT_EQ(found[1].item<double>(), 12);
  EXPECT_EQ(found[2].item<double>(), 36);
  EXPECT_FALSE(a.grad().defined());
  EXPECT_FALSE(middle.grad().defined());
}

TEST(Grad, UnusedInputsNeedPermission) {
  const Tensor a = scalar(2);
  const Tensor b = scalar(5);
  EXPECT_ERROR(grad({a * a}, {a, b}), "input 1", "allow_unused");
  EXPECT_FALSE(grad({a * a}, {a, b}, {.allow_unused = true})[1].defined());
  EXPECT_EQ(grad({a, a * 2}, {a})[0].item<double>(), 3);
}

TEST(Grad, GivesDerivativesOfAnyOrder) {
  const Tensor x = scalar(0.5);
  Tensor derivative = sin(2 * x);
  for (int order = 1; order <= 6; ++order) {
    derivative = grad({derivative}, {x}, {.create_graph = true})[0];
    EXPECT_NEAR(derivative.item<double>(), std::pow(2, order) * std::sin(1 + order * M_PI / 2),
                1e-12);
  }
}

TEST(Grad, BackwardCanCreateAGraphToo) {
  const Tensor x = scalar(2);
  x.pow(4).backward({.create_graph = true});
  const Tensor first = x.grad();
  x.set_grad({});
  first.backward();
  EXPECT_EQ(first.item<double>(), 32);
  EXPECT_EQ(x.grad().item<double>(), 48);
}

/// x times w, `depth` times, with each level's backward inside that of the level above.
Tensor nested_products(const Tensor& x, const Tensor& w, int depth) {
  if (depth == 0) return x.clone();
  const auto level = [=](const Tensor& in) { return nested_products(in, w, depth - 1) * w; };
  return apply<Reentrant>({x}, level)[0];
}

TEST(Reentrance, NestsDeeply) {
  const Tensor x = scalar(2);
  const Tensor w = scalar(1);
  nested_products(x, w, 200).backward();
  EXPECT_EQ(x.grad().item<double>(), 1);
  EXPECT_EQ(w.grad().item<double>(), 400);
}

TEST(Reentrance, WithoutEndIsAnErrorAndNoCrash) {
  const auto nest_for_ever = [](void* /*unused*/) -> void* {
    Code again = [&again](const Tensors& grads) {
      const EnableGrad recording;
      with_backward(scalar(1), again).backward();
      return grads;
    };
    EXPECT_ERROR(with_backward(scalar(1), again).backward(), "nested too deeply");
    return nullptr;
  };
  // On a small stack, since a sanitizer's memory grows with the square of the depth.
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 512 << 10);
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &attributes, nest_for_ever, nullptr), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

TEST(LongChain, OfAMillionNodesRunsAndIsFreed) {
  const Tensor x = scalar(1);
  const Tensor one = ones({}, {Dtype::float64});
  std::weak_ptr<Function> oldest;
  for (const bool runs : {true, false}) {
    Tensor y = x * 3;
    oldest = y.grad_fn();
    for (int link = 0; link < 1'000'000; ++link) y = y * one;
    if (runs) y.backward();
  }
  EXPECT_EQ(x.grad().item<double>(), 3);
  EXPECT_TRUE(oldest.expired());
}

TEST(LongChain, IsFreedWhenFunctionsAndHooksHoldTensors) {
  Tensor y = scalar(1) * 1;
  const std::weak_ptr<Function> oldest = y.grad_fn();
  for (int link = 0; link < 100'000; ++link) {
    const Tensor held = y;
    y = with_backward(y, [held](const Tensors& grads) { return grads; });
    y.register_hook([held](const Tensor&) { return Tensor(); });
  }
  y = {};
  EXPECT_TRUE(oldest.expired());
}

TEST(Engine, ThreadsRunSeparateBackwardsIntoOneLeaf) {
  const Tensor shared = leaf({1, 2});
  const NoGrad only_on_this_thread;
  {
    std::vector<std::jthread> threads;
    for (int factor = 1; factor <= 4; ++factor) {
      threads.emplace_back([&shared, factor] {
        const Tensor own = scalar(factor);
        const auto segment = [&](const Tensor& x) { return (x * shared).sum(); };
        for (int pass = 0; pass < 200; ++pass) apply<Reentrant>({own}, segment)[0].backward();
        EXPECT_EQ(own.grad().item<double>(), 600);
      });
    }
  }
  EXPECT_EQ(values(shared.grad()), (Values{2000, 2000}));
}

TEST(Engine, ALeafMayBeItsOwnGradient) {
  const Tensor x = leaf({1, 2});
  for (const double times : {1, 2}) {
    (x + 1).backward(x, {.create_graph = true});
    EXPECT_EQ(values(x.grad()), (Values{times, 2 * times}));
  }
  EXPECT_EQ(values(grad({x.grad().sum()}, {x})[0]), (Values{2, 2}));
  x.set_grad({});
}

TEST(Engine, ThreadsMayGiveTwoLeavesEachOtherAsGradients) {
  const Tensor x = scalar(2);
  const Tensor y = scalar(3);
  const auto accumulate = [](const Tensor& target, const Tensor& gradient) {
    for (int pass = 0; pass < 300; ++pass) (target + 1).backward(gradient, {.create_graph = true});
  };
  {
    const std::jthread one(accumulate, x, y);
    const std::jthread other(accumulate, y, x);
  }
  EXPECT_EQ(x.grad().item<double>(), 900);
  EXPECT_EQ(y.grad().item<double>(), 600);
  x.set_grad({});
  y.set_grad({});
}

}  // namespace
}  // namespace lockstep::test
