#pragma once

#include <functional>
#include <string>
#include <utility>

#include <lockstep/lockstep.h>

namespace lockstep::test {

/// A checkpoint as a user would write it. Its backward runs another, so the weights that the
/// segment uses are in no graph until then.
class Reentrant final : public Function {
 public:
  using Segment = std::function<Tensor(const Tensor&)>;
  explicit Reentrant(Segment segment) : segment_(std::move(segment)) {}

  std::string name() const override { return "Reentrant"; }
  Tensors forward(const Tensors& inputs) override {
    save_for_backward(inputs);
    return {segment_(inputs[0])};
  }
  Tensors backward(const Tensors& grad_outputs) override {
    const EnableGrad recording;
    const Tensor input = saved_tensors()[0].detach().requires_grad_();
    segment_(input).backward(grad_outputs[0]);
    return {input.grad()};
  }

 private:
  Segment segment_;
};

}  // namespace lockstep::test
