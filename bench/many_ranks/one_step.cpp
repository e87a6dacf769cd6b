// Starts, wraps a model, takes one step and ends. Given a rank's number, that rank freezes instead.
#include <csignal>
#include <string>

#include <lockstep/lockstep.h>

int main(int argc, char** argv) {
  using namespace lockstep;
  nn::Linear model(8, 8);
  const DistributedDataParallel ddp(model);
  optim::Sgd optimizer(model.parameters());
  if (argc > 1 && Group::world().rank() == std::stoi(argv[1])) std::raise(SIGSTOP);
  model.forward(randn({4, 8})).sum().backward();
  optimizer.step();
}
