// What the graph holds, and how a Module finds its backward: it has none, its ops do.
#include <iostream>

#include <lockstep/lockstep.h>

using namespace lockstep;

void show(const Function& node, const std::string& indent) {
  std::cout << node.name();
  if (const auto* leaf = dynamic_cast<const AccumulateGrad*>(&node)) {
    std::cout << " for a leaf " << leaf->variable().shape();
  }
  for (const Tensor& saved : node.saved_tensors()) {
    if (saved.defined()) std::cout << ", saved " << saved.shape();
  }
  std::cout << '\n';
  for (const Edge& edge : node.next_functions()) {
    if (!edge.function) continue;
    std::cout << indent << "output " << edge.output << " of ";
    show(*edge.function, indent + "  ");
  }
}

int main() {
  nn::Linear layer(3, 2);
  const Tensor loss = tanh(layer.forward(ones({4, 3}))).split(1, 1)[1].sum();
  show(*loss.grad_fn(), "  ");
  std::cout << to_dot(loss);

  const BackwardObserver observer([](const BackwardEvent& event) {
    if (event.grad_inputs == nullptr) std::cout << "running " << event.function.name() << '\n';
  });
  loss.backward();
}
