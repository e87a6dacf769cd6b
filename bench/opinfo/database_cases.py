"""The samples of PyTorch's own test databases: op_db, module_db and optim_db."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32, float64, int64
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.testing._internal.opinfo import core

from .case import Case, in_place, optimize
from .signatures import BORROWED, BORROWED_LAYERS, FOURIER, LAYERS, PARAMETERS, UNCOMPARED
from .tensors import map_tensors, tensors_in
from .tracing import one_step


@one_step
def gradients(output: Tensor, leaves: list[Tensor]) -> Any:
    return torch.autograd.grad(output, leaves, create_graph=True)


@one_step
def fourier(kind: str, x: Tensor, size: Any, dim: Any, norm: str) -> Tensor:
    """A function of torch.fft, on complex values as pairs of reals."""
    values = x if kind.startswith("r") else torch.complex(x[..., 0], x[..., 1])
    y = getattr(torch.fft, kind)(values, size, dim, norm)
    return torch.view_as_real(y) if y.is_complex() else y


@one_step
def layer(module: torch.nn.Module, state: dict[str, Tensor], x: Tensor, more: Any) -> list[Tensor]:
    own = {name: state[name].clone().requires_grad_() for name, _ in module.named_parameters()}
    buffers = {name: value.clone() for name, value in state.items() if name not in own}
    states = [tuple(more)] if len(more) == 2 else more  # An LSTM takes its two as one.
    outputs = tensors_in(torch.func.functional_call(module, own | buffers, (x, *states)))
    if own:
        outputs[0].sin().sum().backward(retain_graph=True)
    return [*outputs, *(own[name].grad for name in sorted(own)), *map(buffers.get, sorted(buffers))]


def overlaps_itself(x: Tensor) -> bool:
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return bool(places.unique().numel() < x.numel())


def second_order(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with sdpa_kernel(SDPBackend.MATH):
        y = tensors_in(function(*args, **kwargs))[0]
    return gradients(y.atan().sum(), [x for x in tensors_in((args, kwargs)) if x.requires_grad])


def make_smaller_tensor(*sizes: Any, **options: Any) -> Tensor:
    """op_db's element-wise samples of a million elements would take most of the run."""
    if isinstance(sizes[0], tuple) and math.prod(sizes[0]) > 100_000:
        sizes = (tuple(size // 16 + 1 for size in sizes[0]),)
    return torch.testing.make_tensor(*sizes, **options)


def our_name(name: str) -> str:
    return name.removeprefix("nn.functional.").removeprefix("fft.").replace("linalg.", "linalg_")


def fourier_cases(info: Any) -> Iterator[Case]:
    kind = our_name(info.name)
    for dtype in (float32, float64) if kind.startswith("r") else (torch.cfloat, torch.cdouble):
        for sample in info.sample_inputs_func(info, "cpu", dtype, False):
            x, given = sample.input, sample.kwargs
            x = (torch.view_as_real(x) if x.is_complex() else x).requires_grad_()
            usual = {"2": (-2, -1), "n": None}.get(kind[-1], -1)
            size, norm = given.get("n", given.get("s")), given.get("norm") or "backward"
            yield Case(info.name, fourier, (kind, x, size, given.get("dim", usual), norm))


def opinfo_cases(wanted: re.Pattern[str]) -> Iterator[Case]:
    core.make_tensor = make_smaller_tensor
    for info in op_db:
        name = our_name(info.name)
        if name in FOURIER:
            yield from fourier_cases(info)
        if (
            name not in PARAMETERS
            or info.name == "nn.functional.unfold"
            or not wanted.search(f"op_db {info.name}")
        ):
            continue
        pointwise = isinstance(info, core.UnaryUfuncInfo | core.BinaryUfuncInfo)
        function = getattr(F, name) if "attention" in name else info.op  # Which reseeds, slowly.
        for dtype in (float32, float64, int64, torch.bool, bfloat16):
            if not info.supports_dtype(dtype, "cpu"):
                continue
            torch.default_generator.manual_seed(0)
            grads = info.supports_autograd and dtype in (float32, float64)
            # Not through sample_inputs() and the like, which spend most of a run inspecting stacks.
            samples = list(info.sample_inputs_func(info, "cpu", dtype, grads))
            twice = min(len(samples), 40) if grads and dtype == float64 else 0
            if info.reference_inputs_func:
                for sample in info.reference_inputs_func(info, "cpu", dtype, False):
                    samples.append(sample)  # Some cannot be drawn with requires_grad.
                    for x in tensors_in((sample.input, sample.args, sample.kwargs)):
                        x.requires_grad_(grads and x.dtype in (float32, float64))
            if info.error_inputs_func and dtype == float32:
                samples += [error.sample_input for error in info.error_inputs_func(info, "cpu")]
            for number, sample in enumerate(samples):
                args, kwargs = (sample.input, *sample.args), sample.kwargs
                if name in ("int", "long", "byte") and not args[0].double().abs().lt(2**31).all():
                    continue  # C++ leaves it undefined, and so does PyTorch.
                yield Case(info.name, function, args, kwargs, pointwise)
                has_in_place = f"{name}_" in PARAMETERS and isinstance(args[0], Tensor)
                if has_in_place and not overlaps_itself(args[0]):
                    yield Case(f"{name}_", in_place, (info.inplace_variant, *args), kwargs, True)
                if number < twice and any(x.requires_grad for x in tensors_in(args)):
                    yield Case(f"{info.name}''", second_order, (function, *args), kwargs)


def module_cases() -> Iterator[Case]:
    for info, dtype, training in itertools.product(module_db, (float32, float64), (True, False)):
        name = info.module_cls.__name__
        if name not in LAYERS.split() + BORROWED_LAYERS.split() * training:
            continue
        for sample in info.module_inputs_func(info, "cpu", dtype, True, training):
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            args = (*given.args, *given.kwargs.values())
            if name not in LAYERS.split():
                yield Case(name, module, args)
                continue
            state = {key: x + torch.rand(x.shape).to(x) for key, x in module.state_dict().items()}
            if isinstance(args[0], Tensor):  # And not a packed sequence.
                yield Case(name, layer, (module, state, args[0], tensors_in(args[1:])))


def optimizer_cases() -> Iterator[Case]:
    for info, dtype, max_norm in itertools.product(optim_db, (float32, float64), (None, 1.0)):
        for sample in (
            info.optim_inputs_func("cpu")
            if info.name in ("SGD", "Adam", "AdamW", "RMSprop")
            else ()
        ):
            x, *grads = torch.randn(21, 7, 11, dtype=dtype)
            options = info.optim_cls([x], **sample.kwargs).defaults
            yield Case(
                info.name, optimize, (info.name, map_tensors(float, options), x, grads, max_norm)
            )


def ops_present_and_absent() -> tuple[set[str], set[str]]:
    """The names in op_db that Lockstep has, and those that it lacks."""
    names = {info.name for info in op_db}
    ours = PARAMETERS.keys() - BORROWED.keys() | UNCOMPARED | set(FOURIER)
    present = {name for name in names if our_name(name) in ours} - {"nn.functional.unfold"}
    return present, names - present
