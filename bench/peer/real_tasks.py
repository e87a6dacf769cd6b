"""What each example on a real model trains, on what data and with which optimizer."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from real_models import ByteLstm, Fno, Laplacian, MeshNet, ResNet18, UNet
from safetensors.torch import load_file
from torch import Tensor, nn
from workloads import adamw, sgd, text_windows

Batch = tuple[Tensor, ...]  # The model's arguments, and then the targets.


@dataclass(frozen=True)
class Task:
    model: nn.Module
    samples: int
    batch: Callable[[range], Batch]
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: Callable[[Iterable[Tensor], float, bool], torch.optim.Optimizer] = adamw
    clip_norm: float | None = None


def rows_of(*tensors: Tensor) -> Callable[[range], Batch]:
    return lambda rows: tuple(tensor[rows.start : rows.stop] for tensor in tensors)


def without_last_tenth(count: int) -> int:
    return count - max(count // 10, 1)


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def started(model: nn.Module, args: argparse.Namespace) -> nn.Module:
    model.load_state_dict(load_file(args.init))
    return model


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, use_cache=False).logits


def llama(args: argparse.Namespace) -> Task:
    """With a rank for LoRA, --init is the file of an adapter that has its config beside it."""
    from peft import PeftModel  # These two take seconds to import.
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.lora_rank:
        model = PeftModel.from_pretrained(model, args.init.parent, is_trainable=True)
    windows = torch.from_numpy(np.load(args.data).astype(np.int64)).unfold(
        0, args.context + 1, args.context
    )
    rows = rows_of(windows[:, :-1], windows[:, 1:])
    return Task(Logits(model), without_last_tenth(len(windows)), rows, next_token_loss, clip_norm=1)


def prepared_image(path: Path, size: int) -> Tensor:
    pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)[None]
    sides = [side * (size * 100 // 95) // min(pixels.shape[2:]) for side in pixels.shape[2:]]
    image = F.interpolate(pixels.float(), sides, mode="bicubic", antialias=True)[0].clamp(0, 255)
    top, left = (round((side - size) / 2) for side in sides)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (image[:, top : top + size, left : left + size] / 255 - mean) / deviation


def resnet(args: argparse.Namespace) -> Task:
    classes = sorted((args.data / "train").iterdir())
    files = [
        (path, label) for label, folder in enumerate(classes) for path in sorted(folder.iterdir())
    ]

    def batch(rows: range) -> Batch:
        images = torch.stack([prepared_image(files[row][0], args.image_size) for row in rows])
        return images.contiguous(memory_format=torch.channels_last), torch.tensor(
            [files[row][1] for row in rows]
        )

    model = started(ResNet18(args.width, len(classes)), args).to(memory_format=torch.channels_last)
    return Task(model, len(files), batch, F.cross_entropy, sgd)


def surrogate(make: Callable[[int, int], nn.Module], args: argparse.Namespace) -> Task:
    with np.load(args.data) if args.data.suffix == ".npz" else h5py.File(args.data) as file:
        inputs, targets = (torch.from_numpy(file[name][:]) for name in ("inputs", "targets"))
    model = started(make(inputs.shape[1], targets.shape[1]), args)
    return Task(model, without_last_tenth(len(inputs)), rows_of(inputs, targets), F.mse_loss)


def unet(args: argparse.Namespace) -> Task:
    return surrogate(
        lambda channels, out: UNet(channels, out, args.width).to(
            memory_format=torch.channels_last_3d
        ),
        args,
    )


def fno(args: argparse.Namespace) -> Task:
    return surrogate(lambda channels, out: Fno(channels, out, args.width, args.modes), args)


def mesh(number: int, least_side: int, first_node: int) -> Batch:
    side = least_side + number % 5
    place = torch.arange(side * side).double()
    x = place // side + 0.2 * (3 * place + number).sin()
    y = place % side + 0.2 * (5 * place + number).cos()
    frequency = 0.5 + 0.1 * (number % 7)
    field = ((frequency * x + number).sin() * (frequency * y).cos())[:, None]
    ids = torch.arange(side * side).view(side, side) + first_node
    first = torch.cat([ids[:-1].flatten(), ids[:, :-1].flatten()])
    second = torch.cat([ids[1:].flatten(), ids[:, 1:].flatten()])
    edges = torch.cat([first, second]), torch.cat([second, first])
    return (
        field.float(),
        torch.stack([x, y], 1).float(),
        *edges,
        (-2 * frequency**2 * field).float(),
    )


def meshnet(args: argparse.Namespace) -> Task:
    def batch(rows: range) -> Batch:
        graphs: list[Batch] = []
        for number in rows:
            graphs.append(mesh(number, args.side, sum(len(graph[0]) for graph in graphs)))
        return tuple(map(torch.cat, zip(*graphs, strict=True)))

    return Task(started(MeshNet(args.width, args.rounds), args), 400, batch, F.mse_loss)


def lstm(args: argparse.Namespace) -> Task:
    inputs, targets = text_windows(args.data, args.context)
    return Task(
        started(ByteLstm(args.width), args),
        without_last_tenth(len(inputs)),
        rows_of(inputs, targets),
        next_token_loss,
        lambda parameters, lr, fused: torch.optim.RMSprop(parameters, lr, foreach=fused),
    )


def poisson(args: argparse.Namespace) -> Task:
    points = (torch.arange(1 << 16)[:, None] * torch.tensor([2, 3]).double().sqrt()).frac()
    rows = rows_of(points, (torch.pi * points).sin().prod(1))
    return Task(started(Laplacian(args.width).double(), args), len(points), rows, F.mse_loss)


TASKS = {task.__name__: task for task in (llama, resnet, unet, fno, meshnet, lstm, poisson)}
