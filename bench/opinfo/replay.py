"""Has the driver repeat traces in Lockstep. driver.cpp describes what passes between the two."""

import io
import json
import math
import os
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from .reference import Expected

Answer = tuple[bytes, bytes]  # The driver's line of JSON, and the tensors that follow it.


def write_calls(batch: list[Expected], folder: Path, seconds: float = 0) -> None:
    """With `seconds`, the driver repeats each call for that long, and answers with its time."""
    flat, filled = defaultdict(list), Counter[str]()
    for trace in (expected.trace for expected in batch):
        specs = [step["args"] for step in trace.steps if step["op"] == "input"]
        for spec, x in zip(specs, trace.inputs.values(), strict=True):
            spec["first"] = filled[spec["dtype"]]
            filled[spec["dtype"]] += x.numel()
            flat[spec["dtype"]].append(x.reshape(-1))
    save_file({name: torch.cat(all) for name, all in flat.items()}, folder / "inputs.safetensors")
    calls = [
        {"steps": e.trace.steps, "outputs": e.outputs, "roots": e.roots, "seconds": seconds}
        for e in batch
    ]
    (folder / "calls.json").write_text(json.dumps(calls))


def drive(driver: Path, folder: Path, count: int, vectors: str) -> list[Answer]:
    """An answer for each call. After a crash or a hang, the driver starts again at the next."""
    answers: list[Answer] = []
    while len(answers) < count:
        command = ["timeout", "60", str(driver), str(folder), str(len(answers))]
        environment = os.environ | {"LOCKSTEP_VECTORS": vectors}
        done = subprocess.run(command, env=environment, capture_output=True, check=False)
        if done.returncode in (2, 126, 127):
            sys.exit(done.stderr.decode())
        stream = io.BytesIO(done.stdout)
        while line := stream.readline():
            answers.append((line, stream.read(json.loads(line)["bytes"])))
        if len(answers) < count:
            crash = f"exit status {done.returncode}: {done.stderr.decode()[-200:]}"
            answers.append((json.dumps({"crash": crash}).encode(), b""))
    return answers


def decode(listed: list[Any], data: bytes) -> dict[str, Tensor]:
    tensors, stream = {}, io.BytesIO(data)
    for name, dtype_name, shape in listed:
        dtype = getattr(torch, dtype_name.replace("boolean", "bool"))
        own = bytearray(stream.read(math.prod(shape) * dtype.itemsize))
        flat = torch.frombuffer(own, dtype=dtype) if own else torch.empty(0, dtype=dtype)
        tensors[name] = flat.view(shape)
    return tensors
