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
  u.to(Dtype::float64);

  const Group world = Group::world();
  const DistributedDataParallel ddp(u);
  const Tensor ends = tensor({-1, 1}, {2, 1}, {Dtype::float64});
  const auto backward_at = [&](const Tensor& points) {
    const Tensor x = points.detach().requires_grad_();
    // Each u depends on its own x alone, so the gradient of their sum holds every slope.
    const Tensor slope = grad({u.forward(x).sum()}, {x}, {.create_graph = true})[0];
    const Tensor curvature = grad({slope.sum()}, {x}, {.create_graph = true})[0];
    Tensor loss = mse_loss(curvature, -pi * pi * sin(pi * points)) + u.forward(ends).pow(2).sum();
    loss.backward();
    return loss;
  };

  // Adam finds the valley, on points that each rank draws anew for every step.
  optim::Adam adam(u.parameters(), {.lr = 1e-2});
  for (int step = 0; step < 500; ++step) {
    adam.zero_grad();
    backward_at(2 * rand({64, 1}, {Dtype::float64}) - 1);
    adam.step();
  }

  // L-BFGS goes to its floor. It needs the same points every time, of which each rank takes a part.
  const std::int64_t count = std::int64_t{64} * world.size();
  const Tensor own =
      linspace(-1, 1, count, {Dtype::float64}).slice(0, world.rank(), count, world.size());
  optim::LBFGS lbfgs(u.parameters(), {.max_iter = 500, .tolerance_change = 1e-14});
  lbfgs.step([&] { return backward_at(own.unsqueeze(1)); });

  const Tensor x = linspace(-1, 1, 201, {Dtype::float64}).unsqueeze(1);
  const auto error = abs(u.forward(x) - sin(pi * x)).max().item<double>();
  if (world.rank() == 0) std::cout << "largest error against sin(pi x): " << error << '\n';
}
