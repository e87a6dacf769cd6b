// Backward inside backward: a hand-written checkpoint around multiplying by a weight.
#include <iostream>

#include <lockstep/lockstep.h>

using namespace lockstep;

struct ScaleAgain : Function {
  explicit ScaleAgain(Tensor factor) : weight(std::move(factor)) {}
  std::string name() const override { return "ScaleAgain"; }

  Tensors forward(const Tensors& inputs) override {
    save_for_backward(inputs);
    return {inputs[0] * weight};
  }

  Tensors backward(const Tensors& grads) override {
    const EnableGrad recording;                                     // Backward turns it off.
    const Tensor x = saved_tensors()[0].detach().requires_grad_();  // The inner graph ends here.
    (x * weight).backward(grads[0]);                                // Adds to weight.grad() too.
    return {x.grad()};
  }

  Tensor weight;
};

int main() {
  const Tensor weight = full({}, 3, {.requires_grad = true});
  const Tensor x = full({}, 2, {.requires_grad = true});
  apply<ScaleAgain>(apply<ScaleAgain>({x}, weight), weight)[0].backward();
  std::cout << "w (w x) by w: " << weight.grad().item<double>() << '\n'
            << "w (w x) by x: " << x.grad().item<double>() << '\n';
}
