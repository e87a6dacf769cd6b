"""Records the calls that a case makes to PyTorch, as steps for the driver."""

import ast
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function

from .signatures import ALIASES, BORROWED, DTYPES, FIXED, PARAMETERS, RENAMED
from .tensors import map_tensors, name_of, tensors_in


class Inexpressible(Exception):
    """Lockstep has no such op, option or dtype."""


literal = functools.cache(ast.literal_eval)


def bind(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, without those that Lockstep lacks."""
    rest, named, given = list(args), {ALIASES.get(key, key): kwargs[key] for key in kwargs}, {}
    for parameter in PARAMETERS[name]:
        key, _, default = parameter.lstrip("!*").partition("=")
        if parameter[0] == "*" and rest:
            rest = [rest[0] if isinstance(rest[0], tuple | list) else tuple(rest)]
        if not (rest or key in named or default):
            raise Inexpressible(f"{name}: no {key}")
        value = rest.pop(0) if rest else named.pop(key) if key in named else literal(default)
        value = name_of(value) if isinstance(value, torch.dtype) else value
        if parameter[0] != "!":
            given[key] = value
        elif isinstance(value, Tensor) or value != literal(default):
            raise Inexpressible(f"{name}: {key}")
    idle = (None, torch.preserve_format)
    unknown = [k for k in named.keys() - {"device", "requires_grad"} if named[k] not in idle]
    if rest or unknown:
        raise Inexpressible(f"{name}: {min(unknown) if unknown else 'another overload'}")
    return given


class Trace(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """While it is entered, each call becomes a step, and each tensor gets a numbered register."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[dict[str, Any]] = []
        self.registers: list[Tensor] = []
        self.numbers: dict[int, int] = {}
        self.inputs: dict[int, Tensor] = {}  # As they were at first, by register.
        self.calls: list[tuple[str, dict[str, Any]]] = []  # Each op, with its arguments by name.

    def append(self, tensor: Tensor) -> None:
        self.numbers[id(tensor)] = len(self.registers)
        self.registers.append(tensor)

    def number(self, x: Tensor) -> int:
        if id(x) not in self.numbers:
            if x.dtype not in DTYPES or x.layout != torch.strided:
                raise Inexpressible(f"dtype: {name_of(x.dtype)}")
            self.inputs[len(self.registers)] = x.detach().clone()
            layout = {"shape": x.shape, "strides": x.stride(), "offset": x.storage_offset() % 16}
            kind = {"dtype": name_of(x.dtype), "requires_grad": x.requires_grad}
            self.steps.append({"op": "input", "args": layout | kind})
            self.append(x)
        return self.numbers[id(x)]

    def encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"register": self.number(value)}
        if isinstance(value, torch.nn.Module):
            options = {key: item for key, item in vars(value).items() if key[0] != "_"}
            return self.encode(options | {"kind": type(value).__name__})
        if isinstance(value, dict):
            for key in value.keys() & FIXED.keys():
                if value[key] != FIXED[key]:
                    raise Inexpressible(f"{value.get('kind', 'optim')}: {key}")
            return {key: self.encode(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return [self.encode(item) for item in value]
        if isinstance(value, slice):
            return self.encode({"start": value.start, "stop": value.stop, "step": value.step})
        if value is Ellipsis:
            return "..."
        if isinstance(value, float) and not math.isfinite(value):
            return {"real": str(value)}
        if isinstance(value, int | float | str | None):
            return value
        raise Inexpressible(f"argument: {type(value).__name__}")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        name = ALIASES.get(name, name)
        if name not in PARAMETERS:
            with contextlib.suppress(Exception):
                if not tensors_in(result := func(*args, **kwargs)):
                    return result  # A size or the like.
            raise Inexpressible(f"op: {name}")
        if name == "__getitem__" and isinstance(args[1], list):
            raise Inexpressible("argument: a list as a subscript")
        op = RENAMED.get(name) or BORROWED.get(name, name)
        given = bind(name, args, kwargs)
        self.calls.append((op, given))
        encoded = {key: self.encode(value) for key, value in given.items()}
        self.steps.append({"op": op, "args": encoded, "records": torch.is_grad_enabled()})
        if (
            op.endswith("_")
            and op != "__getitem__"
            and any(torch._C._is_alias_of(x, args[0]) for x in tensors_in(args[1:]))
        ):
            args = (args[0], *map_tensors(Tensor.clone, args[1:]))  # Else PyTorch's is undefined.
        result = func(*args, **kwargs)
        if isinstance(result, bool):  # From equal and allclose.
            result = torch.tensor(result)
        for tensor in tensors_in(result):
            self.append(tensor)
        return result


def one_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a Trace see the function itself, and not what it calls."""
    wrapped: Callable[..., Any] = wrap_torch_function(lambda *args: tensors_in(args))(function)
    return wrapped
