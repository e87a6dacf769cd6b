"""Runs a workload on Lockstep or on PyTorch DDP, on one machine or across a shaped link."""

import argparse
import functools
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ("mlp", "cnn", "gpt")
# The peer knows no other way to train.
AS_THE_PEER = ("--no-shuffle", "--schedule", "constant", "--no-eval")

Result = TypeVar("Result")


@dataclass(frozen=True)
class Layout:
    """With a `rate`, such as "1gbit", each rank has a host and a link of its own. Needs root."""

    ranks: int = 2
    threads: int = 1
    rate: str | None = None

    def on_hosts(self, how: str) -> list[object]:
        return [ROOT / "scripts/hosts", "--rate", self.rate, how, self.ranks]

    def mpirun(self) -> list[object]:
        return (
            self.on_hosts("mpirun") if self.rate else [ROOT / "scripts/mpirun", "-np", self.ranks]
        )

    def torchrun(self, python: object) -> list[object]:
        if self.rate:
            place = "RANK=$HOST WORLD_SIZE=$HOSTS MASTER_ADDR=10.77.0.1 MASTER_PORT=29500"
            shell = ["sh", "-c", f'{place} GLOO_SOCKET_IFNAME=eth0 exec "$@"', "sh"]
            return [*self.on_hosts("each"), *shell, python]
        address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        return [python, "-m", "torch.distributed.run", *address, "--nproc-per-node", self.ranks]


@dataclass(frozen=True)
class Report:
    step_ms: float
    peak_rss_mb: float
    losses: list[float]
    job_seconds: float
    flops: float = 0  # Of one rank in one step. Only PyTorch counts them.

    @staticmethod
    def parse(text: str, began: float) -> "Report":
        fields = json.loads(text)
        losses = [math.nan if loss is None else loss for loss in fields["losses"]]
        seconds, flops = time.monotonic() - began, fields.get("flops", 0)
        return Report(fields["step_ms"], fields["peak_rss_mb"], losses, seconds, flops)

    @staticmethod
    def median(reports: list["Report"]) -> "Report":
        return Report(
            statistics.median(report.step_ms for report in reports),
            statistics.median(report.peak_rss_mb for report in reports),
            reports[0].losses,
            statistics.median(report.job_seconds for report in reports),
            reports[0].flops,
        )


def output_of(*command: object, variables: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    environment = {**os.environ, **(variables or {})}
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)}\nfailed with code {done.returncode}:\n{done.stderr}")
    return done.stdout


def in_turn(rounds: int, runs: Iterable[Callable[[], Result]]) -> list[list[Result]]:
    """The results of each run. They take turns, so that a change in the load falls on all."""
    runs = list(runs)
    by_round = [[run() for run in runs] for _ in range(rounds)]
    return [list(results) for results in zip(*by_round, strict=True)]


def medians_in_turn(rounds: int, *runs: Callable[[], Report]) -> list[Report]:
    return [Report.median(reports) for reports in in_turn(rounds, runs)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_common_flags(parser: argparse.ArgumentParser, rounds: int) -> None:
    parser.add_argument("--rounds", type=positive, default=rounds, help=f"default: {rounds}")
    parser.add_argument("--build", type=Path, default=ROOT / "build/release")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


class Contenders:
    def __init__(self, build: Path) -> None:
        self.build = build.resolve()
        self._folder = tempfile.TemporaryDirectory()
        self.scratch = Path(self._folder.name)

    @functools.cached_property
    def peer(self) -> Path:
        return Path(output_of(ROOT / "bench/peer/install").strip())

    def program(self, name: str) -> Path:
        path = self.build / name
        if not path.is_file():
            sys.exit(f"{path} is not built: run scripts/test, or pass --build")
        return path

    def lockstep(
        self, workload: str, layout: Layout, *flags: object, overlap: bool = True
    ) -> Report:
        program: list[object] = (
            [self.program(f"examples/{workload}")]
            if workload in EXAMPLES
            else [self.program("bench/model_bench"), workload]
        )
        return self.train(program, layout, *flags, overlap=overlap)

    def train(
        self, program: list[object], layout: Layout, *flags: object, overlap: bool = True
    ) -> Report:
        report = self.scratch / "report.json"
        flags = (*AS_THE_PEER, "--threads", layout.threads, *flags, "--report", report)
        began = time.monotonic()
        variables = {"LOCKSTEP_OVERLAP": str(int(overlap))}
        output_of(*layout.mpirun(), *program, *flags, variables=variables)
        return Report.parse(report.read_text(), began)

    def pytorch(self, workload: str, layout: Layout, *flags: object) -> Report:
        launcher = layout.torchrun(self.peer / "bin/python")
        program = [ROOT / "bench/peer/torch_ddp.py", workload, "--threads", layout.threads]
        began = time.monotonic()
        output = output_of(*launcher, *program, *flags, variables={"GLOO_SOCKET_IFNAME": "lo"})
        return Report.parse(output.splitlines()[-1], began)
