"""Small functions of tensors, and of the lists and dicts that hold them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list) and tensors_in(value):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def largest(x: Tensor) -> float:
    return float(x.double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0


def cotangent(output: Tensor) -> Tensor:
    """The same as cotangent() in driver.cpp."""
    return ((torch.arange(output.numel()) * 37 % 101 - 17.5) / 32).to(output).view(output.shape)
