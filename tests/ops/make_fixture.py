"""Writes PyTorch's answers for the tests of ops/ and nn/. Needs PyTorch and safetensors.

cmake --build --preset release --target describe_table
build/release/tests/ops/describe_table | python tests/ops/make_fixture.py
"""

import json
import math
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

# Numbered as in lockstep::Dtype.
DTYPES = {"boolean": (0, torch.bool), "int64": (3, torch.int64), "float64": (7, torch.float64)}
NUMBER_OF_DTYPE = {dtype: number for number, dtype in DTYPES.values()}
NAMES = vars(torch) | vars(functional)
NAMES |= {"attend": functional.scaled_dot_product_attention, "inf": math.inf, "true": True}


def wave(shape, index):
    """As make_seed() in inputs.cpp."""
    return torch.cos(1.0 + torch.arange(math.prod(shape)) + 7 * index).reshape(shape)


def outputs_and_gradients(expression, recipes):
    inputs = [
        torch.tensor(values).to(DTYPES[dtype][1]).reshape(shape).requires_grad_(requires_grad)
        for dtype, shape, requires_grad, values in recipes
    ]
    copies = {name: tensor.clone() for name, tensor in zip("abcde", inputs, strict=False)}
    outputs = eval(expression, NAMES | copies)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    loss = sum((out * wave(out.shape, index)).sum() for index, out in enumerate(outputs))
    if loss.requires_grad:
        loss.backward()
    variables = [tensor for tensor in inputs if tensor.requires_grad]
    return outputs + [torch.zeros_like(x) if x.grad is None else x.grad for x in variables]


def op_answers(lines):
    """For each row, the tensors of all its cases in turn: dtype, rank, sizes and values."""
    numbers = defaultdict(list)
    for name, expression, recipes in map(json.loads, lines):
        for tensor in outputs_and_gradients(expression, recipes):
            numbers[name] += [NUMBER_OF_DTYPE[tensor.dtype], tensor.dim(), *tensor.shape]
            numbers[name] += tensor.double().flatten().tolist()
    return {f"op.{name}": torch.tensor(values).double() for name, values in numbers.items()}


def layer_answers():
    """A model with every kind of layer, after two batches in training and one in evaluation."""
    model = nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), padding=1, groups=2),
        nn.BatchNorm2d(4, eps=0.01, momentum=0.3),
        nn.LeakyReLU(0.2),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 6, 2, stride=2, groups=2),
        nn.GroupNorm(3, 6),
        nn.SiLU(),
        nn.AvgPool2d(2, stride=1),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(2),
        nn.Conv1d(6, 3, 2, bias=False),
        nn.BatchNorm1d(3),
        nn.GELU(),
        nn.LayerNorm((3, 3)),
        nn.Flatten(),
        nn.Linear(9, 5),
        nn.Tanh(),
        nn.RMSNorm(5),
        nn.ReLU(),
        nn.Linear(5, 2, bias=False),
        nn.Sigmoid(),
    )
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(wave(parameter.shape, index))
    batches = [wave((3, 2, 4, 4), index) ** 3 for index in range(3)]
    outputs = [model(batches[0]), model(batches[1]), model.eval()(batches[2])]
    answers = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    return answers | {"model_outputs": torch.stack(outputs)}


def optimizer_answers():
    """Two weights in two groups, after six steps. The second has no gradient in step 1."""
    sgd, adam, adamw = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW
    betas = {"betas": (0.8, 0.9), "eps": 0.01}
    optimizers = {
        "sgd": (sgd, {}, {"weight_decay": 0.1}),
        "sgd_momentum": (sgd, {"momentum": 0.9}, {"momentum": 0.5, "weight_decay": 0.1}),
        "sgd_nesterov": (sgd, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, {}),
        "adam": (adam, {}, betas | {"weight_decay": 0.1}),
        "adamw": (adamw, {}, betas | {"weight_decay": 0.1}),
        "rmsprop": (torch.optim.RMSprop, {}, {}),
    }
    answers = {}
    for name, (make, first, second) in optimizers.items():
        weights = [wave((2, 3), index).requires_grad_() for index in range(2)]
        groups = [{"params": weights[:1], "lr": 0.1}, {"params": weights[1:], "lr": 0.05}]
        optimizer = make([groups[0] | first, groups[1] | second])
        for step in range(6):
            optimizer.zero_grad()
            used = weights[:1] if step == 1 else weights
            sum((weight**2 * wave((2, 3), step)).sum() for weight in used).backward()
            nn.utils.clip_grad_norm_(weights, 2.5)
            optimizer.step()
        answers[f"optimizer.{name}"] = torch.stack(weights)
    return answers


def main():
    torch.set_default_dtype(torch.float64)
    warnings.filterwarnings("ignore", "var.*degrees of freedom")  # Of an empty input.
    answers = op_answers(sys.stdin) | layer_answers() | optimizer_answers()
    path = Path(__file__).parent / "pytorch_answers.safetensors"
    save_file({name: tensor.detach().contiguous() for name, tensor in answers.items()}, path)


if __name__ == "__main__":
    main()
