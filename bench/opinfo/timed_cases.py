"""The ops at sizes that real models give them, for timing."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, float32, float64

from .case import Case, leaf, noise
from .database_cases import fourier
from .tensors import name_of, tensors_in

UNARY = """abs neg sign floor round sqrt rsqrt exp expm1 log log1p log2 log10 exp2 sin cos tan asin
    acos atan sinh cosh asinh atanh erf erfc tanh sigmoid square reciprocal"""
ACTIVATIONS = """relu relu6 leaky_relu elu selu celu silu gelu mish softplus logsigmoid softsign
    hardtanh hardsigmoid hardswish glu normalize"""
BINARY = "add sub mul div pow maximum minimum atan2 hypot logaddexp xlogy remainder lt eq"
REDUCING = "sum mean amax argmax max var std logsumexp prod cumsum softmax log_softmax"
LOSSES = "mse_loss l1_loss huber_loss smooth_l1_loss binary_cross_entropy_with_logits"


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Case:
    """Its name shows the first two tensors, and the other arguments that are not tensors."""
    tensors = tensors_in(args)
    words = [function.__name__.removeprefix("fft_"), *(str([*x.shape]) for x in tensors[:2])]
    words += [name_of(float64)] * (tensors[0].dtype == float64)
    words += [str(value) for value in args if not tensors_in(value) and value is not None]
    words += [f"{key}={value}" for key, value in kwargs.items() if not tensors_in(value)]
    return Case(" ".join(words), function, args, kwargs)


def fractions(*shape: int, dtype: torch.dtype = float32) -> Tensor:
    return leaf(0.1 + 0.8 * torch.rand(shape), dtype)


def channels_last(*shape: int) -> Tensor:
    """The layout in which both sides are fastest."""
    return leaf(torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1))


def elementwise_cases() -> Iterator[Case]:
    for shape, dtype in [((256, 1536), float32), ((2048, 64), float64)]:
        x, y = fractions(*shape, dtype=dtype), fractions(*shape, dtype=dtype)
        centred = noise(*shape, dtype=dtype)
        yield from (timed(getattr(torch, name), x) for name in UNARY.split())
        yield from (timed(getattr(F, name), centred) for name in ACTIVATIONS.split())
        yield from (timed(getattr(torch, name), x, y) for name in BINARY.split())
        yield from (timed(getattr(F, name), centred, y.detach()) for name in LOSSES.split())
        yield timed(torch.add, x, noise(shape[1], dtype=dtype))
        yield timed(torch.mul, x, noise(shape[0], 1, dtype=dtype))
        yield timed(torch.pow, x, 2)
        yield timed(torch.clamp, centred, -1, 1)
        yield timed(torch.lerp, x, y, 0.3)
        yield timed(torch.where, centred > 0, x, y)
        yield timed(torch.masked_fill, x, centred > 0, 0)
        for name in REDUCING.split():
            near_one = leaf(1 + centred.detach() / 100, dtype)
            yield from (timed(getattr(torch, name), near_one, dim) for dim in (0, 1))
    yield timed(Tensor.bfloat16, noise(256, 1536))


def product_cases() -> Iterator[Case]:
    sizes = [(128, 576, 1536), (128, 1536, 576), (128, 576, 49152), (64, 784, 1024)]
    for rows, width, out in [*sizes, (16, 256, 1024), (3200, 192, 64), (1, 1024, 1024)]:
        yield timed(F.linear, noise(rows, width), noise(out, width), noise(out))
    yield timed(F.linear, *(noise(*shape, dtype=float64) for shape in [(2048, 64), (64, 64), [64]]))
    yield timed(torch.matmul, noise(1024, 1024), noise(1024, 1024))
    yield timed(torch.matmul, noise(256, 64, 64), noise(64, 12))
    yield timed(torch.bmm, noise(288, 8, 32), noise(288, 32, 32))
    yield timed(torch.einsum, "nixy,ioxy->noxy", noise(8, 32, 24, 12), noise(32, 32, 24, 12))
    for shape in [(1, 9, 128, 64), (2, 12, 512, 64)]:
        heads = [noise(*shape) for _ in range(3)]
        yield timed(F.scaled_dot_product_attention, *heads, is_causal=True)


def spatial_cases() -> Iterator[Case]:
    for first, out, side, window, stride, groups in [
        (3, 64, 224, 7, 2, 1),
        (64, 64, 56, 3, 1, 1),
        (64, 128, 56, 3, 2, 1),
        (64, 128, 56, 1, 2, 1),
        (256, 64, 56, 1, 1, 1),
        (256, 256, 14, 3, 1, 1),
        (512, 512, 7, 3, 1, 1),
        (96, 96, 56, 3, 1, 96),
    ]:
        x = channels_last(4, first, side, side)
        weight = noise(out, first // groups, window, window)
        yield timed(F.conv2d, x, weight, stride=stride, padding=window // 2, groups=groups)
    images, volumes = channels_last(4, 64, 56, 56), channels_last(2, 16, 32, 32, 32)
    yield timed(F.conv1d, noise(16, 128, 256), noise(128, 128, 5), padding=2)
    yield timed(F.conv3d, volumes, noise(16, 16, 3, 3, 3), padding=1)
    yield timed(F.conv_transpose2d, images, noise(64, 32, 4, 4), stride=2, padding=1)
    yield timed(F.conv_transpose3d, volumes, noise(16, 8, 2, 2, 2), stride=2)
    yield timed(F.max_pool2d, images, 3, 2, 1)
    yield timed(F.max_pool3d, volumes, 2)
    yield timed(F.avg_pool2d, images, 2)
    yield timed(F.adaptive_avg_pool2d, images, 1)
    yield from (timed(F.interpolate, images, 112, mode=mode) for mode in ("nearest", "bilinear"))
    yield timed(F.grid_sample, images, fractions(4, 56, 56, 2), align_corners=False)
    yield timed(F.pixel_shuffle, images, 2)
    yield from (timed(F.pad, images, (1, 1, 1, 1), mode) for mode in ("constant", "reflect"))
    yield timed(F.batch_norm, images, None, None, noise(64), noise(64), True)
    yield timed(F.instance_norm, images)
    yield timed(F.group_norm, volumes, 4, noise(16), noise(16))
    yield timed(F.group_norm, noise(8, 64, 32, 32), 8, noise(64), noise(64))


def fourier_cases() -> Iterator[Case]:
    """Real signals only, since making PyTorch's complex ones from pairs would add to its time."""
    for kind, x, dim in [
        ("rfft", noise(256, 1024), -1),
        ("rfft", noise(1000, 400), -1),
        ("rfft2", channels_last(8, 32, 64, 64), [-2, -1]),
        ("rfft2", noise(32, 128, 128, dtype=float64), [-2, -1]),
        ("rfftn", noise(64, 64, 64), None),
    ]:
        yield timed(fourier, kind, x, None, dim, "backward")


def other_cases() -> Iterator[Case]:
    for rows, width in [(512, 768), (3200, 64)]:
        yield timed(F.layer_norm, noise(rows, width), [width], noise(width), noise(width))
        yield timed(F.rms_norm, noise(rows, width), [width], noise(width))
    for rows, classes in [(128, 49152), (1024, 256)]:
        yield timed(F.cross_entropy, noise(rows, classes), torch.randint(classes, [rows]))
    yield timed(F.embedding, torch.randint(49152, [4, 128]), noise(49152, 576))
    nodes, edges, ends = noise(1000, 64), noise(4000, 64), torch.randint(1000, [4000])
    yield timed(torch.index_select, nodes, 0, ends)
    yield timed(torch.index_add, nodes, 0, ends, edges)
    x, places = noise(256, 1536), torch.randint(1536, [256, 1536])
    yield timed(torch.gather, x, 1, places)
    yield timed(torch.scatter_add, x, 1, places, noise(256, 1536))
    yield timed(torch.masked_select, x, x > 0)
    yield timed(torch.cat, [noise(4000, 64) for _ in range(3)], 1)
    yield timed(torch.stack, [noise(16, 256) for _ in range(64)], 1)
    yield timed(Tensor.contiguous, leaf(torch.randn(1536, 256).T))
    yield timed(torch.flip, x, [1])
    yield timed(torch.roll, x, 3, 1)
    yield timed(torch.tril, x)
    yield timed(Tensor.repeat, nodes, 4, 1)
    yield timed(torch.sort, x)
    yield timed(torch.topk, x, 8)


def timed_cases() -> Iterator[Case]:
    for cases in (elementwise_cases, product_cases, spatial_cases, fourier_cases, other_cases):
        yield from cases()
