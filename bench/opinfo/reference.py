"""Runs a case in PyTorch, forward and backward."""

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor, float64

from .case import Case
from .tensors import cotangent, largest, map_tensors, tensors_in
from .tracing import Inexpressible, Trace


@dataclass
class Expected:
    """What PyTorch made of a case."""

    case: Case
    trace: Trace
    outputs: list[int] = field(default_factory=list)
    roots: list[int] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    refusal: str | None = None  # With tensors too, if a saved one had changed: those are right.

    @functools.cached_property
    def in_float64(self) -> dict[str, Tensor]:
        return expect(self.case, wide=True).tensors

    @functools.cached_property
    def largest_input(self) -> float:
        return max(map(largest, self.trace.inputs.values()), default=0)


def expect(given: Case, wide: bool = False) -> Expected:
    """Runs a case in PyTorch, on copies of its tensors. If `wide`, floating ones become float64."""

    def copy(x: Tensor) -> Tensor:
        if x.layout != torch.strided:
            return x
        memory = x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
        memory = memory.to(float64 if wide and x.is_floating_point() else x.dtype, copy=True)
        alike = memory.as_strided(x.shape, x.stride(), x.storage_offset())
        return alike.detach().requires_grad_(x.requires_grad)

    def attempt() -> Expected:
        args, kwargs = map_tensors(copy, (given.args, given.kwargs))
        result = Expected(given, trace := Trace())
        try:
            with trace:
                outputs = tensors_in(given.function(*args, **kwargs))
            result.outputs = [trace.number(y) for y in outputs]
            roots = [y for y in outputs if y.requires_grad]
            result.roots = [trace.number(y) for y in roots]
            torch.autograd.backward(roots, [cotangent(y) for y in roots])
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            if not trace.steps:
                raise Inexpressible("argument: PyTorch's parser refuses it") from error
            if isinstance(error, AttributeError):  # op_db calls a method of Tensor on a number.
                raise Inexpressible("argument: a number for self") from error
            result.refusal = str(error).partition("\n")[0]
            return result
        result.tensors = {f"value {n}": trace.registers[n].detach() for n in result.outputs}
        for number, before in trace.inputs.items():
            x = trace.registers[number]
            if x.is_leaf and x.grad is not None:
                result.tensors[f"gradient {number}"] = x.grad
            if x.grad_fn or not (x.requires_grad or x.equal(before)):
                result.tensors[f"value {number}"] = x.detach()
        return result

    result = attempt()
    if result.refusal and "modified by an inplace operation" in result.refusal:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            refusal, result = result.refusal, attempt()
        result.refusal = refusal
    return result
