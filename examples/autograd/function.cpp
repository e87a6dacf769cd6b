// A Function of your own: what its context is, and why two outputs give two terms.
#include <iostream>

#include <lockstep/lockstep.h>

using namespace lockstep;

/// Returns x^3 and, since backward needs it, its slope 3 x^2 too. Saving an output, rather than a
/// mere intermediate, lets autograd differentiate through it again.
struct Cube : Function {
  std::string name() const override { return "Cube"; }

  Tensors forward(const Tensors& inputs) override {
    const Tensor& x = inputs[0];
    const Tensor slope = 3 * x.pow(2);
    save_for_backward({x, slope});  // This object is the context: one is made for each call.
    return {x.pow(3), slope};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    // x reaches the loss through both outputs, and the chain rule adds one term for each way.
    return {grads[0] * saved[1] + grads[1] * 6 * saved[0]};
  }
};

int main() {
  const Tensor x = full({}, 2, {.dtype = Dtype::float64, .requires_grad = true});
  gradgradcheck([](const Tensors& inputs) { return apply<Cube>(inputs); }, {x});

  Tensor derivative = apply<Cube>({x})[0];
  for (int order = 1; order <= 3; ++order) {
    derivative = grad({derivative}, {x}, {.create_graph = true})[0];
    std::cout << "derivative " << order << " of x^3 at 2: " << derivative.item<double>() << '\n';
  }
}
