"""What PyTorch's databases do not draw: special values, mixed dtypes, and our kernels' edges."""

import functools
import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32, float64, int32, int64, uint8

from .case import INF, NAN, Case, case, in_place, leaf, noise, optimize
from .signatures import BINARY, DTYPES, REDUCING, UNARY, WITH_NUMBERS


def pointwise_cases() -> Iterator[Case]:
    """Special values, ties, and each pair of dtypes as tensors, scalars and numbers."""

    def each(name: str, *args: Any, **kwargs: Any) -> Case:
        function = getattr(F, name, None) or getattr(torch, name, None)
        if name.endswith("_") or not function:
            function, args = in_place, (getattr(Tensor, name), *args)
        return Case(name, function, args, kwargs, True)

    sizes = (0.0, 1e-42, 1e-30, 1e-6, 0.5, 1.0, 2.5, 6.0, 30.0, 88.5, 200.0, 1e10, 3e38, INF)
    specials = [NAN, *(sign * size for size in sizes for sign in (1, -1))]
    few = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 1e-30, -1e30])
    binary = f"{BINARY} add sub pow add_ mul_".replace("true_divide", "").split()
    for dtype in (float32, float64, bfloat16):
        for value in specials:
            x = leaf([value] * 33, dtype)  # Whole vectors, and one element more.
            for name in f"{UNARY} round relu silu gelu softplus leaky_relu".split():
                yield each(name, x)
            yield each("gelu", x, approximate="tanh")
            yield from (each("pow", x, power) for power in (0, 1, 2, 3, -1, -2, 0.5, -0.5))
            for low, high in ((-1.0, 1.0), (0.0, INF), (1.0, -1.0), (NAN, 1.0)):
                yield from (each(name, x, low, high) for name in ("clamp", "clamp_"))
            yield from (each("lerp", x, leaf([2.0], dtype), by) for by in (0.0, 0.3, 1.0))
        a, b = (leaf(grid, dtype) for grid in torch.meshgrid(few, few, indexing="ij"))
        yield from (each(name, a, b) for name in binary)
    for first in DTYPES:
        for a in (leaf([0, 1, 2, 100], first), leaf(100, first)):
            for second, values in itertools.product(DTYPES, ([1, 1, 3, 2], 3)):
                b = leaf(values, second)
                yield from (each(name, a, b) for name in (*binary, "copy_"))
                yield each("where", a > 1, a, b)
                yield each("cat", [a, b])
            # PyTorch wraps an integer that the dtype cannot hold, even to compare it.
            for number in (True, 2, 2.0, 0.1, 1e39, {uint8: 255, int32: -1}.get(first, -(2**40))):
                for name in WITH_NUMBERS.split():
                    yield each(name, a, number)
                yield each("masked_fill", a.detach(), a > 1, number)
                yield each("clamp", a, 0, number)
            yield from (each(name, a) for name in ("sum", "max", "argmax", "abs", "floor", "exp"))
            yield from (Case("to", Tensor.to, (a, second), {}, True) for second in DTYPES)
        if first.is_floating_point:
            yield from (each(name, leaf([0.1], first), 0.1) for name in ("eq", "le", "gt"))
            yield from (Case("to", Tensor.to, (leaf(specials, first), to)) for to in DTYPES[4:])
    for name in WITH_NUMBERS.replace("pow", "").split():
        yield each(name, leaf([2**53, 2**53 + 1, 1], int64), 2**53 + 1)


def row_cases() -> Iterator[Case]:
    """Reductions, losses and normalisations of rows with ties, NaN, infinities and extremes."""
    rows = [[1, 3, 3, 1], [0, -0.0, 0, 0], [1, NAN, 2, NAN], [1, INF, 2, 3], [1, -INF, 2, 3]]
    rows += [[-INF] * 4, [INF, -INF, 1, INF], [1e4, -1e4, 0, 1], [1e-30, 3e-30, -1e-30, 0]]
    rows += [[1e19, -1e19, 1.5e19, 0], [3e38, 1e38, 1, 2], [0, -90, -100, -200]]
    for row, dtype in itertools.product(rows, (float32, float64, bfloat16)):
        x, image = leaf([row], dtype), leaf([[[row[:2], row[2:]]]], dtype)
        for name in f"{REDUCING} var softmax log_softmax".split():
            yield case(getattr(torch, name), x, 1)
        yield from (case(function, x) for function in (torch.max, torch.min))
        yield from (case(function, x, [4]) for function in (F.layer_norm, F.rms_norm))
        yield case(F.batch_norm, leaf([[value] for value in row], dtype), None, None, training=True)
        yield from (case(function, image, 2) for function in (F.max_pool2d, F.avg_pool2d))
        yield case(F.adaptive_max_pool2d, image, 1)
        for target, smoothing in itertools.product((0, 1, -100), (0.0, 0.1, 0.5)):
            yield case(F.cross_entropy, x, leaf([target], int64), label_smoothing=smoothing)
        chances = leaf([[0.5, 0, 0.5, 1]], dtype)
        for loss in (F.cross_entropy, F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits):
            yield case(loss, x, chances, reduction="none")
        query, key, value = (noise(1, 1, length, 2, dtype=dtype) for length in (1, 4, 4))
        yield case(F.scaled_dot_product_attention, query, key, value, x.detach())
        sgd = torch.optim.SGD([x], lr=1).defaults
        yield case(
            optimize, "SGD", sgd, torch.ones_like(x), [x.detach()], 1.0, op="clip_grad_norm_"
        )


def form_cases() -> Iterator[Case]:
    """Shapes and mixtures of dtypes that programs use, and op_db does not draw."""
    x, narrow, ids = noise(2, 3), noise(2, 3, 2, 2, dtype=bfloat16), leaf([[2, 0]], int64)
    yield from (
        case(torch.gather, noise(rows, 3), 1, ids.expand(n, 2)) for rows, n in ((2, 1), (3, 2))
    )
    yield from (case(loss, x, noise(3)) for loss in (F.mse_loss, F.l1_loss))
    yield from (case(F.mse_loss, x, noise(2, 3, dtype=dtype)) for dtype in (float64, bfloat16))
    yield from (case(F.linear, x, *rest) for rest in ([noise(3)], [noise(4, 3), noise(1)]))
    yield case(F.cross_entropy, x, leaf([2, 0], uint8))
    yield case(F.embedding, ids.int(), noise(3, 2))
    yield case(torch.take_along_dim, x, -ids, 1)
    yield case(torch.sum, x, ())
    yield case(F.layer_norm, narrow, [2], torch.ones(2), torch.zeros(2))
    yield case(F.rms_norm, narrow, [2], torch.ones(2))
    yield case(F.group_norm, narrow, 1, torch.ones(3), torch.zeros(3))
    yield case(F.batch_norm, narrow, *torch.ones(4, 3), training=True)
    empty = noise(0, 8, 4, 4)
    for function in (F.conv2d, F.conv_transpose2d):
        yield from (case(function, empty, noise(8, 8 // n, 3, 3), groups=n) for n in (1, 2, 8))
    for function in (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.group_norm, F.softmax):
        yield case(function, empty, 2)
    yield case(F.batch_norm, empty, torch.zeros(8), torch.ones(8), noise(8), noise(8), True)
    yield case(F.layer_norm, empty, [4], noise(4), noise(4))
    yield case(F.cross_entropy, noise(0, 3), leaf([], int64))
    yield case(F.embedding, leaf([], int64), noise(3, 2))
    for lengths in ((0, 3, 3), (3, 0, 0)):
        yield case(F.scaled_dot_product_attention, *(noise(1, 2, n, 4) for n in lengths))


def tuned_cases() -> Iterator[Case]:
    """Sizes on both sides of the tiles, blocks and thresholds of the CPU kernels."""
    rng = random.Random(0)
    pick = rng.choice
    sides = (1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 47, 63, 65, 100, 129, 257)

    def matrices(*shape: int, dtype: torch.dtype) -> Tensor:
        *batch, rows, columns = shape
        if pick((True, False)):
            return noise(*batch, columns, rows + pick((0, 3)), dtype=dtype)[..., :rows].mT
        return noise(*batch, rows, columns + pick((0, 3)), dtype=dtype)[..., :columns]

    def images(*shape: int, dtype: torch.dtype) -> Tensor:
        layout = pick((torch.contiguous_format, torch.channels_last))
        return noise(*shape, dtype=dtype).contiguous(memory_format=layout)

    for dtype in (float32, float32, float64, bfloat16):
        draw = functools.partial(noise, dtype=dtype)
        for _ in range(40):
            m, n, k, batch = pick(sides), pick(sides), pick((*sides, 513)), pick(((), (), (3,)))
            a, b = matrices(*batch, m, k, dtype=dtype), matrices(*batch, k, n, dtype=dtype)
            yield case(torch.matmul, a, b)
            yield case(F.linear, a, matrices(n, k, dtype=dtype), draw(n))
        for _ in range(8):
            size, padding = (
                (pick((2, 3)), rng.randint(13, 20), rng.randint(14, 20)),
                pick((0, 1, 3)),
            )
            ins, outs = pick((16, 32, 48)), pick((16, 32, 80))
            x = images(size[0], ins, *size[1:], dtype=dtype)
            yield case(F.conv2d, x, draw(outs, ins, 3, 3), draw(outs), padding=(padding, 1))
            yield case(F.conv_transpose2d, x, draw(ins, outs, 3, 3), padding=(1, padding))
            channels, side = pick((2, 7, 16, 33, 72)), pick((1, 3, 5))
            x, stride = images(size[0], channels, *size[1:], dtype=dtype), pick((1, 2, (1, 3)))
            options: Any = {"stride": stride, "padding": padding, "dilation": pick((1, 2))}
            for function in (F.conv2d, F.conv_transpose2d):
                yield case(function, x, draw(channels, 1, side, side), groups=channels, **options)
            yield case(F.conv2d, x, draw(19, channels, side, side), draw(19), **options)
            yield from (case(f, x, side, stride, side // 2) for f in (F.max_pool2d, F.avg_pool2d))
            yield from (case(f, x, (5, 7)) for f in (F.adaptive_max_pool2d, F.adaptive_avg_pool2d))
        for _ in range(20):
            queries, keys, width = pick(sides), pick(sides), pick((1, 8, 17, 64))
            q, k, v = (draw(2, n, 2, width).transpose(1, 2) for n in (queries, keys, keys))
            seen = torch.rand(2, 1, queries, keys) < 0.6
            masks = [{"attn_mask": x} for x in (seen, draw(queries, keys), seen.to(dtype).log())]
            options = pick([{}, {"is_causal": True}, {"is_causal": True, "scale": 2.0}, *masks])
            yield case(F.scaled_dot_product_attention, q, k, v, **options)
        for mean, n in itertools.product((0, 1000), (17, 1031)):
            x, weight, bias = draw(6, 4, n, mean=mean), draw(4), draw(4)
            yield case(F.layer_norm, x, [n], draw(n), draw(n))
            yield case(F.rms_norm, x, [n], draw(n))
            yield case(F.group_norm, x, 2, weight, bias)
            for training in (True, False):
                running = (torch.full([4], float(mean), dtype=dtype), torch.ones(4, dtype=dtype))
                yield case(F.batch_norm, x, *running, weight, bias, training)
            yield from (case(f, x, dim) for f in (torch.softmax, torch.var) for dim in (0, 2))
    tenths = leaf(torch.full([1 << 20], 0.1))
    for x in (tenths, noise(1 << 20, mean=100)):
        yield from (case(f, x.view(-1, 2), 0) for f in (torch.sum, torch.var, torch.logsumexp))
        yield from (case(f, x) for f in (torch.sum, torch.mean, torch.argmax))
        yield from (case(F.adaptive_avg_pool2d, x[: n * n].view(1, 1, n, n), 1) for n in (56, 512))
        yield case(torch.matmul, x.detach(), torch.ones_like(x))
        yield case(F.batch_norm, x.view(-1, 4), None, None, training=True)
    yield case(F.cross_entropy, noise(8, 50257), torch.randint(50257, [8]), label_smoothing=0.1)
    yield case(F.embedding, torch.randint(3, [20_000]), noise(3, 5))
    yield case(F.scaled_dot_product_attention, *(noise(1, 1, n, 8) for n in (2, 32768, 32768)))
    for function in (torch.exp, torch.tanh, torch.sigmoid, F.gelu, F.silu, F.softplus):
        yield Case(function.__name__, function, [leaf(torch.linspace(-20, 20, 70001))], {}, True)
