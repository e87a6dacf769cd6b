"""Decides whether Lockstep's answer is PyTorch's, a documented difference, or a fault."""

import json
import re
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, float64

from .differences import Mismatch, excuse_acceptance, excuse_elements, excuse_refusal, excuse_result
from .reference import Expected
from .replay import Answer, decode
from .tensors import largest, name_of

# Relative and absolute. They are torch.testing's, but tighter for float64.
TOLERANCES = {
    float64: (5e-9, 1e-10),
    float32: (1.3e-6, 1e-5),
    bfloat16: (1.6e-2, 1e-5),
    float16: (1e-3, 1e-5),
}


def bytes_of(x: Tensor) -> bytes:
    return bytes((x.view(torch.int16) if x.dtype == bfloat16 else x).numpy().tobytes())


def wrong_elements(name: str, got: Tensor, want: Tensor, expected: Expected) -> Tensor:
    """A value is right if it is near PyTorch's, or about as near as that to float64's."""
    if not want.is_floating_point():
        return got != want
    dtype, (relative, absolute) = want.dtype, TOLERANCES[want.dtype]
    got, want = got.double(), want.double()

    def near(other: Tensor, slack: Any) -> Tensor:
        return (got - other).abs() <= slack + relative * other.abs().nan_to_num(0, 0)

    scale = 1 if expected.largest_input >= 1 else min(1, max(expected.largest_input, largest(want)))
    slack = absolute * scale + torch.finfo(dtype).tiny
    right = near(want, slack) | (got == want) | (got.isnan() & want.isnan())
    if not right.all():
        exact = expected.in_float64.get(name, want).double()
        error = (want - exact).nan_to_num(0, 0, 0).abs()
        size = expected.trace.registers[expected.outputs[0]].numel()
        if not expected.case.pointwise or want.numel() < size:  # A sum errs by its largest terms.
            error = largest(error) + relative * largest(exact) / 4
        right |= near(exact, slack + 4 * error) | (got == exact.to(dtype))
    return ~right


def difference(name: str, got: Tensor, want: Tensor, expected: Expected) -> tuple[str, str] | None:
    if got.dtype != want.dtype:
        return "wrong dtype", f"{name} is {name_of(got.dtype)}, not {name_of(want.dtype)}"
    if got.shape != want.shape:
        return "wrong shape", f"{name} is {list(got.shape)}, not {list(want.shape)}"
    if bytes_of(got) == bytes_of(want):
        return None
    kind, wrong = "wrong " + name.split()[0], wrong_elements(name, got, want, expected)
    # Between 0 and -0, PyTorch's own choice depends on the length of the tensor.
    signed = expected.case.pointwise and not re.search("max|min|clamp|^relu", expected.case.op)
    if signed and kind == "wrong value" and not wrong.any():
        kind = "wrong sign of zero"
        wrong = (got == 0) & (want == 0) & (got.signbit() != want.signbit())
    if not wrong.any():
        return None
    if stated := excuse_elements(Mismatch(name, got, want, expected.trace), wrong):
        return "documented", stated
    if not (got[wrong].isfinite() | want[wrong].isfinite()).any():
        kind = "another non-finite value"
    at = tuple(wrong.nonzero()[0].tolist())
    inputs = [x[at].item() for x in expected.trace.inputs.values() if x.shape == want.shape]
    where = f"{name} at {list(at)}" + (f", from {inputs}," if inputs else "")
    count = f"{int(wrong.sum())} of {want.numel()}"
    return kind, f"{where} is {got[at].item()}, not {want[at].item()} ({count})"


def judge(expected: Expected, answer: Answer) -> tuple[str, str]:
    """The kind of outcome, and its particulars."""
    line, trace = json.loads(answer[0]), expected.trace
    if "crash" in line:
        return "crash", line["crash"]
    if "inexpressible" in line:
        return "not expressible", f"{expected.case.op}: {line['inexpressible']}"
    if "refused" in line:
        if expected.refusal:
            return "both refuse", ""
        stated = excuse_refusal(line["refused"], trace)
        return ("documented", stated) if stated else ("refused", line["refused"])
    if expected.refusal and not expected.tensors:
        stated = excuse_acceptance(expected.refusal)
        return ("documented", stated) if stated else ("only PyTorch refuses", expected.refusal)
    if stated := excuse_result(trace):
        return "documented", stated
    outcome = "agree", ""
    got = decode(line["tensors"], answer[1])
    for name in sorted(got.keys() | expected.tensors.keys(), reverse=True):
        pair = [got.get(name), expected.tensors.get(name)]
        if pair[0] is None or pair[1] is None:  # An input that stayed, or a gradient of zero.
            before = trace.inputs.get(int(name.split()[1]), torch.empty(0))
            absent = before if name.startswith("value") else torch.zeros_like(before)
            pair = [absent if x is None else x for x in pair]
        if found := difference(name, pair[0], pair[1], expected):
            if found[0] != "documented":
                return found
            outcome = found
    return outcome
