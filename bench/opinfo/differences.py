"""The differences from PyTorch that are meant. Each is named by words of docs/pytorch.md."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, int64

from .tensors import cotangent
from .tracing import Trace

DOCS = Path(__file__).parents[2] / "docs/pytorch.md"


@dataclass(frozen=True)
class Call:
    """One op of a trace. A layer goes by the name of its class, in lower case."""

    op: str
    arguments: dict[str, Any]

    @property
    def input(self) -> Any:
        return self.arguments.get("input")

    def has_dimensions(self, count: int) -> bool:
        return isinstance(self.input, Tensor) and self.input.dim() == count


def calls_of(trace: Trace) -> list[Call]:
    return [
        Call(type(given["module"]).__name__.lower() if op == "layer" else op, given)
        for op, given in trace.calls
    ]


# ---- Lockstep refuses what PyTorch takes ---------------------------------------------------------


def names_a_dimension_of_a_scalar(call: Call) -> bool:
    return call.has_dimensions(0) and call.arguments.get("dim") is not None


def lacks_the_batch(call: Call) -> bool:
    if call.op in ("lstm", "gru"):
        return call.has_dimensions(2)
    slides = re.search("conv|pool", call.op) is not None
    return slides and any(f"{n}d" in call.op and call.has_dimensions(n + 1) for n in (1, 2, 3))


def has_a_negative_index(call: Call) -> bool:
    index = call.arguments.get("index")
    return isinstance(index, Tensor) and bool((index < 0).any())


def has_too_many_dimensions(call: Call) -> bool:
    return isinstance(call.input, Tensor) and call.input.dim() > 8


REFUSED_CALLS: dict[str, Callable[[Call], bool]] = {
    "A scalar has no dimension to name": names_a_dimension_of_a_scalar,
    "Convolution, pooling and the recurrent layers need the batch dimension": lacks_the_batch,
    "Indices count from 0 and are never negative": has_a_negative_index,
    "A tensor has at most 8 dimensions": has_too_many_dimensions,
}

# By a pattern of Lockstep's message.
REFUSALS = {
    "Products, convolution, pooling and `logsumexp` take no integers": (
        r"(matmul|linear|conv\w+|\w+_pool\dd|logsumexp): needs a floating-point tensor"
    ),
    "The weight and bias of a normalisation have the input's dtype": (
        r"\w+_norm: needs operands of one dtype, not bfloat16 and float32"
    ),
    "A loss does not broadcast its target": r"(mse|l1)_loss: the target has shape",
    "`linear` takes a weight `[out, in]` and a bias `[out]`": (
        r"linear: (the bias has shape \[1\]|.* a weight of shape \[\d+\]$)"
    ),
    "An empty tensor must have a shape that fits, like any other": (
        r"cat: shapes? .*\[0\]|batch_norm: the input has shape \[0\]|gather: .*, 0\] differ"
    ),
    "A product of `scatter_reduce` with a factor of 0 has no second derivative": (
        r"scatter_reduce: a product with a factor of 0"
    ),
    "`view` may fail where PyTorch's does not": r"view: .* has no view of shape",
}
# The results of these lie in memory otherwise than PyTorch's.
OTHER_LAYOUTS = r"conv|pool|batch_norm|softmax"


def excuse_refusal(message: str, trace: Trace) -> str | None:
    calls = calls_of(trace)
    for words, applies in REFUSED_CALLS.items():
        if any(map(applies, calls)):
            return words
    if message.startswith("view:") and not any(re.search(OTHER_LAYOUTS, c.op) for c in calls):
        return None
    return next((words for words, text in REFUSALS.items() if re.match(text, message)), None)


# ---- Lockstep takes what PyTorch refuses ---------------------------------------------------------

# By a pattern of PyTorch's message.
ACCEPTANCES = {
    "A boolean counts as 0 or 1": r"not implemented for 'Bool'|not support bool input|Subtraction",
    "In place, a whole number such as `2.0` counts as an integer": (
        r"result type Float can't be cast to the desired output type"
    ),
    "A number too large for a floating-point dtype becomes infinite": (
        r"cannot be converted to type (float|c10::BFloat16|c10::Half) without overflow"
    ),
    "An integer's `pow(-1)` is float32": r"Integers to negative integer powers",
    "Normalising over no elements or no dimensions is allowed": (
        r"Expected (number of channels|HxW) to be greater than 0|normalized_shape to be at least 1-"
    ),
    "`hardsigmoid` has a second derivative, and `norm(0)` a first": (
        r"hardsigmoid_backward is not implemented|appears to not have been used in the graph"
    ),
    "`floor_divide` has a gradient of 0": r"floor_divide is not implemented",
    "`hypot` and `logaddexp` take integers": r'"(hypot|logaddexp)_cpu" not implemented',
    "Antialiasing takes bfloat16": r"compute_index_ranges_weights. not implemented",
    "A view may be changed in place after a write has given its base a history": (
        r"a leaf Variable that requires grad is being used in an in-place"
    ),
}


def excuse_acceptance(message: str) -> str | None:
    return next((words for words, text in ACCEPTANCES.items() if re.search(text, message)), None)


# ---- Both give a result --------------------------------------------------------------------------

NO_DIMS = "`sum({})` reduces nothing"


def excuse_result(trace: Trace) -> str | None:
    """For the one difference that changes the shape, so that no element can be compared."""
    return NO_DIMS if any(c.arguments.get("dim") in ((), []) for c in calls_of(trace)) else None


@dataclass(frozen=True)
class Mismatch:
    """A value or a gradient of which some elements differ."""

    name: str
    ours: Tensor
    theirs: Tensor
    trace: Trace

    @property
    def call(self) -> Call:
        return calls_of(self.trace)[-1]

    @property
    def x(self) -> Tensor:
        """The first input, as it was before any change in place."""
        return next(iter(self.trace.inputs.values()))

    def is_gradient_of(self, *ops: str) -> bool:
        return self.call.op in ops and self.name.startswith("gradient")


# Each of these gives the elements in which a difference is expected, or False for none.


def clamp_at_a_bound(m: Mismatch) -> Any:
    if not m.is_gradient_of("clamp", "clamp_"):
        return False
    at_bound = (m.x == m.call.arguments["min"]) | (m.x == m.call.arguments["max"])
    return at_bound & (m.ours == cotangent(m.ours))


def extreme_of_nan(m: Mismatch) -> Any:
    if not m.is_gradient_of("amax", "amin"):
        return False
    return m.theirs.isnan() & ((m.ours != 0) == m.x.isnan())


def root_of_a_negative(m: Mismatch) -> Any:
    exponent = m.call.arguments.get("exponent")
    if not isinstance(exponent, float) or abs(exponent) != 0.5:
        return False
    return m.x.signbit() & (m.x.isinf() | (m.x == 0))


def negative_zero_of_gelu(m: Mismatch) -> Any:
    return m.call.op == "gelu" and (m.ours == 0) & (m.theirs == 0) & m.x.signbit()


def truncated_sequence(m: Mismatch) -> Any:
    if m.call.op not in ("linspace", "logspace", "arange") or m.ours.is_floating_point():
        return False
    has_fraction = any(
        (m.call.arguments.get(name) or 0) % 1 != 0 for name in ("start", "end", "step")
    )
    return has_fraction and (m.call.op != "linspace" or (m.ours - m.theirs).abs() == 1)


def place_among_ties(m: Mismatch) -> Any:
    is_order = m.call.op in ("sort", "argsort", "topk", "kthvalue", "median")
    if not is_order or m.ours.dtype != int64 or m.name != f"value {len(m.trace.registers) - 1}":
        return False
    dim = m.call.arguments["dim"]
    places = [
        each if each.dim() == m.x.dim() else each.unsqueeze(dim) for each in (m.ours, m.theirs)
    ]
    return (m.x.gather(dim, places[0]) == m.x.gather(dim, places[1])).view(m.ours.shape)


def overwritten_source(m: Mismatch) -> Any:
    if not m.is_gradient_of("index_copy", "scatter"):
        return False
    index = m.call.arguments["index"]
    return index.unique().numel() < index.numel() and m.ours == 0


def slope_at_nan(m: Mismatch) -> Any:
    return m.is_gradient_of("elu", "celu", "selu", "hardtanh", "relu6") and m.x.isnan()


def slope_with_a_rounded_constant(m: Mismatch) -> Any:
    is_near = (m.ours - m.theirs).abs() <= 1e-6 * m.theirs.abs()
    return m.is_gradient_of("celu", "hardsigmoid") and is_near | m.x.isnan()


def slope_of_a_narrower_operand(m: Mismatch) -> Any:
    is_mixed = len({x.dtype for x in m.trace.inputs.values()}) > 1
    is_near = (m.ours - m.theirs).abs() <= 1e-3 * m.theirs.abs()
    return m.is_gradient_of("hypot", "xlogy") and is_mixed and m.ours.dim() == 0 and is_near


def product_with_infinity(m: Mismatch) -> Any:
    return m.is_gradient_of("prod") and m.theirs.isnan() & m.x.isinf()


def loss_of_an_infinite_logit(m: Mismatch) -> Any:
    is_entropy = m.call.op in ("cross_entropy", "binary_cross_entropy_with_logits")
    is_cancelled = m.theirs.isnan() & ~m.ours.isnan()
    is_of_target = m.theirs.isinf() & (m.ours == 0) & (m.name == "gradient 1")
    return is_entropy and (is_cancelled | is_of_target) & m.x.isinf().any()


ELEMENTS: dict[str, Callable[[Mismatch], Any]] = {
    "`clamp` passes the gradient at a bound": clamp_at_a_bound,
    "The NaNs share the gradient of `max` and `min`": extreme_of_nan,
    "`pow(0.5)` and `pow(-0.5)` follow C's `pow`": root_of_a_negative,
    "`gelu` keeps the sign of a result that is zero": negative_zero_of_gelu,
    "`linspace` of integers truncates each value": truncated_sequence,
    "Among equal values, the lower index comes first": place_among_ties,
    "the others get no gradient": overwritten_source,
    "At a NaN, `elu` and its kin pass the gradient on, and `hardtanh` gives 0": slope_at_nan,
    "The slopes of `celu` and `hardsigmoid` are exact in float64": slope_with_a_rounded_constant,
    "A scalar's gradient is summed in its own dtype": slope_of_a_narrower_operand,
    "The slope of `prod` at an infinite factor is the product of the rest": product_with_infinity,
    "A target of 0 cancels an infinite logit": loss_of_an_infinite_logit,
}


def excuse_elements(mismatch: Mismatch, wrong: Tensor) -> str | None:
    """The difference that accounts for every one of the `wrong` elements, if one does."""
    for words, expected_in in ELEMENTS.items():
        if bool((~wrong | expected_in(mismatch)).all()):
            return words
    return None


def missing_from_docs() -> list[str]:
    text = " ".join(DOCS.read_text().split())
    named = (*REFUSED_CALLS, *REFUSALS, *ACCEPTANCES, NO_DIMS, *ELEMENTS)
    return [words for words in named if words not in text]
