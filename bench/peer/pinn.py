"""The twin of examples/pinn under PyTorch DDP. Rank 0 prints the final error."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch_ddp import RANK, WORLD


class Residual(nn.Module):
    """The whole loss is one forward pass, since DDP expects one before each backward."""

    def __init__(self) -> None:
        super().__init__()
        self.u = nn.Sequential(
            nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        )

    def forward(self, points: Tensor) -> Tensor:
        x = points.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.u(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        at_ends = self.u(torch.tensor([[-1.0], [1.0]]))
        return (
            F.mse_loss(curvature, -(math.pi**2) * (math.pi * points).sin()) + at_ends.pow(2).sum()
        )


def main() -> None:
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    torch.manual_seed(RANK)
    dist.init_process_group("gloo")
    model = Residual()
    net = DistributedDataParallel(model)

    adam = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(500):
        adam.zero_grad()
        net(2 * torch.rand(64, 1) - 1).backward()
        adam.step()

    own = torch.linspace(-1, 1, 64 * WORLD)[RANK::WORLD, None]
    lbfgs = torch.optim.LBFGS(
        net.parameters(), max_iter=500, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        lbfgs.zero_grad()
        loss = net(own)
        loss.backward()
        mean = loss.detach() / WORLD
        dist.all_reduce(mean)  # Or else the ranks' line searches would part, and hang.
        return mean

    lbfgs.step(closure)
    x = torch.linspace(-1, 1, 201)[:, None]
    if RANK == 0:
        print((model.u(x) - (math.pi * x).sin()).abs().max().item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
