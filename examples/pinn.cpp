// A physics-informed network. It never sees the solution, only the equation, which holds the
// network's own second derivative: u'' = -pi^2 sin(pi x), with u(-1) = u(1) = 0.
#include <iostream>
#include <numbers>

#include <lockstep/lockstep.h>

using namespace lockstep;
using std::numbers::pi;

int main() {
  nn::Sequential u;
  u.append<nn::Linear>(1, 32);
  u.append<nn::Tanh>();
  u.append<nn::Linear>(32, 32);
  u.append<nn::Tanh>();
  u.append<nn::Linear>(32, 1);

  constexpr int steps = 3000;
  optim::Adam optimizer(u.parameters());
  const optim::Schedule schedule = optim::cosine_schedule(1e-2, steps, {.final_fraction = 0.001});
  const DistributedDataParallel ddp(u);  // Each rank draws points of its own.
  const Tensor ends = tensor({-1, 1}, {2, 1});

  for (int step = 0; step < steps; ++step) {
    const Tensor x = (2 * rand({64, 1}) - 1).requires_grad_();
    // Each u depends on its own x alone, so the gradient of their sum holds every slope.
    const Tensor slope = grad({u.forward(x).sum()}, {x}, {.create_graph = true})[0];
    const Tensor curvature = grad({slope.sum()}, {x}, {.create_graph = true})[0];
    const Tensor loss =
        mse_loss(curvature, -pi * pi * sin(pi * x.detach())) + u.forward(ends).pow(2).sum();
    optimizer.set_lr(schedule(step));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
  }

  const Tensor x = linspace(-1, 1, 201).unsqueeze(1);
  const auto error = abs(u.forward(x) - sin(pi * x)).max().item<double>();
  if (Group::world().rank() == 0) std::cout << "largest error against sin(pi x): " << error << '\n';
}
