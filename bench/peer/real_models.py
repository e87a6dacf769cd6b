"""The models of the examples on real models and of bench/by_hand, with their parameter names."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class BasicBlock(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        out = channels * stride
        self.conv1 = nn.Conv2d(channels, out, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out)
        self.conv2 = nn.Conv2d(out, out, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(channels, out, 1, stride, bias=False), nn.BatchNorm2d(out)]
            )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.stages = []
        for stage, stride in enumerate([1, 2, 2, 2], 1):
            self.stages.append(
                nn.Sequential(BasicBlock(width, stride), BasicBlock(width * stride, 1))
            )
            self.add_module(f"layer{stage}", self.stages[-1])
            width *= stride
        self.fc = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        for stage in self.stages:
            x = stage(x)
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def double_convolution(first: int, out: int) -> nn.Sequential:
    layers = nn.Sequential()
    for channels in (first, out):
        layers.extend(
            [nn.Conv3d(channels, out, 3, padding=1, bias=False), nn.GroupNorm(4, out), nn.SiLU()]
        )
    return layers


class UNet(nn.Module):
    def __init__(self, channels: int, out: int, width: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            map(double_convolution, [channels, width, 2 * width], [width, 2 * width, 4 * width])
        )
        self.enlarge = nn.ModuleList(nn.ConvTranspose3d(2 * n, n, 2, 2) for n in (2 * width, width))
        self.up = nn.ModuleList(double_convolution(2 * n, n) for n in (2 * width, width))
        self.head = nn.Conv3d(width, out, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        skips.append(self.down[1](F.max_pool3d(skips[0], 2)))
        x = self.down[2](F.max_pool3d(skips[1], 2))
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat([enlarge(x), skips.pop()], 1))
        return self.head(x)


class SpectralConvolution(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.modes = modes
        self.weight = nn.Parameter(torch.zeros(width, width, 2 * modes, modes, 2))

    def forward(self, x: Tensor) -> Tensor:
        m, weight = self.modes, torch.view_as_complex(self.weight)
        spectrum = torch.fft.rfft2(x)
        low = torch.cat([spectrum[:, :, :m, :m], spectrum[:, :, -m:, :m]], 2)
        first, last = torch.einsum("nixy,ioxy->noxy", low, weight).chunk(2, 2)
        gap = first.new_zeros(*x.shape[:2], x.shape[2] - 2 * m, m)
        return torch.fft.irfft2(torch.cat([first, gap, last], 2), x.shape[2:])


class Fno(nn.Module):
    def __init__(self, channels: int, out: int, width: int, modes: int) -> None:
        super().__init__()
        self.lift = nn.Conv2d(channels, width, 1)
        self.spectral = nn.ModuleList(SpectralConvolution(width, modes) for _ in range(4))
        self.local = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(4))
        self.project = nn.Sequential(
            nn.Conv2d(width, 4 * width, 1), nn.GELU(), nn.Conv2d(4 * width, out, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.lift(x)
        for local, spectral in zip(self.local, self.spectral, strict=True):
            x = F.gelu(local(x) + spectral(x))
        return self.project(x)


def mlp(first: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(first, width), nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width)
    )


class MeshNet(nn.Module):
    def __init__(self, width: int, rounds: int) -> None:
        super().__init__()
        self.encode_nodes = mlp(1, width)
        self.encode_edges = mlp(3, width)
        self.update_edges = nn.ModuleList(mlp(3 * width, width) for _ in range(rounds))
        self.update_nodes = nn.ModuleList(mlp(2 * width, width) for _ in range(rounds))
        self.decode = nn.Linear(width, 1)

    def forward(
        self, field: Tensor, positions: Tensor, senders: Tensor, receivers: Tensor
    ) -> Tensor:
        offsets = positions[senders] - positions[receivers]
        nodes = self.encode_nodes(field)
        edges = self.encode_edges(torch.cat([offsets, offsets.norm(2, 1, True)], 1))
        for update_edges, update_nodes in zip(self.update_edges, self.update_nodes, strict=True):
            ends = [nodes.index_select(0, senders), nodes.index_select(0, receivers)]
            edges = edges + update_edges(torch.cat([edges, *ends], 1))
            messages = torch.zeros_like(nodes).index_add_(0, receivers, edges)
            nodes = nodes + update_nodes(torch.cat([nodes, messages], 1))
        return self.decode(nodes)


class ByteLstm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(ids))[0])


class Laplacian(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.u = nn.Sequential()
        for first in (2, width, width, width):
            self.u.extend([nn.Linear(first, width), nn.Tanh()])
        self.u.append(nn.Linear(width, 1))

    def forward(self, points: Tensor) -> Tensor:
        x = points.detach().requires_grad_()

        def derivatives(y: Tensor) -> Tensor:
            return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

        slopes = derivatives(self.u(x))
        # The last bias has no part in a derivative, but DDP would wait for its gradient.
        unused = 0 * self.u[-1].bias
        return derivatives(slopes[:, 0])[:, 0] + derivatives(slopes[:, 1])[:, 1] + unused
