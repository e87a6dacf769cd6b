"""A case, and what the suites make their cases of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, float32, float64

from .tracing import one_step

INF, NAN = math.inf, math.nan


@dataclass
class Case:
    op: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    pointwise: bool = False  # Then each element is held to its own size, and zeros to their sign.


def case(function: Callable[..., Any], *args: Any, op: str = "", **kwargs: Any) -> Case:
    return Case(op or function.__name__, function, args, kwargs)


def leaf(values: Any, dtype: torch.dtype = float32) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).clone().requires_grad_(dtype in (float32, float64))


def noise(*shape: int, dtype: torch.dtype = float32, mean: float = 0) -> Tensor:
    return leaf(torch.randn(shape, dtype=float64) + mean, dtype)


def in_place(method: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return method(x.clone() if x.requires_grad else x, *args, **kwargs)


@one_step
def optimize(kind: str, options: Any, x: Tensor, grads: list[Tensor], max_norm: Any) -> Tensor:
    """The weight `x` after a step of an optimizer for each gradient."""
    weight = x.clone().requires_grad_()
    optimizer = getattr(torch.optim, kind)([weight])
    optimizer.param_groups[0].update(options)
    for gradient in grads:
        weight.grad = gradient.clone()
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_([weight], max_norm)
        optimizer.step()
    return weight.detach()
