"""Random programs of views and changes in place, where the order of ops matters."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, float64

from .case import Case, case, noise
from .tracing import one_step


@one_step
def split(x: Tensor, size: int, dim: int) -> list[Tensor]:
    """As torch.split, whose parts PyTorch does not allow to be changed."""
    whole = x.size(dim)
    return [x.narrow(dim, at, min(size, whole - at)) for at in range(0, whole, size)]


def program(seed: int, *leaves: Tensor) -> list[Tensor]:
    """Views, ordinary ops and changes in place, chosen at random. Gives every tensor it made."""
    rng = random.Random(seed)
    pick = rng.choice
    pool = [(x * 1.5 if x.requires_grad else x, True) for x in leaves]  # And may it be written?

    def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
        with torch._C.DisableTorchFunction():
            is_view = x.reshape(shape).data_ptr() == x.data_ptr()
        return x.view(shape) if is_view else x.reshape(shape).clone()

    def operand(shape: Sequence[int]) -> Tensor:
        x, count = pick(pool)[0], math.prod(shape)
        if x.numel() < count or rng.random() < 0.1:
            return x.mean()
        first = rng.randint(0, x.numel() - count)
        return reshaped(torch.ops.aten.slice(reshaped(x, [-1]), 0, first, first + count), shape)

    def shielded(x: Tensor) -> Tensor:  # Else most would stop at a saved tensor that has changed.
        return x.clone() if rng.random() < 0.9 else x

    def step(x: Tensor, writable: bool) -> None:
        dim = rng.randrange(x.dim() or 1)
        at = rng.randrange(x.size(dim) if x.dim() else 1)
        views = [lambda: reshaped(x, [-1]), lambda: x.unsqueeze(dim)][: 1 + (x.dim() < 5)]
        fresh = [x.clone, lambda: shielded(x).sin(), lambda: x + operand(x.shape)]
        fresh += [lambda: shielded(x) * shielded(operand(x.shape)), lambda: shielded(x.tanh())]
        if x.dim():
            views += [
                lambda: x.transpose(dim, -1),
                lambda: x.permute(rng.sample(range(x.dim()), x.dim())),
                lambda: x.select(dim, at - pick((0, x.size(dim)))),
                lambda: torch.ops.aten.slice(x, dim, at, at + rng.randint(1, 4), pick((1, 2))),
                lambda: pick(split(x, at + 1, dim)),
                lambda: x.squeeze(dim),
            ]
            fresh += [
                lambda: x.sum(dim),
                lambda: torch.cat([x, x], dim),
                lambda: shielded(x.softmax(-1)),
                lambda: shielded(x) @ shielded(operand([x.size(-1), 2]).expand(x.size(-1), 2)),
            ]
        writes = [
            lambda: x.add_(0.25),
            lambda: x.mul_(-0.5),
            lambda: x.fill_(rng.random()),
            lambda: x.clamp_(-rng.random(), rng.random()),
            lambda: x.add_(operand(x.shape), alpha=pick((1, -2))),
            lambda: x.mul_(shielded(operand(x.shape))),
            lambda: x.lerp_(operand(x.shape), 0.3),
            lambda: x.copy_(operand(x.shape)),
        ]
        chance = rng.random()
        if chance < 0.4 and writable:
            pick(writes)()
        elif chance < 0.44 and writable:
            with torch.no_grad():
                pick(writes[:4])()
        elif chance < 0.47:
            pool.append((x.detach(), False))
        elif chance < 0.52 and x.dim() < 5:
            pool.append((x.expand(2, *x.shape), False))
        elif chance < 0.85:
            pool.append((pick(views)(), writable))
        else:
            pool.append((pick(fresh)(), True))

    for _ in range(rng.randint(2, 16)):
        step(*pick(pool[-3:] if rng.random() < 0.5 else pool))
    return [x for x, _ in pool]


def program_cases() -> Iterator[Case]:
    for seed in range(600):
        x, y = noise(2, 3, 4, dtype=float64), noise(4, 6, dtype=float64)
        yield case(program, seed, x, y.mT if seed % 2 else y, torch.randn(3, 4, dtype=float64))

    def write_through_view(function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Where our layout is not PyTorch's, view() must fail rather than lose the write."""
        y = function(*args).clone()
        y.view(-1).mul_(2)
        return y

    x = noise(1, 2, 2, 2)
    for call in (
        (F.conv2d, x, noise(2, 2, 1, 1)),
        (F.max_pool2d, x, 1),
        (F.batch_norm, x, None, None, None, None, True),
        (torch.softmax, x, 1),
        (F.group_norm, x, 1),
    ):
        yield case(write_through_view, *call)
