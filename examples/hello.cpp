// Fits y = 3x + 2 on any number of ranks: mpirun -np 2 hello
#include <iostream>

#include <lockstep/lockstep.h>

int main() {
  using namespace lockstep;
  const Group world = Group::world();
  manual_seed(0);  // From one seed, each rank draws its own numbers.

  nn::Linear model(1, 1);
  DistributedDataParallel ddp(model);  // Every rank starts from the weights of rank 0.
  optim::Sgd optimizer(model.parameters(), {.lr = 0.1});

  for (int step = 0; step < 100; ++step) {
    const Tensor x = randn({32, 1});
    const Tensor loss = (model.forward(x) - (3 * x + 2)).pow(2).mean();
    optimizer.zero_grad();
    loss.backward();  // Averages the gradients over the ranks as it goes.
    optimizer.step();
  }

  if (world.rank() == 0) {
    const Tensors learned = model.parameters();
    std::cout << "y = " << learned[0].item<float>() << "x + " << learned[1].item<float>() << '\n';
  }
}
