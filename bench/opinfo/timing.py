"""Times each op's forward and backward beside PyTorch's, on one thread."""

import json
import math
import re
import time
from pathlib import Path

import torch

from .case import Case
from .reference import expect
from .replay import drive, write_calls
from .tensors import tensors_in
from .timed_cases import timed_cases

SECONDS = 0.04  # For the repetitions of one side in one round.
ROUNDS = 4
MOST_ROUNDS = 16  # For an op that seems too slow, since a shared machine has slow spells.
SLOWEST_ACCEPTED = 1.2


def pytorch_seconds(given: Case) -> float:
    """The same as fastest_time() in driver.cpp."""
    leaves = [x for x in tensors_in((given.args, given.kwargs)) if x.requires_grad]

    def roots() -> list[torch.Tensor]:
        outputs = tensors_in(given.function(*given.args, **given.kwargs))
        return [y for y in outputs if y.requires_grad]

    seeds = [y.detach() + 1 for y in roots()]
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS:
        began = time.perf_counter()
        if outputs := roots():
            # Lockstep's gradients never share memory, and nor do those that backward() keeps.
            for gradient in torch.autograd.grad(outputs, leaves, seeds):
                if any(torch._C._is_alias_of(gradient, seed) for seed in seeds):
                    gradient.clone()
        times.append(time.perf_counter() - began)
    return min(times)


def compare_times(only: re.Pattern[str], driver: Path, folder: Path) -> int:
    """Prints a table, and returns how many ops are too slow even after more rounds."""
    print("| Op | Lockstep, µs | PyTorch, µs | Share of PyTorch's time |\n|---|---|---|---|")
    ratios = {}
    for given in filter(lambda given: only.search(given.op), timed_cases()):
        write_calls([expect(given)], folder, SECONDS)
        ours = theirs = math.inf
        for rounds in range(1, MOST_ROUNDS + 1):
            answer = json.loads(drive(driver, folder, 1, "avx512")[0][0])
            if "seconds" not in answer:
                raise SystemExit(f"{given.op}: {answer}")
            ours, theirs = min(ours, answer["seconds"]), min(theirs, pytorch_seconds(given))
            if ours < theirs * (1 if rounds < ROUNDS else SLOWEST_ACCEPTED):
                break
        ratio = ratios[given.op] = ours / theirs
        print(f"| {given.op} | {ours * 1e6:.0f} | {theirs * 1e6:.0f} | {ratio:.2f} |", flush=True)
    if not ratios:
        raise SystemExit(f"--only {only.pattern!r} matches no op")
    slow = [op for op, ratio in ratios.items() if ratio > SLOWEST_ACCEPTED]
    mean = math.prod(ratio ** (1 / len(ratios)) for ratio in ratios.values())
    print(f"\nThe geometric mean of {len(ratios)} is {mean:.2f}. Above {SLOWEST_ACCEPTED}:", end="")
    print("".join(f"\n  {op}: {ratios[op]:.2f}" for op in slow) or " none")
    return len(slow)
