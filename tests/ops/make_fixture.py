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
NAMES |= {"NAN": math.nan, "pairs": lambda x: torch.view_as_complex(x.contiguous())}
NAMES["put"] = lambda x, subscripts, values: (x.__setitem__(subscripts, values), x)[1]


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
        "rmsprop_centered": (
            torch.optim.RMSprop,
            {"centered": True, "momentum": 0.5},
            {"alpha": 0.9, "weight_decay": 0.1},
        ),
        "muon": (torch.optim.Muon, {}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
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


def sequence_answers():
    """For each layer: its outputs, and then the gradients of its parameters."""
    x, y = wave((3, 4, 6), 1), wave((3, 2, 6), 2)
    hidden, cell = wave((4, 3, 2), 3), wave((4, 3, 2), 4)
    padding = torch.tensor([[False, False], [False, True], [True, False]])
    attend = {"need_weights": False}
    calls = {
        "lstm": (
            nn.LSTM(6, 2, 2, batch_first=True, bidirectional=True),
            lambda m: [(r := m(x, (hidden, cell)))[0], *r[1]],
        ),
        "gru": (nn.GRU(6, 2, 2, bias=False), lambda m: m(x)),
        "self_attention": (
            nn.MultiheadAttention(6, 2),
            lambda m: m(x, x, x, attn_mask=torch.ones(3, 3).triu(1) > 0, **attend)[:1],
        ),
        "cross_attention": (
            nn.MultiheadAttention(6, 3, batch_first=True),
            lambda m: m(x, y, 2 * y, padding, attn_mask=wave((9, 4, 2), 5), **attend)[:1],
        ),
    }
    answers = {}
    for name, (layer, call) in calls.items():
        with torch.no_grad():
            for index, parameter in enumerate(layer.parameters()):
                parameter.copy_(wave(parameter.shape, index) / 2)
        outputs = call(layer)
        sum(output.sin().sum() for output in outputs).backward()
        answers |= {f"{name}.state.{key}": value for key, value in layer.state_dict().items()}
        flat = [*outputs, *(parameter.grad for parameter in layer.parameters())]
        answers[f"{name}.results"] = torch.cat([each.flatten() for each in flat])
    return answers


def lbfgs_answers():
    """The places after each of three steps on Rosenbrock's function."""
    answers = {}
    for name, options in {
        "wolfe": {"line_search_fn": "strong_wolfe"},
        "fixed": {"lr": 0.1},
    }.items():
        x = wave((4,), 0).requires_grad_()
        optimizer = torch.optim.LBFGS([x], max_iter=6, max_eval=20, history_size=3, **options)

        def closure(x=x):
            x.grad = None
            loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
            loss.backward()
            return loss

        places = [(optimizer.step(closure), x.detach().clone())[1] for _ in range(3)]
        answers[f"lbfgs.{name}"] = torch.stack(places)
    return answers


def main():
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter(
        "ignore", UserWarning
    )  # They are about empty inputs, speed and old defaults.
    answers = op_answers(sys.stdin) | layer_answers() | optimizer_answers()
    answers |= sequence_answers() | lbfgs_answers()
    path = Path(__file__).parent / "pytorch_answers.safetensors"
    save_file({name: tensor.detach().contiguous() for name, tensor in answers.items()}, path)


if __name__ == "__main__":
    main()
