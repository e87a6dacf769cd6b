"""Runs the built examples as a user does. LOCKSTEP_BUILD names the build folder."""

import json
import os
import struct
import subprocess
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build/release")).resolve()
ON_MPICH = Path(os.environ.get("LOCKSTEP_MPIEXEC", "/")).resolve().name.endswith("hydra")
PYTORCH_LOSSES = Path(__file__).parent / "pytorch_losses.json"
AS_THE_PEER = ("--no-shuffle", "--schedule", "constant", "--no-eval")


@dataclass(frozen=True)
class Workload:
    """An example, and how closely it must follow PyTorch from its own seed-0 weights."""

    name: str
    steps: int
    tolerance: float
    # With BatchNorm, the losses depend on how the batch is divided.
    depends_on_ranks: bool = False

    def pytorch_ranks(self):
        return 2 if self.depends_on_ranks else 1


WORKLOADS = [
    Workload("mlp", steps=20, tolerance=1e-3),
    Workload("cnn", steps=10, tolerance=2e-3, depends_on_ranks=True),
    Workload("gpt", steps=10, tolerance=2e-3),
]


def run(*command, **options):
    words = [str(word) for word in command]
    return subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120, **options
    )


def launcher(ranks):
    """With ranks=None the program runs alone."""
    return [ROOT / "scripts/mpirun", "-np", ranks] if ranks else []


def example(name):
    return BUILD / "examples" / name


def refuse_constant(name):
    raise ValueError(f"{name} is not JSON")


def write_idx(path, shape, data):
    path.write_bytes(struct.pack(f">xxBB{len(shape)}I", 8, len(shape), *shape) + bytes(data))


class JobTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(prefix="lockstep test é '")
        self.addCleanup(folder.cleanup)
        self.scratch = Path(folder.name)

    def succeed(self, *command, **options):
        done = run(*command, **options)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done

    def train(self, name, ranks, *flags):
        """Returns the report."""
        report = self.scratch / "report.json"
        report.unlink(missing_ok=True)
        self.succeed(*launcher(ranks), example(name), "--threads", 1, *flags, "--report", report)
        return json.loads(report.read_text(), parse_constant=refuse_constant)

    def small_mnist(self, train=10, test=5):
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for split, count in [("train", train), ("t10k", test)]:
            pixels = (index * index % 251 for index in range(count * 28 * 28))
            write_idx(folder / f"{split}-images-idx3-ubyte", [count, 28, 28], pixels)
            write_idx(
                folder / f"{split}-labels-idx1-ubyte", [count], (n % 10 for n in range(count))
            )
        return folder

    def assert_close(self, actual, expected, tolerance):
        self.assertEqual(len(actual), len(expected))
        for step, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            self.assertAlmostEqual(ours, theirs, delta=tolerance, msg=f"at step {step}")
