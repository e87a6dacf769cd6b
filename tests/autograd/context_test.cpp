// mark_dirty(), hooks on saved tensors, and backward() with inputs.
#include <lockstep/lockstep.h>

#include "ops/close.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

struct ExpInPlace : Function {
  std::string name() const override { return "ExpInPlace"; }
  Tensors forward(const Tensors& inputs) override {
    mark_dirty({inputs[0]});
    save_for_backward({inputs[0].copy_(exp(inputs[0]))});
    return inputs;
  }
  Tensors backward(const Tensors& grads) override { return {grads[0] * saved_tensors()[0]}; }
};

TEST(MarkDirty, GivesTheInputItsNewHistoryThroughAViewToo) {
  const Tensor x = tensor({0.1, 0.2, 0.3}, {3}, {.dtype = Dtype::float64, .requires_grad = true});
  const auto changed = [](const Tensors& in) {
    const Tensor whole = 2 * in[0];
    const Tensor base = 3 * in[0];
    EXPECT_TRUE(apply<ExpInPlace>({whole})[0].is_same(whole));
    apply<ExpInPlace>({base.slice(0, 1, 3)});
    return Tensors{whole, base};
  };
  EXPECT_TRUE(are_close(changed({x}),
                        {exp(2 * x), cat({3 * x.slice(0, 0, 1), exp(3 * x.slice(0, 1, 3))})}));
  EXPECT_NO_THROW(gradcheck(changed, {x}));
  EXPECT_NO_THROW(gradgradcheck(changed, {x}));
}

TEST(MarkDirty, RefusesALeafBeforeItChanges) {
  const Tensor x = zeros({2}).requires_grad_();
  EXPECT_ERROR(apply<ExpInPlace>({x}), "ExpInPlace", "a leaf");
  EXPECT_TRUE(holds(x, {0, 0}));
  const NoGrad unrecorded;
  apply<ExpInPlace>({x});
  EXPECT_TRUE(holds(x, {1, 1}));
}

Tensor unpack_as_it_is(const std::any& packed) { return std::any_cast<Tensor>(packed); }

TEST(SavedTensorsHooks, BackwardReadsWhatTheHooksKept) {
  const Tensor x = tensor({1.001, 3}, {2}).requires_grad_();
  Tensor loss;
  {
    const SavedTensorsHooks in_16_bits(
        [](const Tensor& saved) { return saved.to(Dtype::bfloat16); },
        [](const std::any& packed) { return unpack_as_it_is(packed).to(Dtype::float32); });
    loss = (x * x).sum();
  }
  const Tensor slope = grad({loss + (x * x).sum()}, {x}, {.create_graph = true})[0];
  EXPECT_TRUE(holds(slope, {2 + 2.002, 12}, 1e-6));
  EXPECT_TRUE(holds(grad({slope.sum()}, {x})[0], {4, 4}));
}

TEST(SavedTensorsHooks, AChangedOrAnotherTensorIsRefused) {
  const Tensor x = ones({2}).requires_grad_();
  const Tensor factor = ones({2});
  {
    const SavedTensorsHooks kept(std::identity(), unpack_as_it_is);
    const Tensor loss = (x * factor).sum();
    factor.add_(1);
    EXPECT_ERROR(loss.backward(), "mul", "changed in place");
  }
  const SavedTensorsHooks cut(std::identity(), [](const std::any& packed) {
    return unpack_as_it_is(packed).slice(0, 0, 1);
  });
  EXPECT_ERROR((x * factor).sum().backward(), "mul", "unpack hook", "[1]");
}

TEST(SavedTensorsHooks, ACheckpointKeepsItsOwnTensors) {
  const Tensor x = ones({2}).requires_grad_();
  int packed = 0;
  const SavedTensorsHooks counting([&](const Tensor& saved) { return ++packed, saved; },
                                   unpack_as_it_is);
  exp(checkpoint([](const Tensors& in) { return Tensors{log(in[0] * in[0])}; }, {x})[0])
      .sum()
      .backward();
  EXPECT_EQ(packed, 1);
  EXPECT_TRUE(holds(x.grad(), {2, 2}));
}

TEST(BackwardInputs, OnlyThoseAccumulate) {
  const Tensor a = full({}, 2).requires_grad_();
  const Tensor b = full({}, 3).requires_grad_();
  const Tensor product = a * b;
  for (const double passes : {1, 2}) {
    (5 * product).backward({.retain_graph = true, .inputs = {a, product, product}});
    EXPECT_TRUE(holds(a.grad(), {15 * passes}));
    EXPECT_TRUE(holds(product.grad(), {5 * passes}));
  }
  EXPECT_FALSE(b.grad().defined());
  EXPECT_ERROR(product.backward({.inputs = {a, ones({})}}), "backward", "input 1");
}

}  // namespace
}  // namespace lockstep::test
